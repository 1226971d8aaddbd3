"""Reading a scheduler into frozen records. Under its lock, at a cost free of the queue's length.

A finalizer may be `intruding` on a scheduler that is half-way through a change. It then gets the
counts alone, since to look at the ready queue is to tidy it.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from heapq import nlargest
from itertools import chain, islice
from math import inf
from operator import attrgetter
from typing import Any, Literal

from glasspool.engine.entry import QUEUED, SCHEDULED, Entry
from glasspool.engine.gate import Gate
from glasspool.engine.ready_queue import ReadyQueue
from glasspool.engine.runtime import Runtime
from glasspool.engine.scheduler import Scheduler
from glasspool.engine.tally import Tally
from glasspool.engine.workers import Worker
from glasspool.model.stats import (
    Counts,
    Hold,
    LimitStats,
    Progress,
    RunningJob,
    Stats,
    TaskStats,
    TaskTable,
    WaitingJob,
)
from glasspool.model.text import clean
from glasspool.threads.clock import clock

_counts_of = attrgetter(*(field.name for field in fields(Counts)))
_MAX_HOLDS, _MAX_LIMITS = 20, 100
#: With more gates or priorities than these, the oldest job and the limits are looked for in a part.
_GATES_READ, _LANES_READ = 250, 64
#: A worker shows as being in a handler only once that has taken this long.
_SLOW_HANDLER = 0.1


def stats(runtime: Runtime, tallies: list[Tally], max_queue: int | None, intruding: bool) -> Stats:
    scheduler, now = runtime.scheduler, clock()
    workers, ready = scheduler.workers, scheduler.ready
    in_flight = Counter(
        [each.job.spec.tally for each in workers.all if each.job and not each.overdue]
    )
    tasks = TaskTable({tally.name: _task_stats(tally, in_flight[tally]) for tally in tallies})
    counted = Stats(
        *map(sum, zip(*map(_counts_of, tasks.values()), strict=True)),
        name=scheduler.events.pool,
        state=runtime.shutdown.state,
        max_workers=workers.size,
        auto=ready.auto,
        workers=len(workers.all),
        overdue=workers.overdue,
        in_handlers=sum([_slow_handler(worker, now) is not None for worker in workers.all]),
        max_queue=max_queue,
        rate_limit=next((limit for limit in ready.pool.limits.rates if limit.cost is None), None),
        blocked_producers=len(scheduler.admission.line),
        dead_letters_stored=len(scheduler.letters),
        dead_letters_evicted=scheduler.letters.evicted,
        tasks=tasks,
        progress=tuple([each for tally in tallies if (each := _progress(tally, now))]),
    )
    if intruding or not (
        ready.pool.waiting or ready.pool.rules or ready.paused or _any_rules(ready)
    ):
        return counted
    first = ready.peek(now, past_pool_rules=True)
    age = max(now - _oldest(ready), 0.0) if ready.pool.waiting else 0.0
    stalled = first is not None and not workers.free and scheduler.may_start(now)
    last_start = max([worker.started for worker in workers.all], default=0.0)
    return replace(
        counted,
        stuck=runtime.timeouts.is_stuck(now),
        oldest_queued_age=age,
        stalled_for=min(age, now - last_start) if stalled else 0.0,
        holds=tuple(islice(_holds(ready, first, now), _MAX_HOLDS)),
        limits=_limits(ready, now),
    )


def with_sources(stats: Stats, sources: list[Any]) -> Stats:
    """Add what each `Source` says of its backlog, and of the limits that are kept there."""
    if not sources:
        return stats
    holds, limits = {(each.task, each.key): each for each in stats.holds}, [*stats.limits]
    for source in sources:
        theirs, more = source.limits()
        limits += more
        for hold in theirs:
            here = holds.get((hold.task, hold.key))
            holds[hold.task, hold.key] = replace(
                hold, waiting=hold.waiting + (here.waiting if here else 0)
            )
    return replace(
        stats,
        sources=tuple(source.stats() for source in sources),
        holds=tuple(holds.values())[:_MAX_HOLDS],
        limits=tuple(sorted(limits, key=lambda each: not each.alarming)[:_MAX_LIMITS]),
    )


def _task_stats(tally: Tally, in_flight: int) -> TaskStats:
    if tally.waits or tally.runs or tally.unfolded:
        tally.fold()
    succeeded, dead, cancelled, discarded, returned, _ = tally.ended
    outside = tally.outside
    queued = tally.submitted - tally.scheduled - in_flight - sum(tally.ended)
    counts = (  # These are in the order of the fields of `Counts`.
        *(tally.submitted + outside["submitted"], queued, tally.scheduled, in_flight, succeeded),
        *(dead + outside["dead"], cancelled + outside["cancelled"], discarded, tally.retries),
        *(tally.rejected + outside["rejected"], tally.timeouts, returned),
    )
    if tally.frozen is None or tally.frozen[0] != counts:
        tally.frozen = counts, TaskStats(*counts, tally.wait, tally.run)
    frozen: TaskStats = tally.frozen[1]
    return frozen


def _progress(tally: Tally, now: float) -> Progress | None:
    if (batch := tally.batch) is None:
        return None
    ended = sum(tally.ended)
    done = max(ended - batch.before, 0) + batch.skipped
    if not batch.reading and (done >= (batch.total or 0) or ended == tally.submitted):
        return None
    done = done if batch.total is None else min(done, batch.total)
    return Progress(tally.name, done, batch.total, now - batch.began, batch.behind)


def _any_rules(ready: ReadyQueue) -> bool:
    return any(gate.rules for gate in islice(ready.gates.values(), _GATES_READ))


def _oldest(ready: ReadyQueue) -> float:
    gates = chain(islice(ready.open_gates(), _GATES_READ), islice(ready.held, _GATES_READ))
    lanes = (lane for gate in gates for lane in islice(gate.lanes.values(), _LANES_READ))
    heads = (next((job.queued_at for job in lane if job.state is QUEUED), inf) for lane in lanes)
    return min(heads, default=inf)


def _holds(ready: ReadyQueue, first: Gate | None, now: float) -> Iterator[Hold]:
    """The pool's own, and then those with the longest lines."""
    lines = [(ready.pool, first.first())] if first is not None else []
    longest = nlargest(_MAX_HOLDS, ready.held, key=attrgetter("waiting"))
    for gate, job in lines + [(gate, gate.first()) for gate in longest]:
        times = [(rule.opens_at(job, gate, now), rule) for rule in gate.rules]
        if closed := [each for each in times if each[0] > now]:
            # A rule that knows when it will open says more than one that waits for a job to end.
            when, rule = max(closed, key=lambda each: (each[0] < inf, each[0]))
            yield Hold(
                task=gate.limits.task,
                key=gate.key_text(),
                reason=rule.name,
                waiting=gate.waiting,
                opens_in=when - now if when < inf else None,
                detail=rule.holding(gate, now),
                weighted=bool((status := rule.status(gate, now)) and status.weighted),
            )


def _limits(ready: ReadyQueue, now: float) -> tuple[LimitStats, ...]:
    some = (islice(each, _GATES_READ) for each in (ready.held, ready.gates.values()))
    statuses = [
        (gate, rule.name, status)
        for gate in dict.fromkeys(chain((ready.pool,), *some))
        for rule in gate.rules
        if (status := rule.status(gate, now)) is not None
    ]
    statuses.sort(key=lambda each: (not each[2].alarming, each[0].limits.key is not None))
    paused = [LimitStats(limits.task, None, "paused", 1, "paused") for limits in ready.paused]
    return (
        *paused,
        *(
            LimitStats(gate.limits.task, gate.key_text(), name, *status)
            for gate, name, status in statuses[:_MAX_LIMITS]
        ),
    )


def _slow_handler(worker: Worker, now: float) -> Entry | None:
    slow = worker.death is not None or now - worker.started - worker.ran > _SLOW_HANDLER
    return worker.telling if slow else None


def running(scheduler: Scheduler) -> list[RunningJob]:
    now = clock()
    jobs = [
        RunningJob(
            id=job.id,
            task=job.spec.name,
            label=job.label,
            attempt=worker.attempt,
            age=now - worker.started - (0 if worker.job else worker.ran),
            overdue=worker.overdue or worker.death is not None,
            cancelling=worker.asked is not None,
            worker=clean(worker.thread.name),
            thread_id=worker.ident,
            in_handler=worker.job is None,
        )
        for worker in scheduler.workers.all
        if (job := worker.job or _slow_handler(worker, now)) is not None
    ]
    return sorted(jobs, key=lambda job: -job.age)


def waiting(scheduler: Scheduler, limit: int) -> list[WaitingJob]:
    now, ready = clock(), scheduler.ready
    first = ready.peek(now, past_pool_rules=True)
    pool_held = first is not None and ready.pool.opens_at(first.first(), now) > now
    gates = [*islice(ready.open_gates(), limit), *islice(ready.held, limit)]
    held = {gate for gate in gates if gate.opens_at(gate.first(), now) > now}
    queued = [(gate in held, job) for gate in gates for job in islice(gate, limit)]
    queued.sort(key=lambda each: (each[0], each[1].spec.rank, each[1].queued_at))
    listed: Iterable[tuple[bool, Entry]] = chain(
        queued[:limit], ((False, job) for job in islice(scheduler.deadlines.scheduled, limit))
    )
    return [_waiting_job(scheduler, job, limited or pool_held, now) for limited, job in listed]


def _waiting_job(scheduler: Scheduler, job: Entry, limited: bool, now: float) -> WaitingJob:
    reason: Literal["queued", "limit", "delay", "backoff"] = "limit" if limited else "queued"
    if job.state is SCHEDULED:
        reason = "backoff" if job.failed else "delay"
    job.id = job.id or next(scheduler.ids)
    return WaitingJob(
        id=job.id,
        task=job.spec.name,
        label=job.label,
        attempts=job.failed,
        priority=job.spec.policy.priority,
        age=now - job.queued_at,
        reason=reason,
        starts_in=max(job.detail().due - now, 0.0) if job.state is SCHEDULED else None,
        error=job.details.failure.summary if job.details and job.details.failure else None,
    )
