"""Records to JSON values and back. Text is bounded on the way out, and cleaned on the way in."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from glasspool.model.sources import sources_of_format_1
from glasspool.model.stats import Stats
from glasspool.model.text import MAX_LINE, MAX_TRACEBACK, clean, clean_block, clip

T = TypeVar("T")
_Decoder = Callable[[Any], Any]

#: Sentences that quote several of a user's lines.
_PROSE = 4 * MAX_LINE
_LIMITS = {"traceback": MAX_TRACEBACK, "evidence": _PROSE, "remedy": _PROSE, "message": _PROSE}
_SCALARS = frozenset({int, float, bool, NoneType})


@cache
def _names(kind: type) -> tuple[str, ...]:
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind) if field.name != "cost")
    return getattr(kind, "_fields", ())


def plain(value: Any, limit: int = MAX_LINE) -> Any:
    """Convert to dicts, lists, numbers and bounded text, keyed by the records' own field names."""
    kind: type = type(value)
    if kind in _SCALARS:
        return value
    if isinstance(value, str):
        return clip(value, limit)
    if names := _names(kind):
        return {name: plain(getattr(value, name), _LIMITS.get(name, limit)) for name in names}
    if isinstance(value, Mapping):
        return {clip(key): plain(item, _LIMITS.get(key, limit)) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [item if type(item) in _SCALARS else plain(item) for item in value]
    return value.__index__() if hasattr(value, "__index__") else float(value)  # as from numpy


def changed_fields(request: Any) -> dict[str, Any]:
    """Convert a request without its defaults, so that an older process knows all that is left."""
    fields = ((one, getattr(request, one.name)) for one in dataclasses.fields(request))
    return {one.name: plain(value) for one, value in fields if value != one.default}


def typed(kind: type[T], value: Any, strict: bool = False) -> T:
    """Reverse `plain`. Raises `ValueError` or `TypeError` if `value` has another shape.

    Unknown fields, which a newer process may send, are passed over. A request is read as `strict`
    and refuses them, since a misspelt filter would select every job.
    """
    hashable: Any = kind
    result: T = _decoder(hashable, "", strict)(value)
    return result


@cache
def _decoder(kind: Any, field: str, strict: bool) -> _Decoder:
    origin, inner = get_origin(kind), get_args(kind)
    if origin is Literal:
        return lambda value: _expect(value in inner, field, value)
    if origin in (UnionType, Union):
        by_type = {str if get_origin(one) is Literal else one: one for one in inner}
        choices = {key: _decoder(one, field, strict) for key, one in by_type.items()}
        first = _decoder(inner[0], field, strict)
        return lambda value: choices.get(type(value), first)(value)
    if origin in (tuple, list):
        item = _decoder(inner[0], field, strict)
        return lambda value: origin(map(item, _expect(type(value) is list, field, value)))
    if origin is Mapping:
        item = _decoder(inner[1], field, strict)
        return lambda value: {clean(key): item(each) for key, each in dict.items(value)}
    if kind is str:
        tidy, limit = clean_block if field == "traceback" else clean, _LIMITS.get(field, MAX_LINE)
        return lambda value: tidy(_expect(type(value) is str, field, value), limit)
    if kind is float:
        return lambda value: _expect(
            type(value) is int or (type(value) is float and math.isfinite(value)), field, value
        )
    if kind in _SCALARS:
        return lambda value: _expect(type(value) is kind, field, value)
    return _record_decoder(kind, field, strict)


def _record_decoder(kind: Any, field: str, strict: bool) -> _Decoder:
    @cache  # on first use, since a record may hold others of its kind
    def by_field() -> dict[str, _Decoder]:
        hints = get_type_hints(kind)
        return {name: _decoder(hints[name], name, strict) for name in _names(kind)}

    def read(value: Any) -> Any:
        _expect(type(value) is dict, field or "the request", value)
        decoders = by_field()
        if kind is Stats:
            value = sources_of_format_1(value)
        if strict and (unknown := value.keys() - decoders.keys()):
            raise ValueError(f"unknown field {clean(min(unknown), 80)}")
        return kind(**{name: decoders[name](value[name]) for name in value if name in decoders})

    return read


def _expect(holds: bool, field: str, value: T) -> T:
    if not holds:
        raise ValueError(f"{field or 'the answer'} cannot be {clean(repr(value), 80)}")
    return value
