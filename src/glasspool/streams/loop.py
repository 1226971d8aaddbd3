"""A consumer's thread. Each round it reports outcomes, renews what it holds, and takes more."""

import math
import threading
import time
from contextlib import suppress

from glasspool.model.events import INFO, WARNING
from glasspool.model.options import Backoff
from glasspool.model.protocols import Port
from glasspool.model.text import describe
from glasspool.streams.arrivals import Arrivals
from glasspool.streams.dead import DeadStream
from glasspool.streams.group import ConsumerGroup
from glasspool.streams.intake import Intake
from glasspool.streams.jobs import Jobs
from glasspool.streams.lines import KeyLines
from glasspool.streams.outbox import Outbox
from glasspool.streams.prefetch import Size
from glasspool.streams.report import Reporter
from glasspool.threads.clock import clock
from glasspool.threads.identity import PoolThread
from glasspool.threads.waker import Waker

#: How long a closing consumer keeps trying to reach Redis with its last outcomes.
PATIENCE = 5.0

_POLL = 0.05  # how often it looks at the pool's state
_LINGER = 0.005  # how long an outcome waits for its batch to fill
_GRACE = 10.0
_TIDY_EVERY = 60.0


class ConsumerLoop:
    def __init__(self, port: Port, group: ConsumerGroup, dead: DeadStream) -> None:
        self._pool = port.host
        self._task = port.name
        self._group = group
        self._wakes = Waker()
        self.report = Reporter(group, port.host.events, port.name)
        self._arrivals = Arrivals(group, self._arrived)
        self._jobs = Jobs(port, self.wake)
        self._lines = KeyLines(port, self._jobs)
        self._intake = Intake(group, self._jobs, self._lines, self.report, self._arrivals)
        self._outbox = Outbox(group, dead, self._jobs, self.report, self._renew)
        self.thread = PoolThread("glasspool-stream", self._run)

        self._beat = min(group.claim_after / 4, 0.5)
        self._backoff = Backoff(min(0.05, self._beat), 2, min(group.claim_after / 4, 2.0))
        self._failures = 0  # in a row
        self._beat_at = self._renew_at = self._tidy_at = 0.0
        self._failed_from = 0.0  # when the first round of the last outage began
        self._give_up_at = math.inf
        self._surplus = 0  # at the last beat

        # Any thread may turn these on, and then calls `wake`.
        self.closing = False  # take nothing more
        self.exiting = False  # and give back the entries that are not running
        self.recalling = False  # and cancel the running jobs too
        #: Set once Redis has heard of every entry, or never will.
        self.settled = threading.Event()

    @property
    def holding(self) -> bool:
        return bool(self._jobs.held)

    def wake(self) -> None:
        if not self._wakes.messages:
            self._wakes.put()

    def _arrived(self) -> None:
        self._intake.readable = True
        self.wake()

    def _run(self) -> None:
        try:
            self._arrivals.start()
            while not self._over():
                self._round()
                busy = self._jobs.batch > 1 and self._jobs.unfinished
                self._wakes.get(_LINGER if busy else min(_POLL, self._beat))
            self._leave()
        finally:
            self.report.closed = True
            self._arrivals.close()
            self.settled.set()
        with suppress(Exception):  # without this consumer, the lease of each runs out
            while self._outbox.overdue:
                time.sleep(self._beat)
                self._outbox.follow_up()
        self._group.connection.disconnect()

    def _over(self) -> bool:
        if not self.closing or self._jobs.unfinished:
            return False
        self._give_up_at = min(self._give_up_at, clock() + PATIENCE)
        return not self._jobs.held or clock() > self._give_up_at

    def _round(self) -> None:
        jobs, began = self._jobs, clock()
        if self._pool.closed:
            self.closing = True
        if self.recalling:
            jobs.recall(jobs.unfinished)
        elif self.exiting or (self.closing and self._pool.state == "paused"):
            jobs.withdraw(jobs.waiting())
        jobs.collect()
        self._intake.review(self.closing)
        try:
            if self._failures or not self.report.connected:
                self._rejoin()
            self._outbox.send()
            self._renew()
            if clock() >= self._beat_at:
                self._heartbeat()
            if not self.closing and self._pool.state == "running" and self._intake.take():
                self.wake()
        except Exception as error:
            if began > self._intake.grace_until and not self._failures:
                self._failed_from = began
            self._failed(error)
        else:
            self._worked()
            if self.closing and not jobs.held:
                self.wake()

    def _heartbeat(self) -> None:
        group, now = self._group, clock()
        self._outbox.follow_up()
        self.report.totals = group.totals()
        if now >= self._tidy_at:
            self._tidy_at = now + _TIDY_EVERY
            group.tidy(leaving=False)
        if now < self._intake.grace_until:
            # A read that timed out may reach Redis even after the reconnection, so keep looking.
            group.recover(self._jobs.held, clock() - self._failed_from + 1)
        if not self.report.totals.unread or self._held_on_purpose():
            self.report.not_stalled()
        size = self._jobs.size()
        if opened := self._lines.review(self.report.totals.lines, size):
            detail = "a key fails or is at its limit, so its further entries wait in Redis, under "
            detail += b", ".join(opened).decode(errors="replace")
            self.report.emit("set_aside", INFO, detail)
        self._shed(size)
        self._intake.readable = self._intake.claimable = True
        self._beat_at = now + self._beat

    def _held_on_purpose(self) -> bool:
        stats = self._pool.stats()
        timed = (hold for hold in stats.holds if hold.key is None and hold.opens_in is not None)
        limited = any(hold.task in (None, self._task) for hold in timed)
        return limited or self.closing or stats.state != "running"

    def _renew(self) -> None:
        if (now := clock()) >= self._renew_at:
            if self._jobs.held:
                self._let_go(self._group.renew(self._jobs.held))
            # Renewing costs Redis time for each entry, so a great many are renewed less often.
            wait = self._beat * max(len(self._jobs.held) / 1000, 1)
            self._renew_at = now + min(wait, self._group.claim_after / 4)

    def _let_go(self, claimed: list[bytes]) -> None:
        jobs = self._jobs
        if lost := [entry for entry in map(jobs.held.__getitem__, claimed) if not entry.lost]:
            for entry in lost:
                entry.lost = True
            jobs.withdraw(lost)
            detail = "another consumer claimed entries that this one did not renew in time"
            self.report.emit("lost", WARNING, detail, jobs=len(lost))

    def _shed(self, size: Size) -> None:
        """Give back what it read ahead for quick jobs, if the jobs have since turned slow."""
        jobs = self._jobs
        before, self._surplus = self._surplus, len(jobs.unfinished) - size.limit
        count = min(before, self._surplus)
        if count > size.width and self._pool.state == "running":
            jobs.withdraw([entry for entry in jobs.waiting() if not entry.attempts][-count:])

    def _rejoin(self) -> None:
        if self._group.join():
            detail = "the group was gone, so it was made again, from the stream's beginning"
            self.report.emit("group_recreated", WARNING, detail)
        self._beat_at = self._renew_at = 0.0
        self._intake.grace_until = clock() + min(self._group.claim_after, _GRACE)

    def _failed(self, error: Exception) -> None:
        self._failures += 1
        lost_group = "NOGROUP" in str(error) and self._failures == 1
        if self.report.connected and not lost_group:
            self.report.connected = False
            detail = f"cannot use {self._group.connection.address}, and will keep trying"
            self.report.emit("disconnected", WARNING, detail, error=describe(error))
        self._group.connection.disconnect()  # the address may lead to another server by now
        until = clock() + self._backoff(self._failures)
        while (left := until - clock()) > 0:
            time.sleep(min(left, _POLL))
            if (self.closing or self._pool.closed) and not self._jobs.held:
                break

    def _worked(self) -> None:
        self._failures = 0
        if not self.report.connected:
            self.report.not_stalled()
            self.report.connected = True
            self.report.emit("reconnected", INFO, f"using {self._group.connection.address} again")

    def _leave(self) -> None:
        if held := len(self._jobs.held):
            detail = "closed before Redis heard how entries ended, so they will be delivered again"
            self.report.emit("unacknowledged", WARNING, detail, jobs=held)
        elif self.report.connected:
            with suppress(Exception):  # nothing is lost without these
                self._outbox.follow_up()
                self.report.totals = self._group.totals()
                self._group.tidy(leaving=True)
        self._intake.review(closing=True)
        self.report.emit("closed", INFO, f"consumer {self._group.consumer} has left")
