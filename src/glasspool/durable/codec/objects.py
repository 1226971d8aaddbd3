"""Taking an instance of the user's class apart, and building it again from its parts.

A model is built without validation, and a dataclass or a named tuple by its own constructor, since
validating would turn the 1 in a `float` field into 1.0.
"""

import dataclasses
import functools
import re
import sys
from collections import deque
from collections.abc import Callable, Container
from contextlib import suppress
from enum import Enum
from typing import TYPE_CHECKING, Any

from glasspool.durable.codec.tags import Inexact, type_name
from glasspool.threads.hooks import no_fork

if TYPE_CHECKING:
    from pydantic import BaseModel

#: A dataclass that extends one of these holds data that is in none of its fields.
_HOLD_DATA = (list, tuple, dict, set, frozenset, deque, str, bytes, bytearray, int, float)


def is_model(kind: type) -> bool:
    return "pydantic.main" in sys.modules and hasattr(kind, "__pydantic_fields_set__")


def is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def has_parts(kind: type) -> bool:
    is_record = dataclasses.is_dataclass(kind) or is_named_tuple(kind) or is_model(kind)
    return is_record or issubclass(kind, Enum)


def take_apart(value: Any) -> list[Any]:
    """Return the arguments from which `build` makes the value again."""
    kind: type = type(value)
    if isinstance(value, Enum):  # a combination of flags has no name of its own
        return [value.name if value.name in type(value).__members__ else value.value]
    if dataclasses.is_dataclass(kind):
        if isinstance(value, _HOLD_DATA):
            raise Inexact(f"is of type {type_name(value)}, which holds more than its fields")
        names = [field.name for field in dataclasses.fields(kind)]
        return [{name: getattr(value, name) for name in names if hasattr(value, name)}]
    if is_named_tuple(kind):
        return [dict(zip(value._fields, value, strict=True))]
    if is_model(kind):
        return _model_parts(value)
    with suppress(Exception):  # such as a URL or an IP address
        write, parse = _text_form(kind)
        if type(text := write(value)) is str and parse(text) == value:
            return [text]
    raise Inexact(f"is of type {type_name(value)}")


def build(kind: Any, state: Any, extras: Any = None) -> Any:
    if issubclass(kind, Enum):
        return kind[state] if type(state) is str else kind(state)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        later = [f.name for f in dataclasses.fields(kind) if not f.init and f.name in state]
        value = kind(**{name: item for name, item in state.items() if name not in later})
        for name in later:
            object.__setattr__(value, name, state[name])
        return value
    if is_named_tuple(kind):
        return kind(**state)
    if is_model(kind):
        return _build_model(kind, state, **(extras or {}))
    if type(state) is not str:
        raise TypeError("it is not a dataclass, a named tuple or a model")
    return _text_form(kind)[1](state)


def undeclared(value: Any) -> dict[str, Any]:
    """Return the attributes that an instance has beside its fields and its cached properties."""
    kind: Any = type(value)
    if dataclasses.is_dataclass(kind) and not isinstance(value, Enum):
        return attributes(value, [field.name for field in dataclasses.fields(kind)])
    if is_model(kind):
        return attributes(value, type(value).model_fields)
    return attributes(value) if is_named_tuple(kind) else {}


def attributes(value: Any, without: Container[str] = ()) -> dict[str, Any]:
    """Return what an instance keeps in its `__dict__` and its slots, without cached properties."""
    state: Any = object.__getstate__(value)
    own, slots = state if type(state) is tuple else (state, {})
    return {
        name: item
        for name, item in {**(own or {}), **slots}.items()
        if name not in without and not name.startswith("__")  # pydantic and typing set such names.
        if not isinstance(getattr(type(value), name, None), functools.cached_property)
    }


def same(first: Any, second: Any) -> bool:
    """Compare two values, and compare objects that define no `==` by their attributes."""
    if first is second or type(first) is not type(second):
        return first is second
    if type(first) is dict:
        return first.keys() == second.keys() and all(same(first[k], second[k]) for k in first)
    kind: Any = type(first)
    if kind.__eq__ is object.__eq__ and not callable(first):
        return same(attributes(first), attributes(second))
    equal = first == second
    return bool(equal.all() if hasattr(equal, "all") else equal)  # Arrays compare item by item.


def _model_parts(model: "BaseModel") -> list[Any]:
    declared = type(model).model_fields
    fields = {name: item for name, item in vars(model).items() if name in declared}
    if twice := fields.keys() & (model.model_extra or {}).keys():
        raise Inexact(f"has both a field and an extra value named {min(twice)!r}")
    extras = {
        "unset": sorted(fields.keys() - model.model_fields_set),
        "private": model.__pydantic_private__,
    }
    extras = {name: item for name, item in extras.items() if item}
    return [fields | (model.model_extra or {}), *([extras] if extras else [])]


def _build_model(
    kind: type["BaseModel"],
    fields: dict[str, Any],
    unset: tuple[str, ...] = (),
    private: dict[str, Any] | None = None,
    attributes: dict[str, Any] | None = None,
) -> "BaseModel":
    """Build a model with no validation, which might change its values a second time."""
    declared = kind.model_fields
    if missing := [name for name in declared if declared[name].is_required() > (name in fields)]:
        raise TypeError(f"it has no value for {missing}")
    if kind.model_config.get("extra") != "allow" and (gone := fields.keys() - declared):
        raise TypeError(f"it has no field for {sorted(gone)}")
    # The models of openai and anthropic override this method with one that converts its values.
    construct = vars(sys.modules["pydantic.main"].BaseModel)["model_construct"].__func__
    model: BaseModel = construct(kind, fields.keys() - unset, **fields)
    vars(model).update(attributes or {})
    for name, item in (private or {}).items():
        setattr(model, name, item)
    return model


@functools.lru_cache(256)
def _text_form(kind: type) -> tuple[Callable[[Any], Any], Callable[[str], Any]]:
    """Return the functions that write a type as text and parse it."""
    if kind.__module__.partition(".")[0] in ("ipaddress", "pathlib", "zoneinfo"):
        return str, kind
    if kind is re.Pattern:
        return lambda pattern: pattern.pattern, re.compile
    with no_fork():  # A program that has any other such type has pydantic.
        from pydantic import TypeAdapter

    adapter: TypeAdapter[Any] = TypeAdapter(kind)
    return functools.partial(adapter.dump_python, mode="json"), adapter.validate_python


def by_value(value: Any) -> Any:
    """Convert a NumPy or pandas scalar to Python's equal, and return any other value as it is."""
    library = type(value).__module__.partition(".")[0]
    if library == "pandas":
        pandas = sys.modules[library]
        if value is pandas.NA or value is pandas.NaT:
            return None
        if type(value) is pandas.Timestamp and not value.nanosecond:
            return value.to_pydatetime()
        if type(value) is pandas.Timedelta and not value.nanoseconds:
            return value.to_pytimedelta()
    elif library == "numpy" and isinstance(value, sys.modules[library].generic):
        if value.dtype.kind in "biufcSU":
            item = value.item()
            # Python has no type for a long double, so `item` returns it as a NumPy scalar.
            return value if type(item) is type(value) else item
        if value.dtype.kind in "Mm":
            # NumPy gives a bare number for a time that Python's types cannot hold.
            if type(item := value.item()) is not int:
                return item
            with suppress(TypeError):  # months and years have no fixed length
                micro = value.astype(f"{value.dtype.kind}8[us]")
                if micro == value and type(item := micro.item()) is not int:
                    return item
    return value
