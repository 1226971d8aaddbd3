"""A pool's moving parts in one process, and the timer's tick that drives them."""

from collections.abc import Callable
from functools import partial
from itertools import count
from math import inf

from glasspool.engine.completion import Completion
from glasspool.engine.outbox import Ending
from glasspool.engine.scheduler import Scheduler
from glasspool.engine.settings import Settings
from glasspool.engine.shutdown import Shutdown
from glasspool.engine.timeouts import Overrun, Timeouts
from glasspool.engine.worker_loop import WorkerLoop
from glasspool.engine.workers import Worker, current
from glasspool.model.events import WARNING, Events
from glasspool.model.text import describe
from glasspool.rules.limits import Limits
from glasspool.threads.callbacks import callback_threads, future_threads
from glasspool.threads.clock import clock
from glasspool.threads.identity import WorkerThread, has_gil, here
from glasspool.threads.timer import Alarm

#: After a thread fails to start: how soon to try again, and how long to try with no worker at all.
_RETRY_AFTER, _GIVE_UP_AFTER = 0.25, 2.0
#: How many other workers a new one may start before its own first job.
_STARTS_EACH = 3

_Calls = list[Callable[[], object]]


class Runtime:
    """A scheduler and its drivers. A forked child makes new ones, without the parent's jobs."""

    def __init__(
        self, settings: Settings, limits: Limits, events: Events, on_end: Callable[[], object]
    ) -> None:
        self._settings = settings
        self.scheduler = scheduler = Scheduler(settings, limits, events, Alarm(self._tick))
        self.completion = Completion(events, scheduler.outbox.owed_letters)
        self.timeouts = Timeouts(scheduler)
        self.shutdown = Shutdown(scheduler, self.completion, on_end)
        scheduler.on_review = self.shutdown.review
        self._worker_numbers = count()

    # On the timer thread.

    def _tick(self) -> None:
        scheduler = self.scheduler
        overruns, recruit, endings, calls = scheduler.lock.hold(self._decide)
        if endings:
            future_threads.send(partial(self._resolve, endings))
        for call in calls:
            callback_threads.send(partial(self._run_callback, call))
        if recruit is not None:  # One thread starts in each tick, so that no timeout is delayed.
            retrying = scheduler.workers.failing_since
            if self._start(recruit) and retrying:
                scheduler.workers.failing_since = 0.0
        if overruns:
            self.timeouts.give_up(overruns)

    def _decide(self) -> tuple[list[Overrun], Worker | None, list[Ending], _Calls]:
        scheduler, now = self.scheduler, clock()
        scheduler.alarm.at = inf
        overruns = self.timeouts.tick(now) + self.shutdown.tick(now, self.timeouts.stuck_since)
        return overruns, self._recruit(), *scheduler.outbox.take()

    # On the timer thread, or on a new worker's.

    def _recruit(self) -> Worker | None:
        if not self.scheduler.needs_worker(clock()):
            return None
        worker = Worker(self.scheduler)
        loop = WorkerLoop(self.scheduler, self.completion, worker)
        name = f"{self._settings.thread_name_prefix}_{next(self._worker_numbers)}"
        run = partial(loop.run, self._settings, self.shutdown, self._start_others)
        worker.thread = WorkerThread(name, run)
        self.scheduler.workers.add(worker)
        return worker

    def _start_others(self) -> None:
        """On a new worker's thread, start more workers for the jobs that wait.

        Each start waits 10 ms for the GIL while another thread computes, so the timer alone is
        slow. This goes on only while fewer workers are starting than are at work. A pool of slow
        jobs then doubles in each round, and one of quick jobs stays small.
        Without the GIL, the timer alone is about as quick, and stops sooner on busy cores.
        """
        scheduler, workers, load = self.scheduler, self.scheduler.workers, self.scheduler.ready.pool
        for _ in range(_STARTS_EACH if has_gil() else 0):
            if workers.starting > min(load.running, load.waiting - 1) or workers.failing_since:
                return
            recruit = scheduler.lock.hold(self._recruit, in_line=True)
            if recruit is None or not self._start(recruit):
                return

    def _start(self, worker: Worker) -> bool:
        try:
            worker.thread.start()
        except Exception as error:
            self.scheduler.lock.hold(partial(self._failed_to_start, worker, error))
            return False
        return True

    def _failed_to_start(self, worker: Worker, error: Exception) -> None:
        workers, now = self.scheduler.workers, clock()
        workers.retire(worker)
        workers.leaving.remove(worker)
        workers.retry_at = now + _RETRY_AFTER
        if not workers.failing_since:
            workers.failing_since = now
            detail = f"a worker thread could not start: carrying on with {len(workers.all)}"
            self.scheduler.outbox.announce(
                "pool.thread_failed", WARNING, detail=detail, error=describe(error)
            )
        if not workers.all and now - workers.failing_since > _GIVE_UP_AFTER:
            self.shutdown.fail("No worker thread could be started", error)

    # On a future thread, and then a callback thread.

    def _resolve(self, endings: list[Ending]) -> None:
        here.needed = True  # The timer may need a lock that this thread holds.
        self.completion.resolve(endings)
        callback_threads.send(partial(self._run_callback, partial(self.completion.tell, endings)))

    def _run_callback(self, call: Callable[[], object]) -> None:
        current.pool = self.scheduler
        try:
            call()
        finally:
            current.pool = None
            self.scheduler.lock.send(self.scheduler.outbox.done)
