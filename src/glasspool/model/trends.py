"""The rates, percentiles and estimates that follow from a pool's recent past."""

from dataclasses import dataclass, field
from typing import NamedTuple

from glasspool.model.histogram import Histogram


class Point(NamedTuple):
    """One second of a chart. Rates are per second."""

    at: float  # seconds since the pool started
    queued: int
    in_flight: int
    succeeded: float
    failed: float  # attempts that ended in a retry or a dead letter
    wait_p95: float | None
    run_p95: float | None
    stored: int = 0  # ready jobs in its stores and streams, which other processes report too


@dataclass(frozen=True, slots=True)
class Percentiles:
    p50: float | None = None
    p95: float | None = None
    p99: float | None = None
    #: What they were read from. Unlike them, it can be added up across processes.
    histogram: Histogram = field(default=Histogram(), compare=False)

    @classmethod
    def of(cls, now: Histogram, before: Histogram) -> "Percentiles":
        """Of what was measured since `before` or, when nothing was, of everything."""
        recent = now - before if now.counts != before.counts else now
        return cls(recent.quantile(0.5), recent.quantile(0.95), recent.quantile(0.99), recent)


@dataclass(frozen=True, slots=True)
class Trend:
    """Recent rates per second, and recent percentiles in seconds."""

    submitted: float = 0.0
    succeeded: float = 0.0
    retries: float = 0.0
    dead: float = 0.0
    wait: Percentiles = Percentiles()
    run: Percentiles = Percentiles()


@dataclass(frozen=True, slots=True)
class Estimate:
    """How far a batch or a shutdown has come."""

    done: int
    left: int | None  # None for a batch of unknown length
    seconds_left: float | None
    task: str | None = None  # None for a shutdown

    @property
    def share(self) -> float:
        if self.left is None:
            return 0.0
        return self.done / (self.done + self.left) if self.left else 1.0
