"""Making one answer of the answers that several pools of one name give."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import reduce
from itertools import chain
from operator import add
from typing import TypeVar

from glasspool.attach import messages
from glasspool.attach.wire import FinalReport, ListedJob, Page, Reply, Snapshot, Tail, Working
from glasspool.model.findings import Finding
from glasspool.model.histogram import Histogram
from glasspool.model.profile import grouped
from glasspool.model.stats import Hold, LimitStats, Stats
from glasspool.model.trends import Estimate, Percentiles, Point, Trend
from glasspool.observe.findings import KINDS
from glasspool.observe.history import KEPT
from glasspool.observe.ledger import Account, Ledger
from glasspool.observe.wording import words

T = TypeVar("T")

POINT_LASTS = 4.0  # seconds for which a pool's last chart point stands in for its next


def snapshots(every: Sequence[Snapshot], points_after: float | None = None) -> Snapshot:
    """Add snapshots up, with chart points on the wall clock. A silent pool adds no rates."""
    points = () if points_after is None else _points(every, points_after)
    if len(every) == 1:
        return replace(every[0], points=points)
    heard = [one for one in every if not one.silent_for]
    trends = grouped((pair for one in heard for pair in one.task_trends.items()), lambda p: p[0])
    stats, fates = _stats([one.stats for one in every]), {one.fate for one in every}
    draining = [one.progress for one in every if one.progress]
    batches = grouped((batch for one in every for batch in one.batches), lambda one: one.task)
    return Snapshot(
        id=0,
        program=", ".join(sorted({one.program for one in every})),
        uptime=max(one.uptime for one in every),
        stats=stats,
        trend=_trend([one.trend for one in heard]),
        findings=_findings(every),
        progress=_estimate(draining) if len(draining) == len(every) else None,
        task_trends={same[0][0]: _trend([trend for _, trend in same]) for same in trends},
        points=points,
        batches=tuple(map(_estimate, batches)),
        time=max(one.time for one in every),
        fate="live" if "live" in fates else "killed" if "killed" in fates else "ended",
        members=tuple(one.brief() for one in every),
        silent_for=min(one.silent_for for one in every),
    )


def _stats(every: Sequence[Stats]) -> Stats:
    """Add the counts up in a ledger, which counts a backlog that processes share only once."""
    ledger = Ledger()
    for stats in every:
        ledger.record(Account(every[0].name), stats)
    limits = grouped((limit for one in every for limit in one.limits), _limit_key)
    shared = any(one.stores for one in every)
    # Each process counts all of a task's stored jobs in its hold, whichever keys it has seen.
    holds = grouped(
        (hold for one in every for hold in one.holds),
        lambda hold: (
            hold.task,
            hold.reason,
            None if shared and hold.reason != "auto" else hold.key,
        ),
    )
    (total,) = ledger.totals()
    return replace(
        total,
        sources=total.sources or every[-1].sources,  # A ledger leaves out those of stopped pools.
        auto=all(one.auto for one in every),
        rate_limit=next((one.rate_limit for one in every if one.rate_limit), None),
        holds=tuple(
            sorted((_hold(same, shared) for same in holds), key=lambda hold: -hold.waiting)[:20]
        ),
        limits=tuple(
            sorted(
                (_limit(same, len(every), shared) for same in limits), key=lambda x: not x.alarming
            )
        )[:100],
        progress=tuple(batch for one in every for batch in one.progress),
    )


def _hold(same: Sequence[Hold], shared: bool) -> Hold:
    """Add up the jobs that a limit holds, unless each process counts those of a `shared` store."""
    longest = max(same, key=lambda hold: hold.waiting)
    if shared and longest.reason != "auto":
        return longest if len({hold.key for hold in same}) == 1 else replace(longest, key=None)
    return replace(longest, waiting=sum(hold.waiting for hold in same))


def _limit_key(limit: LimitStats) -> Hashable:
    return limit.task, limit.key, limit.rule, limit.alarming


def _limit(same: Sequence[LimitStats], processes: int, shared: bool) -> LimitStats:
    """Show the lowest of a limit that each process has. A store shares all but "auto"."""
    lowest = min(same, key=lambda limit: limit.value)
    if shared and lowest.rule != "auto":
        return lowest
    count = min(len(same), processes)
    return replace(lowest, detail=messages.in_processes(lowest.detail, count, processes))


def _findings(every: Sequence[Snapshot]) -> tuple[Finding, ...]:
    merged = []
    for same in grouped((found for one in every for found in one.findings), lambda f: f.kind):
        first = min(same, key=lambda finding: (finding.severity != "error", finding.since))
        title = messages.in_processes(first.title, len(same), len(every))
        remedy = first.remedy if every[0].stats.stores else words.for_all(first.remedy)
        merged.append(replace(first, title=title, remedy=remedy))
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
    """Add chart points up for each whole second that has one. A p95 is the slowest pool's."""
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
        _, queued, in_flight, succeeded, failed, waits, runs, stored = zip(*then, strict=True)
        counts = map(sum, (queued, in_flight, succeeded, failed))
        added.append(Point._make((second, *counts, _highest(waits), _highest(runs), max(stored))))
    return tuple(added)


def running(every: Sequence[list[Working]]) -> list[Working]:
    return sorted(chain(*every), key=lambda job: -job.age)


def waiting(every: Sequence[Iterable[ListedJob]]) -> list[ListedJob]:
    return sorted(chain(*every), key=lambda job: job.place)


def pages(every: Sequence[Page]) -> Page:
    """Join pages. The cursor that results only says whether any pool has more."""
    more = any(page.cursor for page in every)
    return Page(tuple(waiting([page.jobs for page in every])), "more" if more else None)


def groups(newest_first: Iterable[ListedJob]) -> list[ListedJob]:
    """Keep the newest dead letter of each group, with the group's count, the largest first."""
    found = grouped(newest_first, lambda letter: letter.group)
    newest = (replace(same[0], count=sum(one.count for one in same)) for same in found)
    return sorted(newest, key=lambda letter: -letter.count)


def tails(every: Sequence[Tail]) -> Tail:
    events = sorted(chain(*(tail.events for tail in every)), key=lambda event: event.time)
    return Tail(tuple(events), sum(tail.skipped for tail in every))


def reports(every: Sequence[FinalReport]) -> FinalReport:
    return FinalReport(
        complete=all(one.complete for one in every),
        dead=sum(one.dead for one in every),
        unrun=sum(one.unrun for one in every),
        still_running=sum(one.still_running for one in every),
        snapshot=snapshots([one.snapshot for one in every]),
    )


def replies(every: Sequence[Reply]) -> Reply:
    """Say each of the commonest messages once, with how many processes gave it."""
    said = Counter(one.message for one in every).most_common(4)
    message = "; ".join(messages.in_processes(*pair, len(every)) for pair in said)
    return Reply(message, all(one.complete for one in every))


def counted(verb: str) -> Callable[[Sequence[Reply]], Reply]:
    """Return a function that merges pools' replies to `verb` into a total and any failures."""

    def merge(every: Sequence[Reply]) -> Reply:
        if len(busy := [one for one in every if one.jobs or not one.complete]) == 1:
            return busy[0]
        total, troubles = sum(one.jobs for one in every), [x for x in every if not x.complete]
        told = [messages.counted(verb, total), *dict.fromkeys(x.message for x in troubles[:4])]
        return Reply("; ".join(told), not troubles, total)

    return merge
