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

    def compose(self) -> ComposeResult:
        keys = list(super().compose())
        shown = {one.binding.action: one.binding for one in self.screen.active_bindings.values()}
        widths = [len(f"{b.key_display} {b.description}  ") for b in shown.values() if b.show]
        while len(keys) > 2 and sum(widths) > self.screen.size.width:
            del keys[-3], widths[-3]
        return keys

    def on_resize(self) -> None:
        self.refresh_bindings()
