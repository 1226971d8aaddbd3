"""A worker's run through like jobs, for as long as nothing else happens in the pool.

Between two jobs of one batch, or two plain pushes of one task, a turn would decide nothing new. So
the worker only takes the lock, checks that this still holds, notes the time and makes its record
stand for the next job. The times are counted by its next turn or a snapshot, whichever comes first.
"""

from operator import sub
from time import monotonic
from typing import TYPE_CHECKING, Any

from glasspool.engine.work import Batch, Work
from glasspool.threads.identity import HOLDERS, lock, try_lock

if TYPE_CHECKING:
    from glasspool.engine.scheduler import Scheduler
    from glasspool.engine.worker import Worker

_LONGEST = range(1024)


def through_batch(worker: "Worker", work: Work, batch: Batch) -> Any:
    """Run `work` and the jobs after it in `batch`. Returns the last one's value."""
    scheduler, ident, marks = worker.scheduler, worker.ident, worker.marks
    events, ids, inbox, mail, fifo, levels, scouts = _watched(scheduler)
    fn, sink, limits, items = work.fn, work.sink, work.route.limits, batch.items
    item = work.args[0]
    for _ in _LONGEST:
        value = fn(item)
        if try_lock(scheduler, ident) is not ident:
            lock(scheduler)
        try:
            if inbox or mail or levels or scouts or scheduler.braked or events.verbose:
                return value
            if len(items) < 2 or limits.gated or work.extra is not None or fifo[0] is not batch:
                return value
            marks.append(monotonic())
            if sink is not None:
                sink._succeed(work, value)
                work.index = batch.index
                batch.index += 1
            work.id = next(ids)
            work.args = args = (items.pop(),)
        finally:
            del HOLDERS[scheduler]
        item = args[0]  # only now, outside the lock, does the last item go
    return fn(item)


def through_pushes(worker: "Worker", work: Work) -> None:
    """Run `work` and the plain pushes of its task that stand next in the queue."""
    scheduler, ident, marks, waits = worker.scheduler, worker.ident, worker.marks, worker.waits
    events, ids, inbox, mail, fifo, levels, scouts = _watched(scheduler)
    fn, route, limits = work.fn, work.route, work.route.limits
    args, kwargs = work.args, work.kwargs
    for _ in _LONGEST:
        fn(*args) if kwargs is None else fn(*args, **kwargs)
        if try_lock(scheduler, ident) is not ident:
            lock(scheduler)
        try:
            if inbox or mail or levels or scouts or scheduler.braked or events.verbose:
                return
            if not fifo or limits.gated or work.extra is not None:
                return
            if type(head := fifo[0]) is not Work or head.route is not route or head.since is None:
                return
            if head.sink is not None or head.extra is not None:
                return
            fifo.popleft()
            marks.append(now := monotonic())
            waits.append(now - head.since)
            work.id = head.id or next(ids)
            work.args, work.kwargs = head.args, head.kwargs
        finally:
            del HOLDERS[scheduler]
        args, kwargs = work.args, work.kwargs  # the last job's go now, outside the lock
    fn(*args, **kwargs or {})


def _watched(scheduler: "Scheduler") -> tuple[Any, ...]:
    backlog = scheduler.backlog
    queues = (scheduler.door.inbox, scheduler.mail, backlog.fifo, backlog.levels)
    return scheduler.events, scheduler.ids, *queues, backlog.gates.scouts


def settle(worker: "Worker") -> None:
    """Under the lock: count the jobs that ended, and those that began, at `worker.marks`."""
    marks, waits, work = worker.marks, worker.waits, worker.work
    assert work is not None
    tally = work.route.tally
    tally.succeeded += len(marks)
    worker.scheduler.door.unfinished -= len(marks)
    runs = list(map(sub, marks, [worker.started, *marks]))
    if waits:
        waits.sort()
        tally.add(runs, waits, 0.0)
        waits.clear()
    else:  # the jobs of a batch were all queued at once
        queued_at = worker.started - worker.waited
        tally.add(runs, marks, queued_at)
        worker.waited = marks[-1] - queued_at
    worker.started = marks[-1]
    marks.clear()
