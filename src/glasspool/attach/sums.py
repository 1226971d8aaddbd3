"""Adding up what several pools of one name say about themselves."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import add
from typing import TypeVar

from glasspool.attach.wire import MAX_GROUPS, NEWEST, Cursor, Ending, Group, Letter, Snapshot, Tail
from glasspool.model.findings import KINDS, Finding
from glasspool.model.histogram import Histogram
from glasspool.model.stats import Hold, LimitStats, Stats
from glasspool.model.trends import Estimate, Percentiles, Point, Trend
from glasspool.observe.history import KEPT
from glasspool.observe.ledger import Account, Ledger
from glasspool.observe.wording import outcomes, words

T = TypeVar("T")

POINT_LASTS = 2.5  # seconds for which a pool's last chart point stands in for its next


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> Iterable[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups.values()


def snapshots(every: Sequence[Snapshot], points_after: float | None) -> Snapshot:
    """The points of the sum are on the wall clock. A silent pool adds its counts but no rates."""
    points = () if points_after is None else _points(every, points_after)
    if len(every) == 1:
        return replace(every[0], points=points)
    heard = [one for one in every if not one.silent_for]
    trends = _grouped((pair for one in heard for pair in one.task_trends.items()), lambda p: p[0])
    stats, fates = _stats([one.stats for one in every]), {one.fate for one in every}
    draining = [one.progress for one in every if one.progress]
    batches = _grouped((batch for one in every for batch in one.batches), lambda one: one.task)
    return Snapshot(
        id=0,
        program=", ".join(sorted({one.program for one in every})),
        uptime=max(one.uptime for one in every),
        stats=stats,
        trend=_trend([one.trend for one in heard]),
        findings=_findings(every),
        progress=_estimate(draining) if len(draining) == len(every) else None,
        task_trends=dict.fromkeys(stats.tasks, Trend())
        | {same[0][0]: _trend([trend for _, trend in same]) for same in trends},
        points=points,
        batches=tuple(map(_estimate, batches)),
        time=max(one.time for one in every),
        fate="live" if "live" in fates else "killed" if "killed" in fates else "ended",
        members=tuple(one.brief() for one in every),
        silent_for=min(one.silent_for for one in every),
    )


def _stats(every: Sequence[Stats]) -> Stats:
    """The ledger adds the counts, and counts a backlog that the processes share only once."""
    ledger = Ledger()
    for stats in every:
        ledger.record(Account(every[0].name), stats)
    holds = _grouped((hold for one in every for hold in one.holds), _hold_key)
    limits = _grouped((limit for one in every for limit in one.limits), _limit_key)
    return replace(
        ledger.totals()[0],
        auto=all(one.auto for one in every),
        rate_limit=next((one.rate_limit for one in every if one.rate_limit), None),
        holds=tuple(sorted(map(_hold, holds), key=lambda hold: -hold.waiting)[:20]),
        limits=tuple(
            sorted((_limit(same, len(every)) for same in limits), key=lambda x: not x.alarming)
        )[:100],
        progress=tuple(batch for one in every for batch in one.progress),
    )


def _hold_key(hold: Hold) -> Hashable:
    return hold.task, hold.key, hold.reason


def _hold(same: Sequence[Hold]) -> Hold:
    longest = max(same, key=lambda hold: hold.waiting)
    return replace(longest, waiting=sum(hold.waiting for hold in same))


def _limit_key(limit: LimitStats) -> Hashable:
    return limit.task, limit.key, limit.rule, limit.alarming


def _limit(same: Sequence[LimitStats], processes: int) -> LimitStats:
    """Each process has a limit of its own, so the lowest is shown and none are added."""
    lowest = min(same, key=lambda limit: limit.value)
    count = min(len(same), processes)
    return replace(lowest, detail=outcomes.in_processes(lowest.detail, count, processes))


def _findings(every: Sequence[Snapshot]) -> tuple[Finding, ...]:
    merged = []
    for same in _grouped((found for one in every for found in one.findings), lambda f: f.kind):
        first = min(same, key=lambda finding: (finding.severity != "error", finding.since))
        title = outcomes.in_processes(first.title, len(same), len(every))
        merged.append(replace(first, title=title, remedy=words.for_all(first.remedy)))
    order = {kind: place for place, kind in enumerate(KINDS)}
    return tuple(sorted(merged, key=lambda finding: order.get(finding.kind, len(order))))


def _trend(every: Sequence[Trend]) -> Trend:
    return Trend(
        submitted=sum(one.submitted for one in every),
        succeeded=sum(one.succeeded for one in every),
        retries=sum(one.retries for one in every),
        dead=sum(one.dead for one in every),
        wait=_percentiles(one.wait for one in every),
        run=_percentiles(one.run for one in every),
    )


def _percentiles(every: Iterable[Percentiles]) -> Percentiles:
    return Percentiles.of(reduce(add, (one.histogram for one in every), Histogram()), Histogram())


def _estimate(same: Sequence[Estimate]) -> Estimate:
    left = [one.left for one in same]
    return Estimate(
        done=sum(one.done for one in same),
        left=None if None in left else sum(filter(None, left)),
        seconds_left=_highest(one.seconds_left for one in same),
        task=same[0].task,
    )


def _highest(values: Iterable[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)


def _points(every: Sequence[Snapshot], after: float) -> tuple[Point, ...]:
    """One for each whole second in which some pool has one. A p95 is the slowest pool's."""
    lines = [
        ([one.time - one.uptime + point.at for point in one.points], one.points)
        for one in every
        if one.points
    ]
    now = max(one.time for one in every)
    seconds = sorted({int(at) + 1 for times, _ in lines for at in times})
    added = []
    for second in [second for second in seconds if after < second <= now][-KEPT:]:
        then = [
            points[bisect_right(times, second) - 1]
            for times, points in lines
            if times[0] <= second <= times[-1] + POINT_LASTS
        ]
        _, queued, in_flight, succeeded, failed, waits, runs = zip(*then, strict=True)
        counts = map(sum, (queued, in_flight, succeeded, failed))
        added.append(Point._make((second, *counts, _highest(waits), _highest(runs))))
    return tuple(added)


def letters(every: Iterable[Letter]) -> list[Letter]:
    """Oldest first. Each pool on a store or stream lists all its letters, whose ids are text."""
    once = _grouped(
        every, lambda one: (one.id, one.time if isinstance(one.id, str) else one.origin)
    )
    return sorted((same[0] for same in once), key=lambda letter: letter.time)


def groups(every: Iterable[Group]) -> list[Group]:
    merged = []
    for same in _grouped(every, lambda group: group.key):
        newest = letters(one for group in same for one in group.newest)[::-1][:NEWEST]
        shared = max(group.shared for group in same)
        repeats = sum(group.shared for group in same) - shared
        count = sum(group.count for group in same) - repeats
        replayable = max(0, sum(group.replayable for group in same) - repeats)
        merged.append(Group(same[0].key, count, replayable, tuple(newest), shared))
    return sorted(merged, key=lambda group: -group.count)[:MAX_GROUPS]


@dataclass(frozen=True, slots=True)
class Cursors(Cursor):
    """How far a reader has come in each pool, by origin."""

    each: Mapping[str, Cursor] = field(default_factory=dict)


def cursor_of(origin: str, cursor: Cursor) -> Cursor:
    return cursor.each.get(origin, Cursor()) if isinstance(cursor, Cursors) else Cursor()


def tails(every: Mapping[str, Tail], before: Cursor, limit: int) -> Tail:
    """In order of time. Each event's `pool` becomes its origin."""
    events = [one._replace(pool=origin) for origin, tail in every.items() for one in tail.events]
    kept = sorted(events, key=lambda event: event.time)[max(0, len(events) - limit) :]
    each = dict(before.each) if isinstance(before, Cursors) else {}
    each |= {origin: tail.cursor for origin, tail in every.items()}
    skipped = sum(tail.skipped for tail in every.values()) + len(events) - len(kept)
    return Tail(tuple(kept), skipped, Cursors(sum(one.seq for one in each.values()), each=each))


@dataclass(frozen=True, slots=True)
class _Endings(Ending):
    each: Sequence[Ending] = ()

    def after(self, cursor: Cursor) -> Tail:
        by_origin = {one.snapshot.origin: one for one in self.each}
        last = {origin: one.after(cursor_of(origin, cursor)) for origin, one in by_origin.items()}
        return tails(last, cursor, len(self.events))


def endings(every: Sequence[Ending], vanished: bool) -> Ending:
    """It is not complete if a process `vanished` without a report."""
    return _Endings(
        complete=not vanished and all(one.complete for one in every),
        dead=sum(one.dead for one in every),
        unrun=sum(one.unrun for one in every),
        still_running=sum(one.still_running for one in every),
        snapshot=snapshots([one.snapshot for one in every], None),
        events=tuple(event for one in every for event in one.events),
        each=every,
    )
