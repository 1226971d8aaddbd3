"""Values to JSON's data and back. One that JSON would change is written as `{"$tag": payload}`."""

import json
import math
import re
from collections.abc import Iterable
from itertools import zip_longest
from json.encoder import encode_basestring_ascii
from operator import itemgetter
from typing import Any

from glasspool.durable.codec import objects
from glasspool.durable.codec.classes import Classes
from glasspool.durable.codec.tags import BY_NAME, Inexact, tag_of, type_name
from glasspool.model.text import describe, redact

MAX_DEPTH = 50
MAX_REPR = 10_000
OBJECT, UNSAVED = "$object", "$unsaved"

_MAX_PLAIN_BITS = 2000  # Python may refuse to read a number of over 640 decimal digits
_SPLIT_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")  # JSON would join the two

#: The output is ASCII, which is harmless in a terminal.
dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Encoder:
    """Encodes the values of one job. `problem` names the first that cannot come back.

    Without `classes` it only tells values apart: any class will do, and a dict has no order.
    `fields_only` then leaves out the attributes that an object has beside its fields.
    """

    def __init__(self, classes: Classes | None, fields_only: bool = False) -> None:
        self.problem: str | None = None
        self._classes = classes
        self._fields_only = fields_only
        self._where = ""
        self._inside: list[int] = []
        self._has_objects = False
        #: The attributes that constructors are trusted to set again, beside their object's data.
        self._unwritten: list[tuple[str, dict[str, Any]]] = []

    def encode(self, where: str, value: Any) -> Any:
        self._where, self._has_objects, self._unwritten = where, False, []
        data = self._encode(value)
        if self._has_objects and self._classes is not None and self.problem is None:
            self._rehearse(data, self._classes)
        return data

    def _rehearse(self, data: Any, classes: Classes) -> None:
        """Rebuild the value and compare it with the original, as a constructor may do anything."""
        original, self._unwritten = self._unwritten, []
        try:
            if dumps(self._encode(decode(data, classes))) != dumps(data):
                raise ValueError("its class changes the fields that it is built from")
            # The sort undoes the order of a set, which may differ in its copy.
            both = (sorted(each, key=itemgetter(0)) for each in (original, self._unwritten))
            for (_, was), (_, now) in zip_longest(*both, fillvalue=("", dict[str, Any]())):
                for name in was | now:
                    if not objects.same(was.get(name, ...), now.get(name, ...)):
                        raise ValueError(f"its attribute {name!r} is not a field of its class")
        except Exception as error:  # An attribute's `==` is the user's code too.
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
        """Encode a copy of a container, since a job that timed out may still be changing it."""
        kind = type(value)
        if kind is list:
            return [self._encode(item) for item in value.copy()]
        if kind is dict and _is_plain(items := value.copy()):
            keys = sorted(items) if self._classes is None else items
            return {key: self._encode(items[key]) for key in keys}
        if (tag := tag_of(value)) is not None:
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
            raise Inexact(f"is of type {type_name(value)}{why if objects.has_parts(kind) else ''}")
        self._has_objects = True
        parts = objects.take_apart(value)
        more = {} if self._fields_only else objects.undeclared(value)
        if self._classes is None:  # An attribute such as a lock tells no two values apart.
            more = {key: item for key, item in more.items() if _has_data(item)}
        # No constructor runs for a model, so its attributes are written, like openai's request id.
        written = self._classes is None or objects.is_model(kind)
        if more and written:
            parts[1:] = [dict(*parts[1:], attributes=more)]
        data = {OBJECT: [name, *map(self._encode, parts)]}
        if more and not written:
            self._unwritten.append((dumps(data), more))
        return data

    def _unsaved(self, value: Any, why: str) -> dict[str, str]:
        """Note why a value cannot be saved, and keep its `repr` for a person to read."""
        if self.problem is None:
            subject = f"a value in {self._where}" if self._inside else self._where
            self.problem = f"{subject} {why}"
        try:
            return {UNSAVED: redact(repr(value), MAX_REPR)}
        except Exception:
            return {UNSAVED: f"<{type_name(value)}>"}


def _has_data(value: Any) -> bool:
    (encoder := Encoder(None, fields_only=True)).encode("", value)
    return encoder.problem is None


def scalars(values: Iterable[Any]) -> str | None:
    """Write plain numbers and text as the inside of a JSON list, or return None for others."""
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
    """Rebuild a value. Raises `ValueError` for data that `Encoder` would not have written."""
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
