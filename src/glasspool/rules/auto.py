"""The rule behind `max_concurrency="auto"`."""

import math

from glasspool.rules.rule import Fault, JobView, Load, Rule, Status

START = 4
WORTH = 0.12
SURE = 1.5
CLEAR = 0.3
NOISE_FLOOR = 0.02
MIN_STEP = 0.1
NOISE_STEP = 1.0
MAX_STEP = math.log(2)
BUDGET = 0.015
MIN_REST = 4
MAX_REST = 60
MAX_TRIAL = 12
MEMORY = 24
SHORTEST_ROUND = 0.02
FEWEST = 4
SHIFT = 3.0
FULL = 0.7
PATIENCE = 1.0
UP, DOWN = 1, -1


class Sample:
    """What was measured at one limit."""

    __slots__ = ("busy", "done", "failed", "limit", "rounds")

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.rounds = self.done = self.failed = self.busy = 0.0

    def add(self, other: "Sample") -> None:
        keep = min(1, MEMORY / (self.rounds + 1))
        self.rounds = self.rounds * keep + 1
        self.done = self.done * keep + other.done
        self.failed = self.failed * keep + other.failed
        self.busy = self.busy * keep + other.busy

    @property
    def rate(self) -> float:
        return self.limit * self.done / self.busy

    @property
    def score(self) -> float:
        return math.log(self.rate * self.done / (self.done + self.failed))


class AutoConcurrency(Rule):
    """Finds the least concurrency that gives the best throughput, by trials."""

    name = "auto"

    def __init__(self) -> None:
        self.limit = START
        self._home = Sample(START)
        self._trial: Sample | None = None
        self._step = {UP: MAX_STEP, DOWN: MAX_STEP / 2}
        self._rest = {UP: 0.0, DOWN: 2.0}
        self._noise = 0.0
        self._length = 0.0
        self._active = -math.inf
        self._extra = 0
        self._alarm = self._usual = 0.0
        self._after_failure = False
        self._cut_at = self._raised_until = -math.inf
        self._floor = 1
        self._why = "starting"
        self._skip = 0
        self._begin_round(math.inf)

    def _begin_round(self, now: float) -> None:
        self._began = now
        self._done = self._failures = self._full = 0
        self._seconds = self._squares = 0.0
        self._size = self.limit * math.ceil(FEWEST / self.limit)

    def opens_at(self, job: JobView, load: Load, now: float) -> float:
        if load.running < self.limit:
            return -math.inf
        return self._active + max(PATIENCE, 5 * self._length) * (1 + self._extra / 4) ** 2

    def started(self, job: JobView, load: Load, now: float) -> None:
        if load.running > self.limit:
            self._extra += 1
            self._settle(self.limit + 1, now, "no job has ended for a while")
            self._rest[UP], self._rest[DOWN] = 2, 0
        elif not self._extra:
            self._active = now

    def ended(
        self, job: JobView, load: Load, now: float, seconds: float, fault: Fault | None
    ) -> bool:
        self._active, self._extra = now, 0
        if fault is not None and (fault.retryable or fault.kind != "error"):
            return self._failed(load, now, seconds, fault)
        if self._usual or self._after_failure:
            self._usual += (self._after_failure - self._usual) / (30 + 8 * self.limit)
            self._after_failure = False
            self._alarm = max(0, self._alarm - 2 * self._usual - 0.03)
        if self._skip:
            self._skip -= 1
            self._began = now
            return False
        self._done += 1
        self._seconds += seconds
        self._squares += seconds * seconds
        if load.running + 1 >= self.limit and load.waiting:
            self._full += 1
        if self._done >= self._size:
            self._end_round(load, now)
        return False

    def _failed(self, load: Load, now: float, seconds: float, fault: Fault) -> bool:
        self._failures += 1
        self._after_failure = True
        threshold = 2.5 + 15 * self._usual
        self._alarm = min(threshold, self._alarm + 1 - min(0.9, 2 * self._usual + 0.03))
        probing = self.limit > self._home.limit
        if self._alarm >= threshold and self.limit > 1:
            if probing:
                self._cut_at, self._floor = now, self._home.limit
                self._step[UP] = 0
                self._rest[UP] = min(MAX_REST, max(MIN_REST, 3 / self.limit / BUDGET))
            elif (
                now - seconds > self._cut_at and self._floor >= self.limit
            ) or now - seconds > self._cut_at + self._length:
                self._cut_at, self._floor = now, self.limit // 2
                self._rest[UP] = 0
                self._step[UP] = MAX_STEP / 2
            self._rest[DOWN] = max(self._rest[DOWN], MIN_REST)
            self._raised_until = now
            self._settle(max(self._floor, min(self.limit, load.running)), now, fault.summary)
        return fault.retries > 0 and (probing or now - seconds <= self._raised_until)

    def _end_round(self, load: Load, now: float) -> None:
        elapsed = now - self._began
        if 0 <= elapsed < SHORTEST_ROUND:
            self._size *= 2
            return
        last = Sample(self.limit)
        last.done, last.failed = self._done, self._failures
        steady = self._full == self._done and elapsed > 0
        last.busy = max(self._seconds, 1e-9) if not steady else self.limit * elapsed
        self._length = self._seconds / self._done
        spread = self._squares * self._done / max(self._seconds**2, 1e-18) - 1
        self._noise += (min(spread, 4) - self._noise) * (0.3 if self._noise else 1)
        binding = self._full > self._done / 8
        self._begin_round(now)
        if not binding:
            if self._trial is not None:
                self._settle(self.limit, now, "more than it needs at present")
        elif self._trial is None:
            self._at_home(last, load, now)
        else:
            self._trial.add(last)
            self._judge(self._trial, now)

    def _error(self, one: Sample, other: Sample) -> float:
        return math.sqrt(
            (self._noise + NOISE_FLOOR + 3 * self._usual) * (1 / one.done + 1 / other.done)
        )

    def _at_home(self, last: Sample, load: Load, now: float) -> None:
        home = self._home
        if home.rounds:
            shift = last.score - home.score
            if abs(shift) > 0.08 + SHIFT * self._error(last, home):
                self._home = Sample(self.limit)
                self._rest[UP], self._rest[DOWN] = (0, 1) if shift > 0 else (1, 0)
                self._step[UP] = self._step[DOWN] = MAX_STEP / 2
                return
        home.add(last)
        self._rest[UP] -= 1
        self._rest[DOWN] -= 1
        self._ceiling = load.ceiling
        self._try_next(now)

    def _try_next(self, now: float) -> None:
        limit = self.limit
        for way in sorted(self._rest, key=self._rest.__getitem__):
            least = max(MIN_STEP, NOISE_STEP * math.sqrt(self._noise / limit))
            step = min(MAX_STEP, max(self._step[way], least))
            target = round(limit * math.exp(way * step))
            target = min(self._ceiling, target if target != limit else limit + way)
            if self._rest[way] <= 0 and target not in (0, limit):
                self._trial = Sample(target)
                self._move(target, now)
                return

    def _judge(self, trial: Sample, now: float) -> None:
        home = self._home
        way = UP if trial.limit > home.limit else DOWN
        span = abs(math.log(trial.limit / home.limit))
        gain = way * (trial.score - home.score) / span
        error = self._error(trial, home) / span
        bar = WORTH + min(CLEAR, error)
        if abs(gain - bar) < SURE * error and trial.rounds < MAX_TRIAL and error > 0.05:
            return
        if (gain > bar) == (way == UP):
            self._home, self._trial = trial, None
            self._why = "more gave more" if way == UP else "fewer did as well"
            onward = gain > FULL - error if way == UP else True
            self._step[way] = span * 2 if onward else span / 4
            self._step[-way] = span / 2
            self._rest[way], self._rest[-way] = (0, 2) if onward else (1, 0)
            self._try_next(now)
        else:
            lost = max(0, 1 - trial.rate / home.rate) * (trial.rounds + 1)
            narrowing = span > 2.5 * max(MIN_STEP, NOISE_STEP * math.sqrt(self._noise / self.limit))
            self._rest[way] = 1 if narrowing else min(MAX_REST, max(MIN_REST, lost / BUDGET))
            self._step[way] = span / 2.5
            self._trial = None
            self._move(home.limit, now)

    def _settle(self, limit: int, now: float, why: str) -> None:
        self._home, self._trial, self._why = Sample(limit), None, why
        self._move(limit, now)

    def _move(self, limit: int, now: float) -> None:
        self._skip, self.limit = self.limit, limit
        self._begin_round(now)

    def holding(self, load: Load, now: float) -> str:
        return f"its automatic limit of {self.limit} at once"

    def status(self, load: Load, now: float) -> Status:
        return Status(min(self.limit, load.ceiling), self._why)
