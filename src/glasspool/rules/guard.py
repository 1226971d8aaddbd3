"""What stands between the scheduler and a rule that the program supplied."""

import logging
from collections.abc import Callable
from math import inf
from typing import TypeVar

from glasspool.rules.rule import Fault, JobView, Load, Rule, Status

T = TypeVar("T")


class Guard(Rule):
    """Answers as the plain `Rule` would whenever the program's rule raises, and reports it once.

    An error that got past this would end a worker in the middle of the scheduler's work.
    """

    def __init__(self, make: Callable[[], Rule]) -> None:
        self._rule, self._unreported, self._reported = Rule(), "", False
        self._rule = self._try(None, make, self._rule)
        self.name = self._try(None, lambda: self._rule.name, Rule.name)

    def _try(self, load: Load | None, call: Callable[[], T], default: T) -> T:
        try:
            default = call()
        except BaseException as error:
            # Under the lock an error's own `__str__` may not run, so only its type is named.
            self._unreported = type(error).__name__
        if self._unreported and load is not None and not self._reported:
            self._reported = True
            detail = f"the rule {self.name} raised {self._unreported}, and is ignored when it does"
            load.announce("pool.callback_failed", logging.ERROR, detail)
        return default

    def opens_at(self, job: JobView, load: Load, now: float) -> float:
        return self._try(load, lambda: float(self._rule.opens_at(job, load, now)), -inf)

    def started(self, job: JobView, load: Load, now: float) -> None:
        self._try(load, lambda: self._rule.started(job, load, now), None)

    def ended(
        self, job: JobView, load: Load, now: float, seconds: float, fault: Fault | None
    ) -> bool:
        return self._try(
            load, lambda: bool(self._rule.ended(job, load, now, seconds, fault)), False
        )

    def forgettable_at(self) -> float:
        return self._try(None, lambda: float(self._rule.forgettable_at()), -inf)

    def holding(self, load: Load, now: float) -> str:
        return self._try(load, lambda: self._rule.holding(load, now), super().holding(load, now))

    def status(self, load: Load, now: float) -> Status | None:
        return self._try(load, lambda: self._rule.status(load, now), None)
