"""The rule that stands in, within one process, for the limits that a store shares between many.

A rule runs under the scheduler's lock and cannot ask a store. So this one lets a job start only on
credit that the feeder has already got for it, and writes down what the feeder must report back.
`gate` is the other half, which runs the real rules inside the store's transaction.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from math import inf
from types import SimpleNamespace
from typing import Any, NamedTuple

from glasspool.durable.backends.protocol import Line
from glasspool.rules.limits import Limits
from glasspool.rules.rule import Fault, JobView, Load, Rule

#: Credit that has not been used for this long goes back. So a process that was frozen, or is cut
#: off from the store, starts nothing on what it was granted before.
CREDIT_TIMEOUT = 1.0

#: With no better time to go by, a job that waits for credit is looked at this often.
RECHECK = 0.25

#: An amount of starts, under the key None, and of the units of each `RateLimit.cost`.
Cost = Counter[Callable[..., float] | None]


class PlainJob(NamedTuple):
    """All that a rule may read of a job, apart from the job itself."""

    id: int | str = 0
    failed: int = 0
    costs: Mapping[Callable[..., float], float] = {}
    due: float = -inf


#: A job, when its attempt ended on the store's clock, how long that took and how it failed.
EndedAttempt = tuple[PlainJob, float, float, Fault | None]


class Claim(NamedTuple):
    """What one process has to tell a gate, and to ask of it."""

    running: int
    credit: Cost  # granted, and not spent yet
    spent: Cost  # since the last claim
    ended: list[EndedAttempt]
    hold: float  # the seconds that remain of a `RetryAfter(hold=True)`
    wanted: list[PlainJob]  # It asks for credit for these.


def cost_of(job: JobView, limits: Limits) -> Cost:
    return Counter({None: 1} | {cost: job.costs.get(cost, 1) for cost in limits.costs})


class Permits(Rule):
    """One line's credit. Every method runs under the scheduler's lock."""

    # The feeder sets these from the gate as it last saw it.
    name, why = "store", "a limit that its store has yet to answer for"
    opens = ask_at = -inf

    def __init__(self, line: Line, limits: Limits, call: Callable[["Permits", bool], None]) -> None:
        self.line, self.limits = line, limits
        self._call = call  # It calls the feeder: with True for news, and with False for credit.
        self.load: Load | None = None
        self.wanted: PlainJob | None = None  # This job is first in line, and has no credit.
        self.hold_until = self._expires = -inf
        self._credit: Cost = Counter()
        self._spent: Cost = Counter()
        self._ended: list[EndedAttempt] = []
        self._breaker: Rule | None = None
        self._others = 0
        # The store's clock less ours. It errs low, but never puts a start before its own grant.
        self._offset = 0.0

    @property
    def running(self) -> int:
        return self.load.running + self.load.overdue if self.load else 0

    def workers_needed(self, now: float) -> int:
        """How many of the line's jobs run, or wait with credit that they can use."""
        usable = self._credit[None] if self.wanted is None and now < self._expires else 0
        return self.load.running + min(usable, self.load.waiting) if self.load else 0

    # The scheduler's side.

    def opens_at(self, job: JobView, load: Load, now: float) -> float:
        self.load, credit = load, self._credit
        covered = all(credit[cost] + 1e-9 >= job.costs.get(cost, 1) for cost in self.limits.costs)
        if covered and credit[None] > 0 and now < self._expires:
            return -inf
        if self.running >= self.limits.places:
            return inf
        if self.wanted is None or self.wanted.costs != job.costs:
            self._call(self, False)
        self.wanted = PlainJob(job.id, job.failed, job.costs)
        return max(self.opens, now + RECHECK)

    def _renewed(self, load: Load) -> None:
        self.load = load
        if self.running:  # The store must count these before it grants any place.
            self._call(self, True)

    def started(self, job: JobView, load: Load, now: float) -> None:
        cost = cost_of(job, self.limits)
        self._credit.subtract(cost)
        self._spent.update(cost)
        self.load, self.wanted, self._expires = load, None, now + CREDIT_TIMEOUT
        if self.limits.rates:  # Its window runs from when the store hears of this start.
            self._call(self, True)

    def ended(
        self, job: JobView, load: Load, now: float, seconds: float, fault: Fault | None
    ) -> bool:
        self.load = load
        self._call(self, True)
        if fault is not None and fault.hold:
            self.hold_until = max(self.hold_until, now + fault.hold)
        if self.limits.breaker is None:
            return False
        self._ended.append((PlainJob(job.id, job.failed), now + self._offset, seconds, fault))
        return self._tell_breaker(*self._ended[-1])

    def _tell_breaker(self, job: PlainJob, now: float, seconds: float, fault: Fault | None) -> bool:
        """A failure cannot wait for the store's verdict, so a copy of the breaker gives one."""
        if self._breaker is None:
            return False
        load: Any = SimpleNamespace(running=self.running + self._others, announce=lambda *_: None)
        excused = self._breaker.ended(job, load, now, seconds, fault)
        if fault is not None and self._breaker.opens_at(job, load, now) > now:
            self._expires = -inf
        return excused

    def holding(self, load: Load, now: float) -> str:
        return self.why

    # The feeder's side.

    def claim(self, now: float, unstarted: int, most: int) -> Claim:
        """Give up the credit that no job can use, and ask for that of up to `most` more.

        `unstarted` counts the line's stored jobs in hand, which no worker may have looked at yet.
        """
        waiting = max(self.load.startable if self.load else 0, unstarted)
        if not waiting:
            self.wanted = None
        if self.wanted is not None or not waiting or now >= self._expires:
            self._credit = Counter()
        self._credit[None] = min(self._credit[None], waiting)
        wanted = [self.wanted] * min(waiting, most) if self.wanted else []
        spent, ended, self._spent, self._ended = self._spent, self._ended, Counter(), []
        return Claim(self.running, +self._credit, spent, ended, self.hold_until - now, wanted)

    def unclaim(self, claim: Claim) -> None:
        """The store did not hear of a claim, so the next one must repeat it."""
        self._spent.update(claim.spent)
        self._ended[:0] = claim.ended

    def follow(self, breaker: Rule | None, others: int, offset: float) -> None:
        """Take over the shared breaker's state, with what has happened here since the claim."""
        self._breaker, self._others, self._offset = breaker, others, offset
        for ended in self._ended:
            self._tell_breaker(*ended)

    def grant(self, credit: Cost, now: float, revoke: bool) -> None:
        """Add credit. With `revoke`, it replaces what was left."""
        if revoke or now >= self._expires:
            self._credit = Counter()
        if credit:
            self._credit.update(credit)
            self._expires, self.wanted = now + CREDIT_TIMEOUT, None
        if self.load is not None:
            self.load.wake()
