"""Durations, counted in buckets."""

from dataclasses import dataclass
from operator import mul

#: Upper bounds of the histogram buckets, in seconds. One more bucket holds the rest.
BOUNDS = (
    *(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5),
    *(1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 900.0, 3600.0),
)
_FLOORS = (0.0, *BOUNDS)


@dataclass(frozen=True, slots=True)
class Histogram:
    """Durations. `counts[i]` are above `BOUNDS[i - 1]` and at most `BOUNDS[i]`."""

    counts: tuple[int, ...] = (0,) * (len(BOUNDS) + 1)
    sum: float = 0.0

    @property
    def count(self) -> int:
        return sum(self.counts)

    def __add__(self, other: "Histogram") -> "Histogram":
        return Histogram(tuple(map(int.__add__, self.counts, other.counts)), self.sum + other.sum)

    def __sub__(self, other: "Histogram") -> "Histogram":
        return Histogram(tuple(map(int.__sub__, self.counts, other.counts)), self.sum - other.sum)

    def quantile(self, q: float) -> float | None:
        """An estimate, linear inside its bucket. None when nothing was measured."""
        rank = q * self.count
        for bucket, count in enumerate(self.counts):
            if count and rank <= count:
                low, high = self._span(bucket)
                return low + (high - low) * rank / count
            rank -= count
        return None

    def _span(self, bucket: int) -> tuple[float, float]:
        """The part of a bucket that `sum` leaves possible, so 1.01 s does not read as 1.75 s."""
        low, high, count = _FLOORS[bucket], (*BOUNDS, BOUNDS[-1])[bucket], self.counts[bucket]
        if self.counts[-1]:  # it has no upper bound, so the sum says nothing
            return low, high
        least, most = (sum(map(mul, self.counts, edges)) for edges in (_FLOORS, BOUNDS))
        below, above = max(0, most - self.sum), max(0, self.sum - least)
        return max(low, high - 2 * below / count), min(high, low + 2 * above / count)
