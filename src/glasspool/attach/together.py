"""Several pools read as one."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from glasspool.attach import sums
from glasspool.attach.errors import Gone
from glasspool.attach.reader import TIMEOUT, Reader
from glasspool.attach.wire import (
    Cursor,
    Group,
    Letter,
    Selection,
    Snapshot,
    Tail,
    Waiting,
    Working,
)
from glasspool.model.events import RECENT
from glasspool.model.profile import Profile

T = TypeVar("T")


class Together(Reader):
    """`members` are by origin."""

    def __init__(self, name: str, members: Mapping[str, Reader]) -> None:
        self.name = name
        self.members = members

    def __str__(self) -> str:
        return self.name

    def member(self, origin: str) -> Reader:
        if (found := self.members.get(origin)) is None:
            raise Gone(f"the pool {origin} has ended")
        return found

    def _ask(self, ask: Callable[[str, Reader], T]) -> dict[str, T]:
        return {origin: ask(origin, member) for origin, member in self.members.items()}

    def _collect(self, ask: Callable[[Reader], list[T]]) -> list[T]:
        return [item for items in self._ask(lambda _, one: ask(one)).values() for item in items]

    def snapshot(self, points_after: float | None = None, timeout: float = TIMEOUT) -> Snapshot:
        every = self._collect(lambda one: [one.snapshot(None if points_after is None else 0)])
        return sums.snapshots(every, points_after)

    def running(self, stacks: int = 0, job: int | None = None) -> list[Working]:
        return sorted(self._collect(lambda one: one.running(stacks, job)), key=lambda j: -j.age)

    def waiting(self, limit: int = 50) -> list[Waiting]:
        jobs = self._collect(lambda one: one.waiting(limit))
        jobs.sort(key=lambda job: (job.starts_in or 0, -job.priority, -job.age))
        queued = [job for job in jobs if job.starts_in is None]
        return queued[:limit] + [job for job in jobs if job.starts_in is not None][:limit]

    def events(self, cursor: Cursor, limit: int = RECENT, everything: bool = False) -> Tail:
        share = max(min(limit, 20), limit // max(1, len(self.members)))
        each = self._ask(lambda at, one: one.events(sums.cursor_of(at, cursor), share, everything))
        return sums.tails(each, cursor, limit)

    def dead_letters(self, letters: Selection) -> list[Letter]:
        return sums.letters(self._collect(lambda one: one.dead_letters(letters)))

    def dead_groups(self) -> list[Group]:
        return sums.groups(self._collect(lambda one: one.dead_groups()))

    def profile(self, seconds: float = 60, watch: float = 3) -> Profile:
        return Profile.merge(self._collect(lambda one: [one.profile(seconds, watch)]))
