"""Arguments to JSON and back, exactly or not at all.

A value that JSON would change is written as `{"$tag": payload}`. The tags are a closed set, matched
by exact type, so a subclass is never passed off as its base and the file never names code to run.
"""

import base64
import functools
import math
import re
import zoneinfo
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import PosixPath, PurePosixPath
from typing import Any, NamedTuple
from uuid import UUID

from glasspool.records.text import clean

MAX_DEPTH = 50
MAX_REPR = 10_000
UNSAVED = "$unsaved"

_MAX_PLAIN_BITS = 2000  # Python may refuse to read a number of over 640 decimal digits
_SPLIT_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")  # JSON would join the two


class _Inexact(Exception):
    """The value's type has a tag, but this value would not come back the same."""


class _Tag(NamedTuple):
    name: str
    payload: type  # what `pack` gives and `unpack` takes. A list's items are encoded in turn.
    pack: Callable[[Any], Any]
    unpack: Callable[[Any], Any]


@functools.cache
def _zones() -> set[str]:
    return zoneinfo.available_timezones()


def _pack_clock(value: datetime | time) -> list[Any]:
    """ISO text, then the zone's key or the offset's name, then `fold`, without idle defaults."""
    zone, name = value.tzinfo, None
    if type(zone) is zoneinfo.ZoneInfo and zone.key in _zones():
        name = {"zone": zone.key}
    elif type(zone) is timezone and not zone.utcoffset(None).microseconds:
        if zone.tzname(None) != timezone(zone.utcoffset(None)).tzname(None):
            name = {"name": zone.tzname(None)}
    elif zone is not None:
        raise _Inexact(f"has a time zone of type {_type_name(zone)}")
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


_TAGS: dict[type, _Tag] = {
    tuple: _Tag("$tuple", list, list, tuple),
    set: _Tag("$set", list, list, set),
    frozenset: _Tag("$frozenset", list, list, frozenset),
    dict: _Tag("$dict", list, lambda value: list(map(list, value.copy().items())), dict),
    int: _Tag("$int", str, hex, lambda text: int(text, 16)),
    float: _Tag("$float", str, repr, float),
    complex: _Tag("$complex", list, lambda z: [z.real, z.imag], lambda parts: complex(*parts)),
    bytes: _Tag("$bytes", str, _base64, _bytes),
    bytearray: _Tag("$bytearray", str, _base64, lambda text: bytearray(_bytes(text))),
    range: _Tag("$range", list, lambda r: [r.start, r.stop, r.step], lambda parts: range(*parts)),
    Decimal: _Tag("$decimal", str, str, Decimal),
    Fraction: _Tag(
        "$fraction", list, lambda f: [f.numerator, f.denominator], lambda p: Fraction(p[0], p[1])
    ),
    UUID: _Tag("$uuid", str, str, UUID),
    date: _Tag("$date", str, date.isoformat, date.fromisoformat),
    time: _Tag("$time", list, _pack_clock, functools.partial(_unpack_clock, time)),
    datetime: _Tag("$datetime", list, _pack_clock, functools.partial(_unpack_clock, datetime)),
    timedelta: _Tag(
        "$timedelta", list, lambda t: [t.days, t.seconds, t.microseconds], lambda p: timedelta(*p)
    ),
    PosixPath: _Tag("$path", str, str, PosixPath),
    PurePosixPath: _Tag("$purepath", str, str, PurePosixPath),
}
_BY_NAME = {tag.name: tag for tag in _TAGS.values()}


class Encoder:
    """Encodes the arguments of one job. `problem` names the first that cannot come back."""

    def __init__(self) -> None:
        self.problem: str | None = None
        self._where = ""
        self._inside: list[int] = []

    def argument(self, where: str, value: Any) -> Any:
        self._where = where
        return self._encode(value)

    def _encode(self, value: Any) -> Any:
        kind = type(value)
        if (
            value is None
            or kind is bool
            or (kind is int and value.bit_length() <= _MAX_PLAIN_BITS)
            or (kind is float and math.isfinite(value))
            or (kind is str and (value.isascii() or not _SPLIT_PAIR.search(value)))
        ):
            return value
        if kind is str:
            return self._unsaved(value, "is text with a split surrogate pair")
        if kind is not list and kind not in _TAGS:
            return self._unsaved(value, f"is of type {_type_name(value)}")
        if id(value) in self._inside:
            return self._unsaved(value, "contains itself")
        if len(self._inside) >= MAX_DEPTH:
            return self._unsaved(value, f"is nested over {MAX_DEPTH} deep")
        self._inside.append(id(value))
        try:
            return self._compound(value)
        except _Inexact as why:
            return self._unsaved(value, str(why))
        finally:
            self._inside.pop()

    def _compound(self, value: Any) -> Any:
        """Works on copies, since a job that timed out may still be changing its arguments."""
        if type(value) is list:
            return [self._encode(item) for item in value.copy()]
        if type(value) is dict and _is_plain(items := value.copy()):
            return {key: self._encode(item) for key, item in items.items()}
        tag = _TAGS[type(value)]
        return {tag.name: self._encode(tag.pack(value))}

    def _unsaved(self, value: Any, why: str) -> dict[str, str]:
        """Its `repr` is kept for a person to read."""
        if self.problem is None:
            subject = f"a value in {self._where}" if self._inside else self._where
            self.problem = f"{subject} {why}"
        try:
            return {UNSAVED: clean(repr(value), MAX_REPR)}
        except Exception:
            return {UNSAVED: f"<{_type_name(value)}>"}


def decode(value: Any) -> Any:
    """Raises `ValueError` for anything that `Encoder` would not have written exactly."""
    if type(value) is list:
        return [decode(item) for item in value]
    if type(value) is not dict:
        return value
    if not _looks_tagged(value):
        return {key: decode(item) for key, item in value.items()}
    [(name, payload)] = value.items()
    if name == UNSAVED:
        raise ValueError(f"only the text of {payload} was saved")
    tag = _BY_NAME.get(name)
    if tag is None:
        raise ValueError(f"{name} is not a known tag")
    if type(payload) is not tag.payload:
        raise ValueError(f"{name} must hold a {'list' if tag.payload is list else 'string'}")
    payload = decode(payload)
    try:
        return tag.unpack(payload)
    except Exception as error:
        raise ValueError(f"{name} is not valid: {error}") from None


def _looks_tagged(mapping: dict[str, Any]) -> bool:
    return len(mapping) == 1 and next(iter(mapping)).startswith("$")


def _is_plain(mapping: dict[Any, Any]) -> bool:
    keys_fit = all(type(key) is str and not _SPLIT_PAIR.search(key) for key in mapping)
    return keys_fit and not _looks_tagged(mapping)


def _type_name(value: object) -> str:
    kind = type(value)
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
