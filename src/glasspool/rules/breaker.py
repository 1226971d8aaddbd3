"""The rule behind `breaker=`: it waits out an outage, and lets bad jobs die."""

import logging
import math
from enum import Enum, auto

from glasspool.model.options import Breaker
from glasspool.rules.rule import Fault, JobView, Load, Rule, Status

# The pause between probes grows slowly, because a probe is whichever job is first in line: sixty
# bad jobs in a row are behind it in about five seconds.
FIRST_PAUSE = 0.01
PAUSE_GROWTH = 1.06
# It grows more slowly still while untried jobs fail with errors that are neither refusals nor
# timeouts. The error only sets the pace: an outage can raise anything, so it never condemns a job.
DOUBTFUL_GROWTH = 1.02
LONGEST_PAUSE = 5.0
GRACE = 5.0  # how long a streak that is too short to open the breaker waits for one more job
WITNESSES = 3  # the jobs that must succeed at last to show that their failures were an outage
MOST_CLEARED = 10_000  # the ids of cleared jobs that are kept
RAMP = 8  # the job lengths that a reopening lasts at most


class State(Enum):
    CLOSED = auto()
    OPEN = auto()
    GAVE_UP = auto()


class CircuitBreaker(Rule):
    """Opens when `failures` different jobs fail in a row, and closes when a probe succeeds.

    The order of starts, and not of ends, says what "in a row" means. A call that was under way
    when the service went down may still succeed, and one that hung long ago may time out on a
    healthy service. Neither says how the service is now.

    Only a job's first failure counts. A job that has failed while others succeeded is probably a
    bad one, and the retries of all such jobs come together at the end of a batch. The jobs that
    failed while it was open are cleared, and count again, once a few of them have succeeded.
    """

    name = "breaker"

    def __init__(self, options: Breaker) -> None:
        self.options = options
        self._state = State.CLOSED
        self._good_start = -math.inf  # when the latest attempt that succeeded had started
        self._streak: set[int] = set()  # jobs that have started since then, and failed
        self._streak_start = math.inf  # when the earliest of them started
        self._streak_grew = -math.inf
        self._victims: set[int] = set()  # jobs that first failed in the latest outage
        self._witnesses = 0  # how many of them have since succeeded
        self._cleared: set[int] = set()  # victims of outages that have proved real
        self._failed_at = -math.inf
        self._error = ""
        self._opened_at = -math.inf
        self._probe: int | None = None  # the id of the job that is probing
        self._probe_at = -math.inf
        self._pause = FIRST_PAUSE
        self._passes = 0  # starts that are owed to late successes while it is open
        self._ramp_limit = 0  # how many may run at once while it reopens
        self._ramp_ends = -math.inf

    def opens_at(self, job: JobView, load: Load, now: float) -> float:
        if self._state is State.OPEN and not self._passes:
            return min(self._probe_at if self._probe is None else math.inf, self._gives_up_at)
        if now < self._ramp_ends and load.running >= self._ramp_limit:
            return self._ramp_ends
        return -math.inf

    def started(self, job: JobView, load: Load, now: float) -> None:
        if self._state is not State.OPEN or self._give_up_if_due(load, now):
            return
        if self._passes:
            self._passes -= 1
        else:
            self._probe = job.id

    def ended(
        self, job: JobView, load: Load, now: float, seconds: float, fault: Fault | None
    ) -> bool:
        self._ramp_limit += 1  # One more for each that ends doubles it in every job length.
        if fault is not None:
            return self._failed(job, load, now, now - seconds, fault)
        start = now - seconds
        if start > self._good_start:
            self._good_start = start
        if self._victims or self._cleared:
            self._witness(job)
        if self._streak:
            self._succeeded(job, load, now, start)
        return False

    def _witness(self, job: JobView) -> None:
        """Count a success. Victims that succeed at last show that the others were not bad jobs."""
        self._witnesses += job.id in self._victims
        if self._victims and self._witnesses >= WITNESSES:
            if len(self._cleared) > MOST_CLEARED:  # Jobs that were cancelled are never taken out.
                self._cleared.clear()
            self._cleared |= self._victims
            self._victims.clear()
        self._cleared.discard(job.id)

    def _succeeded(self, job: JobView, load: Load, now: float, start: float) -> None:
        if start < self._streak_start and job.id != self._probe:
            # The service may be full and not down, so the place that this job leaves is refilled.
            self._passes += 1
            return
        if self._state is not State.CLOSED:
            detail = f"a job succeeded after {now - self._opened_at:.1f} s"
            load.announce("breaker.closed", logging.INFO, detail)
            self._ramp_limit = load.running + 2
            self._ramp_ends = now + RAMP * (now - start)
        self._state, self._probe = State.CLOSED, None
        self._streak, self._streak_start = set(), math.inf

    def _failed(self, job: JobView, load: Load, now: float, start: float, fault: Fault) -> bool:
        """Returns whether the failure is excused, and so spends no retry."""
        if job.id == self._probe:
            self._probe = None
            if fault.outage:  # Any other error says nothing, so the next job probes at once.
                doubtful = fault.kind == "error" and not job.failed
                growth = DOUBTFUL_GROWTH if doubtful else PAUSE_GROWTH
                self._pause = min(self._pause * growth, LONGEST_PAUSE)
                self._probe_at = now + self._pause
        if not fault.outage:
            return False
        self._failed_at, self._error = now, fault.summary
        if self._state is State.CLOSED:
            self._count(job, load, now, start, fault)
        elif self._state is State.OPEN and not job.failed:
            self._victims.add(job.id)
        if self._state is State.CLOSED:
            # When jobs come slowly, the first of an outage run out of retries before it opens.
            dying = fault.retries > 0 and not fault.retries_left
            return dying and len(self._streak) > 1 and now < self._streak_grew + GRACE
        return self._state is State.OPEN and not self._give_up_if_due(load, now)

    def _count(self, job: JobView, load: Load, now: float, start: float, fault: Fault) -> None:
        """Add the job to the streak if its failure is news, which may open the breaker."""
        # After a restart, stored jobs that have spent no retry were victims in the last process.
        restarted = self._good_start == -math.inf and 0 < fault.retries == fault.retries_left
        cleared = restarted or job.id in self._cleared
        self._cleared.discard(job.id)
        self._victims.discard(job.id)
        if (cleared or not job.failed) and start >= self._good_start:
            self._streak.add(job.id)
            self._streak_start, self._streak_grew = min(start, self._streak_start), now
            if len(self._streak) >= self.options.failures:
                self._open(load, now, fault)

    def _open(self, load: Load, now: float, fault: Fault) -> None:
        self._state, self._opened_at, self._ramp_ends = State.OPEN, now, -math.inf
        self._pause, self._probe_at, self._passes = FIRST_PAUSE, now + FIRST_PAUSE, 0
        self._victims, self._witnesses = set(self._streak), 0
        jobs = "a job" if len(self._streak) == 1 else f"{len(self._streak)} jobs in a row"
        detail = f"{jobs} failed: {self._error}"
        if fault.kind == "error" and self.options.on is None:
            detail += "; if that is bad input, name only an outage's errors in Breaker(on=...)"
        load.announce("breaker.opened", logging.WARNING, detail)

    @property
    def _gives_up_at(self) -> float:
        return self._opened_at + self.options.give_up_after

    def _give_up_if_due(self, load: Load, now: float) -> bool:
        if now < self._gives_up_at:
            return False
        self._state = State.GAVE_UP
        load.announce("breaker.gave_up", logging.ERROR, self._gave_up())
        return True

    def _gave_up(self) -> str:
        return (
            f"gave up after {self.options.give_up_after:g} s, so jobs run and die as usual until "
            f"one succeeds; last error: {self._error}"
        )

    def forgettable_at(self) -> float:
        return self._failed_at + (60 if self._state is State.CLOSED else self.options.give_up_after)

    def holding(self, load: Load, now: float) -> str:
        if self._state is State.OPEN:
            return f"its open breaker ({self._error})"
        return "its breaker, which lets jobs back in gradually after an outage"

    def status(self, load: Load, now: float) -> Status:
        if self._state is State.CLOSED:
            return Status(0, "closed, and speeding up again" if now < self._ramp_ends else "closed")
        if now >= self._gives_up_at:
            return Status(1, self._gave_up(), alarming=True)
        detail = (
            f"open for {now - self._opened_at:.0f} s, trying one job at a time for "
            f"{self._gives_up_at - now:.0f} s more at most; last error: {self._error}"
        )
        return Status(1, detail, alarming=True)
