"""A live tail of the pool's events, the newest first."""

from collections import deque
from typing import ClassVar

from rich.text import Text

from glasspool.attach import verbs
from glasspool.attach.reader import Cursors, Reader
from glasspool.attach.wire import Query, Tail
from glasspool.model.events import ERROR, INFO, RECENT, WARNING, Event
from glasspool.observe.wording import words
from glasspool_dashboard.palette import ACCENT, BAD, MUTED, WARN, job_id, pid
from glasspool_dashboard.panes.pane import Listing
from glasspool_dashboard.reading import ask
from glasspool_dashboard.tables import PID, Column, Row
from glasspool_dashboard.widgets import Detail, Keys, Table, key, note, traceback_text

AT_ONCE = 300
_COLUMNS = (
    *(Column("TIME"), PID, Column("EVENT")),
    *(Column("TASK"), Column("JOB", True, 1), Column("WHAT")),
)


class Events(Listing):
    TITLE = "Events"
    BINDINGS: ClassVar[Keys] = [
        key("enter", "screen.drill", "enter open"),
        key("v", "verbose", "v all events"),
    ]

    def __init__(self) -> None:
        table = Table("Notable events", _COLUMNS, "Nothing has happened yet.")
        super().__init__(table, Detail("Event"))
        self._rows: deque[Row] = deque(maxlen=RECENT)
        self._cursors: Cursors = {}
        self._everything = False
        self._skipped = 0

    def action_verbose(self) -> None:
        self._everything = not self._everything
        self._retitle()
        self.post_message(self.Stale())

    def _retitle(self) -> None:
        title = "All events, which slows a busy pool" if self._everything else "Notable events"
        self.table.border_title = title + (f" · {self._skipped:,} skipped" if self._skipped else "")

    def forget(self) -> None:
        self._rows.clear()
        self._cursors, self._skipped = {}, 0
        self._retitle()

    async def read(self, pool: Reader) -> None:
        limit, first = max(20, AT_ONCE // (len(pool.members) or 1)), not self._cursors
        query = Query(limit=limit, everything=self._everything)
        answers = await ask(pool.each, verbs.EVENTS, query, self._cursors)
        tails = [
            Tail(
                tuple(event._replace(pool=one.last.origin) for event in tail.events),
                0 if first else tail.skipped,
            )
            for one, tail in answers.items()
            if isinstance(tail, Tail)
        ]
        self._add(verbs.EVENTS.merge(tails))

    def _add(self, data: Tail) -> None:
        """Add the events, and a row for any gap. Each event's `pool` is its origin."""
        if self._rows and not (data.events or data.skipped):
            return
        if data.skipped:
            gap = Text(f"{words.plural(data.skipped, 'event')} not shown", f"italic {WARN}")
            self._rows.appendleft(Row(object(), ("", "", Text("skipped", WARN), "", "", gap)))
            self._skipped += data.skipped
            self._retitle()
        self._rows.extendleft(
            Row(object(), _cells(event, self.processes > 1), event) for event in data.events
        )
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


def _cells(event: Event, many: bool) -> tuple[str | Text, ...]:
    colours = ((ERROR, BAD), (WARNING, WARN), (INFO, ACCENT))
    colour = next((colour for level, colour in colours if event.level >= level), MUTED)
    what = words.story(event._replace(task=None, job_id=None))
    return (
        Text(words.clock(event.time), MUTED),
        pid(event.pool, many),
        Text(event.name, colour),
        event.task or "",
        job_id(event.job_id),
        what,
    )
