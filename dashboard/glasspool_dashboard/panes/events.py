"""A live tail of the pool's events, the newest first."""

from collections import deque
from dataclasses import replace
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult

from glasspool.control.client import RemotePool
from glasspool.control.wire import Cursor, Ending, Tail
from glasspool.events import ERROR, INFO, RECENT, WARNING, Event
from glasspool.wording import words
from glasspool_dashboard.keys import Keys, key
from glasspool_dashboard.palette import ACCENT, BAD, MUTED, WARN
from glasspool_dashboard.panes.pane import Pane
from glasspool_dashboard.reader import ask
from glasspool_dashboard.widgets.detail import Detail, note, traceback_text
from glasspool_dashboard.widgets.table import Column, Row, Table

AT_ONCE = 300
_COLUMNS = (Column("TIME"), Column("EVENT"), Column("TASK"), Column("JOB", True, 1), Column("WHAT"))


class Events(Pane):
    TITLE = "Events"
    BINDINGS: ClassVar[Keys] = [
        key("enter", "screen.drill", "enter open"),
        key("v", "verbose", "v all events"),
    ]
    table: Table
    detail: Detail

    def __init__(self) -> None:
        super().__init__()
        self.table = Table("Notable events", _COLUMNS, "Nothing has happened yet.")
        self.detail = Detail("Event")
        self._rows: deque[Row] = deque(maxlen=RECENT)
        self._cursor = Cursor()
        self._everything = False
        self._skipped = 0

    def compose(self) -> ComposeResult:
        yield self.table
        yield self.detail

    def action_verbose(self) -> None:
        self._everything = not self._everything
        self._retitle()
        self.post_message(self.Stale())

    def _retitle(self) -> None:
        title = "All events, which slows a busy pool" if self._everything else "Notable events"
        self.table.border_title = title + (f" · {self._skipped:,} skipped" if self._skipped else "")

    async def read(self, pool: RemotePool) -> None:
        tail = await ask(pool.events, self._cursor, AT_ONCE, self._everything)
        first, self._cursor = not self._cursor.seq, tail.cursor
        self._add(replace(tail, skipped=0) if first else tail)  # the distant past is not a gap

    def show_ending(self, ending: Ending) -> None:
        self._add(ending.after(self._cursor))

    def _add(self, data: Tail) -> None:
        if self.table.rows and not (data.events or data.skipped):
            return
        if data.skipped:
            gap = Text(f"{words.plural(data.skipped, 'event')} not shown", f"italic {WARN}")
            self._rows.appendleft(Row(object(), ("", Text("skipped", WARN), "", "", gap)))
            self._skipped += data.skipped
            self._retitle()
        self._rows.extendleft(Row(object(), _cells(event), event) for event in data.events)
        self.table.show(list(self._rows))
        self.show_selected()

    def show_selected(self) -> None:
        event: Event | None = self.table.selected
        if event is None:
            return self.detail.show("Event", note("The chosen event shows here in full."))
        text = Text(words.story(event))
        if event.traceback:
            text.append("\n").append_text(traceback_text(event.traceback))
        self.detail.show(f"{event.name} at {words.clock(event.time)}", text, event)


def _cells(event: Event) -> tuple[str | Text, ...]:
    colours = ((ERROR, BAD), (WARNING, WARN), (INFO, ACCENT))
    colour = next((colour for level, colour in colours if event.level >= level), MUTED)
    job = Text("" if event.job_id is None else str(event.job_id), MUTED)
    what = words.story(event._replace(task=None, job_id=None))
    return (
        Text(words.clock(event.time), MUTED),
        Text(event.name, colour),
        event.task or "",
        job,
        what,
    )
