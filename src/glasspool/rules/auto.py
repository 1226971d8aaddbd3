"""The rule behind `max_concurrency="auto"`."""

import logging
import math
from typing import NamedTuple

from glasspool.rules.auto_brake import Brake
from glasspool.rules.auto_curve import Curve
from glasspool.rules.rule import Fault, JobView, Load, Rule, Status

START = 4
FEWEST = 6  # successes in a round
LEAST_WORK = 0.02  # seconds of attempts in a round, so that the fit costs little beside them
JITTER = 0.04  # the relative error of a round, however many attempts it has
TRIAL_EVERY = 4  # rounds
PATIENCE = 1.0  # seconds without an end, beyond a few job lengths, that make a stall
REMEMBER = 60.0  # seconds for which an idle key's limit, or one that ended a stall, is kept
ANNOUNCE_EVERY = 10.0  # seconds


class Stall(NamedTuple):
    """The moment at which a job was last let in past the limit."""

    job: int | str
    running: int
    seconds: float  # since anything had ended


class AutoConcurrency(Rule):
    """Finds the least concurrency that gives the best throughput, and follows it.

    It works in rounds of as many successes as the limit, which take about one job length. A round
    in which the limit kept jobs waiting is a measurement. `Curve` fits the service's knee to all
    the recent measurements and names the next limit, at most double the last. Every few rounds
    it tries a little more or a little less, or it would never see the service change.

    Two things do not wait for a round to end:

    - Failures beyond the usual lower the limit at once. See `Brake`. Those that the search itself
      caused are excused.
    - If nothing ends for a long time, the running jobs may be waiting for queued ones, so one more
      is let in, and then more. They may also just be long, so the waits between them grow.
    """

    name = "auto"

    def __init__(self) -> None:
        self.limit = START
        self._why = "no more have been needed yet"
        self._curve: Curve | None = None  # A key that never has a backlog never needs one.
        self._brake: Brake | None = None  # Nor does one that never fails.
        self._rounds = 0
        self._proven = START  # the limit of the last whole round
        self._spread = self._spread_count = 0.0  # of the lengths of attempts, in recent rounds
        self._length = 0.0  # near the longest of the recent attempts
        self._active_at = self._ended_at = self._needed_until = self._announced_at = -math.inf
        self._let_in = 0  # in the present stall
        self._stall: Stall | None = None
        self._needed = 1  # the concurrency that ended the last stall
        self._announced = START
        self._begin_round(START)

    def _begin_round(self, limit: int) -> None:
        self.limit = limit
        self._size = limit * math.ceil(FEWEST / limit)
        self._done = self._failures = self._full = self._peak = 0
        self._busy = self._seconds = self._squares = 0.0

    def opens_at(self, job: JobView, load: Load, now: float) -> float:
        if load.running < self.limit or (load.blocked and _working(load) < self.limit):
            return -math.inf
        # At a service that thrashes, lengths grow as the square of the load. The stall must grow
        # faster in the end, or no job would ever finish.
        stall = PATIENCE * (1 + self._let_in / 4) ** 2 * max(self._let_in / 12, 1)
        return self._active_at + 4 * self._length + stall

    def started(self, job: JobView, load: Load, now: float) -> None:
        if load.running > self.limit and _working(load) > self.limit:
            self._let_in += 1
            self._stall = Stall(job.id, _working(load), now - self._active_at)
            self._why = "more are let in while none ends, in case they wait for each other"
        elif not self._let_in:
            self._active_at = now

    def ended(
        self, job: JobView, load: Load, now: float, seconds: float, fault: Fault | None
    ) -> bool:
        working = 1 + (_working(load) if load.blocked else load.running)
        gap = now - self._ended_at
        self._busy += working * (gap if gap < seconds else seconds)
        self._active_at = self._ended_at = now
        self._let_in = 0
        if self._stall is not None and self._stall.job == job.id:
            self._end_stall(self._stall, now, seconds)
        longer = seconds - self._length
        self._length += longer * (0.5 if longer > 0.0 else 0.1)
        if fault is not None and fault.kind == "rejected":  # That says nothing of the load.
            return False
        if fault is not None:
            return self._failed(job, load, now, seconds, fault)
        if self._brake is not None and (limit := self._brake.succeeded(self.limit)) > self.limit:
            self._why = "jobs are succeeding again"
            self._begin_round(limit)
            return False
        if working > self.limit:  # A lowered limit has not yet taken effect.
            self._begin_round(self.limit)
            return False
        if working == self.limit and load.waiting:
            self._full += 1
        if working > self._peak:
            self._peak = working
        self._done += 1
        self._seconds += seconds
        self._squares += seconds * seconds
        if self._done >= self._size:
            self._end_round(load, now)
        return False

    def _end_stall(self, stall: Stall, now: float, seconds: float) -> None:
        """If the last job to be let in was quick, the others were not long but waiting for it."""
        self._stall = None
        if seconds < stall.seconds / 2:
            self._needed, self._needed_until = stall.running, now + REMEMBER
            self._why = "raised because jobs were waiting for each other"
            self._begin_round(max(self.limit, stall.running))

    def _failed(self, job: JobView, load: Load, now: float, seconds: float, fault: Fault) -> bool:
        brake = self._brake = self._brake or Brake()
        counts = job.failed < 2  # A job that keeps failing says more of itself than of the load.
        self._failures += counts
        probing = counts and self.limit > self._proven
        if counts and brake.overloaded(self.limit, now - seconds):
            if self._curve and self._done > 1 and self._seconds:
                # Otherwise the curve would see only the lucky rounds at a limit that is too high.
                self._curve.learn(self.limit, *self._measure())
            limit = brake.cut(self.limit, load.running, now, seconds, fault.retries > 0)
            self._proven, self._needed = limit, 1
            self._why = f"lowered because jobs were failing: {fault.summary}"
            self._begin_round(limit)
        # Neither of these lasts without successes, so no job is excused for ever.
        if probing or now - seconds <= brake.quiet_at:
            return fault.retries > 0 and (fault.kind != "failed" or not fault.retries_left)
        # Soon after an overload, the limit may still be a little too high without showing it.
        doubtful = self.limit > 1 and now < brake.quiet_at + 30 * self._length
        return doubtful and not fault.retries_left and job.failed < 2 * fault.retries

    def _end_round(self, load: Load, now: float) -> None:
        if self._seconds < LEAST_WORK:
            self._size *= 2
            return
        self._proven = limit = self.limit
        if self._full <= self._done / 8:
            if load.waiting:  # The limit follows whatever binds, or it could never be tested again.
                limit, self._why = self._peak, "another limit, or the pool's size, binds first"
            else:
                self._why = "no more are needed at present"
        elif self._brake is None or now >= self._brake.quiet_at:
            self._curve = self._curve or Curve()
            self._curve.learn(limit, *self._measure())
            limit = self._choose(self._curve, load, now)
        self._begin_round(limit)

    def _measure(self) -> tuple[float, float]:
        """The round's latency, and the variance of its relative error."""
        done, failing = self._done, self._failures / self._done
        # The time that all attempts spent running shows a new limit at once. The lengths of those
        # that ended lag behind it, and leave out any that the service keeps waiting.
        mean = self._seconds / done
        latency = self._busy / done or mean
        # Jobs are taken to be uneven, with a spread of 1, until enough of them say otherwise.
        keep = min(1, 200 / (self._spread_count + 1))
        spread = (self._squares / mean**2 - done) * (done + 2) / (done - 1)
        self._spread = self._spread * keep + spread
        self._spread_count = self._spread_count * keep + done
        spread = (self._spread + 8) / (self._spread_count + 8) + 1.5 * failing
        # A round whose two latencies disagree was not steady, and counts for less.
        variance = spread / done + JITTER**2 + 0.15 * math.log(latency / mean) ** 2
        # Failures count against a limit, even when they take nothing from its throughput.
        return latency * (1 + 1.5 * failing), variance

    def _choose(self, curve: Curve, load: Load, now: float) -> int:
        least = self._needed if now < self._needed_until else 1
        most = load.ceiling
        if self._brake is not None:
            most = self._brake.ease(self.limit, self._done, most)
        wanted = curve.best(self.limit)
        best = min(max(wanted, least), most)
        if best >= 1.9 * self.limit:
            self._why = "rising, as more at once have given more throughput"
            return best
        if wanted > most:
            refused = "more at once have made jobs fail"
            self._why = "max_workers allows no more" if most == load.ceiling else refused
        elif wanted >= least:
            self._why = "more would add little throughput"
        self._announce(best, load, now)
        self._rounds += 1
        if self._rounds % TRIAL_EVERY or best <= self.limit // 2:
            return best
        trial = curve.trial(best, -1 if self._rounds // TRIAL_EVERY % 2 else 1)
        trial = min(max(trial, least), most, 2 * self.limit)
        if trial != best:
            self._why = f"a brief trial, to check that {best} is still the best"
        return trial

    def _announce(self, best: int, load: Load, now: float) -> None:
        low, high = sorted((best, self._announced))
        if high > 1.5 * low + 1 and now >= self._announced_at + ANNOUNCE_EVERY:
            detail = f"from {self._announced} to {best} at once: {self._why}"
            load.announce("limit.changed", logging.INFO, detail)
            self._announced, self._announced_at = best, now

    def forgettable_at(self) -> float:
        learned = self._curve or self._brake or self.limit != START
        return self._active_at + REMEMBER if learned else -math.inf

    def holding(self, load: Load, now: float) -> str:
        return f"its automatic limit of {self.limit} at once"

    def status(self, load: Load, now: float) -> Status:
        limit = min(self.limit, load.ceiling)
        return Status(limit, f"{limit} at once: {self._why}")


def _working(load: Load) -> int:
    """The running attempts, but for those that wait for another job of the pool.

    Only half the pool is left out, so that those other jobs still find workers.
    """
    return load.running - min(load.blocked, load.running, load.ceiling // 2)
