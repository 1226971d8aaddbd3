"""A consumer's thread. Each round it reports outcomes, renews what it holds, and takes more."""

import math
import threading
import time
from contextlib import suppress
from time import monotonic

from glasspool.events import INFO, WARNING
from glasspool.protocols import Port
from glasspool.records.options import Backoff
from glasspool.records.text import describe
from glasspool.streams.bell import Bell
from glasspool.streams.dead import DeadStream
from glasspool.streams.group import Group
from glasspool.streams.intake import Intake
from glasspool.streams.jobs import Jobs
from glasspool.streams.outbox import Outbox
from glasspool.streams.report import Report
from glasspool.threads.identity import PoolThread
from glasspool.threads.waker import Waker

#: How long a closing consumer keeps trying to reach Redis with its last outcomes.
PATIENCE = 5.0

_GLANCE = 0.05  # how often it looks at the pool's state
_LINGER = 0.005  # how long an outcome waits for its batch to fill
_TRUCE = 10.0
_TIDY_EVERY = 60.0


class Pump:
    def __init__(self, port: Port, group: Group, dead: DeadStream) -> None:
        self._pool = port.host
        self._group = group
        self._wakes = Waker()
        self.report = Report(group, port.host.events, port.name)
        self._bell = Bell(group, self._ring)
        self._jobs = Jobs(port, self.wake)
        self._intake = Intake(group, self._jobs, self.report, self._bell)
        self._outbox = Outbox(group, dead, self._jobs, self.report, self._renew)
        self.thread = PoolThread("glasspool-stream", self._run)

        self._beat = min(group.claim_after / 4, 0.5)
        self._backoff = Backoff(min(0.05, self._beat), 2, min(group.claim_after / 4, 2.0))
        self._failures = 0  # in a row
        self._beat_at = self._renew_at = self._tidy_at = 0.0
        self._give_up_at = math.inf
        self._surplus = 0  # at the last beat

        # Any thread may turn these on, and then calls `wake`.
        self.closing = False  # take nothing more
        self.recalling = False  # and cancel the jobs
        self.abandoning = False  # and do not wait for them
        #: Set once Redis has heard of every entry, or never will.
        self.settled = threading.Event()

    def wake(self) -> None:
        if not self._wakes.messages:
            self._wakes.put()

    def _ring(self) -> None:
        self._intake.readable = True
        self.wake()

    def _run(self) -> None:
        try:
            self._bell.start()
            while not self._over():
                self._round()
                busy = self._jobs.batch > 1 and self._jobs.unfinished
                self._wakes.get(_LINGER if busy else min(_GLANCE, self._beat))
            self._leave()
        finally:
            self.report.closed = True
            self._bell.close()
            self.settled.set()
        with suppress(Exception):  # without this consumer, the lease of each runs out
            while self._outbox.overdue:
                time.sleep(self._beat)
                self._outbox.follow_up()
        self._group.server.hang_up()

    def _over(self) -> bool:
        if not self.closing or self._jobs.unfinished:
            return False
        self._give_up_at = min(self._give_up_at, monotonic() + PATIENCE)
        return not self._jobs.held or monotonic() > self._give_up_at

    def _round(self) -> None:
        jobs = self._jobs
        if self._pool.closed:
            self.closing = True
        if self.recalling:
            jobs.recall(jobs.unfinished)
        elif self.closing and self._pool.state == "paused":
            jobs.recall(jobs.waiting())
        jobs.collect()
        if self.abandoning:
            jobs.abandon()
        self._intake.review(self.closing)
        try:
            if self._failures or not self.report.connected:
                self._rejoin()
            self._outbox.send()
            self._renew()
            if monotonic() >= self._beat_at:
                self._heartbeat()
            if not self.closing and self._pool.state == "running":
                self._intake.take()
        except Exception as error:
            self._failed(error)
        else:
            self._worked()
            if self.closing and not jobs.held:
                self.wake()

    def _heartbeat(self) -> None:
        group, now = self._group, monotonic()
        self._outbox.follow_up()
        self.report.totals = group.totals()
        if now >= self._tidy_at:
            self._tidy_at = now + _TIDY_EVERY
            group.tidy(leaving=False)
        self._shed()
        self._intake.readable = self._intake.claimable = True
        self._beat_at = now + self._beat

    def _renew(self) -> None:
        if (now := monotonic()) >= self._renew_at:
            if self._jobs.held:
                self._let_go(self._group.renew(self._jobs.held))
            self._renew_at = now + self._beat

    def _let_go(self, claimed: list[bytes]) -> None:
        jobs = self._jobs
        if lost := [entry for entry in map(jobs.held.__getitem__, claimed) if not entry.lost]:
            for entry in lost:
                entry.lost = True
            jobs.recall(entry for entry in jobs.waiting() if entry.lost)
            detail = "another consumer claimed entries that this one did not renew in time"
            self.report.emit("lost", WARNING, detail, jobs=len(lost))

    def _shed(self) -> None:
        """Give back what it read ahead for quick jobs, if the jobs have since turned slow."""
        jobs, size = self._jobs, self._jobs.size()
        before, self._surplus = self._surplus, len(jobs.unfinished) - size.limit
        count = min(before, self._surplus)
        if count > size.width and self._pool.state == "running":
            jobs.recall([entry for entry in jobs.waiting() if not entry.attempts][-count:])

    def _rejoin(self) -> None:
        if self._group.join():
            detail = "the group was gone, so it was made again, from the stream's beginning"
            self.report.emit("group_recreated", WARNING, detail)
        self._beat_at = self._renew_at = 0.0
        self._intake.truce_until = monotonic() + min(self._group.claim_after, _TRUCE)

    def _failed(self, error: Exception) -> None:
        self._failures += 1
        lost_group = "NOGROUP" in str(error) and self._failures == 1
        if self.report.connected and not lost_group:
            self.report.connected = False
            detail = f"cannot use {self._group.server.address}, and will keep trying"
            self.report.emit("disconnected", WARNING, detail, error=describe(error))
        self._group.server.hang_up()  # the address may lead to another server by now
        until = monotonic() + self._backoff(self._failures)
        while (left := until - monotonic()) > 0:
            time.sleep(min(left, _GLANCE))
            if (self.closing or self._pool.closed) and not self._jobs.held:
                break

    def _worked(self) -> None:
        self._failures = 0
        if not self.report.connected:
            self.report.connected = True
            self.report.emit("reconnected", INFO, f"using {self._group.server.address} again")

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
