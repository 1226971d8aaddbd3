"""The classes that a function's annotations reach, which are the only ones that data may name."""

import dataclasses
import inspect
import re
import sys
import typing
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from types import SimpleNamespace
from typing import Any

from glasspool.durable.codec.objects import is_model, is_named_tuple
from glasspool.model.naming import innermost

if sys.version_info >= (3, 14):
    from annotationlib import Format, get_annotations

    def _written(owner: Any) -> dict[str, Any]:
        return get_annotations(owner, format=Format.FORWARDREF)

else:
    _written = inspect.get_annotations


class Classes:
    """Names the classes of a function's values, and finds them by name.

    Annotations are first read when a value needs them, so they may name later classes. With
    `any_model`, a pydantic model of a module that is already imported needs no annotation.
    """

    def __init__(self, function: object, any_model: bool = False) -> None:
        self._function = function
        self._any_model = any_model
        self._by_name: dict[str, type] = {}
        self._names: dict[type, str] = {}
        self._unannotated: dict[type, str] = {}

    def name(self, kind: Any) -> str | None:
        if kind not in self._names and kind not in self._unannotated:
            self._read()
        if (name := self._names.get(kind) or self._unannotated.get(kind)) or not is_model(kind):
            return name
        # Name a generic model such as `Page[Item]` by its bare class, `Page`. Pydantic compares
        # their instances as equal, and the parameters may be classes that cannot be named.
        if origin := kind.__pydantic_generic_metadata__["origin"]:
            name = self.name(origin)
        elif self.find(path := f"{kind.__module__}:{kind.__qualname__}") is kind:
            name = path
        return name and self._unannotated.setdefault(kind, name)

    def find(self, name: str) -> type | None:
        if self._any_model and ":" in name and (model := _imported_model(name)):
            return model
        name = name.rpartition(":")[2]
        if name not in self._by_name:
            self._read()
        return self._by_name.get(name)

    def _read(self) -> None:
        """Name each class by its bare name, so that it may move, unless two share that name."""
        kinds = _reach(list(_annotations(self._function)))
        uses = Counter(kind.__name__ for kind in kinds)
        names = {
            kind: kind.__name__
            if uses[kind.__name__] == 1
            else f"{kind.__module__}.{kind.__qualname__}"
            for kind in kinds
        }
        self._by_name = {name: kind for kind, name in names.items()}
        self._names = {kind: name for name, kind in self._by_name.items()}


def _imported_model(path: str) -> type | None:
    module, _, name = path.partition(":")
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)  # A module's `__getattr__` may import.
    return found if isinstance(found, type) and is_model(found) else None


def _annotations(function: Any) -> Iterator[Any]:
    function = inspect.unwrap(innermost(function, ()))
    if isinstance(function, type):
        yield function
        function = inspect.getattr_static(function, "__init__")
    elif callable(function) and not inspect.isroutine(function):
        function = inspect.unwrap(type(function).__call__)
    if inspect.isroutine(function):
        yield from _resolve(function, getattr(function, "__globals__", {}))


def _resolve(owner: Any, scope: dict[str, Any]) -> Iterator[Any]:
    """Evaluate annotations, and the other names in one that has a name for type checkers only."""
    for annotation in _written(owner).values():
        try:
            yield _evaluate(annotation, scope)
        except Exception:
            yield annotation  # Only a part of it may be text.
            for name in re.findall(r"[\w.]+", str(annotation)):
                with suppress(Exception):
                    yield _evaluate(name, scope)


def _evaluate(annotation: Any, scope: dict[str, Any]) -> Any:
    return typing.get_type_hints(SimpleNamespace(__annotations__={"": annotation}), scope)[""]


def _reach(pending: list[Any]) -> list[type]:
    seen: dict[int, Any] = {}
    while pending:
        hint = pending.pop()
        if hint is not None and id(hint) not in seen:
            seen[id(hint)] = hint
            pending += _parts(hint)
    return [hint for hint in seen.values() if isinstance(hint, type)]


def _parts(hint: Any) -> Iterator[Any]:
    if not isinstance(hint, type):
        yield from (typing.get_origin(hint), *typing.get_args(hint))
        if isinstance(hint, Enum):  # a member in a `Literal`
            yield type(hint)
        # What a `type` statement, a `NewType` or a `TypeVar` stands for.
        for link in ("__value__", "__supertype__", "__bound__"):
            with suppress(AttributeError, NameError):
                yield getattr(hint, link)
    elif is_model(hint):
        model: Any = hint
        yield from (field.annotation for field in model.model_fields.values())
        yield model.__pydantic_generic_metadata__["origin"]  # A `Page[Item]` may be a bare `Page`.
    elif dataclasses.is_dataclass(hint) or is_named_tuple(hint) or issubclass(hint, dict):
        for base in hint.__mro__:
            module = getattr(sys.modules.get(base.__module__), "__dict__", {})
            yield from _resolve(base, {**vars(base), **module, base.__name__: base})
