"""Turning users' objects into bounded text, and text into something safe to show."""

import os
import re
import traceback
from opcode import opmap
from types import CodeType, TracebackType
from typing import NamedTuple

MAX_LINE = 500
MAX_TRACEBACK = 16_000

# C0 and C1 controls but the newline, bidi controls, line separators and lone surrogates.
_UNSAFE = re.compile(
    "[\x00-\x09\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)

# In each pattern the first group stays and the rest is the secret. The scans that start at
# different places do not overlap, or are bounded, so the time is linear in the text's length.
# `re` compiles each on first use, which a program with no errors and no labels never reaches.
_URL_PASSWORD = r"""(?x) (
        ://[^\s:/?\#"\[]*+:             # scheme://user:
      | ://(?=[\w-]{20,}+@)             # a token in the user's place
      | (?:port|base\ 10):\ '           # urllib takes the password for a port
    ) (?: [^\s/?\#"]+ | (?!\d)[^\s@"]{1,128}+ ) (?=@)"""
_BARE_PASSWORD = r"""(?<![^\s"'])([^\s"':/]*+(?<!mailto):)[^\s"'/]+(?=@(?!sha256:)\S)"""
_QUERY_SECRET = r"""(?xi)
    ([?&;][\w.%\[-]*?(?:key|token|sig|signature|pass|password|passwd|pwd|secret|auth|credential)
    \]?=) (?!\{) [^\s&\#"'<>]+"""
_TOKEN = r"""(?x) \b(
        (?i:bearer\ (?!(?:tokens?|realm|error|auth|authentication|scheme)\b))
      | (?:Basic|Token)\ (?=[\w+/]{12})(?![A-Za-z][a-z]*+\b)    # not a plain word
      | eyJ(?=[\w-]{10}) | (?:sk-|[sr]k_live_|gh[opsu]_|xox[abp]-)(?=[\w-]{20})  # by their looks
    ) [\w.~+/=-]+"""

_PASSWORD = r"(?:pass(?:word|wd|phrase)|pwd)"
_NAME = rf"(?:{_PASSWORD}|secret|token|(?:api|secret|access|account|private)[_-]?key|credentials?)"
_HEADER = r"(?:authorization|cookie)"
# A value may be quoted, and inside a `repr` its quotes may have backslashes before them.
_QUOTED_SECRET = rf"""(?xi) ((?:
        (?:{_NAME}|{_HEADER}) \\?["']?\]? \ ?[=:]\ ?            # password='…', "token": "…"
      | (?:-{_NAME}|{_HEADER}|["']{_PASSWORD}) ["'],\           # '--token', '…'
      | {_PASSWORD}\                                            # SQL's PASSWORD '…'
    ) b?(\\?["'])) (?: (?!\2) (?:\\.|.) | \2\2(?![\s,)}}\]]) )++"""
_UNQUOTED_SECRET = rf"""(?xi) (
        {_HEADER}[=:]\ ?(?!b?\\?["']) (?P<header>)
      | (?: (?<![?&]){_NAME}= | {_PASSWORD}\ =\  | --{_NAME}\  | (?:{_PASSWORD}|[_-]{_NAME}):\  )
        (?!b?\\?["']|=|\*\*\*|None\b)
    ) (?(header) [^\n"']+ | (?: \{{[^}}\n]{{0,128}}\}} | (?:["',;)\]}}]*+[^\s"',;)\]}}])++ ) )"""

_NAMES = ("pass", "pwd", "secret", "token", "key", "credential", "authorization", "cookie")
#: A pattern is tried only on a text that holds one of the words before it.
_SECRETS = (
    (("@",), _URL_PASSWORD),
    (("@",), _BARE_PASSWORD),
    (("?", "&", ";"), _QUERY_SECRET),
    (("bearer ", "basic ", "token ", "eyj", "sk-", "k_live_", "xox"), _TOKEN),
    (("gho_", "ghp_", "ghs_", "ghu_"), _TOKEN),
    (_NAMES, _QUOTED_SECRET),
    (_NAMES, _UNQUOTED_SECRET),
)
_WORDS = sorted({word for words, _ in _SECRETS for word in words})
_MAY_HOLD_A_SECRET = re.compile("|".join(map(re.escape, _WORDS)))


def mask(text: str) -> str:
    """Replace passwords, tokens and other values that are named like secrets with `***`."""
    lowered = text.lower()
    if _MAY_HOLD_A_SECRET.search(lowered):
        for words, pattern in _SECRETS:
            if any(word in lowered for word in words):
                text = re.sub(pattern, r"\1***", text)
    return text


def clip(text: str, limit: int = MAX_LINE) -> str:
    """Cut the middle out of text longer than `limit`: both ends of an error matter."""
    if len(text) <= limit:
        return text
    head = limit // 2
    return f"{text[:head]}…{text[head + 1 - limit :]}"


def clean_block(text: str, limit: int = MAX_TRACEBACK) -> str:
    """Bound text, and spell out its control characters but for newlines as escapes."""
    if len(text) <= limit and text.replace("\n", "").isprintable():
        return text
    return clip(_UNSAFE.sub(lambda found: ascii(found[0])[1:-1], clip(text, limit)), limit)


def clean(text: str, limit: int = MAX_LINE) -> str:
    """Make one bounded line that is harmless in a terminal, a log or a metric label."""
    if len(text) <= limit and text.isprintable():
        return text
    return clean_block(clip(text, limit).replace("\n", "\\n"), limit)


def redact(text: str, limit: int = MAX_LINE) -> str:
    """Make one clean line with no secrets of a label, key or message. Names only need `clean`."""
    return clean(mask(text), limit)


def message_of(error: BaseException) -> str:
    try:
        return str.__str__(str(error))  # A subclass of `str` could override what follows.
    except BaseException:
        return "<its str() failed>"


def describe(error: BaseException) -> str:
    """Put an error on one line, as `ValueError: the message`."""
    name, message = type(error).__name__, mask(message_of(error))
    return clean(f"{name}: {message}" if message else name)


def format_traceback(error: BaseException, own_frames: bool = True) -> str:
    """Format a traceback as Python prints it, with no locals and no secrets.

    The error keeps only the frames that are shown: see `_worth_showing`.
    """
    try:
        return clip(_format(error, own_frames), MAX_TRACEBACK)
    except BaseException:  # Formatting reads attributes that the error's class may override.
        return describe(error) + "\n"


_MAX_LINKS = 30
_MAX_NOTES = 30
_MAX_FRAMES = 1200  # Room for the default recursion limit.
_MAX_STACKS = 256
_CAUSE = "\nThe above exception was the direct cause of the following exception:\n\n"
_CONTEXT = "\nDuring handling of the above exception, another exception occurred:\n\n"
#: Python adds a hint to the message of these, such as "Did you mean".
_HINTED = (AttributeError, ImportError, NameError, SyntaxError)
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_DEMO = os.path.join(_PACKAGE, "cli", "demo")


class _Stack(NamedTuple):
    """What is known of one path to a `raise`. Formatting it costs as much as fifty jobs."""

    text: str
    shown: list[int]  # the indexes of the traceback entries that `text` shows
    hints: dict[tuple[type, str], str]
    codes: list[CodeType]  # These are kept alive because the cache's key holds their ids.


_stacks: dict[tuple[int, ...], _Stack] = {}


def _format(error: BaseException, own_frames: bool) -> str:
    parts: list[str] = []
    seen: set[int] = set()
    link: BaseException | None = error
    joint = ""
    while link is not None and id(link) not in seen and len(seen) < _MAX_LINKS:
        seen.add(id(link))
        stack = _trim(link, own_frames)
        if isinstance(link, BaseExceptionGroup):
            _trim_related(link)
            parts += joint, _block("".join(traceback.format_exception(link)))
            break
        parts += joint, _last_lines(link, stack), stack.text
        if (cause := link.__cause__) is not None:
            link, joint = cause, _CAUSE
        else:
            link, joint = None if link.__suppress_context__ else link.__context__, _CONTEXT
    return "".join(reversed(parts))


def _block(text: str) -> str:
    return clean_block(mask(text))


def _last_lines(error: BaseException, stack: _Stack) -> str:
    kind, message, notes = type(error), message_of(error), getattr(error, "__notes__", None)
    if not isinstance(error, _HINTED) and (notes is None or type(notes) is list):
        module = "" if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}."
        text = f"{module}{kind.__qualname__}{': ' if message else ''}{message}\n"
        if notes:
            text += "".join(f"{note}\n" for note in notes[-_MAX_NOTES:])
        return _block(text)
    cacheable = notes is None and len(message) <= MAX_LINE and not isinstance(error, SyntaxError)
    if not cacheable or (hinted := stack.hints.get((kind, message))) is None:
        report = traceback.TracebackException(kind, error, error.__traceback__, limit=0)
        hinted = _block("".join(report.format_exception_only()))
        if cacheable:
            stack.hints.clear()
            stack.hints[kind, message] = hinted
    return hinted


def _trim_related(group: BaseException) -> None:
    """Trim every error in or behind a group, since Python formats them all at once."""
    pending: list[BaseException | None] = [group]
    seen = set()
    while pending:
        if (error := pending.pop()) is not None and id(error) not in seen:
            seen.add(id(error))
            _trim(error, own_frames=True)
            pending += error.__cause__, error.__context__
            if isinstance(error, BaseExceptionGroup):
                pending += error.exceptions


def _trim(error: BaseException, own_frames: bool) -> _Stack:
    """Cut the error's traceback down to what is worth showing, and give its text.

    Other threads may be raising this very object. So its traceback is read once, and a shorter
    one is made from new entries: an entry that they may be walking is never changed.
    """
    entries: list[TracebackType] = []
    place: list[int] = [own_frames]
    entry = error.__traceback__
    while entry is not None and len(entries) < _MAX_FRAMES:
        entries.append(entry)
        place += id(entry.tb_frame.f_code), entry.tb_lasti
        entry = entry.tb_next
    if (stack := _stacks.get(key := tuple(place))) is None:
        shown = _worth_showing(entries, own_frames)
        lines = traceback.format_tb(_relink(entries, shown))
        text = _block("".join(["Traceback (most recent call last):\n", *lines])) if lines else ""
        if len(_stacks) >= _MAX_STACKS:
            _stacks.clear()
        stack = _stacks[key] = _Stack(text, shown, {}, [each.tb_frame.f_code for each in entries])
    shown = stack.shown
    if entry is None and shown and shown[0] + len(shown) == len(entries):
        BaseException.with_traceback(error, entries[shown[0]])
    else:
        BaseException.with_traceback(error, _relink(entries, shown))
    return stack


def _worth_showing(entries: list[TracebackType], own_frames: bool) -> list[int]:
    """Leave out glasspool's leading frames, and the earlier raises of a shared exception.

    Each raise of one object puts its frames in front of those that it has already, without end.
    Once the latest raise is among the earlier ones, only it and the error's origin are kept.
    """
    raises: list[list[int]] = [[]]
    for position, entry in enumerate(entries):
        code = entry.tb_frame.f_code
        is_own = code.co_filename.startswith(_PACKAGE) and not code.co_filename.startswith(_DEMO)
        if own_frames or raises[-1] or not is_own:
            raises[-1].append(position)
        if raises[-1] and code.co_code[entry.tb_lasti] == opmap["RAISE_VARARGS"]:
            raises.append([])
    raises = [each for each in raises if each]
    paths = [[(entries[n].tb_frame.f_code, entries[n].tb_lasti) for n in each] for each in raises]
    if paths and paths[0] in paths[1:]:
        raises = [raises[0]] if paths[-1][-1] == paths[0][-1] else [raises[0], raises[-1]]
    return [position for each in raises for position in each]


def _relink(entries: list[TracebackType], positions: list[int]) -> TracebackType | None:
    head = None
    for position in reversed(positions):
        entry = entries[position]
        head = TracebackType(head, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return head
