"""The hold that a job asks for by raising `RetryAfter(seconds, hold=True)`."""

from math import inf

from glasspool.rules.rule import Fault, JobView, Load, Rule


class RetryAfterHold(Rule):
    """A task or key gets this rule when one of its jobs first asks for a hold."""

    name = "retry_after"

    def __init__(self) -> None:
        self._until = -inf

    def opens_at(self, job: JobView, load: Load, now: float) -> float:
        return self._until

    def ended(
        self, job: JobView, load: Load, now: float, seconds: float, fault: Fault | None
    ) -> bool:
        if fault is not None and fault.hold:
            self._until = max(self._until, now + fault.hold)
        return False

    def forgettable_at(self) -> float:
        return self._until

    def holding(self, load: Load, now: float) -> str:
        return "a job's RetryAfter"
