"""The app and its two themes. It opens the pool that was named, or the list of pools."""

import asyncio
import os
import signal
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import ClassVar

from rich.terminal_theme import TerminalTheme
from textual.app import App
from textual.color import Color
from textual.filter import LineFilter, NoColor
from textual.reactive import Reactive
from textual.screen import ModalScreen
from textual.theme import Theme

from glasspool.attach.errors import ControlError
from glasspool.attach.host import HostReader
from glasspool.attach.reader import Reader
from glasspool_dashboard.panes.processes import Open
from glasspool_dashboard.reading import GLANCE
from glasspool_dashboard.screens.dialogs import Help
from glasspool_dashboard.screens.pool import PoolScreen
from glasspool_dashboard.screens.pools import PoolsScreen, only_pool
from glasspool_dashboard.widgets import Keys, key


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


def _end_with_terminal() -> None:
    """End as SIGHUP would have, which a process outside the terminal's session is not sent.

    Textual cannot close without a terminal: its reader spins, and its writes block for good.
    """
    while os.isatty(0):
        time.sleep(0.25)
    os._exit(128 + signal.SIGHUP)


class Dashboard(App[None]):
    TITLE = "glasspool"
    CSS_PATH = "dashboard.tcss"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[Keys] = [
        key("question_mark", "help", "? help"),
        key("q", "leave", "q quit"),
        key("ctrl+c", "quit"),
        key("t", "theme"),
    ]

    # As defaults, since each assignment would parse and apply the stylesheet again.
    theme: Reactive[str] = Reactive("dark")
    ansi_theme_dark = Reactive(DARK_SHADES, init=False)
    ansi_theme_light = Reactive(LIGHT_SHADES, init=False)

    def __init__(
        self,
        reader: Reader,
        *,
        read_only: bool = False,
        light: bool = False,
        exit_at_end: bool = False,
    ) -> None:
        super().__init__()
        self._read_only = read_only
        self._exit_at_end = exit_at_end
        self._reader = reader
        self._plain = [NoColor()]
        if light:
            self.theme = "light"

    @property
    def available_themes(self) -> dict[str, Theme]:
        return {"dark": DARK, "light": LIGHT}

    def get_line_filters(self) -> Sequence[LineFilter]:
        """Drop all colour for NO_COLOR. Textual would use greys, of which red is the faintest."""
        return self._plain if self.no_color else super().get_line_filters()

    def on_mount(self) -> None:
        if not self.is_headless:
            threading.Thread(target=_end_with_terminal, daemon=True).start()
            # This is so that `kill` leaves the terminal usable.
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self.exit)
        found, pool = self._reader, None
        with suppress(ControlError):  # On an error, the list of pools opens and shows it.
            pool = only_pool(found if found.members else found.refresh(GLANCE))
        if pool:
            self.push_screen(PoolScreen(pool, self._read_only))
        else:
            self.push_screen(PoolsScreen(self._reader, waiting=True))

    def on_open(self, message: Open) -> None:
        """Open a pool. A process opens over its pool's screen, so Esc returns to the same row."""
        if isinstance(self.screen, PoolsScreen):
            self.switch_screen(PoolScreen(message.pool, self._read_only))
        elif isinstance(self.screen, PoolScreen):
            self.push_screen(PoolScreen(message.pool, self._read_only))

    def on_pool_screen_left(self) -> None:
        if not isinstance(self.screen, PoolScreen):
            return
        if isinstance(self.screen_stack[-2], PoolScreen):
            self.pop_screen()
        else:
            everything = self._reader if self._reader.live else HostReader()
            everything.target = None
            self.switch_screen(PoolsScreen(everything, waiting=False))

    def on_pool_screen_ended(self) -> None:
        if self._exit_at_end:
            self.exit()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Leave every key but Ctrl-C to a dialog that is open."""
        return action == "quit" or not isinstance(self.screen, ModalScreen)

    def action_leave(self) -> None:
        self.exit()

    def action_help(self) -> None:
        self.push_screen(Help(self._read_only))

    def action_theme(self) -> None:
        self.theme = "light" if self.theme == "dark" else "dark"
