"""The running jobs, those in one place as one row, and the live stack of the chosen one."""

from collections import Counter
from typing import ClassVar

from rich.text import Text

from glasspool.attach import verbs
from glasspool.attach.reader import Reader
from glasspool.attach.wire import UNFINISHED, Query, States, Working, process_of
from glasspool.model.profile import group_by_stack, own_frame
from glasspool.observe.wording import words
from glasspool_dashboard.palette import ACCENT, BAD, MUTED, WARN, job_id
from glasspool_dashboard.panes.pane import Choice, Listing
from glasspool_dashboard.reading import Scene, ask
from glasspool_dashboard.tables import PID, Column, Row
from glasspool_dashboard.widgets import Detail, Keys, Table, key, note, stack_text

STACKS = 512  # of the oldest jobs, in all processes; another's is read only while it is chosen
CROWD = 3  # this many jobs with the same stack share a row

_COLUMNS = (
    *(PID, Column("JOB", True), Column("TASK"), Column("TRY", True, 2), Column("AGE", True)),
    *(Column("LABEL"), Column("NOW IN"), Column("WORKER", spare=3)),
)


class Workers(Listing):
    TITLE = "Workers"
    BINDINGS: ClassVar[Keys] = [
        key("enter", "screen.drill", "enter open"),
        key("c", "screen.steer_jobs('cancel', False)", "c cancel"),
    ]

    def __init__(self) -> None:
        table = Table("Running", _COLUMNS, "No job is running.")
        super().__init__(table, Detail("Stack"), classes="split")
        self._jobs: list[Working] = []
        self._opened = False  # If true, jobs with the same stack get a row each.

    @property
    def chosen(self) -> list[Working]:
        """The jobs of the row under the cursor, oldest first."""
        return self.table.selected or []

    def choice(self, states: States, every: bool) -> Choice | str | None:
        if states != UNFINISHED or every or not (jobs := self.chosen):
            return None
        if len(jobs) > 1:
            self.drill()
            return "Choose one of these jobs, then press c."
        return Choice.of(jobs[0], states)

    def show(self, scene: Scene) -> None:
        super().show(scene)
        now = scene.snapshot.stats
        size = f"{'up to ' * now.auto}{words.plural(now.max_workers, 'worker')}"
        self.table.border_title = f"Running on {size}"

    async def read(self, pool: Reader) -> None:
        also = self.chosen[0].id if self.chosen else None
        query = Query(stacks=max(1, STACKS // self.processes), job=also)
        self._jobs = await ask(pool.ask, verbs.RUNNING, query)
        self._list()

    def _list(self) -> None:
        rows = []
        for same in sorted(group_by_stack(self._jobs), key=lambda same: -same[0].age):
            apart = self._opened or self.table.needle or len(same) < CROWD
            for jobs in [[job] for job in same] if apart else [same]:
                rows.append(Row((jobs[0].origin, jobs[0].id), self._cells(jobs), jobs))
        self.table.show(rows)
        self.show_selected()

    def _cells(self, jobs: list[Working]) -> tuple[str | Text, ...]:
        """Make the row of one job, or of a crowd, which shows its oldest."""
        job, crowd, own = jobs[0], len(jobs) > 1, own_frame(jobs[0].stack)
        troubled = (one for one in jobs if one.overdue or one.cancelling or one.in_handler)
        counts = Counter(map(words.doing, troubled)).items()
        flags = "".join(f"{number} {doing} " if crowd else f"{doing} " for doing, number in counts)
        pids = {process_of(one.origin) for one in jobs}
        where = f"{len(pids)} pids" if len(pids) > 1 else str(*pids)
        return (
            Text(where if self.processes > 1 else "", MUTED),
            Text(f"{len(jobs)} jobs", "bold") if crowd else job_id(job.id),
            job.task,
            Text("" if crowd else str(job.attempt), WARN if job.attempt > 1 else MUTED),
            Text(words.seconds(job.age), BAD if flags else ""),
            Text.assemble((flags, f"bold {BAD}"), job.label or ""),
            Text(f"{own.function.rpartition('.')[2]}:{own.line}" if own else "", ACCENT),
            Text("" if crowd else job.worker, MUTED),
        )

    def on_table_moved(self) -> None:
        if self.chosen and not self.chosen[0].stack:
            self.post_message(self.Stale())

    def show_selected(self) -> None:
        if not (jobs := self.chosen):
            return self.detail.show("Stack", note("A running job's stack shows here."))
        job = jobs[0]
        text = stack_text(job.stack) or note("No stack yet: the job is brief, or is not in Python.")
        whose = f"{job.task} #{job.id}" if len(jobs) == 1 else f"{len(jobs)} {job.task} jobs"
        self.detail.show(f"Stack of {whose}, innermost first", text, job.id)

    def filter(self, needle: str) -> None:
        super().filter(needle)
        if self._jobs:
            self._list()

    def drill(self) -> None:
        if len(self.chosen) > 1:
            self._opened = True
            self._list()
        else:
            super().drill()

    def back(self) -> bool:
        if super().back():
            return True
        opened, self._opened = self._opened, False
        self._list()
        return opened
