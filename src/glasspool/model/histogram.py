"""Durations, counted in buckets."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from operator import add, mul, sub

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
    #: The longest duration that each bucket has ever held, or 0 where that is not known.
    peaks: tuple[float, ...] = (0.0,) * (len(BOUNDS) + 1)

    def plus(self, durations: Iterable[float]) -> "Histogram":
        ordered = sorted(durations)
        counts, peaks = list(self.counts), list(self.peaks)
        start = 0
        while start < len(ordered):
            bucket = bisect_left(BOUNDS, ordered[start])
            end = bisect_right(ordered, BOUNDS[bucket]) if bucket < len(BOUNDS) else len(ordered)
            counts[bucket] += end - start
            peaks[bucket] = max(peaks[bucket], ordered[end - 1])
            start = end
        return Histogram(tuple(counts), sum(ordered, self.sum), tuple(peaks))

    @property
    def count(self) -> int:
        return sum(self.counts)

    def __add__(self, other: "Histogram") -> "Histogram":
        counts = tuple(map(add, self.counts, other.counts))
        return Histogram(counts, self.sum + other.sum, tuple(map(max, self.peaks, other.peaks)))

    def __sub__(self, earlier: "Histogram") -> "Histogram":
        counts = tuple(map(sub, self.counts, earlier.counts))
        return Histogram(counts, self.sum - earlier.sum, self.peaks)

    def quantile(self, q: float) -> float | None:
        """Estimate a quantile, linearly inside its bucket. None when nothing was measured."""
        rank = q * self.count
        for bucket, count in enumerate(self.counts):
            if count and rank <= count:
                low, high = self._span(bucket)
                if peak := self.peaks[bucket]:
                    low, high = min(low, peak), peak if bucket == len(BOUNDS) else min(high, peak)
                return min(high, low + (high - low) * rank / count)
            rank -= count
        return None

    def _span(self, bucket: int) -> tuple[float, float]:
        """Narrow a bucket to what `sum` leaves possible, so 1.01 s does not read as 1.75 s."""
        low, high, count = _FLOORS[bucket], (*BOUNDS, BOUNDS[-1])[bucket], self.counts[bucket]
        if self.counts[-1]:  # The last bucket has no upper bound, so the sum says nothing.
            return low, high
        least, most = (sum(map(mul, self.counts, edges)) for edges in (_FLOORS, BOUNDS))
        below, above = max(0, most - self.sum), max(0, self.sum - least)
        return max(low, high - 2 * below / count), min(high, low + 2 * above / count)
