"""The one-line bars around a screen."""

from rich.text import Text
from textual.app import ComposeResult
from textual.widget import Widget
from textual.widgets import Footer


class Bar(Widget):
    """Text at the left, and at the right if there is room for it."""

    left, right = Text(), Text()

    def show(self, left: Text, right: Text | None = None) -> None:
        self.left, self.right = left, right or Text()
        self.refresh()

    def render(self) -> Text:
        line, room = Text.assemble(self.left), self.size.width
        gap = room - line.cell_len - self.right.cell_len
        if gap > 1:
            line.append(" " * gap).append_text(self.right)
        line.truncate(room, overflow="ellipsis")
        return line


class KeyBar(Footer):
    """A footer whose last two keys, help and quit, always show. The last of the rest give way."""

    _drawn: object = None

    def _hints(self) -> list[str]:
        shown = {one.binding.action: one.binding for one in self.screen.active_bindings.values()}
        return [f"{one.key_display} {one.description}  " for one in shown.values() if one.show]

    def compose(self) -> ComposeResult:
        keys, hints = list(super().compose()), self._hints()
        while len(keys) > 2 and len("".join(hints)) > self.screen.size.width:
            del keys[-3], hints[-3]
        return keys

    async def recompose(self) -> None:
        """Redraw only if the keys have changed. Textual asks at each move of the focus."""
        if self.is_attached and self._drawn != (wanted := (self._hints(), self.screen.size.width)):
            self._drawn = wanted
            await super().recompose()

    def on_resize(self) -> None:
        self.refresh_bindings()
