"""Telling one function from another across processes, when their tasks share a name."""

import inspect
import sys
from contextlib import suppress
from enum import Enum
from functools import partial
from pathlib import Path, PurePath
from typing import Any

from glasspool.durable.codec.calls import fingerprint
from glasspool.model.text import clean

_MAX_ITEMS = 32
_TEXT = (str, bytes, PurePath, Enum)


def function_id(function: Any) -> str:
    """Name a function as `shop.mail:send`, with a digest of its bound settings after a `#`.

    Editing a function's body leaves this alone, since people fix a function and then replay.
    """
    try:
        return _identify(function)
    except Exception:  # A proxy may answer any attribute with anything, or raise.
        return _identify(type(function))


def _identify(function: Any) -> str:
    bound: list[Any] = []
    while True:
        if isinstance(function, partial):
            # A flag on an object is often its state, but one in a partial cannot change.
            bound += map(_flag_as_text, function.args)
            bound += [(name, _flag_as_text(v)) for name, v in sorted(function.keywords.items())]
            function = function.func
        elif inspect.ismethod(function):
            bound.append(function.__self__)
            function = function.__func__
        elif (inner := inspect.unwrap(function)) is not function:
            function = inner
        else:
            break
    if not hasattr(function, "__qualname__"):  # a callable object
        bound.append(function)
        function = type(function)
    if inspect.isfunction(function) and "<" in function.__qualname__:
        bound += _captured(function)
    settings = [each for each in map(_settings, bound) if each]
    digest = f"#{fingerprint(settings).hex()[:12]}" if settings else ""
    return clean(":".join([_module(function), function.__qualname__])) + digest


def _flag_as_text(value: Any) -> Any:
    return str(value) if isinstance(value, bool) else value


def _captured(function: Any) -> list[Any]:
    """List what tells one closure from the next, without its numbers, which may be counters."""
    values = list(function.__defaults__ or ())
    values += [each for each in closure_of(function).values() if not isinstance(each, int | float)]
    if function.__name__ == "<lambda>":
        values += [function.__code__.co_names, function.__code__.co_consts]
    return values


def closure_of(function: Any) -> dict[str, Any]:
    """Return the variables that a function has captured. A built-in one has none."""
    values = {}
    for index, cell in enumerate(getattr(function, "__closure__", None) or ()):
        with suppress(ValueError):  # The cell is empty.
            values[function.__code__.co_freevars[index]] = cell.cell_contents
    return values


def _settings(value: Any, depth: int = 3) -> list[Any]:
    """List the parts of a value that look like configuration, and not like changing state."""
    if isinstance(value, (*_TEXT, int, float)):
        return [] if isinstance(value, bool) else [ascii(value)]
    if not depth:
        return []
    if isinstance(value, type) or inspect.isroutine(value):
        return [getattr(value, "__qualname__", "")]
    parts: list[Any] = []
    if isinstance(value, tuple):
        parts += value[:_MAX_ITEMS]
    elif isinstance(value, dict):
        if len(value) <= _MAX_ITEMS:
            parts += [item for item in value.copy().items() if isinstance(item[1], _TEXT)]
    elif code := getattr(type(value).__init__, "__code__", None):
        # An object is known by the attributes that keep its constructor's arguments.
        for name in code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]:
            with suppress(Exception):
                parts.append(getattr(value, name if hasattr(value, name) else f"_{name}"))
    return [found for part in parts if (found := _settings(part, depth - 1))]


def _module(function: Any) -> str:
    """Name a function's module, and a script by the name that it would be imported under."""
    name = getattr(function, "__module__", None) or ""
    file = getattr(sys.modules.get(name), "__file__", None)
    if name not in ("__main__", "__mp_main__") or file is None:
        return name
    path = Path(file)
    name = path.stem
    for folder in path.parents:
        if not (folder / "__init__.py").exists():
            break
        name = f"{folder.name}.{name}"
    return name
