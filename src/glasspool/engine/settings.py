"""A pool's own options, checked once."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from glasspool.records import checks
from glasspool.records.options import RateLimit, check_rate_limit

ShutdownMode = Literal["drain", "immediate"]


@dataclass(slots=True, kw_only=True)
class Settings:
    name: str
    max_workers: int
    thread_name_prefix: str
    initializer: Callable[..., object] | None
    initargs: tuple[Any, ...]
    finalizer: Callable[[], object] | None
    max_queue: int | None
    rate_limit: RateLimit | None
    paused: bool
    shutdown_mode: ShutdownMode
    shutdown_timeout: float | None
    handle_signals: bool
    max_dead_letters: int
    #: Behave as `ThreadPoolExecutor` wherever the two differ, for a program that did not ask for
    #: this pool: no `JobCrashed`, no `PoolDeadlock`, no log of unread failures, no stop on Ctrl-C.
    transparent: bool

    def __post_init__(self) -> None:
        checks.check_count("max_workers", self.max_workers, 1)
        checks.check_count("max_dead_letters", self.max_dead_letters)
        checks.check_flag("paused", self.paused)
        checks.check_flag("handle_signals", self.handle_signals)
        check_rate_limit(self.rate_limit)
        optional: dict[str, Callable[[str, object], None]] = {
            "initializer": checks.check_callable,
            "finalizer": checks.check_callable,
            "max_queue": checks.check_count,
            "shutdown_timeout": checks.check_seconds,
        }
        for option, check in optional.items():
            if (value := getattr(self, option)) is not None:
                check(option, value)
        if self.shutdown_mode not in ("drain", "immediate"):
            bound = "'drain' or 'immediate'"
            raise checks.refuse(ValueError, "shutdown_mode", bound, self.shutdown_mode)

    def capacity(self, workers: int) -> float:
        """How many unfinished jobs the pool may hold."""
        return math.inf if self.max_queue is None else workers + self.max_queue
