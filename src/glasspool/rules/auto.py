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
STALL_TIMEOUT = 1.0  # seconds without an end, beyond a few job lengths, that make a stall
PACE, CROWD = 16, 24  # A stall lets in this many jobs a second, until this many are running.
SWAMPED = 60.0  # seconds that one of the first jobs may take before the crowd is blamed
UNLIKE = 60  # An attempt that is this many times shorter than usual is another kind of work.
MOST_EXCUSES = 12  # for a job that is refused again and again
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

    - Failures beyond the usual lower the limit at once. See `Brake`.
    - While jobs do not end, more are let in, since those may be long or may wait for queued ones.
      During the opening, which lasts until the task's first jobs have ended, that raises the limit.
    """

    name = "auto"

    def __init__(self, rate: float = 0) -> None:
        self._rate = rate  # the starts a second that the task's rate limit allows, if it has one
        self._opening_rate = rate
        self._why = "no more have been needed yet"
        self._curve: Curve | None = None  # A key that never has a backlog never needs one.
        self._brake: Brake | None = None  # Nor does one that never fails.
        self._rounds = 0
        self._proven = self._announced = START  # `_proven` is the limit of the last whole round.
        self._spread = self._spread_count = 0.0  # of the lengths of attempts, in recent rounds
        self._length = self._usual = 0.0  # near the longest of recent attempts, and their mean
        self._active_at = self._needed_until = self._announced_at = -math.inf
        self._rests_until = self._paced_at = self._paced_until = -math.inf  # for spacing starts
        self._since = math.inf  # Attempts that began earlier are from before a resize to "auto".
        self._counted_at = 0.0  # when `_busy` was last added to
        self._opening: float = START / 2 if rate else START  # the first jobs that must yet end
        self._first_until = math.inf  # The first jobs are those that start before this.
        self._swamped_at = math.inf  # If the first round lasts until then, too many were let in.
        self._let_in = 0  # in the present stall
        self._stall: Stall | None = None
        self._needed = 1  # the concurrency that ended the last stall
        self._unstalled_at = -math.inf  # when it did
        self._begin_round(START)

    def follow_rate(self, rate: float) -> None:
        """Take a live change of the rate limit, which never speeds up an opening under way."""
        if rate != self._rate:
            self._rate, self._opening_rate = rate, min(rate, self._opening_rate)
            self._rests_until = self._paced_until = -math.inf

    def _begin_round(self, limit: int) -> None:
        self.limit = limit
        self._size = limit * math.ceil(FEWEST / limit)
        self._done = self._failures = self._full = self._peak = 0
        self._busy = self._seconds = self._squares = 0.0

    def opens_at(self, job: JobView, load: Load, now: float) -> float:
        if load.running - load.blocked < self.limit and (not load.blocked or _may_wait(load)):
            return self._rests_until
        # At a service that thrashes, lengths grow as the square of the load. So past a crowd the
        # pause must grow faster still, or no job would ever finish.
        crowded = min(max(load.running + 1 - CROWD, 0), self._let_in)
        pause = self._let_in / PACE + (crowded / 2) ** 3
        pause += STALL_TIMEOUT + (0 if self._opening else 4 * self._length)
        # A rate limit says what pace the service takes, which is believed for a while.
        if self._opening and self._let_in < SWAMPED * self._opening_rate and not load.blocked:
            pause = min(pause, STALL_TIMEOUT / 10 + self._let_in / self._opening_rate)
        return self._active_at + pause

    def started(self, job: JobView, load: Load, now: float) -> None:
        if now < self._paced_until:
            self._rests_until = max(self._rests_until, now - LEAST_WORK) + 1 / self._rate
        working = load.running - load.blocked
        if self._since == math.inf:
            self._since, self._active_at, self._counted_at = now - 0.001, now, now
            if working > CROWD:  # An opening would take the crowd that it finds for its limit.
                self._opening = 0
            return
        if working > 1:
            self._busy += (working - 1) * (now - self._counted_at)
        self._counted_at = now
        if working > self.limit or (load.blocked and not _may_wait(load, 0)):
            self._let_in += 1
            self._why = "more are let in while none ends, in case they are long or wait for others"
            if self._opening:
                self.limit = max(working, self.limit)
                self._size = self.limit if self._rate else min(self.limit, CROWD)
                # A rate limit's pace is safe, so its opening may last for more than four jobs.
                self._first_until = min(self._first_until, now + (0.25 if self._rate else -0.01))
            else:
                self._stall = Stall(job.id, max(working, 1), now - self._active_at)
        elif not self._let_in:
            self._active_at = now
        if self._opening and now < self._first_until < math.inf:
            self._opening += 0.5  # Waiting for them all would let a thrashing service fill up.

    def ended(
        self, job: JobView, load: Load, now: float, seconds: float, fault: Fault | None
    ) -> bool:
        working = 1 + (max(load.running - load.blocked, 0) if load.blocked else load.running)
        gap = now - self._counted_at
        self._busy += working * (gap if gap < seconds else seconds)
        self._counted_at = now
        if now - seconds < self._since:
            # The search starts small even in a busy pool, whose old size may swamp the service.
            self._active_at, self._length = now, max(self._length, seconds / 2)
            if working <= CROWD and self._curve is None:
                self._opening, self._first_until = START, math.inf
                self._let_in, self._brake = 0, None
            self._begin_round(max(self.limit, START))
            return False
        if seconds * UNLIKE < self._usual and fault is None and self._stall is None:
            self._usual -= seconds / 8  # A cache has answered, which says nothing of the service.
            return False
        if self._opening:
            self._opening = max(self._opening - (now - seconds < self._first_until), 0)
            if seconds > SWAMPED and not self._rate:  # The crowd may be what made it so long.
                self._opening, self._swamped_at = 0, now
            elif not self._opening and self.limit > START:
                self._swamped_at = now + 2 * seconds
        if now >= self._swamped_at:
            self._swamped_at = math.inf
            self._begin_round(START)
        elif fault is not None and fault.kind != "rejected":
            self._opening, self._swamped_at = 0, math.inf
        if not self._opening:
            self._active_at, self._let_in = now, 0
        if self._stall is not None and self._stall.job == job.id:
            self._end_stall(self._stall, now, seconds)
        brake = self._brake
        if brake is not None and brake.down and now - seconds < brake.down_at and self.limit > 2:
            self.limit -= 1  # The place of a call from before the outage is not filled again.
        # An attempt that waited out a stall is not long, and must not make the next stall longer.
        if now - seconds >= self._unstalled_at:
            longer = seconds - self._length
            self._length += longer * (0.5 if longer > 0.0 else 0.1)
        if fault is not None:
            return fault.kind != "rejected" and self._failed(job, load, now, seconds, fault)
        if 0 < self._usual < LEAST_WORK / UNLIKE and seconds > LEAST_WORK / 4:
            self._curve = None  # Until now a cache has answered, so the search starts afresh.
            self._begin_round(START)
        self._usual += (seconds - self._usual) * 0.1
        if brake is not None and (limit := brake.succeeded(self.limit, now - seconds)) > self.limit:
            self._why = "jobs are succeeding again"
            self._begin_round(limit)
            return False
        if working > self.limit or (brake and brake.down):  # This is no measure of the limit.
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
        """End a stall, and keep its raised limit if the jobs were waiting for each other.

        If the last job to be let in was quick, the others were not long but waiting for it.
        """
        self._stall = None
        if seconds < stall.seconds / 2:
            self._needed, self._needed_until = stall.running, now + REMEMBER
            self._unstalled_at = now
            self._why = "raised because jobs were waiting for each other"
            self._begin_round(max(self.limit, stall.running))

    def _failed(self, job: JobView, load: Load, now: float, seconds: float, fault: Fault) -> bool:
        """Give way if a failure shows overload. Returns whether the failure is excused."""
        if self._rate and fault.kind == "overloaded":
            # A rate limit allows a burst, which may be what overloaded the service. So space the
            # starts evenly before lowering the concurrency.
            self._paced_at = self._paced_at if now < self._paced_until else now
            self._paced_until = now + REMEMBER
            if now - seconds < self._paced_at + min(self._length, 1):
                return fault.retries > 0 and job.failed < MOST_EXCUSES
        brake = self._brake = self._brake or Brake()
        was_down = brake.down
        counts = job.failed < 2  # A job that keeps failing says more of itself than of the load.
        self._failures += counts
        probing = counts and self.limit > self._proven
        start, unreachable = now - seconds, fault.kind == "unreachable"
        # Other tasks may be using up the service, and then each must give way.
        others = load.pool.running > load.running
        shared = others and (unreachable or fault.kind == "overloaded")
        if others and self.limit == 1 and fault.kind != "unknown":
            self._rests_until = now + LEAST_WORK  # Otherwise its whole backlog could fail at once.
        if (counts or shared) and brake.overloaded(self.limit, start, now, unreachable, shared):
            if self._curve and self._done > 1 and self._seconds:
                # Otherwise the curve would see only the lucky rounds at a limit that is too high.
                self._curve.learn(self.limit, *self._measure())
            limit = brake.cut(self.limit, load.running, now, seconds, fault.retries > 0)
            self._proven, self._needed = limit, self._needed if self._rate else 1
            self._why = f"lowered because jobs were failing: {fault.summary}"
            self._begin_round(limit)
        if unreachable and brake.down and not was_down:
            self._begin_round(load.running + 2)  # Calls that hang must not keep out new ones.
        if not fault.retries or (fault.kind == "failed" and fault.retries_left):
            return False  # The job itself may be to blame, so it spends what retries it has.
        # The search has caused this failure. It needs successes to go on, so such excuses end.
        if probing or start <= brake.quiet_at:
            return True
        if shared:
            return job.failed < MOST_EXCUSES
        # Soon after an overload, this task's limit or another's may still be a little too high.
        recent = now < brake.quiet_at + 30 * max(self._length, self._usual)
        doubtful = recent and (self.limit > 1 or others)
        return doubtful and not fault.retries_left and job.failed < 2 * fault.retries

    def _end_round(self, load: Load, now: float) -> None:
        if self._seconds < LEAST_WORK:
            self._size *= 2
            return
        self._proven = limit = self.limit
        self._opening, self._swamped_at = 0, math.inf
        if self._full <= self._done / 8:
            if load.waiting:  # The limit follows whatever binds, or it could never be tested again.
                most = self._highest(load) if self._rate else limit
                limit = min(self._peak + self._peak // 4, most, load.ceiling)
                self._why = "another limit, or the pool's size, binds first"
                if self._rate:
                    # This limit fills the rate, so a slow spell must last before it lowers it.
                    self._needed, self._needed_until = limit, now + 10 * self._length
            else:
                self._why = "no more are needed at present"
        elif self._brake is None or now >= self._brake.quiet_at:
            self._curve = self._curve or Curve(limit * (2 if self._rate else 1.5))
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
        most = self._highest(load)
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

    def _highest(self, load: Load) -> int:
        """The highest limit that may follow a round which went well."""
        brake = self._brake
        return brake.ease(self.limit, self._done, load.ceiling) if brake else load.ceiling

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
        if load.running < self.limit and now < self._rests_until:
            return "its automatic limit, which spaces out its starts since calls were refused"
        return f"its automatic limit of {self.limit} at once"

    def status(self, load: Load, now: float) -> Status:
        limit = min(self.limit, load.ceiling)
        return Status(limit, f"{limit} at once: {self._why}")


def _may_wait(load: Load, more: int = 1) -> bool:
    """Whether `more` jobs that wait for other jobs of the pool would leave those enough workers.

    Each level of such jobs takes a share of what the levels above it have left.
    """
    left = 0.75 * load.ceiling - (load.pool.blocked - load.blocked)
    return load.running + more <= 0.75 * left
