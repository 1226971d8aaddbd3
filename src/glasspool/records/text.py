"""Turning users' objects into bounded text, and text into something safe to show."""

import re
import traceback
from types import TracebackType

MAX_LINE = 500
MAX_TRACEBACK = 16_000

_MAX_STACKS = 256
_stacks: dict[tuple[object, ...], str] = {}

# C0 and C1 controls but the newline, bidi controls, line separators and lone surrogates.
_UNSAFE = re.compile(
    "[\x00-\x09\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def clip(text: str, limit: int = MAX_LINE) -> str:
    """Cut the middle out of text longer than `limit`: both ends of an error matter."""
    if len(text) <= limit:
        return text
    head = limit // 2
    return f"{text[:head]}…{text[head + 1 - limit :]}"


def clean_block(text: str, limit: int = MAX_TRACEBACK) -> str:
    """Bounded text whose control characters, but for newlines, are spelled out as escapes."""
    if len(text) <= limit and text.replace("\n", "").isprintable():
        return text
    return clip(_UNSAFE.sub(lambda found: ascii(found[0])[1:-1], clip(text, limit)), limit)


def clean(text: str, limit: int = MAX_LINE) -> str:
    """One bounded line that is harmless in a terminal, a log or a metric label."""
    if len(text) <= limit and text.isprintable():
        return text
    return clean_block(clip(text, limit).replace("\n", "\\n"), limit)


def describe(error: BaseException) -> str:
    """`ValueError: the message`, on one line."""
    try:
        message = str(error)
    except BaseException:
        message = "<its str() failed>"
    name = type(error).__name__
    return clean(f"{name}: {message}" if message else name)


def format_traceback(error: BaseException) -> str:
    """The traceback with its source lines and without locals."""
    try:
        return clean_block(_format(error))
    except BaseException:  # formatting reads attributes that the error's class may have overridden
        return describe(error) + "\n"


def _format(error: BaseException) -> str:
    """Jobs tend to fail in the same few places, and formatting a stack costs fifty jobs."""
    parts: list[str] = []
    link: BaseException | None = error
    while link is not None:
        special = isinstance(link, (BaseExceptionGroup, SyntaxError)) or hasattr(link, "__notes__")
        if special or len(parts) > 30:
            return "".join(traceback.format_exception(error))
        kind, message = type(link), str(link)
        module = "" if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}."
        parts.append(f"{module}{kind.__qualname__}{': ' if message else ''}{message}\n")
        parts.append(_stack(link.__traceback__))
        if link.__cause__ is not None:
            link = link.__cause__
            parts.append(
                "\nThe above exception was the direct cause of the following exception:\n\n"
            )
        elif link.__context__ is not None and not link.__suppress_context__:
            link = link.__context__
            parts.append(
                "\nDuring handling of the above exception, another exception occurred:\n\n"
            )
        else:
            link = None
    return "".join(reversed(parts))


def _stack(first: TracebackType | None) -> str:
    if first is None:
        return ""
    place: list[object] = []
    entry: TracebackType | None = first
    while entry is not None:
        code = entry.tb_frame.f_code
        place += (code.co_filename, code.co_name, entry.tb_lineno, entry.tb_lasti)
        entry = entry.tb_next
    key = tuple(place)
    if (text := _stacks.get(key)) is None:
        if len(_stacks) >= _MAX_STACKS:
            _stacks.clear()
        lines = traceback.format_tb(first)
        text = _stacks[key] = "".join(["Traceback (most recent call last):\n", *lines])
    return text
