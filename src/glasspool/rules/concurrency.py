"""A fixed `max_concurrency`."""

from math import inf

from glasspool.rules.rule import JobView, Load, Rule, Status


class MaxConcurrency(Rule):
    """An attempt that timed out counts until its thread returns, as it may still be at work."""

    name = "max_concurrency"

    def __init__(self, most: int) -> None:
        self._most = most

    def opens_at(self, job: JobView, load: Load, now: float) -> float:
        return inf if load.running + load.overdue >= self._most else -inf

    def holding(self, load: Load, now: float) -> str:
        overdue = f", with {load.overdue} overdue" if load.overdue else ""
        return f"its max_concurrency of {self._most}{overdue}"

    def status(self, load: Load, now: float) -> Status:
        return Status(self._most, f"{load.running + load.overdue} of {self._most} running")
