"""Values to JSON's data and back. One that JSON would change is written as `{"$tag": payload}`."""

import json
import math
import re
from collections.abc import Iterable
from json.encoder import encode_basestring_ascii
from typing import Any

from glasspool.durable.codec import objects
from glasspool.durable.codec.classes import Classes
from glasspool.durable.codec.tags import BY_NAME, TAGS, Inexact, type_name
from glasspool.model.text import describe, redact

MAX_DEPTH = 50
MAX_REPR = 10_000
OBJECT, UNSAVED = "$object", "$unsaved"

_MAX_PLAIN_BITS = 2000  # Python may refuse to read a number of over 640 decimal digits
_SPLIT_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")  # JSON would join the two

#: It writes ASCII, which is harmless in a terminal.
dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Encoder:
    """Encodes the values of one job. `problem` names the first that cannot come back.

    Without `classes` it only tells values apart: any class will do, and a dict has no order.
    """

    def __init__(self, classes: Classes | None) -> None:
        self.problem: str | None = None
        self._classes = classes
        self._where = ""
        self._inside: list[int] = []
        self._has_objects = False

    def encode(self, where: str, value: Any) -> Any:
        self._where, self._has_objects = where, False
        data = self._encode(value)
        if self._has_objects and self._classes is not None and self.problem is None:
            self._rehearse(data, self._classes)
        return data

    def _rehearse(self, data: Any, classes: Classes) -> None:
        """A constructor is the user's code, so only trying it shows what will come back."""
        try:
            if dumps(self._encode(decode(data, classes))) != dumps(data):
                raise ValueError("its class changes the fields that it is built from")
        except ValueError as error:
            self.problem = f"{self._where} would not come back the same, since {error}"

    def _encode(self, value: Any) -> Any:
        kind = type(value)
        if (
            (kind is str and (value.isascii() or not _SPLIT_PAIR.search(value)))
            or (kind is int and value.bit_length() <= _MAX_PLAIN_BITS)
            or value is None
            or kind is bool
            or (kind is float and math.isfinite(value))
        ):
            return value
        if kind is str:
            return self._unsaved(value, "is text with a split surrogate pair")
        if id(value) in self._inside:
            return self._unsaved(value, "contains itself")
        if len(self._inside) >= MAX_DEPTH:
            return self._unsaved(value, f"is nested over {MAX_DEPTH} deep")
        self._inside.append(id(value))
        try:
            return self._compound(value)
        except Inexact as error:
            why = str(error)
        except Exception as error:  # Reading a field may run the user's code.
            why = f"raised {describe(error)} when it was read"
        finally:
            self._inside.pop()
        return self._unsaved(value, why)

    def _compound(self, value: Any) -> Any:
        """Works on copies, since a job that timed out may still be changing its arguments."""
        kind = type(value)
        if kind is list:
            return [self._encode(item) for item in value.copy()]
        if kind is dict and _is_plain(items := value.copy()):
            keys = sorted(items) if self._classes is None else items
            return {key: self._encode(items[key]) for key in keys}
        if (tag := TAGS.get(kind)) is not None:
            payload = self._encode(tag.pack(value))
            # A set's order differs from one process to the next.
            if kind in (set, frozenset) or (kind is dict and self._classes is None):
                payload = sorted(payload, key=dumps)
            return {tag.name: payload}
        if (plain := objects.by_value(value)) is not value:
            return self._encode(plain)
        return self._object(value)

    def _object(self, value: Any) -> Any:
        kind = type(value)
        name = kind.__name__ if self._classes is None else self._classes.name(kind)
        if name is None:
            why = ", which the function's annotations do not name at run time"
            raise Inexact(f"is of type {type_name(value)}{why * objects.has_parts(kind)}")
        self._has_objects = True
        return {OBJECT: [name, *map(self._encode, objects.take_apart(value))]}

    def _unsaved(self, value: Any, why: str) -> dict[str, str]:
        """Its `repr` is kept for a person to read."""
        if self.problem is None:
            subject = f"a value in {self._where}" if self._inside else self._where
            self.problem = f"{subject} {why}"
        try:
            return {UNSAVED: redact(repr(value), MAX_REPR)}
        except Exception:
            return {UNSAVED: f"<{type_name(value)}>"}


def scalars(values: Iterable[Any]) -> str | None:
    """What `Encoder` and `dumps` would put between a list's brackets, if that is quick to tell."""
    parts = []
    for value in values:
        kind = type(value)
        if kind is str and value.isascii():
            parts.append(encode_basestring_ascii(value))
        elif (kind is int or kind is float) and -1e300 < value < 1e300:
            parts.append(repr(value))
        else:
            return None
    return ",".join(parts)


def decode(value: Any, classes: Classes) -> Any:
    """Raises `ValueError` for anything that `Encoder` would not have written exactly."""
    if type(value) is list:
        return [decode(item, classes) for item in value]
    if type(value) is not dict:
        return value
    if not _looks_tagged(value):
        return {key: decode(item, classes) for key, item in value.items()}
    [(name, payload)] = value.items()
    if name == UNSAVED:
        raise ValueError(f"only the text of {payload} was saved")
    if name == OBJECT:
        return _build(decode(payload, classes), classes)
    tag = BY_NAME.get(name)
    if tag is None:
        raise ValueError(f"{name} is not a known tag")
    if type(payload) is not tag.payload:
        raise ValueError(f"{name} must hold a {'list' if tag.payload is list else 'string'}")
    payload = decode(payload, classes)
    try:
        return tag.unpack(payload)
    except Exception as error:
        raise ValueError(f"{name} is not valid: {error}") from None


def _build(payload: Any, classes: Classes) -> Any:
    if type(payload) is not list or len(payload) < 2 or type(name := payload[0]) is not str:
        raise ValueError(f"{OBJECT} must hold a list of a class's name and its fields")
    if (kind := classes.find(name)) is None:
        raise ValueError(f"the function's annotations name no class {name!r}")
    try:
        return objects.build(kind, *payload[1:])
    except Exception as error:
        raise ValueError(f"building {name} raised {describe(error)}") from None


def _looks_tagged(mapping: dict[str, Any]) -> bool:
    return len(mapping) == 1 and next(iter(mapping)).startswith("$")


def _is_plain(mapping: dict[Any, Any]) -> bool:
    for key in mapping:
        if type(key) is not str or (not key.isascii() and _SPLIT_PAIR.search(key)):
            return False
    return not _looks_tagged(mapping)
