"""What the commands and the dashboard read: one pool, many added up, or a record."""

from abc import ABC, abstractmethod
from typing import Literal, NoReturn, Protocol, Self

from glasspool.attach.errors import Refused
from glasspool.attach.wire import (
    Cursor,
    Ending,
    Group,
    Letter,
    Order,
    Outcome,
    Selection,
    Snapshot,
    Tail,
    Waiting,
    Working,
)
from glasspool.model.events import RECENT
from glasspool.model.options import RateLimit
from glasspool.model.profile import Profile

TIMEOUT = 5.0


class Following(Protocol):
    """Connections on which an ending will arrive, even if the program exits at once."""

    def wait(self, timeout: float) -> Ending | None:
        """None while the pool lives. Raises `Gone` if its process died without a word."""

    def __enter__(self) -> Self: ...
    def __exit__(self, *error: object) -> None: ...


class Reader(ABC):
    """Every call may block, and fails with a `ControlError`. A record refuses to be steered."""

    __slots__ = ()

    name: str

    @property
    def live(self) -> bool:
        return False

    @abstractmethod
    def snapshot(self, points_after: float | None = None, timeout: float = TIMEOUT) -> Snapshot:
        """With the chart points whose `at` is above `points_after`, or with none for None."""

    @abstractmethod
    def running(self, stacks: int = 0, job: int | None = None) -> list[Working]:
        """Oldest first, with the stacks of at least the first `stacks` and of `job`."""

    @abstractmethod
    def waiting(self, limit: int = 50) -> list[Waiting]: ...

    @abstractmethod
    def events(self, cursor: Cursor, limit: int = RECENT, everything: bool = False) -> Tail:
        """`everything` turns on the success path's events for a few seconds, at a cost."""

    @abstractmethod
    def dead_letters(self, letters: Selection) -> list[Letter]: ...

    @abstractmethod
    def dead_groups(self) -> list[Group]: ...

    @abstractmethod
    def profile(self, seconds: float = 60, watch: float = 3) -> Profile:
        """The last `seconds`. A live pool goes on to sample fast for `watch` seconds."""

    def member(self, origin: str) -> "Reader":
        """The single pool that a job, a letter or a member's snapshot came from."""
        return self

    def pause(self) -> Outcome:
        return self.steer(Order("pause"))

    def resume(self) -> Outcome:
        return self.steer(Order("resume"))

    def resize(self, max_workers: int | Literal["auto"], task: str | None = None) -> Outcome:
        return self.steer(Order("resize", max_workers=max_workers, task=task))

    def set_rate_limit(self, limit: RateLimit | None, task: str | None = None) -> Outcome:
        return self.steer(Order("rate", rate_limit=limit, task=task))

    def steer(self, order: Order) -> Outcome:
        self._refuse()

    def cancel(self, job: int) -> Outcome:
        self._refuse()

    def replay(self, letters: Selection) -> Outcome:
        self._refuse()

    def purge(self, letters: Selection) -> Outcome:
        self._refuse()

    def shut_down(self, how: Literal["drain", "stop"], timeout: float | None = None) -> Following:
        self._refuse()

    def follow(self) -> Following:
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise Refused("this is a record, not a live pool", 409)
