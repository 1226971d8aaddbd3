"""What starts next, what is in backoff or delay, and the limits that hold jobs back."""

from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult

from glasspool.attach.reader import Reader
from glasspool.attach.wire import Ending
from glasspool.attach.wire import Waiting as Job
from glasspool.observe.wording.words import seconds
from glasspool_dashboard.keys import Keys, key
from glasspool_dashboard.palette import BAD, CALM, MUTED, OTHER, WARN, pid
from glasspool_dashboard.panes.pane import Pane
from glasspool_dashboard.panes.tables import LimitTable
from glasspool_dashboard.reading import ask
from glasspool_dashboard.timeline import Scene
from glasspool_dashboard.widgets.detail import Detail
from glasspool_dashboard.widgets.table import PID, Column, Row, Table

_COLOURS = {"queued": CALM, "limit": WARN, "delay": OTHER, "backoff": BAD}
_COLUMNS = (
    *(PID, Column("JOB", True), Column("TASK"), Column("WHY"), Column("WAITED", True)),
    *(Column("STARTS", True), Column("TRIES", True, 3), Column("PRIORITY", True, 4)),
    *(Column("LABEL"), Column("LAST ERROR", spare=1)),
)


class Waiting(Pane):
    TITLE = "Waiting"
    BINDINGS: ClassVar[Keys] = [
        key("enter", "screen.drill", "enter limits"),
        key("c", "screen.steer_cancel", "c cancel"),
    ]
    table: Table
    detail: Detail

    def __init__(self) -> None:
        super().__init__()
        self.table = self._jobs = Table("Waiting", _COLUMNS, "No job is waiting.")
        self._limits = LimitTable()
        self.detail = Detail("Why")
        self._many = False

    def compose(self) -> ComposeResult:
        yield from (self._jobs, self._limits, self.detail)

    @property
    def chosen(self) -> list[Job]:
        return [self._jobs.selected] if self.table is self._jobs and self._jobs.rows else []

    async def read(self, pool: Reader) -> None:
        self._list(await ask(pool.waiting))

    def show(self, scene: Scene) -> None:
        now, self._many = scene.snapshot.stats, bool(scene.snapshot.members)
        title = f"Next of {now.queued:,} queued and {now.scheduled:,} scheduled"
        stored = sum(store.ready + store.scheduled for store in now.stores)
        self._jobs.border_title = title + f" · {stored:,} more are stored" * bool(stored)
        self._limits.update(scene.snapshot)
        self.show_selected()

    def show_selected(self) -> None:
        limit = self._limits.selected
        self.detail.show("Why", Text(limit.detail if limit else ""))

    def drill(self) -> None:
        self.filter("")
        self.post_message(self.Unfiltered())
        super().drill()

    def take_focus(self) -> None:
        """Once the limits fill the pane, they take the cursor and the filter."""
        self._limits.can_focus = zoomed = self.has_class("zoomed")
        self.table = self._limits if zoomed else self._jobs
        self.screen.set_focus(self.table)

    def show_ending(self, ending: Ending) -> None:
        self._list([])

    def _list(self, data: list[Job]) -> None:
        # A few of each kind come first, so that a long queue does not hide what is in backoff.
        queued = [job for job in data if job.starts_in is None]
        scheduled = [job for job in data if job.starts_in is not None]
        some = max(3, (self._jobs.size.height - 1) // 2)
        ordered = [*queued[:some], *scheduled[:some], *queued[some:], *scheduled[some:]]
        self._jobs.show(
            [Row((job.origin, job.id), _cells(job, self._many), job) for job in ordered]
        )


def _cells(job: Job, many: bool) -> tuple[str | Text, ...]:
    return (
        pid(job.origin, many),
        Text(str(job.id), MUTED),
        job.task,
        Text(job.reason, _COLOURS[job.reason]),
        seconds(job.age),
        "" if job.starts_in is None else f"in {seconds(job.starts_in)}",
        Text(str(job.attempts), WARN if job.attempts else MUTED),
        Text(f"{job.priority:g}", "" if job.priority else MUTED),
        job.label or "",
        Text(job.error or "", MUTED),
    )
