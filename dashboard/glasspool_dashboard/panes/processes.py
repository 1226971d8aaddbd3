"""A table with a row for each pool, and the tab that lists a name's processes and records in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from rich.text import Text
from textual.message import Message

from glasspool.attach import messages
from glasspool.attach.reader import Reader
from glasspool.attach.wire import Snapshot
from glasspool.observe.wording import words
from glasspool_dashboard import palette
from glasspool_dashboard.palette import BAD, GOOD, MUTED, OTHER, WARN, count
from glasspool_dashboard.panes.pane import Pane
from glasspool_dashboard.reading import Scene, ask, on_record
from glasspool_dashboard.tables import Column, Row
from glasspool_dashboard.widgets import Keys, Table, key

_COLUMNS = (
    Column("POOL", optional=True),
    *(Column("PID", True), Column("PROGRAM", spare=3), Column("STATE"), Column("BUSY", True)),
    *(Column("QUEUED", True), Column("SCHED", True), Column("RATE", True, 1)),
    *(Column("DEAD", True, 2), Column("UP", True, 4), Column("FINDINGS")),
)


@dataclass
class Open(Message):
    pool: Reader


class PoolTable(Table):
    def __init__(self, title: str, named: bool) -> None:
        super().__init__(title, _COLUMNS)
        self._named = named

    def update(self, pools: Sequence[tuple[Reader | None, Snapshot]]) -> None:
        rows, named = [], self._named or len({shot.stats.name for _, shot in pools}) > 1
        for pool, shot in pools:
            cells = (Text(shot.stats.name * named, "bold"), *_cells(shot, self._named))
            rows.append(Row((shot.stats.name, shot.origin), cells, pool))
        self.show(rows)

    def open(self) -> None:
        if pool := self.selected:
            self.post_message(Open(pool))


def _cells(shot: Snapshot, whole: bool) -> tuple[str | Text, ...]:
    """The row of a `whole` name counts its stored jobs, which no single process's row does."""
    now, over = shot.stats, shot.fate != "live"
    backlog = shot.backlog()
    queued, later = (backlog.ready, backlog.scheduled) if whole else (now.queued, now.scheduled)
    verdict = Text("✓", GOOD)
    if over:
        verdict = Text(f"at {words.clock(shot.time)}", MUTED)
    elif shot.silent_for:
        verdict = Text(f"for {words.seconds(round(shot.silent_for))}", MUTED)
    elif shot.findings:
        kinds = ", ".join(finding.kind.replace("_", " ") for finding in shot.findings)
        grave = any(finding.severity == "error" for finding in shot.findings)
        verdict = Text(f"▲ {kinds}", BAD if grave else WARN)
    return (
        shot.process if shot.pid else f"{len(shot.members)} pids",
        Text(shot.program, MUTED),
        palette.state(messages.status(shot)),
        f"{now.in_flight}/{'auto' if now.auto else now.max_workers}",
        *(count(queued), count(later, OTHER)),
        words.NONE if over or shot.silent_for else words.rate(shot.trend.succeeded),
        *(
            count(backlog.dead if whole and now.stores else now.dead, BAD),
            Text(words.seconds(int(shot.uptime)), MUTED),
            verdict,
        ),
    )


class Processes(Pane):
    TITLE = "Procs"
    BINDINGS: ClassVar[Keys] = [key("enter", "screen.drill", "enter open")]
    table: PoolTable

    def __init__(self) -> None:
        self.table = PoolTable("Processes", named=False)
        super().__init__(self.table)
        self.table.empty = "No process runs this pool."
        self._members: list[Snapshot] = []
        self._known: object = None
        self._records: list[tuple[Reader, Snapshot]] = []

    def show(self, scene: Scene) -> None:
        self._members = [one for one in scene.snapshot.members or [scene.snapshot] if one.pid]

    async def read(self, pool: Reader) -> None:
        known = {one.origin for one in self._members}, set(pool.silent), pool.live
        if known != self._known:  # else no record can have ended
            self._records, self._known = await ask(on_record, pool), known
        members = [(pool.narrow(pool.name, one.origin), one) for one in self._members]
        self.table.update(sorted([*members, *self._records], key=lambda row: _calm(row[1])))

    def drill(self) -> None:
        if len(self.table.rows) > 1 or self.table.needle:  # a lone process is on the screen already
            self.table.open()


def _calm(shot: Snapshot) -> tuple[bool, ...]:
    """Sort the processes in trouble first, and those that have ended last."""
    return (True,) if shot.fate != "live" else (False, not shot.silent_for, not shot.findings)
