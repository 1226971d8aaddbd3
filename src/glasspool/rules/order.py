"""The rules behind `fifo=True` and `task.pause()`."""

from math import inf

from glasspool.rules.concurrency import MaxConcurrency
from glasspool.rules.rule import JobView, Load, Rule


class RetryInPlace(Rule):
    """A `fifo` job waits for its retry at the front of its line, so that none behind it passes."""

    name = "fifo"

    def opens_at(self, job: JobView, load: Load, now: float) -> float:
        return job.due

    def holding(self, load: Load, now: float) -> str:
        return "an earlier job's retry, as its task is fifo"


class OneAtATime(MaxConcurrency):
    """A `fifo` task or key runs one job at a time, which no resize can change."""

    name = "fifo"

    def holding(self, load: Load, now: float) -> str:
        return "an earlier job, as its task is fifo"


class Paused(Rule):
    name = "paused"

    def opens_at(self, job: JobView, load: Load, now: float) -> float:
        return inf

    def holding(self, load: Load, now: float) -> str:
        return "a pause of its task"
