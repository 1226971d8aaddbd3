"""Copies of an error that have its type, message and plain attributes, and nothing heavy.

An exception holds its frames and their locals, and often a response with an open socket. A copy
is made without calling the class's `__init__`, whose signature is anyone's guess.
"""

import copy
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from itertools import islice
from types import (
    BuiltinFunctionType,
    FrameType,
    FunctionType,
    MemberDescriptorType,
    NoneType,
    TracebackType,
)
from typing import Any

from glasspool.model.text import clean_block, clip, mask, message_of

_MAX_TEXT = 2000
_MAX_ITEMS = 50  # of one container
_MAX_VALUES = 200  # errors, containers and their items in one copy
_SCALARS = frozenset({NoneType, bool, int, float, complex})
_SMALL_VALUE_MODULES = frozenset({"datetime", "decimal", "pathlib", "pathlib._local", "uuid"})


def light_copy(error: BaseException) -> BaseException:
    """Make a copy to keep, which has no traceback. This never raises."""
    return _Copier(for_log=False).error(error)


def loggable_copy(error: BaseException) -> BaseException:
    """Make a copy for a log's formatter, with its text masked and no locals in its frames."""
    return _Copier(for_log=True).error(error)


class _Copier:
    def __init__(self, for_log: bool) -> None:
        self._for_log = for_log
        self._left = _MAX_VALUES
        self._copies: dict[int, BaseException | None] = {}  # None while it is being made

    def error(self, error: BaseException) -> BaseException:
        self._copies[id(error)] = None
        kind: Any = type(error)
        message = self._text(message_of(error))
        try:
            made = self._faithful(error, message)
        except BaseException:  # The class cannot be copied, so only its name is kept.
            made = _stand_in(kind, Exception)(message)
            vars(made)["_message"] = message
        try:
            for link in "__cause__", "__context__":
                if (linked := getattr(error, link)) is not None or getattr(made, link) is not None:
                    BaseException.__setattr__(made, link, self._value(linked))
            if (hidden := error.__suppress_context__) is not made.__suppress_context__:
                BaseException.__setattr__(made, "__suppress_context__", hidden)
            if self._for_log:
                BaseException.with_traceback(made, _without_locals(error.__traceback__))
        except BaseException:  # The class may override any of those attributes.
            pass
        self._copies[id(error)] = made
        return made

    def _faithful(self, error: BaseException, message: str) -> BaseException:
        kind: Any = type(error)
        new, slots = _layout(kind)
        members: tuple[Any, ...] = ()
        if isinstance(error, BaseExceptionGroup):
            kept = [self.error(each) for each in error.exceptions[: max(1, self._left // 4)]]
            members = (self._text(error.message), kept)
        try:
            # A finalizer would miss the attributes that are dropped.
            made = new(_stand_in(kind, kind) if hasattr(kind, "__del__") else kind, *members)
        except TypeError:  # An extension's class, such as pydantic's, knows how to copy itself.
            made = copy.copy(error)
            if made is error or not self._reads(made, message):
                raise
            return made
        state = {name: self._value(value) for name, value in vars(error).copy().items()}
        args = members or tuple(map(self._value, error.args[:_MAX_ITEMS]))
        fields = slots and [(slot, self._value(value)) for slot, value in _filled(slots, error)]
        _fill(made, args, state, fields)
        if type(made) is kind and self._reads(made, message):
            return made
        # The message came from something that was dropped.
        if type(made) is kind and self._reads(_fill(made, (message,), {}, []), message):
            return made
        state["_message"] = message
        return _fill(new(_stand_in(kind, kind), *members), args, state, fields)

    def _reads(self, made: BaseException, message: str) -> bool:
        """Whether a copy has this message. A log's must match whole, as a cut may hide a secret."""
        text = message_of(made)
        return text == message or (not self._for_log and clip(text) == clip(message))

    def _text(self, text: str) -> str:
        return clean_block(mask(text), _MAX_TEXT) if self._for_log else clip(text, _MAX_TEXT)

    def _value(self, value: Any) -> Any:
        """Copy a plain value, cut short if it is long, and return None for anything else."""
        kind = type(value)
        if kind in _SCALARS or issubclass(kind, (Enum, type)):
            return value
        if issubclass(kind, str):
            return self._text(str.__str__(value))
        if kind is bytes:
            return None if self._for_log else value[:_MAX_TEXT]
        if kind.__module__ in _SMALL_VALUE_MODULES:
            return value
        if id(value) in self._copies:
            return self._copies[id(value)]
        if self._left <= 0:
            return None
        if issubclass(kind, BaseException):
            self._left -= 4
            return self.error(value)
        if kind not in (tuple, list, dict):
            return None
        self._left -= 1 + min(len(value), _MAX_ITEMS)
        if kind is dict:
            pairs = list(islice(value.items(), _MAX_ITEMS))
            return {self._value(key): self._value(item) for key, item in pairs}
        return kind(map(self._value, value[:_MAX_ITEMS]))


def _filled(slots: list[Any], error: BaseException) -> Iterator[tuple[Any, Any]]:
    for slot in slots:
        with suppress(AttributeError):
            if (value := slot.__get__(error)) is not None:  # An empty slot of OSError reads None.
                yield slot, value


def _fill(
    made: BaseException, args: tuple[Any, ...], state: dict[str, Any], fields: list[tuple[Any, Any]]
) -> BaseException:
    BaseException.__setattr__(made, "args", args)  # The class may be a frozen dataclass.
    vars(made).update(state)
    for slot, value in fields:
        slot.__set__(made, value)
    return made


@lru_cache(maxsize=256)
def _layout(kind: type) -> tuple[Callable[..., BaseException], list[Any]]:
    """Find a class's built-in constructor, and its attributes that are not in `__dict__`."""
    spaces = [vars(base) for base in kind.__mro__ if base not in (BaseException, object)]
    slots = [
        slot
        for space in spaces
        for slot in space.values()
        if type(slot) is MemberDescriptorType and slot.__objclass__ is not BaseExceptionGroup
    ]
    base: Any = kind
    while not isinstance(vars(base).get("__new__"), BuiltinFunctionType):
        base = base.__base__
    return base.__new__, slots


@lru_cache(maxsize=256)
def _stand_in(kind: type, base: type[BaseException]) -> type[BaseException]:
    """Make a subclass of `base` that goes by the name of `kind` and remembers its message."""
    space = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__str__": lambda self: self._message,
        "__repr__": lambda self: f"{kind.__name__}({self._message!r})",
        "__del__": lambda self: None,
    }
    return type(kind.__name__, (base,), space)


def _without_locals(head: TracebackType | None) -> TracebackType | None:
    blank = None
    for frame, line in reversed(list(islice(traceback.walk_tb(head), 1200))):
        code, module = frame.f_code, frame.f_globals.get("__name__")
        stand_in = _blank_frame(module, code.co_filename, code.co_name, line or 0)
        blank = TracebackType(blank, stand_in, -1, line or 0)
    return blank


def _nothing() -> Iterator[None]:
    yield


@lru_cache(maxsize=1024)
def _blank_frame(module: str | None, file: str, function: str, line: int) -> FrameType:
    """Make a frame with a place but no locals or caller, from a generator that never starts."""
    code = _nothing.__code__.replace(co_filename=file, co_name=function, co_firstlineno=line)
    frame: FrameType = FunctionType(code, {"__name__": module})().gi_frame
    return frame
