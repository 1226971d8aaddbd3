"""What starts next, what is in backoff or delay, and the limits that hold jobs back."""

from dataclasses import replace
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult

from glasspool.attach.reader import Reader
from glasspool.attach.wire import UNFINISHED, WAITING, ListedJob, States
from glasspool.observe.wording.words import seconds
from glasspool_dashboard.keys import Keys, key
from glasspool_dashboard.palette import BAD, CALM, MUTED, OTHER, WARN, job_id, pid
from glasspool_dashboard.panes.paged import Paged
from glasspool_dashboard.panes.pane import Choice
from glasspool_dashboard.tables import LIMITS, PID, Column, Row
from glasspool_dashboard.timeline import Scene
from glasspool_dashboard.widgets.detail import Detail
from glasspool_dashboard.widgets.table import SnapshotTable, Table

PAGE = 50  # jobs of each kind
_COLOURS = {"queued": CALM, "limit": WARN, "delay": OTHER, "backoff": BAD}
_COLUMNS = (
    *(PID, Column("JOB", True), Column("TASK"), Column("WHY"), Column("WAITED", True)),
    *(Column("STARTS", True), Column("TRIES", True, 3), Column("PRIORITY", True, 4)),
    *(Column("LABEL"), Column("LAST ERROR", spare=1)),
)


class Waiting(Paged):
    TITLE = "Waiting"
    BINDINGS: ClassVar[Keys] = [
        key("enter", "screen.drill", "enter limits"),
        key("c", "screen.steer_jobs('cancel', False)", "c/C cancel"),
    ]
    table: Table
    detail: Detail

    def __init__(self) -> None:
        super().__init__()
        self.table = self._jobs = Table("Waiting", _COLUMNS, "No job is waiting.")
        self._limits = SnapshotTable(LIMITS, "limits")
        self.detail = Detail("Why")

    def compose(self) -> ComposeResult:
        yield from (self._jobs, self._limits, self.detail)

    def choice(self, states: States, every: bool) -> Choice | str | None:
        if states != UNFINISHED or self.table is not self._jobs or not self._jobs.rows:
            return None
        if every and not self.found:
            return "Find some jobs with f, then press C to cancel them all."
        return (
            Choice(replace(self.wanted, states=WAITING))
            if every
            else self.one(self._jobs.selected, states)
        )

    async def read(self, pool: Reader) -> None:
        limit = max(5, PAGE // (len(pool.members) or 1))
        kinds = [replace(self.wanted, states=(state,), limit=limit) for state in WAITING]
        queued, scheduled = await self.read_pages(pool, kinds)
        # A few of each kind come first, so that a long queue does not hide what is in backoff.
        some = max(3, (self._jobs.size.height - 1) // 2)
        jobs = [*queued[:some], *scheduled[:some], *queued[some:], *scheduled[some:]]
        self._jobs.show([Row((job.origin, job.id), _cells(job, self.many), job) for job in jobs])

    def show(self, scene: Scene) -> None:
        super().show(scene)
        backlog = scene.snapshot.backlog(self.wanted.task)
        counts = f"Next of {backlog.ready:,} queued and {backlog.scheduled:,} scheduled"
        self.retitle(self._jobs, "Waiting" if self.wanted.text or self.wanted.label else counts)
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
        """Give the cursor and the filter to the limits while they fill the pane, else the jobs."""
        self._limits.can_focus = zoomed = self.has_class("zoomed")
        self.table = self._limits if zoomed else self._jobs
        self.screen.set_focus(self.table)


def _cells(job: ListedJob, many: bool) -> tuple[str | Text, ...]:
    return (
        pid(job.origin, many),
        job_id(job.id),
        job.task,
        Text(job.reason, _COLOURS.get(job.reason, "")),
        seconds(job.age),
        "" if job.starts_in is None else f"in {seconds(job.starts_in)}",
        Text(str(job.attempts), WARN if job.attempts else MUTED),
        Text(f"{job.priority:g}", "" if job.priority else MUTED),
        job.label or "",
        Text(job.error or "", MUTED),
    )
