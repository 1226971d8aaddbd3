"""From the options of a pool or a task to its list of rules."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from math import inf

from glasspool.model.options import Breaker, Concurrency, RateLimit
from glasspool.rules.concurrency import MaxConcurrency
from glasspool.rules.guard import Guard
from glasspool.rules.hold import RetryAfterHold
from glasspool.rules.order import OneAtATime, Paused, RetryInPlace
from glasspool.rules.rate import RateWindow
from glasspool.rules.rule import Rule
from glasspool.threads.hooks import LateModule

# Only the programs that use a rule which adapts pay for its import.
_auto, _breaker = LateModule("glasspool.rules.auto"), LateModule("glasspool.rules.breaker")


@dataclass(eq=False, repr=False, slots=True, weakref_slot=True)
class Limits:
    """The limits of a pool, or of a task and all its `options` views."""

    task: str | None = None
    rates: tuple[RateLimit, ...] = ()
    concurrency: Concurrency = None
    breaker: Breaker | None = None
    key: Callable[..., Hashable] | None = None
    #: Each makes one more rule for the task, or for each of its keys.
    custom: tuple[Callable[[], Rule], ...] = ()
    fifo: bool = False
    paused: bool = False
    #: With a store, this makes the one rule of a key that stands for all its `shared_rules`.
    permits: "Callable[[Limits, Hashable], Rule] | None" = None

    #: The distinct functions that work out a job's costs.
    costs: tuple[Callable[..., float], ...] = field(init=False)
    #: The most jobs of a key that may run at once, unless that adapts.
    places: float = field(init=False)
    #: Whether it has any `shared_rules`.
    is_shared: bool = field(init=False)
    #: Whether a producer must work out what each job costs.
    weighted: bool = field(init=False)

    def __post_init__(self) -> None:
        self.costs = tuple(dict.fromkeys(limit.cost for limit in self.rates if limit.cost))
        self.weighted = bool(self.costs)
        fixed = self.concurrency if isinstance(self.concurrency, int) else inf
        self.places = 1 if self.fifo else fixed
        self.is_shared = bool(self.rates or self.places < inf or self.breaker)

    def change(self, changes: Mapping[str, object]) -> None:
        for name, value in changes.items():
            setattr(self, name, value)
        self.__post_init__()

    def adapts(self, auto: bool) -> bool:
        """Whether the task finds its own concurrency, in a pool that is or is not `"auto"`."""
        return not self.fifo and (self.concurrency == "auto" or (auto and self.concurrency is None))

    def _starts_a_second(self) -> float:
        return min((each.n / each.per for each in self.rates if not each.cost), default=0)

    def shared_rules(self) -> list[Rule]:
        """Make those rules for one key that hold across all the processes of a store."""
        rules: list[Rule] = [RateWindow(limit) for limit in self.rates]
        if self.places < inf:
            rules.append((OneAtATime if self.fifo else MaxConcurrency)(int(self.places)))
        if self.breaker is not None:
            rules.append(_breaker.CircuitBreaker(self.breaker))
        return rules

    def describe_shared(self) -> str:
        """A text that changes when the shared limits do."""
        rates = [f"{limit}{' of cost' * bool(limit.cost)}" for limit in self.rates]
        return f"{rates} {self.places} {self.breaker is not None}" if self.is_shared else ""

    def new_rules(self, auto: bool, key: Hashable) -> list[Rule]:
        """Make all the rules for one key."""
        rules: list[Rule] = [Paused()] if self.paused else []
        if self.fifo:
            rules.append(RetryInPlace())
        if self.is_shared:
            rules += [self.permits(self, key)] if self.permits else self.shared_rules()
        if self.adapts(auto):
            rules.append(_auto.AutoConcurrency(self._starts_a_second()))
        return rules + [Guard(make) for make in self.custom]

    def renew_rules(self, old: Iterable[Rule], auto: bool, key: Hashable) -> list[Rule]:
        """The rules after a live change. Each keeps what its forerunner had counted or learned."""
        old = list(old)
        # The others are made from the options alone, and so are replaced whole.
        spare = [rule for rule in old if not isinstance(rule, MaxConcurrency | RateWindow)]
        rules = []
        for rule in self.new_rules(auto, key):
            if isinstance(rule, RateWindow):
                rule.carry_on_from([each for each in old if isinstance(each, RateWindow)])
            elif kept := next((each for each in spare if type(each) is type(rule)), None):
                spare.remove(rule := kept)
                if self.adapts(auto) and isinstance(rule, _auto.AutoConcurrency):
                    rule.follow_rate(self._starts_a_second())
            rules.append(rule)
        return [rule for rule in spare if isinstance(rule, RetryAfterHold)] + rules
