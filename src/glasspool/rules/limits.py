"""From the options of a pool or a task to its list of rules."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from types import ModuleType

from glasspool.model.options import Breaker, Concurrency, RateLimit
from glasspool.rules.concurrency import MaxConcurrency
from glasspool.rules.guard import Guard
from glasspool.rules.hold import RetryAfterHold
from glasspool.rules.rate import RateWindow
from glasspool.rules.rule import Rule
from glasspool.threads.hooks import no_fork


@cache
def _load(name: str) -> ModuleType:
    """Import a rule that adapts, which only the programs that use it pay for."""
    with no_fork():
        return import_module(f"glasspool.rules.{name}")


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
    #: Whether a producer must work out what each job costs.
    weighted: bool = field(init=False)

    def __post_init__(self) -> None:
        self.weighted = any(limit.cost for limit in self.rates)

    def change(self, changes: Mapping[str, object]) -> None:
        for name, value in changes.items():
            setattr(self, name, value)
        self.__post_init__()

    def adapts(self, auto: bool) -> bool:
        """Whether the task finds its own concurrency, in a pool that is or is not `"auto"`."""
        return self.concurrency == "auto" or (auto and self.concurrency is None)

    def new_rules(self, auto: bool) -> list[Rule]:
        """Make the rules for one key."""
        rules: list[Rule] = [RateWindow(limit) for limit in self.rates]
        if self.adapts(auto):
            rate = min((each.n / each.per for each in self.rates if not each.cost), default=0)
            rules.append(_load("auto").AutoConcurrency(rate))
        elif isinstance(self.concurrency, int):
            rules.append(MaxConcurrency(self.concurrency))
        if self.breaker is not None:
            rules.append(_load("breaker").CircuitBreaker(self.breaker))
        return rules + [Guard(make) for make in self.custom]

    def renew_rules(self, old: Iterable[Rule], auto: bool) -> list[Rule]:
        """The rules after a live change. Each keeps what its forerunner had counted or learned."""
        old = list(old)
        # The others are made from the options alone, and so are replaced whole.
        spare = [rule for rule in old if not isinstance(rule, MaxConcurrency | RateWindow)]
        rules = []
        for rule in self.new_rules(auto):
            if isinstance(rule, RateWindow):
                rule.carry_on_from([each for each in old if isinstance(each, RateWindow)])
            elif kept := next((each for each in spare if type(each) is type(rule)), None):
                spare.remove(rule := kept)
            rules.append(rule)
        return [rule for rule in spare if isinstance(rule, RetryAfterHold)] + rules
