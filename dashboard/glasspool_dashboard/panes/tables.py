"""The tables that are drawn from a snapshot alone, and appear on more than one tab."""

from rich.text import Text

from glasspool.attach import messages
from glasspool.attach.wire import Snapshot
from glasspool.model.stats import Hold, LimitStats, TaskStats
from glasspool.model.trends import Trend
from glasspool.observe.wording import words
from glasspool.observe.wording.words import rate, seconds
from glasspool_dashboard.palette import ACCENT, BAD, GOOD, MUTED, WARN, count
from glasspool_dashboard.widgets.table import Column, Row, Table


class TaskTable(Table):
    def __init__(self, cursor: bool) -> None:
        spare = {"RETRIES": 1, "SCHED": 3, "RUNNING": 2, "RUN P50": 2, "WAIT P95": 2}
        spare |= {"SUCCEEDED": 1, "RUN P99": 4, "TIMEOUTS": 5, "FAILING": 1}
        titles = "RATE,FAILING,QUEUED,SCHED,RUNNING,SUCCEEDED,RETRIES,DEAD,TIMEOUTS,WAIT P95"
        numbers = [*titles.split(","), "RUN P50", "RUN P95", "RUN P99"]
        columns = [Column("TASK"), *(Column(name, True, spare.get(name, 0)) for name in numbers)]
        columns.insert(1, Column("", optional=True))
        super().__init__("Tasks", columns, "No job has been submitted yet.", cursor=cursor)

    def update(self, snapshot: Snapshot) -> None:
        rows = []
        for name in snapshot.task_names:
            task, backlog = snapshot.stats.tasks.get(name, TaskStats()), snapshot.backlog(name)
            trend = snapshot.task_trends.get(name, Trend())
            failed = trend.retries + trend.dead
            share = failed / (failed + trend.succeeded) if failed else 0
            cells: tuple[str | Text, ...] = (
                *(name, Text(messages.task_note(backlog), WARN if backlog.paused else MUTED)),
                Text(rate(trend.succeeded), GOOD if trend.succeeded else MUTED),
                Text(f"{share:.0%}", BAD if share >= 1 / 3 else WARN if share else MUTED),
                *map(count, (backlog.ready, backlog.scheduled, task.in_flight, task.succeeded)),
                *(count(task.retries, WARN), count(backlog.dead, BAD), count(task.timeouts, WARN)),
                *map(seconds, (trend.wait.p95, trend.run.p50, trend.run.p95, trend.run.p99)),
            )
            rows.append(Row(name, cells, name))
        self.show(rows)


class LimitTable(Table):
    """Each rule gives its own account, so a new kind of rule shows here as it is."""

    def __init__(self) -> None:
        columns = [
            *(Column("OF"), Column("RULE"), Column("ALLOWS", True, 3, optional=True)),
            *(Column("HOLDS", True), Column("OPENS", spare=4), Column("WHY", optional=True)),
        ]
        super().__init__("Limits", columns, "No limit is at work now.", cursor=False)

    def update(self, snapshot: Snapshot) -> None:
        """The alarming ones come first, then those that hold the most jobs."""
        holds = {(one.task, one.key, one.reason): one for one in snapshot.stats.holds}
        limits = snapshot.stats.limits
        pairs = [(one, holds.pop((one.task, one.key, one.rule), None)) for one in limits]
        pairs += [(LimitStats(*which, 0, hold.detail), hold) for which, hold in holds.items()]
        pairs.sort(key=lambda pair: not pair[0].value)
        pairs.sort(key=lambda pair: (not pair[0].alarming, -pair[1].waiting if pair[1] else 0))
        self.show(
            [Row((one.task, one.key, one.rule), _limit(one, hold), one) for one, hold in pairs]
        )


def _limit(limit: LimitStats, hold: Hold | None) -> tuple[str | Text, ...]:
    alarming = limit.alarming
    return (
        words.held(limit),
        Text("▲ " * alarming + words.limit(limit), BAD if alarming else WARN if hold else ACCENT),
        words.short(limit.value) if limit.value and not alarming else "",
        words.waiting(hold) if hold else count(0),
        words.opens(hold) if hold else "",
        Text(limit.detail, BAD if alarming else ""),
    )


class SourceTable(Table):
    """The stores and streams. A column that only one kind has shows only for that kind."""

    def __init__(self) -> None:
        columns = [
            *(Column("IN"), Column("GROUP", spare=2, optional=True)),
            Column("CONSUMER", spare=3, optional=True),
            *(Column(name, True, optional=True) for name in ("READY", "OLDEST", "SCHED", "TAKEN")),
            *(Column(name, True, optional=True) for name in ("CLAIMED", "ACKED", "DEAD")),
            *(Column("UNDECLARED", True, optional=True), Column("STATE")),
        ]
        super().__init__("Stored jobs", columns, cursor=False)
        self.display = False

    def update(self, snapshot: Snapshot) -> None:
        rows = []
        for one in snapshot.stats.sources:
            link = Text(one.error or words.link(one), GOOD if one.connected else BAD)
            if one.closed or (one.connected and not one.consuming):
                link = Text("closed" if one.closed else "not consuming", MUTED)
            stream = one.kind == "stream"
            cells: tuple[str | Text, ...] = (
                *(one.address, one.group, one.consumer, "?" if one.lag is None else count(one.lag)),
                *(
                    ("", "")
                    if stream
                    else (seconds(one.oldest_ready_age or None), count(one.scheduled))
                ),
                count(one.taken),
                *(map(count, (one.claimed, one.acknowledged)) if stream else ("", "")),
                *(
                    count(one.dead, BAD),
                    count(one.undeclared, WARN) if one.undeclared else "",
                    link,
                ),
            )
            rows.append(Row((one.address, one.group, one.consumer), cells))
        self.border_title = "Stored jobs" if snapshot.stats.stores else "Streams"
        self.display = bool(rows)
        self.show(rows)


class LatencyTable(Table):
    def __init__(self) -> None:
        columns = [Column(""), *(Column(f"{name:>6}", True) for name in ("P50", "P95", "P99"))]
        super().__init__("Latency", columns, cursor=False)

    def update(self, snapshot: Snapshot) -> None:
        pairs = {"wait": snapshot.trend.wait, "run": snapshot.trend.run}.items()
        self.show([Row(name, (name, *map(seconds, (p.p50, p.p95, p.p99)))) for name, p in pairs])
