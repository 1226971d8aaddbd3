"""A pool's own options, checked once."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from glasspool.model import checks
from glasspool.model.lazy import check_not_async

ShutdownMode = Literal["drain", "immediate"]

#: The `max_workers` of a pool that is `"auto"`.
AUTO_CEILING = 256


@dataclass(slots=True, kw_only=True, eq=False, repr=False)
class Settings:
    """The options of `Pool` that are not a policy."""

    name: str
    max_workers: int
    auto: bool
    max_overdue: int | None
    thread_name_prefix: str
    initializer: Callable[..., object] | None
    initargs: tuple[Any, ...]
    finalizer: Callable[[], object] | None
    max_queue: int | None
    paused: bool
    shutdown_mode: ShutdownMode
    shutdown_timeout: float | None
    handle_signals: bool
    max_dead_letters: int

    def __post_init__(self) -> None:
        self.max_dead_letters = checks.check_count("max_dead_letters", self.max_dead_letters)
        self.paused = checks.check_flag("paused", self.paused)
        self.handle_signals = checks.check_flag("handle_signals", self.handle_signals)
        for option, check in _OPTIONAL.items():
            if (value := getattr(self, option)) is not None:
                setattr(self, option, check(option, value))
        if self.shutdown_mode not in ("drain", "immediate"):
            bound = "'drain' or 'immediate'"
            raise checks.refuse(ValueError, "shutdown_mode", bound, self.shutdown_mode)

    def capacity(self, workers: int) -> float:
        """How many unfinished jobs the pool may hold."""
        return math.inf if self.max_queue is None else workers + self.max_queue


_OPTIONAL: dict[str, Callable[[str, Any], object]] = {
    "initializer": check_not_async,
    "finalizer": check_not_async,
    "max_queue": checks.check_count,
    "max_overdue": checks.check_count,
    "shutdown_timeout": checks.check_seconds,
}
