"""The feeder: a pool's `Source` for a store. One thread moves jobs between the two."""

import math
import os
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from time import sleep

from glasspool.durable.store import letters
from glasspool.durable.store.inflight import InFlight
from glasspool.durable.store.prefetch import MAX_BYTES, HeldLine, Prefetch
from glasspool.durable.store.progress import Progress
from glasspool.durable.store.protocol import Backend, StoreError, TaskCount
from glasspool.durable.store.report import Reporter
from glasspool.durable.store.tasks import StoredTask
from glasspool.model.outcomes import DeadLetter
from glasspool.model.protocols import Host, Request
from glasspool.model.stores import StoreStats
from glasspool.threads import suspects
from glasspool.threads.clock import clock
from glasspool.threads.hooks import awaits_secret_fork
from glasspool.threads.identity import PoolThread
from glasspool.threads.waker import Waker

#: How often it renews its place, looks for dead owners, flushes and counts.
HEARTBEAT = 0.5

#: It rests this long after a short turn, so that quick jobs are taken and removed in batches.
BATCH_WINDOW = 0.005

#: A wait or a drain finishes the jobs that are due within this time.
DRAIN_HORIZON = 60.0

#: A drain gives up on a store that has failed for this long. Its jobs stay stored.
PATIENCE = 10.0

#: This many held keys keep a job waiting in memory. The jobs of others are scheduled in the store.
MAX_HELD = 1000

#: A job that has waited this long for a worker is offered to other processes that have no job.
OFFER_AFTER = 1.0


class Feeder:
    """It belongs to one process. A forked child gets a new one."""

    def __init__(
        self,
        host: Host,
        backend: Backend,
        tasks: Mapping[str, StoredTask],
        report: Reporter,
        consuming: bool,
        max_queue: int | None,
    ) -> None:
        self.pid = os.getpid()
        self.backend = backend
        #: Each task's latest `push_many`.
        self.progress: dict[str, Progress] = {}
        self._host = host
        self._tasks = tasks
        self._report = report
        self._consuming = consuming
        # Held jobs count against `max_queue` in the pool too, and must leave room for the rest.
        self._max_held = MAX_HELD if max_queue is None else min(MAX_HELD, max_queue // 4)
        self._in_flight = InFlight(host, tasks, self.wake)
        self._prefetch = Prefetch()
        self._waker = Waker()
        self._unstarted = [True]
        self._thread: threading.Thread | None = None

        # Other threads set these. Each push and each wait replaces `_idle_request`.
        self._idle_request = object()
        self._draining = self.exiting = False
        self._ending = False
        self._ended = False

        #: What `_idle_request` was before the last turn that found nothing to wait for.
        self._idle_confirmed: object = None
        self._flushed = threading.Event()
        self._reached = self._left = False
        self._heartbeat_at = -math.inf
        self._take_after = -math.inf  # It lets other processes get a job that it has offered.
        self._due_at = math.inf
        self._declared: dict[str, StoredTask] = {}

    # Any thread may call these.

    def start(self) -> None:
        """Start unless it has, and have it look at the store again before the pool is idle."""
        if not self._ending:  # From then on, the last request says what the pool left undone.
            self._idle_request = object()
        # A thread in uWSGI's master can hang its workers, and a stored job needs none to be safe.
        if self._unstarted and not (self._ending or self._host.inline or awaits_secret_fork()):
            with suppress(IndexError):  # Another thread was first.
                self._unstarted.pop()
                self._start_thread()
        if self._consuming:
            self.wake()

    def _start_thread(self) -> None:
        self._host.wake()
        self._thread = PoolThread("glasspool-store", self._run)
        try:
            self._thread.start()
        except RuntimeError as error:  # A push has stored its job, so it must not fail for this.
            self._thread = None
            self._unstarted.append(True)
            self._report.failed(error)
        else:
            self._host.on_end(self._end)

    def wake(self) -> None:
        if not self._waker.messages:
            self._waker.put()

    @property
    def busy(self) -> bool:
        return self._may_have_jobs() and not self._ending

    @property
    def cut_short(self) -> bool:
        return (self._draining and self._may_have_jobs()) or len(self._in_flight) > 0

    def _may_have_jobs(self) -> bool:
        active = self._consuming and self._thread is not None
        return active and self._idle_confirmed is not self._idle_request

    def notify(self, request: Request) -> None:
        self._ending |= request in ("exit", "stop")
        self.exiting |= request == "exit"
        self._draining |= request == "drain" and not self._ending
        self.start()

    def stats(self) -> StoreStats:
        return self._report.stats()

    def dead_letters(self) -> list[DeadLetter]:
        found, page = [], self.backend.letters(letters.PAGE)
        overdue = self._in_flight.overdue()  # Read second, it covers every letter of the page.
        for job, letter in page:
            task = self._tasks.get(job.task)
            one = letters.read_letter(job, letter, task.codec if task else None)
            found.append(
                replace(one, still_running=True, replayable=False) if job.id in overdue else one
            )
        return found

    def replay(self, ids: list[str] | None) -> int:
        try:
            return letters.replay(self.backend, ids, self._in_flight.overdue)
        finally:
            self.start()

    def purge(self, ids: list[str] | None) -> int:
        return letters.purge(self.backend, ids)

    def _end(self) -> None:
        """The pool has stopped. Its waiters return once the store has the last outcomes."""
        self._ending = self._ended = True
        self.wake()
        if threading.current_thread() is not self._thread:
            self._flushed.wait(PATIENCE)

    # The feeder's own thread.

    def _run(self) -> None:
        if self._consuming:
            with suppress(RuntimeError):  # With no thread to listen, it looks at each heartbeat.
                PoolThread("glasspool-store-listener", self._listen).start()
        while True:
            ended, began = self._ended, clock()
            self._waker.messages.clear()
            rest = self._attempt_turn()
            if not self._in_flight.has_suspect():
                suspects.release(self)
            if ended and not self._in_flight.jobs:
                break
            if clock() < began + BATCH_WINDOW:
                sleep(BATCH_WINDOW)
            if rest > 0:
                self._in_flight.watch()
                self._waker.get(rest)
        self._leave()

    def _listen(self) -> None:
        while not self._left:
            try:
                if self.backend.listen(HEARTBEAT):
                    self.wake()
            except StoreError:  # The feeder meets the same error, and reports it.
                sleep(HEARTBEAT)
        self.backend.close()

    def _attempt_turn(self) -> float:
        """Returns how long to wait for a wake-up."""
        try:
            if self._turn():
                return 0
        except Exception as error:
            self._heartbeat_at = -math.inf
            # A store that has never worked is more likely a wrong address than an outage.
            patience = PATIENCE if self._reached else 0
            if self._report.failed(error) >= patience and self._draining and not self._ending:
                self._give_up()
            sleep(0 if self._ended else HEARTBEAT / 5)
            return HEARTBEAT
        if (now := clock()) < self._take_after:
            return HEARTBEAT / 5
        return min(self._heartbeat_at, self._due_at) - now

    def _give_up(self) -> None:
        """Take no more jobs, and let the pool end without them."""
        self._ending = True
        self._host.review()
        self.wake()

    def _turn(self) -> bool:
        """Returns whether to turn again at once."""
        in_flight, request, now = self._in_flight, self._idle_request, clock()
        taking = (
            self._consuming and not self._ending and self._host.state in ("running", "draining")
        )
        if not taking:
            in_flight.give_back_isolated()
        if not taking or in_flight.isolated is not None:
            in_flight.withdraw_all()
        self._prefetch.note_ended(ran := in_flight.collect(), now)
        self._settle()
        heartbeat = now >= self._heartbeat_at or len(self._tasks) != len(self._declared)
        if heartbeat:
            self._renew(now)
        wanted, took, held = self._take(now) if taking else ([], False, [])
        self._report.note_turn(stalled=taking and not (took or in_flight.jobs))
        if heartbeat or not took:
            self._count(wanted)
            if self._idle_confirmed is not request and not took and self._nothing_soon(held):
                self._confirm_idle(request)
        if heartbeat:
            self._tidy(now, held)
        return bool(took or (ran and in_flight.jobs) or in_flight.changes)

    def _settle(self) -> None:
        in_flight = self._in_flight
        if in_flight.done or in_flight.changes:
            self.backend.settle(in_flight.done, in_flight.changes)
            in_flight.done, in_flight.changes = [], []

    def _renew(self, now: float) -> None:
        self._heartbeat_at, self._declared = now + HEARTBEAT, dict(self._tasks)
        if not self._consuming:
            return
        self.backend.join(list(self._declared))
        self._reached = True
        if self._report.failing:  # A take may have happened though its answer was lost.
            known = self._in_flight.ids()
            for job in self.backend.owned():
                if job.id not in known:
                    self._in_flight.give_back(job)
        while not self._ending and (jobs := self.backend.rescue()):
            self._in_flight.requeue_orphans(jobs)
            self._settle()
            self._report.rescued(len(jobs))
        self._settle()

    def _take(self, now: float) -> tuple[list[str], bool, list[HeldLine]]:
        """Returns the tasks that it asked for, whether it got a job, and the held lines."""
        in_flight = self._in_flight
        in_flight.start_isolated(now)
        # This comes before the take, since a job is blamed for a death from when it is taken.
        suspect = not in_flight.has_suspect() and suspects.reserve(self)
        wants, held = self._prefetch.wants(
            self._declared, in_flight.jobs.values(), self._host.max_workers, suspect
        )
        self._schedule_surplus(held)
        if in_flight.isolating() or now < self._take_after or not wants:
            return [], False, held
        if jobs := self.backend.take(wants, MAX_BYTES):
            self._idle_confirmed = None
            in_flight.admit(jobs, now)
            if in_flight.refused:
                self._give_up()
        return [want.task for want in wants], bool(jobs), held

    def _schedule_surplus(self, held: list[HeldLine]) -> None:
        for line in held[self._max_held :]:
            if line.opens_in < math.inf:
                for taken in line.jobs:
                    self._in_flight.withdraw(taken, line.opens_in)

    def _count(self, wanted: list[str]) -> None:
        marks = [(task, each, each.mark()) for task, each in list(self.progress.items())]
        counts = self._report.note_counts(self.backend.count())
        for task, progress, mark in marks:
            progress.note_count(mark, counts.get(task, TaskCount()))
        waits = [counts[task].due_in for task in wanted if task in counts]
        self._due_at = clock() + min([s for s in waits if s is not None], default=math.inf)

    def _nothing_soon(self, held: list[HeldLine]) -> bool:
        """Whether every job of this pool's tasks is done, another process's, or far off."""
        far = [line.jobs for line in held if DRAIN_HORIZON < line.opens_in < math.inf]
        if len(self._in_flight) > sum(map(len, far)):
            return False
        shut = {jobs[0].job.task for jobs in far}
        return not any(
            (count.ready and task not in shut)
            or (count.due_in is not None and count.due_in < DRAIN_HORIZON)
            for task, count in self._report.counts.items()
            if task in self._tasks
        )

    def _confirm_idle(self, request: object) -> None:
        if self._draining and self._in_flight.jobs:  # Only they would keep the pool from ending.
            self._give_up()
        self._idle_confirmed = request
        self._host.review()

    def _tidy(self, now: float, held: list[HeldLine]) -> None:
        """It comes last, so that the jobs of a deleted file still run."""
        for taken in set(self._in_flight.jobs.values()).difference(*[line.jobs for line in held]):
            count = self._report.counts.get(taken.job.task)
            others_idle = count and count.consumers > 1 and not count.ready
            if others_idle and now > taken.since + OFFER_AFTER and self._in_flight.withdraw(taken):
                self._take_after = now + HEARTBEAT / 5
        self._in_flight.purge_late_successes(self.backend.purge)
        self._report.dropped(letters.drop_old(self.backend, self._report.stats().dead))
        self.backend.tidy()
        self._report.worked()

    def _leave(self) -> None:
        try:
            self._settle()
            self._in_flight.purge_late_successes(self.backend.purge)
            if self._consuming:
                self.backend.leave()
            self._count([])
            self.backend.tidy()
        except StoreError as error:
            self._report.failed(error)
        finally:
            self._left = True
            for progress in list(self.progress.values()):
                progress.close()
            suspects.release(self)
            self.backend.close()
            self._report.ended(len(self._in_flight.done))
            self._flushed.set()
