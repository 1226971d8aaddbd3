"""The two themes. Text is styled by ANSI colour names, which each theme maps to its own shades.

Everything shown is built as `rich.text.Text` from plain strings, so no text is ever markup.
"""

from rich.terminal_theme import TerminalTheme
from rich.text import Text
from textual.color import Color
from textual.theme import Theme

from glasspool.attach.wire import process_of

MUTED = "bright_black"
GOOD, WARN, BAD, ACCENT, CALM, OTHER = "green", "yellow", "red", "cyan", "blue", "magenta"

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
    """Each state has a shape as well as a colour."""
    shape, colour = _STATES.get(name, ("■", BAD))
    if badge:
        return Text.assemble((f" {shape} {name.upper()} ", f"bold reverse {colour}"))
    return Text(f"{shape} {name}", colour)


def count(value: int, colour: str = "") -> Text:
    """A zero recedes."""
    return Text(f"{value:,}", colour if value else MUTED)


def pid(origin: str, many: bool) -> Text:
    """Which process a row is of, if there is more than one."""
    return Text(process_of(origin) if many else "", MUTED)


def _theme(name: str, surfaces: str, hues: str) -> tuple[Theme, TerminalTheme]:
    background, panel, line, cursor, muted, text = surfaces.split()
    red, green, yellow, blue, _, cyan = hues.split()
    theme = Theme(
        name,
        primary=cyan,
        secondary=blue,
        accent=cyan,
        success=green,
        warning=yellow,
        error=red,
        foreground=text,
        background=background,
        surface=background,
        panel=panel,
        dark=name == "dark",
        variables={"line": line, "cursor": cursor, "muted": muted},
    )
    ansi = [Color.parse(one).rgb for one in (line, *hues.split(), text, muted)]
    shades = TerminalTheme(Color.parse(background).rgb, ansi[7], ansi[:8], [ansi[8], *ansi[1:8]])
    return theme, shades


RULE = "black"  # the colour of borders, in both themes

DARK, DARK_SHADES = _theme(
    "dark",
    "#0e131b #182130 #2f3c50 #22344d #8593a8 #dce4ef",
    "#f4717f #5fd39a #f0be62 #6fa8f7 #bc96f5 #54cfe0",
)
LIGHT, LIGHT_SHADES = _theme(
    "light",
    "#fbfcfe #e9eef5 #c0cad8 #d5e6f8 #5b687b #1b2533",
    "#c42b3f #13804d #9a6200 #2364c7 #7a45c9 #087589",
)
