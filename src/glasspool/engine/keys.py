"""Keys that are safe to hash and to print under the scheduler's lock."""

import threading
import weakref
from collections.abc import Hashable
from enum import Enum
from itertools import count
from numbers import Number
from typing import Any

from glasspool.model.text import redact
from glasspool.threads.hooks import after_fork

_BUILT_IN = frozenset({str, int, bytes, float, bool, type(None)})
_serials = count(1)


class _Token:
    """Stands for a key whose `__hash__`, `__eq__` or `__str__` is user code."""

    def __init__(self, key: object) -> None:
        # Only a number or an enum shows its value, as another object may have a secret in a field.
        plain = isinstance(key, Number | Enum)
        self.spelling = ""  # A store knows the key by this, which is its `ascii`.
        self._text = redact(str(key) if plain else f"<{type(key).__name__} {next(_serials)}>")

    def __repr__(self) -> str:
        return self._text


_tokens: weakref.WeakValueDictionary[Any, _Token] = weakref.WeakValueDictionary()
_lock = threading.RLock()


def inert(key: Any, spelled: bool = False) -> Hashable:
    """Return a stand-in for a key, which runs no user code. Equal keys get equal stand-ins."""
    if type(key) in _BUILT_IN:
        return key  # type: ignore[no-any-return]
    if isinstance(key, tuple):
        return tuple([inert(part, spelled) for part in key])
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, int):
        return int.__index__(key)
    if not isinstance(key, Hashable):
        raise TypeError(f"key must return a hashable value, got a {type(key).__name__}")
    with _lock:
        token = _tokens.get(key) or _tokens.setdefault(key, _Token(key))
    if spelled and not token.spelling:
        token.spelling = ascii(key)
    return token


@after_fork
def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()
