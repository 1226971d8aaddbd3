"""Estimating how much memory a value keeps alive."""

import gc
import sys
from enum import Enum
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType

#: The whole program shares these, or they lead to what it shares.
_SHARED = (type, ModuleType, FunctionType, BuiltinFunctionType, FrameType, Enum)
#: The types of these modules report their own size truly.
_TRUTHFUL = ("builtins", "datetime", "decimal", "uuid")
_MAX_OBJECTS = 100_000
_OVERHEAD = 200  # bytes, for the places in which the value is listed


def estimate_size(value: object, unknown: int) -> int:
    """Add up the bytes of the objects that a value reaches.

    An object of an extension, such as an image, may hide its memory, and counts as `unknown`.
    """
    size, pending = _OVERHEAD, [value]
    seen: set[int] = set()
    while pending and len(seen) < _MAX_OBJECTS:
        each = pending.pop()
        if id(each) in seen or issubclass(kind := type(each), _SHARED):
            continue
        seen.add(id(each))
        parts = [part for part in gc.get_referents(each) if part is not kind]
        pending += parts
        try:
            size += sys.getsizeof(each)
            if hasattr(kind, "nbytes"):  # An array may be a view of a buffer that it does not own.
                size += max(each.nbytes - sys.getsizeof(each), 0)  # type: ignore[attr-defined]
            elif not parts and kind.__module__ not in _TRUTHFUL:
                size += unknown
        except Exception:  # The object's class has an odd `__sizeof__` or `nbytes`.
            size += unknown
    return size + len(pending) * _OVERHEAD
