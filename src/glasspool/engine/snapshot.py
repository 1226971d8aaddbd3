"""Reading a scheduler into frozen records. Under its lock, at a cost free of the queue's length."""

import heapq
import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import fields
from itertools import chain, islice
from operator import attrgetter
from time import monotonic
from types import MappingProxyType
from typing import Literal

from glasspool.engine import streak
from glasspool.engine.agenda import in_order
from glasspool.engine.gates import stands
from glasspool.engine.scheduler import Scheduler
from glasspool.engine.tally import Tally
from glasspool.engine.work import Batch, Work
from glasspool.records.stats import Counts, Hold, RunningJob, Stats, TaskStats, WaitingJob
from glasspool.records.streams import StreamStats
from glasspool.records.text import clean

_counts_of = attrgetter(*(field.name for field in fields(Counts)))
_MAX_HOLDS, _GATES_LOOKED_AT = 20, 250


def stats(
    scheduler: Scheduler, tallies: list[Tally], streams: tuple[StreamStats, ...], intruding: bool
) -> Stats:
    """A finalizer is `intruding` on a scheduler that is half-way, and must change nothing."""
    if not intruding:
        _settle_streaks(scheduler)
    now, crew = monotonic(), scheduler.crew
    startable = not intruding and scheduler.backlog.has_startable(now)
    works = [worker.work for worker in crew.workers if worker.work is not None]
    in_flight = [work.route.tally for work in works if not _overdue(work)]
    by_tally = Counter(in_flight) if in_flight else {}
    tasks = {tally.name: tally.freeze(by_tally.get(tally, 0)) for tally in tallies}
    totals = map(sum, zip(*map(_counts_of, tasks.values()), strict=True))
    queued = sum([task.queued for task in tasks.values()])
    oldest = scheduler.backlog.oldest() if queued else None
    age = 0.0 if oldest is None else max(now - oldest, 0.0)
    has_hands = crew.idle or (crew.vacancy and not crew.failing_since)
    stalled = startable and not has_hands and scheduler.may_start(now)
    last_start = max(worker.started for worker in crew.workers) if crew.workers else 0.0
    return Stats(
        *totals,
        name=scheduler.events.pool,
        state=scheduler.shutdown.state,
        max_workers=crew.size,
        workers=len(crew.workers),
        overdue=len(works) - len(in_flight),
        max_queue=scheduler.settings.max_queue,
        rate_limit=scheduler.window.limit if scheduler.window else None,
        oldest_queued_age=age,
        stalled_for=min(age, now - last_start) if stalled else 0.0,
        blocked_producers=len(scheduler.door.line),
        dead_letters_stored=len(scheduler.letters.stored),
        dead_letters_evicted=scheduler.letters.evicted,
        tasks=MappingProxyType(tasks),
        holds=tuple(_holds(scheduler, tasks, queued if startable else 0, now)),
        streams=streams,
    )


def _settle_streaks(scheduler: Scheduler) -> None:
    for worker in scheduler.crew.workers:
        if worker.marks:
            streak.settle(worker)


def _overdue(work: Work) -> bool:
    return work.extra is not None and work.extra.ended


def _holds(
    scheduler: Scheduler, tasks: dict[str, TaskStats], queued: int, now: float
) -> Iterator[Hold]:
    window, room = scheduler.window, _MAX_HOLDS
    if queued and window is not None and window.opens_at() > now:
        room -= 1
        yield Hold(None, None, "rate_limit", queued, window.opens_at() - now)
    if not (closed := scheduler.backlog.gates.closed):
        return
    groups = (*scheduler.backlog.gates.crowded.values(), closed)
    gates = {
        gate: None for each in groups for gate in islice(each, _GATES_LOOKED_AT) if gate in closed
    }
    # A job is parked only at the front of the queue. Those behind wait for their task's limit too.
    behind = Counter({name: task.queued for name, task in tasks.items()})
    for gate in gates:
        behind[gate.task] -= gate.waiting
    gates_of = Counter(gate.task for gate in gates)
    for gate in heapq.nlargest(room, gates, key=lambda gate: gate.waiting):
        opens_at = gate.opens_at()
        key = None if gate.limits.key is None else clean(str(gate.key))
        opens_in = None if opens_at == math.inf else max(opens_at - now, 0.0)
        unseen, certain = max(behind[gate.task], 0), key is None and gates_of[gate.task] == 1
        count, more = (gate.waiting + unseen, False) if certain else (gate.waiting, unseen > 0)
        yield Hold(gate.task, key, gate.reason(now), count, opens_in, more)


def running(scheduler: Scheduler, intruding: bool) -> list[RunningJob]:
    if not intruding:
        _settle_streaks(scheduler)
    now = monotonic()
    jobs = [
        RunningJob(
            *(work.id, work.route.name, work.label, work.failed + 1, now - worker.started),
            overdue=_overdue(work),
            cancelling=bool(work.extra and work.extra.asked),
            worker=clean(worker.thread.name),
            thread_id=worker.ident,
        )
        for worker in scheduler.crew.workers
        if (work := worker.work) is not None
    ]
    return sorted(jobs, key=lambda job: -job.age)


def waiting(scheduler: Scheduler, limit: int) -> list[WaitingJob]:
    now, backlog = monotonic(), scheduler.backlog
    scouts = (entry[3] for entry in in_order(backlog.gates.scouts) if stands(entry))
    lanes = chain.from_iterable(_front(lane, limit) for lane in backlog.lanes())
    fronts = (_first(works, limit) for works in (lanes, scouts, backlog.parked()))
    queued = sorted(
        dict.fromkeys(work for front in fronts for work in front),
        key=lambda work: (
            _at_gate(scheduler, work, now),
            -work.route.policy.priority,
            work.since,
        ),
    )
    return [
        WaitingJob(
            *(scheduler.settler.identify(work), work.route.name, work.label, work.failed),
            priority=work.route.policy.priority,
            age=now - (work.since or now),
            reason=_reason(scheduler, work, now),
            starts_in=max(work.extra.due - now, 0.0) if work.extra and work.extra.due else None,
            error=failure.summary if (failure := work.extra and work.extra.failure) else None,
        )
        for work in (*queued[:limit], *_first(scheduler.timeouts.due, limit))
    ]


def _first(works: Iterable[Work], limit: int) -> list[Work]:
    return list(islice(works, limit))


def _front(lane: deque[Work], limit: int) -> list[Work]:
    """The first jobs of a lane, each split off its batch so that it can have an id."""
    front: list[Work] = []
    while lane and len(front) < limit:
        first = lane[0]
        if isinstance(first, Batch):
            front.append(first.split())
            if not first.items:
                lane.popleft()
        elif lane.popleft().since is not None:
            front.append(first)
    lane.extendleft(reversed(front))
    return front


def _reason(
    scheduler: Scheduler, work: Work, now: float
) -> Literal["queued", "limit", "delay", "backoff"]:
    if work.extra is not None and work.extra.due is not None:
        return "backoff" if work.failed else "delay"
    if scheduler.window is not None and scheduler.window.opens_at() > now:
        return "limit"
    return "limit" if _at_gate(scheduler, work, now) else "queued"


def _at_gate(scheduler: Scheduler, work: Work, now: float) -> bool:
    gate = scheduler.backlog.gates.barring(work, now)
    return gate is not None and gate.opens_at() > now
