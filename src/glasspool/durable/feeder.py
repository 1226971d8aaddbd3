"""The feeder: the one loop that moves jobs between a pool and a source outside it.

Each turn it tells the source how jobs have ended, and takes as many as the pool is about to start.
A store, a stream and a file's replay each subclass it, and say only how to talk to their source.
"""

import threading
from abc import ABC, abstractmethod
from collections import deque
from contextlib import suppress
from enum import IntEnum
from math import inf
from time import sleep

from glasspool.durable.pace import Pace
from glasspool.durable.suspects import Suspects
from glasspool.model.sourcing import Delivery, Host
from glasspool.threads import hooks
from glasspool.threads.clock import clock
from glasspool.threads.identity import PoolThread
from glasspool.threads.waker import Waker

#: Turns begin at least this far apart, so that quick jobs are taken and settled in batches. After
#: a turn that took a lone job, or left jobs that a worker will soon wait for, the gap is shorter.
BATCH_WINDOW, SHORT_WINDOW = 0.005, 0.001
#: A feeder that keeps up with a quick producer waits this long, to leave that the time to push.
LONG_WINDOW = 0.02

#: A drain, or a feeder that is leaving, gives up on a source that has failed for this long.
FAILURE_TIMEOUT = 10.0

#: A parked job needs no worker, so it leaves room for another, up to this many.
MAX_PARKED = 1000

#: The jobs that are taken ahead may need about this much memory.
MAX_BYTES = 16 << 20

#: The feeders of this process that have jobs in hand or may get some.
_running: set["Feeder"] = set()
hooks.after_fork(_running.clear)


class Phase(IntEnum):
    """How far a feeder is towards its end. The phase only ever rises."""

    OPEN = 0
    DRAINING = 1  # It takes jobs until the source has none that is due soon.
    CLOSING = 2  # It takes no more, and finishes those in hand.
    RECALLING = 3  # It gives back those that have not started.
    CANCELLING = 4  # It also asks the running ones to end, and gives them back.


class Feeder(ABC):
    """It belongs to one process, and implements `Collector` and most of `Source`."""

    is_store = False
    #: Whether a job that has died of a timeout stays in hand until its thread returns.
    keeps_overdue = True
    #: Whether it has been asked to take jobs. A store's may run before that, for shared limits.
    begun = True
    #: How often `heartbeat` and `renew` are called, in seconds.
    interval = 0.5

    def __init__(self, host: Host, thread_name: str) -> None:
        self.host = host
        self.phase = Phase.OPEN
        self.lease_ends = inf
        #: By id, the jobs that are in the pool, or whose threads have outlasted their timeouts.
        self.held: dict[str, Delivery] = {}
        #: The jobs whose outcomes the source has yet to hear. `exchange` takes them out.
        self.unsettled: list[Delivery] = []
        self.pace = Pace()
        #: When the source wants its next turn, if nothing wakes the feeder sooner.
        self.due_at = inf
        self.heartbeat_at = -inf
        #: How long the last exchange that brought jobs took.
        self.round_trip = 0.0
        #: Whether the last exchange took every job that the source had.
        self.emptied = False
        self.failing_since: float | None = None
        #: It is set once the source has heard every outcome, or never will.
        self.left = threading.Event()
        self.thread = PoolThread(thread_name, self._run)

        self._ended: deque[Delivery] = deque()
        self._waker = Waker()
        self._suspects = Suspects(self)
        self._renewing, self._has_left = threading.Lock(), False
        self._mean_size = 1.0  # of the jobs in the last batch
        self._refresh = self._reached = self._leaving = self._process_ending = False
        self._surplus = 0
        # `look_again` makes a new `_idle_request`. A turn that finds no work copies the one that it
        # began with to `_idle_confirmed`. While the two differ, the source may have jobs.
        self._idle_request = object()
        self._idle_confirmed: object = None

    # What a source provides. All but `renew` and `listen` run on the feeder's thread.

    @abstractmethod
    def exchange(self, room: int) -> list[Delivery]:
        """Record the outcomes of `unsettled`, and take up to `room` more jobs."""

    @abstractmethod
    def heartbeat(self) -> None:
        """Count the backlog and tidy up. This comes before the first exchange, and after errors."""

    @abstractmethod
    def report(self, error: Exception | None) -> None:
        """Say that the source has failed, or with None that it works again."""

    @abstractmethod
    def leave(self) -> None:
        """Take leave of the source, after the last exchange."""

    def exhausted(self) -> bool:
        """Whether a pool that holds none of the source's jobs may call itself idle."""
        return True

    def renew(self) -> None:  # noqa: B027
        """Keep the lease on the jobs in hand. This has a thread that runs no user code."""

    def listen(self, timeout: float) -> bool:
        """Wait for new jobs, on the lease's thread. Returns whether to take a turn."""
        self.left.wait(timeout)
        return False

    def disconnect(self) -> None:  # noqa: B027
        """Close the source's connections. Each of the two threads calls this as it ends."""

    @property
    def taking(self) -> bool:
        return self.phase < Phase.CLOSING and self.host.state in ("running", "draining")

    def width(self) -> int:
        """How many of the source's jobs the pool could be running."""
        return self.host.usable_workers

    # Any thread may call these.

    def start(self) -> None:
        self.host.wake()
        self.thread.start()
        _running.add(self)
        self.host.on_end(self.finish)

    def wake(self) -> None:
        if not self._waker.messages:
            self._waker.put()

    def collect(self, delivery: Delivery) -> None:
        self._ended.append(delivery)
        self.wake()

    def refresh(self) -> None:
        """Have the next turn, which comes at once, begin with a heartbeat."""
        self._refresh = True
        self.wake()

    def advance(self, phase: Phase) -> None:
        """Move on to a later phase. This is safe in a signal handler."""
        self.phase = max(self.phase, phase)
        self.wake()

    def look_again(self) -> None:
        """Keep the pool from being idle until a later turn has found no work."""
        if self.phase < Phase.CLOSING:  # From then on, the last request says what was left undone.
            self._idle_request = object()

    def finish(self, wait: bool = True) -> None:
        """Leave once the jobs in hand have ended, and wait until those that have are recorded."""
        self._leaving = True
        self.advance(Phase.CLOSING)
        if wait and self.thread.is_alive() and threading.current_thread() is not self.thread:
            # The feeder needs a turn after the timeout to say what it could not record.
            end = clock() + FAILURE_TIMEOUT + 2.0
            while not self.left.is_set() and clock() < end and not self._waits_for_threads():
                sleep(0.001)  # A Ctrl-C in `left.wait` could leave that event locked.

    def _waits_for_threads(self) -> bool:
        """Whether all that keeps the feeder is jobs that will not end soon."""
        outcomes = [delivery.outcome for delivery in list(self.held.values())]
        ended = any(each and not each.overdue for each in outcomes)
        # As the process ends, the feeder leaves without its running jobs, and gives them back.
        return bool(outcomes) and not (ended or self.unsettled or self._process_ending)

    @property
    def may_have_jobs(self) -> bool:
        return self._idle_confirmed is not self._idle_request

    @property
    def busy(self) -> bool:
        return self.may_have_jobs and self.phase < Phase.CLOSING

    @property
    def cut_short(self) -> bool:
        return bool(self.held or self.unsettled)

    # The lease's thread.

    def _keep_lease(self) -> None:
        while not self._has_left:
            renew_at = clock() + self.interval
            try:
                with self._renewing:
                    if not self._has_left:
                        self.renew()
                while (left := renew_at - clock()) > 0 and not self._has_left:
                    if self.listen(left):
                        self.wake()
            except Exception:  # The feeder's own thread meets the same error, and reports it.
                self.left.wait(self.interval)
        self.left.wait()
        self.disconnect()

    # The feeder's own thread.

    def _run(self) -> None:
        try:
            with suppress(RuntimeError):  # With no thread to spare, only its turns show it alive.
                PoolThread(f"{self.thread.name}-lease", self._keep_lease).start()
            while True:
                leaving, began = self._leaving, clock()
                self._waker.messages.clear()
                took = self._attempt_turn()
                told_all = not self.unsettled or self._has_failed_for_long()
                if leaving and told_all and (self._process_ending or not self.held):
                    break
                if (rest := began + self._window(took) - clock()) > 0:
                    sleep(rest)
                if not took:
                    soonest = min(self.heartbeat_at, self.due_at, self._suspects.due_at)
                    self._waker.get(soonest - clock())
            self._guarded_leave()
        finally:
            self._has_left = True
            _running.discard(self)
            self._suspects.release()
            self.disconnect()
            self.left.set()

    def _window(self, took: int) -> float:
        """Choose the least time from the start of a turn that took so many jobs to the next."""
        if 2 * took >= (self.host.max_queue or inf):  # Its producers may be waiting for room.
            return SHORT_WINDOW
        if took > self.width():
            return LONG_WINDOW if self.emptied else BATCH_WINDOW
        return BATCH_WINDOW if self.emptied and took > 1 else SHORT_WINDOW

    def _has_failed_for_long(self) -> bool:
        """A source that has never worked is more likely a wrong address than an outage."""
        timeout = FAILURE_TIMEOUT if self._reached else 0
        return self.failing_since is not None and clock() >= self.failing_since + timeout

    def _guarded_leave(self) -> None:
        with self._renewing:  # A renewal that came later would make it a member again.
            self._has_left = True
        try:
            self.leave()
        except Exception as error:
            if self.failing_since is None:
                self.report(error)

    def _attempt_turn(self) -> int:
        """Returns how many jobs it took."""
        try:
            took = self._turn()
        except Exception as error:
            if self.failing_since is None:
                self.failing_since = clock()
                self.report(error)
            if self.phase is Phase.DRAINING and self._has_failed_for_long():
                self.advance(Phase.RECALLING)
                self.host.review()
            sleep(0 if self._leaving and not self.unsettled else self.interval / 5)
            self.heartbeat_at = self.due_at = clock() + self.interval / 2
            return 0
        if self.failing_since is not None:
            self.report(None)
            self.failing_since = None
        return took

    def _turn(self) -> int:
        request = self._idle_request
        self._recall()
        self._sort_ended()
        if self._refresh or clock() >= self.heartbeat_at or self.failing_since is not None:
            self._refresh, self.heartbeat_at = False, inf
            self.heartbeat()  # It may ask for the next one sooner.
            self._reached, self.heartbeat_at = True, min(self.heartbeat_at, clock() + self.interval)
            self._shed()
        began = clock()
        room = max(self._room(), 0) if self.taking and not self._suspects.isolating else 0
        taken = self.exchange(room)
        for delivery in taken:
            self.held[delivery.id] = delivery
        if taken:  # An exchange that took nothing may not have reached the source.
            self.round_trip = clock() - began
            self._mean_size = 1 + sum([delivery.size for delivery in taken]) / len(taken)
        if cleared := self._suspects.clear_to_start(taken, self.held, bool(self.unsettled)):
            self.host.deliver(cleared)
        if taken:
            self._idle_confirmed = None
        elif self._idle_confirmed is not request and self._is_idle():
            self._idle_confirmed = request
            self.host.review()
        return len(taken)

    def _is_idle(self) -> bool:
        # A job that has an outcome and is still held waits only for its overdue thread.
        unfinished = any(delivery.outcome is None for delivery in self.held.values())
        return not (unfinished or self.unsettled or self._ended) and self.exhausted()

    def _recall(self) -> None:
        """Give back the waiting jobs if they are not about to start."""
        paused = self.host.state == "paused"
        if self.held and (self.phase >= Phase.RECALLING or paused or self._suspects.isolating):
            spared = None if paused or self.phase >= Phase.RECALLING else self._suspects.current
            others = [each for each in self.held.values() if each is not spared]
            self.host.recall(others, running=self.phase is Phase.CANCELLING)

    def _sort_ended(self) -> None:
        """Move the jobs that have ended from `held` to `unsettled`."""
        held, ended, ran = self.held, self._ended, 0
        if self._process_ending:  # Their threads will never return, so they die of their timeouts.
            ended.extend([each for each in held.values() if each.outcome is not None])
        for _ in range(len(ended)):
            delivery = ended.popleft()
            assert delivery.outcome is not None
            if delivery.outcome.overdue and self.keeps_overdue and not self._process_ending:
                continue
            if held.get(delivery.id) is delivery:
                self.unsettled.append(delivery)
                del held[delivery.id]
                delivery.release()
                ran += delivery.outcome.kind != "unrun"
        self.pace.note(ran)

    def _ahead(self) -> int:
        """How many jobs to hold beyond those that can run, so that no worker waits for a turn."""
        fit = int(MAX_BYTES / self._mean_size)
        ahead = min(self.pace.ahead(self.width(), self.round_trip), fit)
        return ahead if self.host.max_queue is None else min(ahead, self.host.max_queue // 2)

    def parked(self) -> int:
        """How many of the jobs in hand leave room for others, as they need no worker."""
        if not self.host.parks_jobs:
            return 0
        most = MAX_PARKED if self.host.max_queue is None else self.host.max_queue // 2
        return min(sum([each.parked for each in self.held.values()]), most, MAX_PARKED)

    def _room(self) -> int:
        overdue = self.host.has_overdue and sum([bool(d.outcome) for d in self.held.values()])
        return self.width() + self._ahead() + self.parked() + overdue - len(self.held)

    def _shed(self) -> None:
        """Give back what was taken ahead for quick jobs, if jobs have since turned slow."""
        before, self._surplus = self._surplus, -self._room()
        if (count := min(before, self._surplus)) > 0:
            waiting = [each for each in self.held.values() if not (each.started or each.parked)]
            self.host.recall(waiting[-count:])


@hooks.at_exit
def _record_last_outcomes() -> None:
    for feeder in list(_running):
        feeder._process_ending = True
        feeder.finish()
