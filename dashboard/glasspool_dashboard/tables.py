"""The tables that are made from a snapshot alone, for the dashboard and for `glasspool stats`."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from rich.text import Text

from glasspool.attach import messages
from glasspool.attach.wire import Snapshot
from glasspool.model.stats import LimitStats, TaskStats
from glasspool.model.trends import Percentiles, Trend
from glasspool.observe.wording import words
from glasspool.observe.wording.words import rate, seconds
from glasspool_dashboard.palette import ACCENT, BAD, GOOD, MUTED, WARN, count


class Column(NamedTuple):
    title: str
    right: bool = False  # a number: aligned right, and never cut
    spare: int = 0  # in a narrow window the highest goes first; 0 always stays
    optional: bool = False  # it shows only once it has held something


class Row(NamedTuple):
    key: Hashable
    cells: Sequence[str | Text]
    item: Any = None


class Layout(NamedTuple):
    title: str
    columns: Sequence[Column]
    rows: Callable[[Snapshot], Iterator[Row]]
    empty: str = ""


#: Which process a row is of. Its cells are empty when there is only one.
PID = Column("PID", True, optional=True)


def spread(of: Percentiles) -> Text:
    text = Text()
    for label, value in (("p50", of.p50), ("p95", of.p95), ("p99", of.p99)):
        text.append(f"{' ' * bool(text)}{label} ", MUTED).append(seconds(value))
    return text


def _tasks(snapshot: Snapshot) -> Iterator[Row]:
    for name in snapshot.task_names:
        task, backlog = snapshot.stats.tasks.get(name, TaskStats()), snapshot.backlog(name)
        trend = snapshot.task_trends.get(name, Trend())
        failed = trend.retries + trend.dead
        share = failed / (failed + trend.succeeded) if failed else 0
        stopped = snapshot.stats.state == "stopped"
        cells: tuple[str | Text, ...] = (
            *(name, Text(messages.task_note(backlog), WARN if backlog.paused else MUTED)),
            "" if stopped else Text(rate(trend.succeeded), GOOD if trend.succeeded else MUTED),
            Text(f"{share:.0%}", BAD if share >= 1 / 3 else WARN if share else MUTED),
            *map(count, (backlog.ready, backlog.scheduled, task.in_flight, task.succeeded)),
            *(count(task.retries, WARN), count(backlog.dead, BAD), count(task.timeouts, WARN)),
            *map(seconds, (trend.wait.p95, trend.run.p50, trend.run.p95, trend.run.p99)),
        )
        yield Row(name, cells, name)


def _limits(snapshot: Snapshot) -> Iterator[Row]:
    """List each rule in its own words: the alarming ones, then those that hold the most jobs."""
    holds = {(one.task, one.key, one.reason): one for one in snapshot.stats.holds}
    pairs = [(one, holds.pop((one.task, one.key, one.rule), None)) for one in snapshot.stats.limits]
    pairs += [(LimitStats(*which, 0, hold.detail), hold) for which, hold in holds.items()]
    pairs.sort(key=lambda pair: not pair[0].value)
    pairs.sort(key=lambda pair: (not pair[0].alarming, -pair[1].waiting if pair[1] else 0))
    for limit, hold in pairs:
        colour = BAD if limit.alarming else WARN if hold else ACCENT
        paused, waiting = limit.rule == "paused", hold.waiting if hold else 0
        cells = (
            words.held(limit),
            Text("▲ " * limit.alarming + words.limit(limit), colour),
            words.short(limit.value) if limit.value and not (limit.alarming or paused) else "",
            count(snapshot.backlog(limit.task).ready if paused else waiting),
            words.opens(hold) if hold and not paused else "",
            Text(limit.detail, BAD if limit.alarming else ""),
        )
        yield Row((limit.task, limit.key, limit.rule), cells, limit)


def _sources(snapshot: Snapshot) -> Iterator[Row]:
    """List the stores and streams. A cell that only the other kind has is empty."""
    for one in snapshot.stats.sources:
        link = Text("connected", GOOD) if one.connected else Text("disconnected", BAD)
        if one.closed or (one.connected and not one.consuming):
            link = Text("closed" if one.closed else "not consuming", MUTED)
        elif one.unopened:
            link = Text("not opened yet", MUTED)
        own: tuple[str | Text, ...]
        own = seconds(one.oldest_ready_age or None), count(one.scheduled), "", ""
        if one.kind == "stream":
            own = "", "", count(one.claimed), count(one.acknowledged)
        cells: tuple[str | Text, ...] = (
            *(one.address, one.group, one.consumer, "?" if one.lag is None else count(one.lag)),
            *own,
            *(count(one.taken), count(one.dead, BAD)),
            *(count(one.undeclared, WARN) if one.undeclared else "", link),
        )
        yield Row((one.address, one.group, one.consumer), cells)


_TASK_COLUMNS = (
    *(Column("TASK"), Column("", optional=True), Column("RATE", True), Column("FAILING", True, 1)),
    *(Column("QUEUED", True), Column("SCHED", True, 2), Column("RUNNING", True, 2)),
    *(Column("SUCCEEDED", True, 1), Column("RETRIES", True, 1), Column("DEAD", True)),
    *(Column("TIMEOUTS", True, 6), Column("WAIT P95", True, 5), Column("RUN P50", True, 3)),
    *(Column("RUN P95", True, 1), Column("RUN P99", True, 5)),
)
_LIMIT_COLUMNS = (
    *(Column("OF"), Column("RULE"), Column("ALLOWS", True, 3, optional=True)),
    *(Column("HOLDS", True), Column("OPENS", spare=4), Column("WHY", optional=True)),
)
_SOURCE_COLUMNS = (
    *(Column("IN"), Column("GROUP", False, 2, True), Column("CONSUMER", False, 3, True)),
    *(Column(x, True, optional=True) for x in ("READY", "OLDEST", "SCHED", "CLAIMED", "ACKED")),
    *(Column(x, True, optional=True) for x in ("TAKEN", "DEAD", "UNDECLARED")),
    Column("STATE"),
)
TASKS = Layout("Tasks", _TASK_COLUMNS, _tasks, "No job has been submitted yet.")
LIMITS = Layout("Limits", _LIMIT_COLUMNS, _limits, "No limit is at work now.")
SOURCES = Layout("Stores and streams", _SOURCE_COLUMNS, _sources)
