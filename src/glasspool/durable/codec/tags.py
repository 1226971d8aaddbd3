"""The standard types that JSON lacks, and how each is written.

The set is closed and is matched by exact type, so a subclass is never passed off as its base.
"""

import base64
import functools
import io
import sys
import zoneinfo
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from uuid import UUID

from glasspool.threads.hooks import no_fork

#: The zones of the times that pydantic and boto3 parse. Each comes back as its offset at that time.
_OFFSETS = (
    "pydantic_core._pydantic_core.TzInfo",
    *(f"dateutil.tz.tz.{name}" for name in ("tzutc", "tzoffset", "tzlocal")),
)

_zones = functools.cache(zoneinfo.available_timezones)


class Inexact(Exception):
    """Why a value would not come back the same, as a phrase that follows the value's name."""


class Tag(NamedTuple):
    name: str
    payload: type  # what `pack` gives and `unpack` takes. A list's items are encoded in turn.
    pack: Callable[[Any], Any]
    unpack: Callable[[Any], Any]


def _pack_clock(value: datetime | time) -> list[Any]:
    """Write a time as ISO text, followed by its zone's name and its `fold` if it has them."""
    zone, name = value.tzinfo, None
    if type(zone) is zoneinfo.ZoneInfo and zone.key in _zones():
        name = {"zone": zone.key}
    elif type(zone) is timezone and not zone.utcoffset(None).microseconds:
        if zone.tzname(None) != timezone(zone.utcoffset(None)).tzname(None):
            name = {"name": zone.tzname(None)}
    elif zone is not None and (type_name(zone) not in _OFFSETS or value.utcoffset() is None):
        raise Inexact(f"has a time zone of type {type_name(zone)}")
    extras = {**(name or {}), **({"fold": 1} if value.fold else {})}
    return [value.isoformat(), extras] if extras else [value.isoformat()]


def _unpack_clock(kind: type[datetime | time], payload: list[Any]) -> datetime | time:
    text, extras = payload if len(payload) > 1 else (*payload, {})
    value = kind.fromisoformat(text)
    offset, zone = value.utcoffset(), value.tzinfo
    if "zone" in extras:
        if extras["zone"] not in _zones():  # `ZoneInfo` would look for a package of that name
            raise ValueError(f"this machine has no time zone {extras['zone']!r}")
        zone = zoneinfo.ZoneInfo(extras["zone"])
    elif "name" in extras and offset is not None:
        zone = timezone(offset, extras["name"])
    value = value.replace(tzinfo=zone, fold=extras.get("fold", 0))
    if value.utcoffset() != offset:
        raise ValueError(f"{zone} has another offset than {text} on this machine")
    return value


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _bytes(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


def _pack_array(array: Any) -> str:
    if array.dtype.hasobject:
        raise Inexact("is an array of Python objects")
    sys.modules["numpy"].save(file := io.BytesIO(), array, allow_pickle=False)
    return _base64(file.getvalue())


def _unpack_array(text: str) -> Any:
    with no_fork():
        import numpy

    return numpy.load(io.BytesIO(_bytes(text)), allow_pickle=False)


TAGS: dict[type, Tag] = {
    tuple: Tag("$tuple", list, list, tuple),
    set: Tag("$set", list, list, set),
    frozenset: Tag("$frozenset", list, list, frozenset),
    dict: Tag("$dict", list, lambda value: list(map(list, value.copy().items())), dict),
    int: Tag("$int", str, hex, lambda text: int(text, 16)),
    float: Tag("$float", str, repr, float),
    complex: Tag("$complex", list, lambda z: [z.real, z.imag], lambda parts: complex(*parts)),
    bytes: Tag("$bytes", str, _base64, _bytes),
    bytearray: Tag("$bytearray", str, _base64, lambda text: bytearray(_bytes(text))),
    range: Tag("$range", list, lambda r: [r.start, r.stop, r.step], lambda parts: range(*parts)),
    Decimal: Tag("$decimal", str, str, Decimal),
    Fraction: Tag(
        "$fraction", list, lambda f: [f.numerator, f.denominator], lambda p: Fraction(p[0], p[1])
    ),
    UUID: Tag("$uuid", str, str, UUID),
    date: Tag("$date", str, date.isoformat, date.fromisoformat),
    time: Tag("$time", list, _pack_clock, functools.partial(_unpack_clock, time)),
    datetime: Tag("$datetime", list, _pack_clock, functools.partial(_unpack_clock, datetime)),
    timedelta: Tag(
        "$timedelta", list, lambda t: [t.days, t.seconds, t.microseconds], lambda p: timedelta(*p)
    ),
    type(Path()): Tag("$path", str, str, Path),
    PurePosixPath: Tag("$purepath", str, str, PurePosixPath),
}
_ARRAY = Tag("$array", str, _pack_array, _unpack_array)
BY_NAME = {tag.name: tag for tag in (*TAGS.values(), _ARRAY)}


def tag_of(value: object) -> Tag | None:
    return TAGS.get(type(value)) or (_ARRAY if type_name(value) == "numpy.ndarray" else None)


def type_name(value: object) -> str:
    kind = type(value)
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
