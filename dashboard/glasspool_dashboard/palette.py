"""How text is styled: by ANSI colour names, which each theme maps to its own shades.

Everything shown is built as `rich.text.Text` from plain strings, so no text is ever markup.
"""

from rich.text import Text

from glasspool.attach.wire import process_of

MUTED = "bright_black"
GOOD, WARN, BAD, ACCENT, CALM, OTHER = "green", "yellow", "red", "cyan", "blue", "magenta"
RULE = "black"  # the colour of borders, in both themes

_STATES = {
    "running": ("●", GOOD),
    "paused": ("‖", WARN),
    "draining": ("▼", ACCENT),
    "stuck": ("▲", BAD),
    "not answering": ("?", WARN),
    "connecting": ("?", MUTED),
    "no process": ("■", WARN),
    "ended": ("■", MUTED),
    "history": ("◀", OTHER),
    "record": ("◀", OTHER),
}


def state(name: str, badge: bool = False) -> Text:
    """Show a state by a shape as well as a colour."""
    shape, colour = _STATES.get(name, ("■", BAD))
    if badge:
        return Text.assemble((f" {shape} {name.upper()} ", f"bold reverse {colour}"))
    return Text(f"{shape} {name}", colour)


def count(value: int, colour: str = "") -> Text:
    """Show a count in `colour`, or muted if it is zero."""
    return Text(f"{value:,}", colour if value else MUTED)


def job_id(id: int | str | None) -> Text:
    """Show a job's id, or the end of a long one. The detail and the questions have it whole."""
    text = "" if id is None else str(id)
    return Text(text if len(text) <= 18 else f"…{text[-7:]}", MUTED)


def pid(origin: str, many: bool) -> Text:
    """Name the process that a row is of, if there are `many`."""
    return Text(process_of(origin) if many else "", MUTED)
