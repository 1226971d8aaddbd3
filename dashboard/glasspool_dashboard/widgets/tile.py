"""One count, large when there is room, with a line that qualifies it."""

from rich.console import Group, RenderableType
from rich.text import Text
from textual.renderables.digits import Digits
from textual.widget import Widget

from glasspool.observe.wording.words import short
from glasspool_dashboard.palette import MUTED


class Tile(Widget):
    def __init__(self, title: str, colour: str, classes: str = "") -> None:
        super().__init__(classes=f"panel {classes}")
        self.border_title = title
        self.value = 0
        self._colour = colour
        self._notes: list[str] = []

    def show(self, value: int, *notes: str) -> None:
        """Show `value`, with as many of the `notes` as fit."""
        self.value, self._notes = value, list(filter(None, notes))
        self.refresh()

    def render(self) -> RenderableType:
        width, colour = self.size.width, self._colour if self.value else MUTED
        fitting: list[str] = []
        for one in self._notes:
            fitting += [one] * (len(" · ".join([*fitting, one])) <= width)
        note = Text(
            " · ".join(fitting or self._notes[:1]), MUTED, no_wrap=True, overflow="ellipsis"
        )
        exact, large = f"{self.value:,}", self.size.height >= 4
        fits = (Digits.get_width(exact) if large else len(exact)) <= width
        number = exact if fits else short(self.value)
        return Group(
            Digits(number, f"bold {colour}") if large else Text(number, f"bold {colour}"), note
        )
