"""The running jobs, and the live stack of the chosen one."""

import os
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult

from glasspool.control.client import RemotePool
from glasspool.control.wire import Ending, Frame, Snapshot, Working
from glasspool.wording import words
from glasspool_dashboard.keys import Keys, key
from glasspool_dashboard.palette import ACCENT, BAD, MUTED, WARN
from glasspool_dashboard.panes.pane import Pane
from glasspool_dashboard.reader import ask
from glasspool_dashboard.widgets.detail import Detail, note
from glasspool_dashboard.widgets.table import Column, Row, Table

STACKS = 40  # the oldest jobs' stacks are read each time; another's only while it is chosen

_COLUMNS = (
    *(Column("JOB", True), Column("TASK"), Column("TRY", True), Column("AGE", True)),
    *(Column("LABEL"), Column("NOW IN", spare=1), Column("WORKER", spare=3)),
)


class Workers(Pane):
    TITLE = "Workers"
    BINDINGS: ClassVar[Keys] = [
        key("enter", "screen.drill", "enter stack"),
        key("c", "screen.steer_cancel", "c cancel"),
    ]
    table: Table
    detail: Detail

    def __init__(self) -> None:
        super().__init__(classes="split")
        self.table = Table("Running", _COLUMNS, "No job is running.")
        self.detail = Detail("Stack")
        self._chosen: int | None = None

    def compose(self) -> ComposeResult:
        yield self.table
        yield self.detail

    async def read(self, pool: RemotePool) -> None:
        self._list(await ask(pool.running, STACKS, self._chosen))

    def show(self, snapshot: Snapshot) -> None:
        now = snapshot.stats
        self.table.border_title = f"Running on {words.plural(now.max_workers, 'worker')}"

    def show_ending(self, ending: Ending) -> None:
        self._list([])

    def _list(self, data: list[Working]) -> None:
        self.table.show([Row(job.id, _cells(job), job) for job in data])
        self.show_selected()

    def on_table_moved(self) -> None:
        if (job := self.table.selected) and not job.stack:
            self.show_selected()
            self.post_message(self.Stale())

    def show_selected(self) -> None:
        job: Working | None = self.table.selected
        self._chosen = job.id if job else None
        if job is None:
            return self.detail.show("Stack", note("A running job's live stack shows here."))
        text = _stack(job.stack) or note(
            "No stack yet: the job is brief, or is not in Python code."
        )
        self.detail.show(f"Stack of {job.task} #{job.id}, innermost first", text, job.id)


def _cells(job: Working) -> tuple[str | Text, ...]:
    own = [frame for frame in job.stack if not frame.library] or job.stack
    troubled = job.overdue or job.cancelling
    flag = (f"{words.doing(job)} " if troubled else "", f"bold {BAD}")
    return (
        Text(str(job.id), MUTED),
        job.task,
        Text(str(job.attempt), WARN if job.attempt > 1 else MUTED),
        Text(words.seconds(job.age), BAD if troubled else ""),
        Text.assemble(flag, job.label or ""),
        Text(f"{own[-1].function.rpartition('.')[2]}:{own[-1].line}" if own else "", ACCENT),
        Text(job.worker, MUTED),
    )


def _stack(frames: tuple[Frame, ...]) -> Text:
    """The program's own frames have a mark and their source. Libraries' take one quiet line."""
    lines = []
    for index, frame in enumerate(reversed(frames)):
        place = f"  {os.sep.join(frame.file.split(os.sep)[-2:])}:{frame.line}" if frame.file else ""
        name = (f"  {frame.function}", "") if frame.library else (f"▸ {frame.function}", ACCENT)
        line = Text.assemble(name, (place, MUTED))
        if frame.source and not (frame.library and index):
            line.append(f"\n      {frame.source}", MUTED if frame.library else "bold")
        lines.append(line)
    return Text("\n").join(lines)
