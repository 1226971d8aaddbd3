"""Rate windows, and the gates at which a limited task's or key's jobs wait."""

import math
import threading
import weakref
from bisect import bisect_left
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, Literal

from glasspool.records.options import RateLimit
from glasspool.records.text import clean

if TYPE_CHECKING:
    from glasspool.engine.gates import Entry

# Keeps a start that is exactly `per` after another out of that one's window, rounding included.
_MARGIN = 1e-6


class Window:
    """The times of recent starts. A token bucket would let a burst straddle two windows."""

    __slots__ = ("_starts", "_trim_at", "limit")

    def __init__(self, limit: RateLimit) -> None:
        self.limit = limit
        self._starts: list[float] = []
        self._trim_at = 8

    def opens_at(self) -> float:
        limit = self.limit
        if len(self._starts) < limit.n:
            return -math.inf
        return self._starts[-limit.n] + limit.per + _MARGIN

    def empties_at(self) -> float:
        return self._starts[-1] + self.limit.per + _MARGIN if self._starts else -math.inf

    def record(self, now: float) -> None:
        starts = self._starts
        starts.append(now)
        if len(starts) > self._trim_at:
            del starts[: bisect_left(starts, now - self.limit.per - _MARGIN)]
            self._trim_at = 2 * len(starts) + 8


class Limits:
    """A task's own limits, shared by its `options` views."""

    def __init__(
        self,
        rate_limit: RateLimit | None = None,
        max_concurrency: int | None = None,
        key: Callable[..., Hashable] | None = None,
    ) -> None:
        self.rate_limit = rate_limit
        self.max_concurrency = max_concurrency or math.inf
        self.key = key
        #: Its jobs pass through gates. The first `RetryAfter(hold=True)` also turns this on.
        self.gated = not (rate_limit is None and max_concurrency is None and key is None)


class Gate:
    """One task's limits for one key, and the jobs that wait for them."""

    __slots__ = (
        *("held_until", "key", "limits", "line", "running", "scout"),
        *("task", "waiting", "wake_at", "window"),
    )

    def __init__(self, task: str, limits: Limits, key: Hashable) -> None:
        self.task = task
        self.limits = limits
        self.key = key
        self.window = Window(limits.rate_limit) if limits.rate_limit else None
        self.line: list[Entry] = []  # a heap
        self.waiting = 0  # the entries of `line` that have not ended
        self.scout: Entry | None = None  # the head of `line`, while the gate is open
        self.running = 0
        self.held_until = -math.inf
        self.wake_at = math.inf

    def opens_at(self) -> float:
        if self.running >= self.limits.max_concurrency:
            return math.inf
        if self.window is None:
            return self.held_until
        return max(self.held_until, self.window.opens_at())

    def forgettable_at(self) -> float:
        """When an unused gate is no different from a new one."""
        if self.window is None:
            return self.held_until
        return max(self.held_until, self.window.empties_at())

    def reason(self, now: float) -> Literal["rate_limit", "max_concurrency", "retry_after"]:
        if self.held_until > now:
            return "retry_after"
        return "max_concurrency" if self.opens_at() == math.inf else "rate_limit"


class _Token:
    """Stands for a key whose `__hash__`, `__eq__` or `__str__` is user code."""

    def __init__(self, key: object) -> None:
        self.text = clean(str(key))

    def __repr__(self) -> str:
        return self.text


_BUILT_IN = frozenset({str, int, bytes, float, bool, type(None)})
_tokens: weakref.WeakValueDictionary[Any, _Token] = weakref.WeakValueDictionary()
_tokens_lock = threading.RLock()


def inert(key: Any) -> Hashable:
    """An equal key gives an equal result, which is safe to hash and print under the lock."""
    if type(key) in _BUILT_IN:
        return key  # type: ignore[no-any-return]
    if isinstance(key, tuple):
        return tuple(map(inert, key))
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, int):
        return int.__index__(key)
    if not isinstance(key, Hashable):
        raise TypeError(f"key must return a hashable value, got a {type(key).__name__}")
    with _tokens_lock:
        return _tokens.get(key) or _tokens.setdefault(key, _Token(key))


def reset_after_fork() -> None:
    global _tokens_lock
    _tokens_lock = threading.RLock()
