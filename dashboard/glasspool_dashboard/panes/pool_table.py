"""A table with a row for each pool, from which one can be opened."""

from collections.abc import Sequence
from dataclasses import dataclass

from rich.text import Text
from textual.message import Message

from glasspool.attach import messages
from glasspool.attach.reader import Reader
from glasspool.attach.wire import Snapshot
from glasspool.observe.wording import words
from glasspool_dashboard import palette
from glasspool_dashboard.palette import BAD, GOOD, MUTED, OTHER, WARN, count
from glasspool_dashboard.tables import Column, Row
from glasspool_dashboard.widgets.table import Table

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
