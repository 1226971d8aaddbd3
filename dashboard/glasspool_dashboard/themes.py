"""The dark and the light theme."""

from rich.terminal_theme import TerminalTheme
from textual.color import Color
from textual.theme import Theme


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
