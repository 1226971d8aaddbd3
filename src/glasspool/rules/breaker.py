"""The rule behind `breaker=`: it waits out an outage, and lets bad jobs die."""

import logging
from math import inf, log2
from zlib import crc32

from glasspool.model.options import Breaker
from glasspool.rules.rule import Fault, JobView, Load, Rule, Status

# The pause between probes is a small share of the outage so far. A probe is whichever job is first
# in line, so sixty bad jobs in a row are behind it in about five seconds.
FIRST_PAUSE, PAUSE_SHARE, LONGEST_PAUSE = 0.01, 0.06, 5.0
# A probe holds up the next one for this long, or ten times as long as the last failure took.
PROBE_TIMEOUT = 2.0
#: After an outage, the allowed concurrency doubles at least once in this many seconds.
LONGEST_STEP = 0.2
GRACE = 5.0  # how long a streak that is too short to open the breaker waits for one more job
MEMORY = 600.0  # how long jobs that failed while others got answers stay under suspicion
MOST_MARKS = 32


class CircuitBreaker(Rule):
    """Opens when the service is unreachable or jobs fail in a row, and closes when it answers.

    The order of starts, and not of ends, says what "in a row" means: a call that was under way
    when the service went down may still succeed, and that says nothing of the service now.

    Processes share a breaker by keeping its attributes as JSON. So they are few and plain, healthy
    traffic changes none, and none waits for the end of an attempt, whose process may have died.
    """

    name = "breaker"

    def __init__(self, options: Breaker) -> None:
        self.options = options
        # The streak is the jobs that have failed since the service last answered.
        self.streak = 0
        self.marks: list[int] = []  # short hashes of the ids of its latest jobs
        self.streak_start = inf  # when the earliest of its attempts started
        self.grew_at = self.grace_ends = self.failed_at = self.cleared_at = -inf
        self.error, self.failure_took = "", 0.0
        self.opened_at: float | None = None
        self.gave_up = False
        self.probe_at = self.probe_expires = self.probed_at = -inf
        self.unproven = False  # No job that failed in the last outage has succeeded yet.
        self.closed_at, self.ramp_from, self.ramp_step = -inf, 1, 0.0

    def opens_at(self, job: JobView, load: Load, now: float) -> float:
        if self.opened_at is not None:
            probe_at = max(self.probe_at, self.probe_expires if load.running else -inf)
            return min(probe_at, self._gives_up_at)
        if load.running < self.ramp_from:
            return -inf
        return self.closed_at + self.ramp_step * log2((load.running + 1) / self.ramp_from)

    def started(self, job: JobView, load: Load, now: float) -> None:
        if self._is_open(load, now):
            self.probed_at = now
            self.probe_expires = now + max(PROBE_TIMEOUT, 10 * self.failure_took)

    def ended(
        self, job: JobView, load: Load, now: float, seconds: float, fault: Fault | None
    ) -> bool:
        start = now - seconds
        if fault is None or fault.kind in ("rejected", "unknown"):
            if self.streak:
                self._answered(load, now, start)
            if self.unproven and job.failed and fault is None:
                self.unproven = False
            return False
        if fault.outage:
            self.failed_at, self.error = now, fault.summary[:160]
        if self.opened_at is None:
            return fault.outage and self._count(job, load, now, start, fault)
        if start >= self.opened_at - FIRST_PAUSE / 2:  # A probe failed, give or take rounding.
            pause = min(FIRST_PAUSE + PAUSE_SHARE * (now - self.opened_at), LONGEST_PAUSE)
            self.probe_at, self.failure_took = now + pause, seconds
            if start >= self.probed_at - 0.001:  # Otherwise a later probe is still under way.
                self.probe_expires = -inf
        return self._is_open(load, now) and (fault.outage or fault.kind == "overloaded")

    def _answered(self, load: Load, now: float, start: float) -> None:
        """End the streak, unless the attempt that got the answer is older than the streak."""
        if start < self.streak_start:
            # The service may be full and not down, so the place that this job leaves is refilled.
            self.probe_expires = -inf
            return
        if self.opened_at is not None:
            outage = now - self.opened_at
            load.announce("breaker.closed", logging.INFO, f"a job got through after {outage:.1f} s")
            self.closed_at, self.ramp_from = now, load.running + 2
            self.ramp_step = min(now - start, outage / 8, LONGEST_STEP)
            self.opened_at, self.gave_up, self.unproven = None, False, True
        self.streak, self.marks, self.streak_start, self.cleared_at = 0, [], inf, now

    def _count(self, job: JobView, load: Load, now: float, start: float, fault: Fault) -> bool:
        """Count a failure while the breaker is closed. Returns whether it is excused."""
        mark = crc32(str(job.id).encode()) & 0xFFFF
        again = job.failed > 0 and mark in self.marks
        if not again:
            if self._is_suspect(job, now, fault):
                return False
            # When jobs come slowly, the streak waits longer for its next one.
            gap = min(now - self.grew_at, MEMORY / 2) if self.streak else 0
            self.grew_at, self.grace_ends = now, now + max(GRACE, 2 * gap)
            self.streak, self.marks = self.streak + 1, [*self.marks, mark][-MOST_MARKS:]
            self.streak_start = min(start, self.streak_start)
        # One refusal among calls that are still under way may be chance, and they will soon tell.
        down = fault.kind == "unreachable" and (again or not load.running)
        if down or self.streak >= self.options.failures:
            self.opened_at, self.probe_at, self.probe_expires = now, now + FIRST_PAUSE, -inf
            self.streak_start, self.failure_took = start, now - start
            jobs = "a job" if self.streak == 1 else f"{self.streak} jobs in a row"
            load.announce("breaker.opened", logging.WARNING, f"{jobs} failed: {self.error}")
        # A job spends one retry on a streak, which marks it as a suspect if others succeed.
        spends = fault.retries_left and not again
        return not spends and (self.opened_at is not None or now < self.grace_ends)

    def _is_suspect(self, job: JobView, now: float, fault: Fault) -> bool:
        """Whether a job has failed before while others got answers, and so is probably bad.

        The retries of all such jobs come together at the end of a batch, and must not open the
        breaker. The victims of an outage are cleared once one of them has succeeded.
        """
        if not job.failed or now > self.cleared_at + MEMORY:
            return False
        real_outage = now < self.closed_at + MEMORY and not self.unproven
        victim = fault.retries_left == fault.retries or fault.kind == "unreachable"
        return not (real_outage and victim)

    @property
    def _gives_up_at(self) -> float:
        return inf if self.opened_at is None else self.opened_at + self.options.give_up_after

    def _is_open(self, load: Load, now: float) -> bool:
        """Whether jobs are being held back. This gives up if the time for that has come."""
        if now >= self._gives_up_at and not self.gave_up:
            self.gave_up = True
            load.announce("breaker.gave_up", logging.ERROR, self.status(load, now).detail)
        return self.opened_at is not None and not self.gave_up

    def forgettable_at(self) -> float:
        return self.failed_at + (60 if self.opened_at is None else self.options.give_up_after)

    def holding(self, load: Load, now: float) -> str:
        if self.opened_at is not None:
            return f"its open breaker ({self.error})"
        return "its breaker, which lets jobs back in gradually after an outage"

    def status(self, load: Load, now: float) -> Status:
        if self.opened_at is None:
            ramping = now < self.closed_at + 8 * self.ramp_step
            return Status(0, "closed, and speeding up again" if ramping else "closed")
        detail = (
            f"open for {now - self.opened_at:.0f} s, trying one job at a time for "
            f"{self._gives_up_at - now:.0f} s more at most"
            if now < self._gives_up_at
            else f"gave up after {self.options.give_up_after:g} s, so jobs run and die as usual "
            "until one succeeds"
        )
        return Status(1, f"{detail}; last error: {self.error}", alarming=True)
