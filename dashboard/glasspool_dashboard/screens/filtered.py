"""A screen whose rows `/` filters."""

import asyncio
from typing import ClassVar

from textual.screen import Screen
from textual.widgets import Input

from glasspool_dashboard.widgets import Keys, key

_WIDTHS = [(0, "-narrow"), (100, "-medium"), (150, "-wide")]
_HEIGHTS = [(0, "-short"), (32, "-middling"), (44, "-tall")]


def _size_class(breakpoints: list[tuple[int, str]], cells: int) -> str:
    return [name for least, name in breakpoints if cells >= least][-1]


class FilteredScreen(Screen[None]):
    AUTO_FOCUS = ""
    HORIZONTAL_BREAKPOINTS = _WIDTHS
    VERTICAL_BREAKPOINTS = _HEIGHTS
    BINDINGS: ClassVar[Keys] = [key("slash", "filter", "/ filter")]

    def __init__(self) -> None:
        # Textual sets these classes only after it has drawn the screen once without them.
        width, height = self.app.size
        super().__init__(classes=f"{_size_class(_WIDTHS, width)} {_size_class(_HEIGHTS, height)}")
        self.poked = asyncio.Event()  # asks for the next reading now
        self._box: Input | None = None

    def apply_filter(self, needle: str) -> None:
        raise NotImplementedError

    def focus_content(self) -> None:
        raise NotImplementedError

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Leave every key but Esc to the filter while it is being typed."""
        return action == "back" or not isinstance(self.focused, Input)

    async def action_filter(self) -> None:
        if self._box is None:
            self._box = Input(placeholder="filter: Enter keeps it, Esc clears it", compact=True)
            await self.mount(self._box, before=-1)
        self._box.display = True
        self.set_focus(self._box)

    def on_input_changed(self, event: Input.Changed) -> None:
        self.apply_filter(event.value)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        event.input.display = bool(event.value)
        self.focus_content()

    def clear_filter(self) -> bool:
        """Remove the filter. Returns False if there was none."""
        if self._box is None or not self._box.display:
            return False
        with self._box.prevent(Input.Changed):
            self._box.value, self._box.display = "", False
        self.apply_filter("")
        self.focus_content()
        return True
