"""A rate limit that holds for every window of time, and not only on average."""

from bisect import bisect_left
from math import inf

from glasspool.model.options import RateLimit
from glasspool.rules.rule import JobView, Load, Rule, Status

# This keeps a start that is exactly `per` after another out of that one's window, despite rounding.
_MARGIN = 1e-6


class RateWindow(Rule):
    """Enforces a rate limit over a sliding window.

    It remembers each recent start, as a token bucket would let a burst straddle two windows.

    Only the job at the front of its line is asked about, so small jobs never pass a large one.
    """

    name = "rate_limit"

    def __init__(self, limit: RateLimit) -> None:
        self.limit = limit
        self._starts: list[float] = []
        self._spent_before: list[float] = []  # This is `_spent` as it was before each start.
        self._spent: float = 0
        self._trim_at = 8

    def carry_on_from(self, earlier: list["RateWindow"]) -> None:
        """Take over the starts of the longest earlier window that has the same cost function."""
        alike = [each for each in earlier if each.limit.cost == self.limit.cost]
        if longest := max(alike, key=lambda each: each.limit.per, default=None):
            self._starts, self._spent_before = list(longest._starts), list(longest._spent_before)
            self._spent = longest._spent

    def _cost(self, job: JobView) -> float:
        """A job that was queued before this limit was set has no cost worked out, and counts 1."""
        limit = self.limit
        return 1 if limit.cost is None else min(job.costs.get(limit.cost, 1), limit.n)

    def opens_at(self, job: JobView, load: Load, now: float) -> float:
        limit = self.limit
        excess = self._spent + (1 if limit.cost is None else self._cost(job)) - limit.n
        if not self._starts or excess <= self._spent_before[0]:
            return -inf
        last_to_leave = bisect_left(self._spent_before, excess) - 1
        return self._starts[last_to_leave] + limit.per + _MARGIN

    def started(self, job: JobView, load: Load, now: float) -> None:
        self.spend(1 if self.limit.cost is None else self._cost(job), now)

    def copy(self) -> "RateWindow":
        twin = RateWindow(self.limit)
        twin.carry_on_from([self])
        return twin

    def spend(self, amount: float, now: float) -> None:
        """Count starts or units of cost. Those of one moment share an entry."""
        if not self._starts or now > self._starts[-1]:
            self._starts.append(now)
            self._spent_before.append(self._spent)
        self._spent += amount
        if len(self._starts) > self._trim_at:
            old = self._first_in_window(now - self.limit.per / 50)  # A store may round `now` up.
            del self._starts[:old], self._spent_before[:old]
            self._trim_at = 2 * len(self._starts) + 8

    def _first_in_window(self, now: float) -> int:
        return bisect_left(self._starts, now - self.limit.per - _MARGIN)

    def forgettable_at(self) -> float:
        return self._starts[-1] + self.limit.per + _MARGIN if self._starts else -inf

    def holding(self, load: Load, now: float) -> str:
        return f"its {'quota' if self.limit.cost else 'rate limit'} of {self.limit}"

    def status(self, load: Load, now: float) -> Status:
        limit, first = self.limit, self._first_in_window(now)
        used = self._spent - self._spent_before[first] if first < len(self._starts) else 0
        what = "units of cost" if limit.cost else "starts"
        detail = f"{used:,.0f} of {limit.n:,} {what} in {limit.per:g} s"
        return Status(limit.n / limit.per, detail, weighted=limit.cost is not None)
