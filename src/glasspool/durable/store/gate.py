"""A line's gate: the state of its limits, which all processes share through the store.

The limits are the same rules that a pool uses in memory. Inside the store's transaction they are
rebuilt from their attributes, asked on the store's clock, and saved again.

A job is granted a start before it starts, and nobody knows how soon it will. So until its process
reports the start, the grant counts as running, and as a start at this very moment in every window.
"""

from collections import Counter
from copy import copy
from functools import cached_property
from math import ceil, inf
from typing import Any

from glasspool.durable.backends.protocol import Gate, Offer
from glasspool.durable.store.notes import read_object, write_object
from glasspool.durable.store.permits import RECHECK, Claim, Cost, PlainJob, cost_of
from glasspool.rules.hold import RetryAfterHold
from glasspool.rules.limits import Limits
from glasspool.rules.rate import RateWindow
from glasspool.rules.rule import Fault, Rule

#: A window keeps its starts in this many slots, which bounds its state and costs it under 1%.
_SLOTS = 100

#: While some process uses a gate, it is looked at this often, since that process may have died.
_IN_USE_RECHECK = 1.0
_IN_USE_EXPIRY = 86400.0

#: The attributes of a rule that its options give it. The others are its state.
_OPTIONS = ("limit", "options", "_most")


class SharedGate:
    """One gate during one turn. It also stands in for the `Load` that its rules are given."""

    overdue = 0

    def __init__(self, state: str | None, limits: Limits, offer: Offer, me: str) -> None:
        self._saved = saved = read_object(state)
        self.limits, self.now, self._me = limits, offer.now / 1000, me
        self._kinds = (None, *limits.costs)
        self.load: Any = self
        #: After the hold come the windows, and then the limit on how many run at once.
        self.rules = [RetryAfterHold(), *limits.shared_rules()]
        self._states: dict[str, dict[str, Any]] = saved.get("rules", {})
        for rule in self.rules:
            vars(rule).update(self._state_of(rule))
        self._windows = [rule for rule in self.rules if isinstance(rule, RateWindow)]
        self.breaker = next((rule for rule in self.rules if rule.name == "breaker"), None)

        #: By owner: its running jobs, its stored jobs of a `fifo` line, and its unspent credit.
        self._uses: dict[str, list[float]] = saved.get("uses", {})
        for owner in self._uses.keys() - offer.owners:  # A dead owner may have spent it all.
            self._spend(self._uses.pop(owner)[2:])
        #: The owners whose jobs in memory wait for this gate, in order, and until when each asks.
        asking = saved.get("asking", {}).items()
        self._asking = {id: end for id, end in asking if end > self.now and id in offer.owners}
        self.running = int(sum(use[0] + use[2] for use in self._uses.values()))

        self.granted: Cost = Counter()
        #: When the first job that it refused may start, and the rule that says so.
        self.opens, self.blocker = -inf, self.rules[0]
        self.announced: list[tuple[str, int, str]] = []
        #: When this process is to ask again, if it has asked for credit and got none.
        self.ask_at: float | None = None
        #: Whether the breaker or a hold now forbids this process's unspent credit.
        self.revoked = False
        self._freed = False

    def _name(self, rule: Rule) -> str:
        if not isinstance(rule, RateWindow):
            return rule.name
        return f"window {self._kinds.index(rule.limit.cost)} {rule.limit.per:f}"

    def _state_of(self, rule: Rule) -> dict[str, Any]:
        """Read a rule's saved state. A window with a new period takes that of the longest one."""
        name, _, per = self._name(rule).rpartition(" ")
        alike = [each for each in self._states if name and each.startswith(f"{name} ")]
        longest = max(alike, key=lambda each: float(each.rpartition(" ")[2]), default=per)
        state = self._states.get(self._name(rule)) or self._states.get(longest, {})
        return {field: copy(value) for field, value in state.items() if field in vars(rule)}

    def announce(self, event: str, level: int, detail: str) -> None:
        self.announced.append((event, level, detail))

    def _spend(self, amounts: list[float], windows: list[RateWindow] | None = None) -> None:
        """Count starts and units of cost as of now, rounded up to the end of a slot."""
        for window in self._windows if windows is None else windows:
            slot, kind = window.limit.per / _SLOTS, self._kinds.index(window.limit.cost)
            if amount := sum(amounts[kind : kind + 1]):
                window.spend(amount, ceil((self.now + 0.001) / slot) * slot)

    def _amounts(self, cost: Cost) -> list[float]:
        return [cost[kind] for kind in self._kinds]

    # What this process tells the gate, which comes before it asks anything.

    def record(self, claim: Claim, taken: int) -> None:
        """Apply the claim of a process that has `taken` stored jobs of the line in hand."""
        before = self._uses.pop(self._me, [0, 0, 0])
        others = self.running - int(before[0] + before[2])
        self._spend(self._amounts(claim.spent))
        if claim.hold > 0:
            hold = Fault("overloaded", "", True, False, 0, 0, claim.hold)
            self.rules[0].ended(PlainJob(), self.load, self.now, 0, hold)
        for left, (job, at, seconds, fault) in enumerate(claim.ended, 1 - len(claim.ended)):
            self.running = others + claim.running - left
            if self.breaker is not None:
                self.breaker.ended(job, self.load, at, seconds, fault)
        self.running = others + claim.running
        forbidding = filter(None, (self.rules[0], self.breaker))
        self.revoked = any(
            r.opens_at(PlainJob(), self.load, self.now) > self.now for r in forbidding
        )
        self.running += claim.credit[None]
        use = [claim.running, taken * self.limits.fifo, *self._amounts(claim.credit)]
        self._uses[self._me] = use
        self._freed = use[0] + use[2] < before[0] + before[2] or bool(claim.ended)
        if not claim.wanted:
            self._freed |= self._asking.pop(self._me, None) is not None

    def put_off_probe(self, seconds: float) -> bool:
        """Have its breaker wait this long at least for its next probe. False if it is not open."""
        breaker: Any = self.breaker
        if breaker.opened_at is None or breaker.gave_up:
            return False
        breaker.probe_at = max(breaker.probe_at, self.now + seconds)
        return True

    # What this process asks of the gate.

    @cached_property
    def _trial_windows(self) -> list[RateWindow]:
        """Copies of the windows, in which all unspent credit counts as spent."""
        copies = [window.copy() for window in self._windows]
        for use in self._uses.values():
            self._spend(use[2:], copies)
        return copies

    def _opens_for(self, job: PlainJob) -> tuple[float, Rule]:
        """When the last of the rules lets a job start, and which rule that is."""
        asked = [self.rules[0], *self._trial_windows, *self.rules[1 + len(self._windows) :]]
        times = [rule.opens_at(job, self.load, self.now) for rule in asked]
        return max(times), self.rules[times.index(max(times))]

    def admits(self, job: PlainJob, stored: bool) -> bool:
        """Whether the job may start. Once one may not, none behind it may."""
        if self.opens > self.now:
            return False
        self.opens, self.blocker = self._opens_for(job)
        if stored and self.limits.fifo:
            # The job before it may be between attempts, and this one may wait for its own retry.
            turn = inf if any(use[1] for use in self._uses.values()) else job.due
            if turn > max(self.opens, self.now):
                self.opens, self.blocker = turn, self.rules[1 + len(self._windows)]
        if self.opens <= self.now and next(iter(self._asking), self._me) != self._me:
            self.opens, self.blocker = self.now + RECHECK, self.rules[-1]
        return self.opens <= self.now

    def grant(self, job: PlainJob, stored: bool) -> None:
        cost = cost_of(job, self.limits)
        self.granted.update(cost)
        self._spend(self._amounts(cost), self._trial_windows)
        self.running += 1
        use = self._uses.setdefault(self._me, [0, 0])
        use += [0] * (len(self._kinds) + 2 - len(use))
        use[1] += stored and self.limits.fifo
        for index, amount in enumerate(self._amounts(cost), 2):
            use[index] += amount
        if self.breaker is not None:
            self.breaker.started(job, self.load, self.now)

    def ask(self, jobs: list[PlainJob], longest_wait: float) -> None:
        """Get credit for jobs in memory. Processes that get none take turns from then on."""
        for job in jobs:
            if not self.admits(job, stored=False):
                break
            self.grant(job, stored=False)
        if self.granted:
            self._freed |= self._asking.pop(self._me, None) is not None
        else:
            self.ask_at = self.retry_at(longest_wait)
            self._asking[self._me] = self.ask_at + 2 * RECHECK

    # What the store is to keep.

    @property
    def others(self) -> int:
        """How many jobs other processes run or may start."""
        return int(sum(use[0] + use[2] for id, use in self._uses.items() if id != self._me))

    @property
    def used_here(self) -> bool:
        return any(self._uses.get(self._me, ()))

    def holding(self) -> str:
        """Why the gate is closed, as a phrase that follows "held by"."""
        return self.blocker.holding(self.load, self.now)

    @property
    def alarming(self) -> bool:
        status = self.breaker and self.breaker.status(self.load, self.now)
        return bool(status and status.alarming)

    def retry_at(self, longest_wait: float) -> float:
        """When to ask again, if no other process says sooner that it has made room."""
        return min(self.opens, self.now + (RECHECK if self.running else longest_wait))

    def close(self) -> tuple[Gate, bool]:
        """The gate to save, and whether other processes may be waiting to hear of it."""
        if self.opens <= self.now:
            self.opens, self.blocker = self._opens_for(PlainJob())
        uses = {owner: use for owner, use in self._uses.items() if any(use)}
        if uses:
            self.opens = min(self.opens, self.now + _IN_USE_RECHECK)
        shut = self.opens > self.now
        for rule in self.rules:
            fields = {name: value for name, value in vars(rule).items() if name not in _OPTIONS}
            self._states[self._name(rule)] = fields
        state = {"rules": self._states, "uses": uses, "asking": self._asking, "shut": shut}
        needed = [rule.forgettable_at() for rule in self.rules] + list(self._asking.values())
        expires = max(self.now + _IN_USE_EXPIRY * bool(uses), self.opens, *needed)
        gate = Gate(
            write_object(self._saved | state),
            ceil(self.opens * 1000) if shut else 0,
            ceil(expires * 1000),
        )
        others_ask = bool(self._asking.keys() - {self._me})
        return gate, shut != self._saved.get("shut", False) or (self._freed and others_ask)
