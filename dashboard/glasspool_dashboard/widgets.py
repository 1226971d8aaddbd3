"""What the screens are made of: keys, one-line bars, a panel of text and a table."""

import os
import re
from collections.abc import Sequence
from typing import Any, ClassVar

from rich.cells import cell_len
from rich.style import Style
from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.content import Content
from textual.geometry import Size
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget
from textual.widgets import Footer, Static

from glasspool.attach.wire import Snapshot
from glasspool.model.profile import Frame
from glasspool_dashboard.palette import ACCENT, BAD, MUTED
from glasspool_dashboard.tables import Column, Layout, Row

Keys = list[BindingType]


def key(keys: str, action: str, hint: str = "") -> Binding:
    """Bind keys to an action. A `hint` such as "+/- resize" puts them in the footer.

    Textual runs an ordinary binding once its key has bubbled up, by which time later keys have been
    routed. Over a slow link `/proxy` arrives all at once, and would pause the pool instead of
    filtering. A priority binding has run before the next key is looked at.
    """
    shown, _, does = hint.partition(" ")
    return Binding(keys, action, does, show=bool(hint), key_display=shown, priority=True)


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


_PLACE = re.compile(r'^([ |]*File ")(.*)(", line \d+)(?:, in (.*))?$')


class Detail(VerticalScroll):
    """A scrolling panel of text: a stack, a traceback or the findings."""

    def __init__(self, title: str) -> None:
        self._body = Static(markup=False)
        super().__init__(self._body, classes="panel")
        self.border_title = title
        self.text = Text()
        self._subject: object = None

    def show(self, title: str, text: Text, subject: object = None, end: bool = False) -> None:
        """Show `text`. A new `subject` scrolls to its start, or to its `end`."""
        self.border_title = Content(title)
        if text != self.text:
            self.text = text
            self._body.update(Text.assemble(text))  # the theme reaches spans, not a base style
        if subject != self._subject:
            self._subject = subject
            (self.scroll_end if end else self.scroll_home)(animate=False)


def note(text: str) -> Text:
    return Text(text, f"italic {MUTED}")


def stack_text(frames: Sequence[Frame]) -> Text:
    """Format a stack. The program's own frames are marked, and show their source."""
    lines = []
    for index, frame in enumerate(reversed(frames)):
        place = f"  {os.sep.join(frame.file.split(os.sep)[-2:])}:{frame.line}" if frame.file else ""
        name = (f"  {frame.function}", "") if frame.library else (f"▸ {frame.function}", ACCENT)
        line = Text.assemble(name, (place, MUTED))
        if frame.source and not (frame.library and index):
            line.append(f"\n      {frame.source}", MUTED if frame.library else "bold")
        lines.append(line)
    return Text("\n").join(lines)


def traceback_text(traceback: str) -> Text:
    lines = []
    for line in traceback.rstrip().split("\n"):
        if place := _PLACE.match(line):
            text = Text.assemble((line, MUTED))
            if place[4]:
                text.stylize(ACCENT, place.start(4))
        elif line.startswith("Traceback") or not line.strip(" ^~"):
            text = Text.assemble((line, MUTED))
        else:
            text = Text.assemble((line, "" if line.startswith(" ") else f"bold {BAD}"))
        lines.append(text)
    return Text("\n").join(lines)


GAP = 2
# A column with `spare` of 1 or 2 is dropped rather than cut any text below `SQUEEZED` cells. One
# with a higher `spare` is dropped rather than cut any below `ROOMY`.
SQUEEZED, ROOMY = 14, 36


class Table(Widget, can_focus=True):
    """Live rows. It fits any width, and keeps its cursor on a row as rows come and go."""

    COMPONENT_CLASSES: ClassVar[set[str]] = {"table--cursor"}
    BINDINGS: ClassVar[Keys] = [
        *(key("up,k", "move(-1)"), key("pageup", "move(-10)"), key("home,g", "move(-9999)")),
        *(key("down,j", "move(1)"), key("pagedown", "move(10)"), key("end,G", "move(9999)")),
    ]

    no_match = "Nothing matches the filter."

    class Moved(Message):
        pass

    def __init__(
        self, title: str, columns: Sequence[Column], empty: str = "", *, cursor: bool = True
    ) -> None:
        super().__init__(classes="panel")
        self.border_title = title
        self.can_focus = cursor
        self.empty = empty
        self.rows: list[Row] = []
        self._columns = columns
        self._every: Sequence[Row] = ()
        self.needle = ""
        self._unknown = "Reading…"  # until rows are shown, `empty` would be a guess
        self._index = self._top = 0
        self._pinned = False  # until the user moves it, the cursor stays on the first row
        self._wanted = [0] * len(columns)  # they only grow, so that no column jumps
        self._widths: dict[int, int] = {}

    @property
    def selected(self) -> Any:
        return self.rows[self._index].item if self.rows else None

    def show(self, rows: Sequence[Row]) -> None:
        before = self.rows
        chosen = before[self._index].key if before else None
        self._every, self._unknown = rows, ""
        self.rows = [row for row in rows if not self.needle or self._matches(row)]
        if self._pinned:
            found = (index for index, row in enumerate(self.rows) if row.key == chosen)
            moved = next(found, self._index) - self._index
            self._index, self._top = self._index + moved, self._top + moved * bool(self._top)
        for index, cells in enumerate(zip(*(row.cells for row in self.rows), strict=True)):
            self._wanted[index] = max(self._wanted[index], *(cell_len(str(c)) for c in cells))
        self._settle(layout=len(before) != len(self.rows))

    def show_unknown(self, why: str) -> None:
        self.show([])
        self._unknown = why

    def filter(self, needle: str) -> None:
        self.needle, self._index, self._pinned = needle.casefold(), 0, False
        if self._every:
            self.show(self._every)

    def _matches(self, row: Row) -> bool:
        text = " ".join(map(str, row.cells)).casefold()
        return all(word in text for word in self.needle.split())

    def action_move(self, step: int) -> None:
        self._index += step
        self._pinned = self._index >= 0
        self._settle()
        self.post_message(self.Moved())

    def on_click(self, event: events.Click) -> None:
        if self.can_focus and (at := event.get_content_offset(self)) and at.y:
            self.action_move(self._top + at.y - 1 - self._index)

    def on_mouse_scroll_down(self) -> None:
        self.action_move(1)

    def on_mouse_scroll_up(self) -> None:
        self.action_move(-1)

    def on_resize(self) -> None:
        self._settle()

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return 1 + max(1, len(self.rows))

    def _settle(self, layout: bool = False) -> None:
        room, total = max(1, self.size.height - 1), len(self.rows)
        self._index = max(0, min(self._index, total - 1))
        self._top = max(0, self._index - room + 1, min(self._top, self._index, total - room))
        place = f"{self._index + 1} of {total:,}" if self.can_focus else f"{total - room:,} more"
        place = place if total > room else ""
        if place != (self.border_subtitle or ""):
            self.border_subtitle = place
        self._widths = self._fit(self.size.width - 2 * self.can_focus)
        self.refresh(layout=layout)

    def _fit(self, room: int) -> dict[int, int]:
        """Drop spare columns until the rest can fit, then trim the widest text."""
        columns = self._columns
        widths = {
            index: max(wanted, len(columns[index].title))
            for index, wanted in enumerate(self._wanted)
            if wanted or not columns[index].optional
        }

        def excess(cap: int) -> int:
            cut = (w if columns[i].right else min(w, cap) for i, w in widths.items())
            return sum(cut) + GAP * (len(widths) - 1) - room

        for index in sorted(widths, key=lambda index: -columns[index].spare):
            if columns[index].spare and excess(ROOMY if columns[index].spare > 2 else SQUEEZED) > 0:
                del widths[index]
        cap = next((cap for cap in range(max(room, 1), 3, -1) if excess(cap) <= 0), 3)
        return {i: w if columns[i].right else min(w, cap) for i, w in widths.items()}

    def render_line(self, y: int) -> Strip:
        index, style = self._top + y - 1, self.rich_style
        line = Text(end="")
        if y == 0:
            line = self._line([column.title for column in self._columns], chosen=False)
            style += Style.parse(f"bold {MUTED}")
        elif index < len(self.rows):
            chosen = self.can_focus and index == self._index
            line = self._line(self.rows[index].cells, chosen)
            if chosen:
                style = self.get_component_rich_style("table--cursor")
        elif y == 1:
            note = self.no_match if self._every else self._unknown or self.empty
            line.append("  " * self.can_focus + note, f"italic {MUTED}")
        strip = Strip(line.render(self.app.console)).apply_style(style)
        return strip.adjust_cell_length(self.size.width, style)

    def _line(self, cells: Sequence[str | Text], chosen: bool) -> Text:
        line = Text(end="")
        if self.can_focus:
            line.append("▸ " if chosen else "  ", ACCENT)
        for index, width in self._widths.items():
            cell = Text.assemble(cells[index])
            cell.truncate(width, overflow="ellipsis")
            cell.align("right" if self._columns[index].right else "left", width)
            line.append_text(cell).append(" " * GAP)
        return line


class SnapshotTable(Table):
    def __init__(self, layout: Layout, classes: str, cursor: bool = False) -> None:
        super().__init__(layout.title, layout.columns, layout.empty, cursor=cursor)
        self.add_class(classes)
        self._rows_of = layout.rows

    def update(self, snapshot: Snapshot) -> None:
        self.show(list(self._rows_of(snapshot)))
