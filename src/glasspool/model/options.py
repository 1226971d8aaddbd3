"""What a task asks of the pool: retries, timeouts, limits and the rest, checked once."""

import math
import random
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, TypedDict

from glasspool.model import checks
from glasspool.model.classify import KINDS, Kind, classify
from glasspool.model.lazy import check_not_async
from glasspool.model.rates import read_rate
from glasspool.threads.hooks import no_fork

_jitter = random.SystemRandom()  # This neither follows nor disturbs the program's `random.seed`.


def _store(record: object, **checked: object) -> None:
    """Keep the checked values in a frozen record, since NumPy's numbers would wrap or round."""
    for name, value in checked.items():
        object.__setattr__(record, name, value)


@dataclass(frozen=True, slots=True)
class RateLimit:
    """At most `n` starts in any window of `per` seconds. With `cost`, a start counts that much."""

    n: int
    per: float = 1.0
    cost: Callable[..., float] | None = None

    def __post_init__(self) -> None:
        _store(self, n=checks.check_count("RateLimit n", self.n, 1))
        _store(self, per=checks.check_period("RateLimit per", self.per))
        if self.cost is not None:
            checks.check_callable("RateLimit cost", self.cost)

    def __str__(self) -> str:
        return f"{self.n}/s" if self.per == 1 else f"{self.n}/{self.per:g}s"


@dataclass(frozen=True, slots=True)
class Backoff:
    """Waits `initial * factor ** (retry - 1)` up to `cap`, less a random share up to `jitter`."""

    initial: float = 0.1
    factor: float = 2.0
    cap: float = 30.0
    jitter: float = 0.5

    def __post_init__(self) -> None:
        _store(
            self,
            initial=checks.check_seconds("Backoff initial", self.initial),
            factor=checks.check_number("Backoff factor", self.factor, 1, 1e6),
            cap=checks.check_seconds("Backoff cap", self.cap),
            jitter=checks.check_number("Backoff jitter", +self.jitter, 0, 1),
        )

    def __call__(self, retry: int) -> float:
        try:
            wait = min(self.initial * math.pow(self.factor, retry - 1), self.cap)
        except OverflowError:
            wait = self.cap if self.initial else 0.0
        return wait * (1 - self.jitter * _jitter.random())


RetryOn = type[BaseException] | tuple[type[BaseException], ...] | Callable[[Any], object]


@dataclass(frozen=True, slots=True)
class Breaker:
    """While a service is down, its jobs wait and one at a time probes it."""

    failures: int = 10
    on: RetryOn | None = None
    give_up_after: float = 600

    def __post_init__(self) -> None:
        _store(self, failures=checks.check_count("Breaker failures", self.failures, 1))
        _store(self, give_up_after=checks.check_period("Breaker give_up_after", self.give_up_after))
        if self.on is not None:
            _check_errors("Breaker on", self.on)


RateLimits = RateLimit | str | Sequence[RateLimit | str] | None
Concurrency = int | Literal["auto"] | None
Around = Callable[[], AbstractContextManager[Any] | AbstractAsyncContextManager[Any]]


class PolicyOptions(TypedDict, total=False):
    """The options that a pool, a task and `Task.options` all take."""

    retries: int
    backoff: float | Callable[[int], float]
    retry_on: RetryOn | Literal["transient"]
    classify: Callable[[Any], Kind | None] | None
    on_dead_letter: Callable[[Any], object] | None
    attempt_timeout: float | None
    total_timeout: float | None
    submit_timeout: float | None
    priority: float
    delay: float
    copy_context: bool
    label: Callable[..., str] | None
    idempotent: bool
    breaker: bool | Breaker | None
    around: Around | Sequence[Around] | None
    keep: float
    connection: Any


class TaskOptions(PolicyOptions, total=False):
    """The options of `Pool.task`."""

    name: str
    rate_limit: RateLimits
    max_concurrency: Concurrency
    key: Callable[..., Hashable] | None
    rules: Sequence[Callable[[], Any]]
    fifo: bool
    unique: Callable[..., Hashable] | None
    schedule: Any


def matches(errors: RetryOn, error: BaseException) -> bool:
    """Whether `error` is one of `errors`. This may run the user's predicate."""
    return isinstance(error, errors) if isinstance(errors, type | tuple) else bool(errors(error))


def check_rate_limits(value: object) -> tuple[RateLimit, ...]:
    limits = tuple(RateLimit(*read_rate(x)) if isinstance(x, str) else x for x in _listed(value))
    if not all(isinstance(limit, RateLimit) for limit in limits):
        bound = "a RateLimit(n, per=1.0), a rate such as '500/min', a list of them or None"
        raise checks.refuse(TypeError, "rate_limit", bound, value)
    return limits


def check_concurrency(option: str, value: object) -> int | Literal["auto"]:
    if not isinstance(value, str):
        return checks.check_count(option, value, 1)
    if value != "auto":
        raise checks.refuse(TypeError, option, "a whole number of at least 1, or 'auto'", value)
    return "auto"


def check_functions(option: str, value: object) -> tuple[Callable[..., Any], ...]:
    return tuple(check_not_async(option, each) for each in _listed(value))


def _listed(value: Any) -> tuple[Any, ...]:
    return () if value is None else tuple(value) if isinstance(value, list | tuple) else (value,)


def _check_around(option: str, value: object) -> tuple[Around, ...]:
    instances = [each for each in _listed(value) if not isinstance(each, type)]
    if any(hasattr(each, "__enter__") or hasattr(each, "__aenter__") for each in instances):
        bound = "a function that makes a new context manager for each attempt"
        raise checks.refuse(TypeError, option, bound, value)
    return check_functions(option, value)


def _check_backoff(option: str, value: object) -> object:
    return (
        check_not_async(option, value) if callable(value) else checks.check_seconds(option, value)
    )


def _check_breaker(option: str, value: object) -> Breaker | None:
    if not isinstance(value, Breaker | bool):
        raise checks.refuse(TypeError, option, "True, False or a Breaker(...)", value)
    return Breaker() if value is True else value or None


def _check_retry_on(option: str, value: object) -> object:
    if isinstance(value, str) and value == "transient":
        return value
    return _check_errors(option, value, "'transient', ")


def _check_errors(option: str, value: object, also: str = "") -> object:
    if callable(value) and not isinstance(value, type):
        return check_not_async(option, value)
    kinds = value if isinstance(value, tuple) else (value,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        bound = f"{also}an exception type, a tuple of them or a predicate"
        raise checks.refuse(TypeError, option, bound, value)
    return value


def _unknown(option: str) -> TypeError:
    with no_fork():
        import difflib

    if option == "timeout":
        return TypeError(
            "unknown option 'timeout': attempt_timeout limits each attempt, "
            "and total_timeout the whole job, with its waits and retries"
        )
    if option in TaskOptions.__optional_keys__:
        return TypeError(f"{option} belongs to a whole task: give it to pool.task(...)")
    close = difflib.get_close_matches(option, TaskOptions.__optional_keys__, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"the options are {', '.join(_CHECKS)}"
    return TypeError(f"unknown option {option!r}: {hint}")


def _check_priority(option: str, value: object) -> float:
    return checks.check_number(option, value, -1e300, 1e300)


class Policy(NamedTuple):
    """A job's options. Each field names its check, which returns the value to keep."""

    retries: Annotated[int, checks.check_count] = 0
    backoff: Annotated[float | Callable[[int], float], _check_backoff] = Backoff()
    retry_on: Annotated[RetryOn | Literal["transient"], _check_retry_on] = Exception
    classify: Annotated[Callable[[Any], Kind | None] | None, check_not_async] = None
    on_dead_letter: Annotated[Callable[[Any], object] | None, check_not_async] = None
    attempt_timeout: Annotated[float | None, checks.check_period] = None
    total_timeout: Annotated[float | None, checks.check_period] = None
    submit_timeout: Annotated[float | None, checks.check_seconds] = None
    priority: Annotated[float, _check_priority] = 0
    delay: Annotated[float, checks.check_seconds] = 0
    copy_context: Annotated[bool, checks.check_flag] = False
    label: Annotated[Callable[..., str] | None, check_not_async] = None
    idempotent: Annotated[bool, checks.check_flag] = False
    breaker: Annotated[Breaker | None, _check_breaker] = None
    around: Annotated[tuple[Around, ...], _check_around] = ()
    keep: Annotated[float, checks.check_seconds] = 0
    connection: Annotated[Any, lambda option, value: value] = None

    def with_options(self, options: Mapping[str, Any]) -> "Policy":
        """Check and apply options. A new `around` goes inside those that the policy has."""
        checked: dict[str, Any] = {}
        for option, value in options.items():
            if option not in _CHECKS:
                raise _unknown(option)
            unset = value is None and self._field_defaults[option] is None
            checked[option] = None if unset else _CHECKS[option](option, value)
        if "around" in checked:
            checked["around"] = self.around + checked["around"]
        return self._replace(**checked) if checked else self

    def wait_before(self, retry: int) -> float:
        """Work out the backoff before a retry. This may run the user's function."""
        wait = self.backoff(retry) if callable(self.backoff) else self.backoff
        return checks.check_seconds("the result of backoff", wait)

    def kind_of(self, error: BaseException) -> Kind:
        """Classify an error. This may run the user's function."""
        kind = None if self.classify is None else self.classify(error)
        if kind is not None and kind not in KINDS:
            bound = f"None or one of {', '.join(map(repr, KINDS))}"
            raise checks.refuse(ValueError, "the result of classify", bound, kind)
        return kind or classify(error)


_CHECKS = {option: hint.__metadata__[0] for option, hint in Policy.__annotations__.items()}
