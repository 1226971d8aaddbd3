"""The feeder: a pool's `Source` for a store. One thread moves jobs between the two."""

import math
import os
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from time import sleep

from glasspool.protocols import Host, Request
from glasspool.records.stats import DeadLetter
from glasspool.records.stores import StoreStats
from glasspool.store import letters
from glasspool.store.appetite import MAX_BYTES, Appetite, Held
from glasspool.store.hand import Hand
from glasspool.store.protocol import Backend, StoreError
from glasspool.store.report import Report
from glasspool.store.tasks import StoredTask
from glasspool.threads.clock import clock
from glasspool.threads.hooks import awaits_secret_fork
from glasspool.threads.identity import PoolThread
from glasspool.threads.waker import Waker

#: How often it renews its place, looks for dead owners, flushes and counts.
UPKEEP = 0.5

#: It rests this long after a short turn, so that quick jobs are taken and removed in batches.
PACE = 0.005

#: A wait or a drain finishes the jobs that are due within this time.
SOON = 60.0

#: A drain gives up on a store that has failed for this long. Its jobs stay stored.
PATIENCE = 10.0

#: This many held keys keep a job waiting in memory. The jobs of others are scheduled in the store.
MAX_HELD = 1000

#: A job that has waited this long for a worker is offered to other processes that have no job.
STALE = 1.0


class Feeder:
    """It belongs to one process. A forked child gets a new one."""

    def __init__(
        self,
        host: Host,
        backend: Backend,
        tasks: Mapping[str, StoredTask],
        report: Report,
        consuming: bool,
        max_queue: int | None,
    ) -> None:
        self.pid = os.getpid()
        self.backend = backend
        self._host = host
        self._tasks = tasks
        self._report = report
        self._consuming = consuming
        # Held jobs count against `max_queue` in the pool too, and must leave room for the rest.
        self._max_held = MAX_HELD if max_queue is None else min(MAX_HELD, max_queue // 4)
        self._hand = Hand(host, tasks, self.wake)
        self._appetite = Appetite()
        self._waker = Waker()
        self._unstarted = [True]
        self._thread: threading.Thread | None = None

        # Other threads set these. Each push and each wait replaces `_asked`.
        self._asked = object()
        self._draining = self.exiting = False
        self._ending = False
        self._ended = False

        #: What `_asked` was before the last turn that found nothing to wait for.
        self._answered: object = None
        self._flushed = threading.Event()
        self._reached = self._left = False
        self._upkeep_at = self._shy_until = -math.inf
        self._due_at = math.inf
        self._joined: dict[str, StoredTask] = {}

    # Any thread may call these.

    def start(self) -> None:
        """Start unless it has, and have it look at the store again before the pool is idle."""
        self._asked = object()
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
        active = self._consuming and self._thread is not None and not self._ending
        return active and self._answered is not self._asked

    def notify(self, request: Request) -> None:
        self._ending |= request in ("exit", "stop")
        self.exiting |= request == "exit"
        self._draining |= request == "drain"
        self.start()

    def stats(self) -> StoreStats:
        return self._report.stats()

    def dead_letters(self) -> list[DeadLetter]:
        found, overdue = [], self._hand.overdue()
        for job, letter in self.backend.letters(letters.PAGE):
            task = self._tasks.get(job.task)
            one = letters.read_letter(job, letter, task.codec if task else None)
            found.append(
                replace(one, still_running=True, replayable=False) if job.id in overdue else one
            )
        return found

    def replay(self, ids: list[str] | None) -> int:
        try:
            return letters.replay(self.backend, ids, self._hand.overdue())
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
            with suppress(RuntimeError):  # With no thread to listen, it looks at each upkeep.
                PoolThread("glasspool-store-listener", self._listen).start()
        while True:
            ended, began = self._ended, clock()
            self._waker.messages.clear()
            rest = self._attempt_turn()
            if ended and not self._hand.jobs:
                break
            if clock() < began + PACE:
                sleep(PACE)
            if rest > 0:
                self._hand.watch()
                self._waker.get(rest)
        self._leave()

    def _listen(self) -> None:
        while not self._left:
            try:
                if self.backend.listen(UPKEEP):
                    self.wake()
            except StoreError:  # The feeder meets the same error, and reports it.
                sleep(UPKEEP)
        self.backend.close()

    def _attempt_turn(self) -> float:
        """Returns how long to wait for a wake-up."""
        try:
            if self._turn():
                return 0
        except Exception as error:
            self._upkeep_at = -math.inf
            # A store that has never worked is more likely a wrong address than an outage.
            patience = PATIENCE if self._reached else 0
            if self._report.failed(error) >= patience and self._draining and not self._ending:
                self._give_up()
            sleep(0 if self._ended else UPKEEP / 5)
            return UPKEEP
        now = clock()
        return UPKEEP / 5 if now < self._shy_until else min(self._upkeep_at, self._due_at) - now

    def _give_up(self) -> None:
        """Take no more jobs, and let the pool end without them."""
        self._ending = True
        self._host.review()
        self.wake()

    def _turn(self) -> bool:
        """Returns whether to turn again at once."""
        hand, asked, now = self._hand, self._asked, clock()
        taking = (
            self._consuming and not self._ending and self._host.state in ("running", "draining")
        )
        if not taking:
            hand.release_lone()
        if not taking or hand.lone is not None:
            hand.recall_all()
        self._appetite.note_ended(ran := hand.collect(), now)
        self._settle()
        upkeep = now >= self._upkeep_at or len(self._tasks) != len(self._joined)
        if upkeep:
            self._renew(now)
        wanted, took, held = self._take(now) if taking else ([], False, [])
        self._report.note_turn(stalled=taking and not (took or hand.jobs))
        if upkeep or not took:
            self._count(wanted)
            if self._answered is not asked and not took and self._nothing_soon(held):
                self._answer(asked)
        if upkeep:
            self._tidy(now, held)
        return bool(took or (ran and hand.jobs) or hand.changes)

    def _settle(self) -> None:
        hand = self._hand
        if hand.done or hand.changes:
            self.backend.settle(hand.done, hand.changes)
            hand.done, hand.changes = [], []

    def _renew(self, now: float) -> None:
        self._upkeep_at, self._joined = now + UPKEEP, dict(self._tasks)
        if not self._consuming:
            return
        self.backend.join(list(self._joined))
        self._reached = True
        if self._report.failing:  # A take may have happened though its answer was lost.
            known = self._hand.ids()
            for job in self.backend.owned():
                if job.id not in known:
                    self._hand.give_back(job)
        while not self._ending and (jobs := self.backend.rescue()):
            self._hand.blame(jobs)
            self._settle()
            self._report.rescued(len(jobs))
        self._settle()

    def _take(self, now: float) -> tuple[list[str], bool, list[Held]]:
        """Returns the tasks that it asked for, whether it got a job, and the held lines."""
        hand = self._hand
        hand.admit_lone(now)
        wants, held = self._appetite.wants(self._joined, hand.jobs.values(), self._host.max_workers)
        self._schedule_surplus(held)
        if hand.lone is not None or hand.running_lone() or now < self._shy_until or not wants:
            return [], False, held
        if jobs := self.backend.take(wants, MAX_BYTES):
            self._answered = None
            hand.admit(jobs, now)
            if hand.refused:
                self._give_up()
        return [want.task for want in wants], bool(jobs), held

    def _schedule_surplus(self, held: list[Held]) -> None:
        for line in held[self._max_held :]:
            if line.opens_in < math.inf:
                for taken in line.jobs:
                    self._hand.recall(taken, line.opens_in)

    def _count(self, wanted: list[str]) -> None:
        counts = self._report.note_counts(self.backend.count())
        waits = [counts[task].due_in for task in wanted if task in counts]
        self._due_at = clock() + min([s for s in waits if s is not None], default=math.inf)

    def _nothing_soon(self, held: list[Held]) -> bool:
        """Whether every job of this pool's tasks is done, another process's, or far off."""
        far = [taken for line in held if SOON < line.opens_in < math.inf for taken in line.jobs]
        if len(self._hand) > len(far):
            return False
        shut = {taken.job.task for taken in far}
        return not any(
            (count.ready and task not in shut) or (count.due_in is not None and count.due_in < SOON)
            for task, count in self._report.counts.items()
            if task in self._tasks
        )

    def _answer(self, asked: object) -> None:
        if self._draining and self._hand.jobs:  # Only they would keep the pool from ending.
            self._give_up()
        self._answered = asked
        self._host.review()

    def _tidy(self, now: float, held: list[Held]) -> None:
        """It comes last, so that the jobs of a deleted file still run."""
        for taken in set(self._hand.jobs.values()).difference(*[line.jobs for line in held]):
            count = self._report.counts.get(taken.job.task)
            spare = count and count.consumers > 1 and not count.ready and now > taken.since + STALE
            if spare and self._hand.recall(taken):
                self._shy_until = now + UPKEEP / 5
        self._hand.purge_late_successes(self.backend.purge)
        self._report.dropped(letters.drop_old(self.backend, self._report.stats().dead))
        self.backend.tidy()
        self._report.worked()

    def _leave(self) -> None:
        try:
            self._settle()
            self._hand.purge_late_successes(self.backend.purge)
            if self._consuming:
                self.backend.leave()
            self._count([])
            self.backend.tidy()
        except StoreError as error:
            self._report.failed(error)
        finally:
            self._left = True
            self.backend.close()
            self._report.ended(len(self._hand.done))
            self._flushed.set()
