"""Where each task's time goes, by the user's own lines."""

import os
from typing import ClassVar

from rich.text import Text

from glasspool.attach import verbs
from glasspool.attach.reader import Reader
from glasspool.attach.wire import Query
from glasspool.model.profile import Line, TaskProfile
from glasspool.observe.wording import words
from glasspool_dashboard.palette import ACCENT, CALM, MUTED, WARN
from glasspool_dashboard.panes.pane import Listing
from glasspool_dashboard.reading import ask
from glasspool_dashboard.tables import Column, Row
from glasspool_dashboard.widgets import Detail, Keys, Table, key, note, stack_text

WATCH = 3  # seconds for which the pool samples fast after each reading
BAR = 8  # cells
_COLUMNS = (
    *(Column("TASK"), Column("OF ITS TIME", True), Column("WORKERS", True, 3), Column("IT")),
    *(Column("AT"), Column("IN", spare=4), Column("SOURCE"), Column("INSIDE", spare=5)),
)


class Profile(Listing):
    TITLE = "Profile"
    BINDINGS: ClassVar[Keys] = [key("enter", "screen.drill", "enter stack")]

    def __init__(self) -> None:
        table = Table("Where the time goes", _COLUMNS, "No job was seen running lately.")
        super().__init__(table, Detail("Stack"))

    async def read(self, pool: Reader) -> None:
        profile = await ask(pool.ask, verbs.PROFILE, Query(watch=WATCH))
        span = words.seconds(round(profile.seconds))
        samples = words.plural(profile.samples, "sample")
        self.table.border_title = f"Where the time goes · {samples} in {span}"
        lines = [(task, line) for task in profile.tasks() for line in task.lines]
        self.table.show([_row(task, line, profile.seconds) for task, line in lines])
        self.show_selected()

    def show_selected(self) -> None:
        line: Line | None = self.table.selected
        if line is None or not line.stack:
            return self.detail.show("Stack", note("A line's most common stack shows here."))
        title = f"The most common stack at {words.place(line.frame)}"
        self.detail.show(title, stack_text(line.stack), line.frame)


def _row(task: TaskProfile, line: Line, span: float) -> Row:
    own, share = line.frame, line.seconds / task.seconds if task.seconds else 0
    colour = WARN if 2 * line.computing > line.seconds else CALM
    bar = "━" * max(1, round(BAR * share))
    cells = (
        task.task,
        Text.assemble(f"{share:.0%} " if share >= 0.01 else "<1% ", (bar.ljust(BAR), colour)),
        f"{line.seconds / span:.1f}" if span else "",
        Text(words.activity(line), colour),
        Text(f"{os.path.basename(own.file)}:{own.line}" if own else "", ACCENT),
        own.function if own else "",
        own.source if own else Text(words.place(None), MUTED),
        Text(words.place(line.inside) if line.inside else "", MUTED),
    )
    return Row((task.task, line.frame), cells, line)
