"""How "auto" answers failures: at once, because a refusal comes far sooner than a result."""

import math

ALARM = 2.5  # the failures, beyond the usual, that show overload
BACK = 0.7  # the share of a limit that failed which may be tried again without a rest
REST = 100  # the successes before a limit that failed is tried again


class Brake:
    """Tells overload from the failures that a service always has, and caps the limit below it."""

    def __init__(self) -> None:
        self.quiet_at = -math.inf  # when the service should be over the latest overload
        self._usual = 0.0  # the share of attempts that fail whatever the limit
        self._believable = 0.1  # the most that `_usual` may become
        self._recent_limit = 0.0
        self._after_failure = False
        self._excess = 0.0  # recent failures, less an allowance for each attempt
        self._failing_limit = 0  # where the present overload began, if there is one
        self._failing_since = math.inf  # No attempt that started after this has succeeded.
        self.down = False  # Attempts fail however few there are.
        self.down_at = -math.inf
        self._on_trial = 0  # the successes that must follow an outage before another is believed
        self._cut_at = -math.inf
        self._floor = 1
        self._cap = 0  # There is none until the first overload.
        self._rest = 0
        self._step = 0.0

    @property
    def _allowance(self) -> float:
        return min(0.9, 1.3 * self._usual + 0.03)

    def succeeded(self, limit: int, start: float) -> int:
        """Count a success. Returns the limit, which goes back up after an outage."""
        self._learn_usual(limit)
        self._on_trial -= 1
        if self._excess:
            self._excess = max(0, self._excess - self._allowance)
        if start < self._failing_since:  # The attempt is too old to show that the service is back.
            return limit
        self._failing_since = math.inf
        if not self.down:
            return limit
        self.down, self._failing_limit, self._excess = False, 0, 0
        self._rest, self._step, self._on_trial = 0, 0.2, self._cap
        return max(limit, self._cap)

    def _learn_usual(self, limit: int) -> None:
        # A run of failures counts once, so an outage does not make failing look usual.
        rate = 1 / (30 + 8 * limit)
        usual = self._usual + (self._after_failure - self._usual) * rate
        self._after_failure = False
        # Tolerating failures lets the limit rise, which may cause more. So a share much above the
        # last one is believed only if it goes on at a much lower limit.
        self._recent_limit += max(limit - self._recent_limit, (limit - self._recent_limit) * rate)
        if limit <= 2 or limit <= 0.6 * self._recent_limit:
            self._believable = usual + 0.1
        elif usual + 0.15 < self._believable:
            self._believable = usual + 0.15
        self._usual = usual if usual < self._believable else self._believable

    def overloaded(
        self, limit: int, start: float, now: float, unreachable: bool, shared: bool
    ) -> bool:
        """Count a failure, and say whether there have been more lately than chance explains.

        Refusals by a service that other tasks may have `shared` never come to look usual.
        """
        alarm = ALARM + 15 * self._usual
        self._after_failure = not shared
        self._excess = min(alarm, self._excess + 1 - self._allowance)
        self._failing_since = min(self._failing_since, now)
        if self._failing_limit and not (self.down or shared):
            # Unlike a service that is down, a full one takes calls again once a few have left it.
            if unreachable and 3 * limit <= self._failing_limit and self._on_trial <= 0:
                self.down, self._failing_since, self._cap = True, start, self._failing_limit
            self.down |= limit == 1 and start >= self._cut_at
            self.down_at = now
        return self._excess >= alarm and limit > 1 and not self.down

    def cut(self, limit: int, running: int, now: float, seconds: float, retried: bool) -> int:
        """Take the failed attempt's place away, which leaves as many as the service accepts."""
        self._failing_limit = self._failing_limit or limit
        if now - seconds > self._cut_at:
            # Attempts that began together may all time out, and together they only halve it.
            self._cut_at, self._floor = now, max(1, limit // 2)
        limit = max(self._floor, min(limit, running))
        self._cap = max(limit, round(self._failing_limit * BACK))
        # With no retries, each try at a limit that failed kills a few jobs, so tries are rare.
        self._rest = max(3 * self._cap, min(REST, 20 * self._cap)) * (1 if retried else 20)
        self._step = 0.05
        self.quiet_at = now + seconds
        return limit

    def ease(self, limit: int, successes: int, ceiling: int) -> int:
        """The highest limit after a good round. The cap rests, and then rises ever faster."""
        if self._failing_since == math.inf:
            self._failing_limit = 0
        self._rest -= successes
        if self._rest < 0 < self._cap <= limit:
            self._cap = max(limit + 1, round(limit * (1 + self._step)))
            self._step = min(1, 2 * self._step)
        return min(self._cap or ceiling, ceiling)
