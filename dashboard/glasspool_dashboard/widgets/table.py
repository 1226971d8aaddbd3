"""A table for live data: it fits any width, and keeps its cursor on a row as rows come and go."""

from collections.abc import Sequence
from typing import Any, ClassVar

from rich.cells import cell_len
from rich.style import Style
from rich.text import Text
from textual import events
from textual.geometry import Size
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from glasspool.attach.wire import Snapshot
from glasspool_dashboard.keys import Keys, key
from glasspool_dashboard.palette import ACCENT, MUTED
from glasspool_dashboard.tables import Column, Layout, Row

GAP = 2
# A spare column goes before text is cut below this width: the first for 1 and 2, else the second.
SQUEEZED, ROOMY = 14, 36


class Table(Widget, can_focus=True):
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
