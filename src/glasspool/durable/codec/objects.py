"""Taking an instance of the user's class apart, and building it again from its parts.

pydantic builds its models, and the types that it can parse from text. A dataclass or a named tuple
goes to its own constructor, since validating it would turn the 1 in a `float` field into 1.0.
"""

import dataclasses
import functools
import sys
from contextlib import suppress
from enum import Enum
from typing import TYPE_CHECKING, Any

from glasspool.durable.codec.tags import Inexact, type_name

if TYPE_CHECKING:
    from pydantic import BaseModel, TypeAdapter


def is_model(kind: type) -> bool:
    return "pydantic.main" in sys.modules and hasattr(kind, "__pydantic_fields_set__")


def is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def has_parts(kind: type) -> bool:
    return (
        issubclass(kind, Enum)
        or dataclasses.is_dataclass(kind)
        or is_named_tuple(kind)
        or is_model(kind)
    )


def take_apart(value: Any) -> list[Any]:
    kind: type = type(value)
    if isinstance(value, Enum):  # a combination of flags has no name of its own
        return [value.name if value.name in type(value).__members__ else value.value]
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
        return [{name: getattr(value, name) for name in names if hasattr(value, name)}]
    if is_named_tuple(kind):
        return [dict(zip(value._fields, value, strict=True))]
    if is_model(kind):
        return _model_parts(value)
    with suppress(Exception):  # such as a URL or an IP address
        adapter = _adapter(kind)
        text = adapter.dump_python(value, mode="json")
        if type(text) is str and adapter.validate_python(text) == value:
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
    return _adapter(kind).validate_python(state)


def _model_parts(model: "BaseModel") -> list[Any]:
    declared = type(model).model_fields
    fields = {name: item for name, item in vars(model).items() if name in declared}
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
) -> "BaseModel":
    """The values have been through the validators, which might change them a second time."""
    declared = kind.model_fields
    if missing := [name for name in declared if declared[name].is_required() > (name in fields)]:
        raise TypeError(f"it has no value for {missing}")
    if kind.model_config.get("extra") != "allow" and (gone := fields.keys() - declared):
        raise TypeError(f"it has no field for {sorted(gone)}")
    model = kind.model_construct(_fields_set=fields.keys() - unset, **fields)
    for name, item in (private or {}).items():
        setattr(model, name, item)
    return model


@functools.lru_cache(256)
def _adapter(kind: type) -> "TypeAdapter[Any]":
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


def by_value(value: Any) -> Any:
    """Python's equal of a NumPy or pandas scalar. Any other value is returned as it is."""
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
            return value if type(item) is type(value) else item  # a long double has no equal
        if value.dtype.kind in "Mm":
            # NumPy gives a bare number for a time that Python's types cannot hold.
            if type(item := value.item()) is not int:
                return item
            with suppress(TypeError):  # months and years have no fixed length
                micro = value.astype(f"{value.dtype.kind}8[us]")
                if micro == value and type(item := micro.item()) is not int:
                    return item
    return value
