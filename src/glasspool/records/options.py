"""What a task asks of the pool: retries, timeouts, limits and the rest, checked once."""

import difflib
import math
import random
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

from glasspool.records import checks

_jitter = random.SystemRandom()  # neither follows nor disturbs the program's `random.seed`


@dataclass(frozen=True, slots=True)
class RateLimit:
    """At most `n` starts in any window of `per` seconds. With `cost`, a start counts that much."""

    n: int
    per: float = 1.0
    cost: Callable[..., float] | None = None

    def __post_init__(self) -> None:
        checks.check_count("RateLimit n", self.n, 1)
        checks.check_period("RateLimit per", self.per)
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
        checks.check_seconds("Backoff initial", self.initial)
        checks.check_number("Backoff factor", self.factor, 1, 1e6)
        checks.check_seconds("Backoff cap", self.cap)
        checks.check_number("Backoff jitter", +self.jitter, 0, 1)

    def __call__(self, retry: int) -> float:
        try:
            wait = min(self.initial * math.pow(self.factor, retry - 1), self.cap)
        except OverflowError:
            wait = self.cap if self.initial else 0.0
        return wait * (1 - self.jitter * _jitter.random())


RetryOn = type[BaseException] | tuple[type[BaseException], ...] | Callable[[Any], object]


@dataclass(frozen=True, slots=True)
class Breaker:
    """Once `failures` different jobs fail in a row, the rest wait while one at a time probes."""

    failures: int = 10
    on: RetryOn | None = None
    give_up_after: float = 600

    def __post_init__(self) -> None:
        checks.check_count("Breaker failures", self.failures, 1)
        if self.on is not None:
            _check_retry_on("Breaker on", self.on)
        checks.check_period("Breaker give_up_after", self.give_up_after)


class PolicyOptions(TypedDict, total=False):
    """The options that a pool, a task and `Task.options` all take."""

    retries: int
    backoff: float | Callable[[int], float]
    retry_on: RetryOn
    on_dead_letter: Callable[[Any], object] | None
    attempt_timeout: float | None
    total_timeout: float | None
    submit_timeout: float | None
    priority: float
    delay: float
    copy_context: bool
    label: Callable[..., str] | None


class TaskOptions(PolicyOptions, total=False):
    """The options of `Pool.task`."""

    name: str
    rate_limit: RateLimit | None
    max_concurrency: int | None
    key: Callable[..., Hashable] | None


class Policy(NamedTuple):
    retries: int = 0
    backoff: float | Callable[[int], float] = Backoff()
    retry_on: RetryOn = Exception
    on_dead_letter: Callable[[Any], object] | None = None
    attempt_timeout: float | None = None
    total_timeout: float | None = None
    submit_timeout: float | None = None
    priority: float = 0
    delay: float = 0
    copy_context: bool = False
    label: Callable[..., str] | None = None

    def with_options(self, options: Mapping[str, Any]) -> "Policy":
        for option, value in options.items():
            if option not in _CHECKS:
                raise _unknown(option)
            if value is not None or self._field_defaults[option] is not None:
                _CHECKS[option](option, value)
        return self._replace(**options) if options else self

    def wants_retry(self, error: BaseException) -> bool:
        """May run the user's predicate."""
        if isinstance(self.retry_on, type | tuple):
            return isinstance(error, self.retry_on)
        return bool(self.retry_on(error))

    def wait_before(self, retry: int) -> float:
        """May run the user's function."""
        wait = self.backoff(retry) if callable(self.backoff) else self.backoff
        checks.check_seconds("the result of backoff", wait)
        return wait


def check_rate_limit(value: object) -> None:
    if value is not None and not isinstance(value, RateLimit):
        raise checks.refuse(TypeError, "rate_limit", "a RateLimit(n, per=1.0) or None", value)


def _check_backoff(option: str, value: object) -> None:
    if not callable(value):
        checks.check_seconds(option, value)


def _check_retry_on(option: str, value: object) -> None:
    if callable(value) and not isinstance(value, type):
        return
    kinds = value if isinstance(value, tuple) else (value,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        bound = "an exception type, a tuple of them or a predicate"
        raise checks.refuse(TypeError, option, bound, value)


def _unknown(option: str) -> TypeError:
    if option in TaskOptions.__optional_keys__:
        return TypeError(f"{option} belongs to a whole task: give it to pool.task(...)")
    close = difflib.get_close_matches(option, TaskOptions.__optional_keys__, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"the options are {', '.join(_CHECKS)}"
    return TypeError(f"unknown option {option!r}: {hint}")


_CHECKS: dict[str, Callable[[str, Any], None]] = {
    "retries": checks.check_count,
    "backoff": _check_backoff,
    "retry_on": _check_retry_on,
    "on_dead_letter": checks.check_callable,
    "attempt_timeout": checks.check_period,
    "total_timeout": checks.check_period,
    "submit_timeout": checks.check_seconds,
    "priority": lambda option, value: checks.check_number(option, value, -1e300, 1e300),
    "delay": checks.check_seconds,
    "copy_context": checks.check_flag,
    "label": checks.check_callable,
}
