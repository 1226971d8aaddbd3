"""The dropped jobs in a `ShutdownReport`."""

from collections.abc import Iterable, Sequence
from typing import Any

from glasspool.engine.job import Entry
from glasspool.records.stats import JobRecord


class Records(Sequence[JobRecord]):
    """Each job is made into a record only when it is read, since there may be millions."""

    def __init__(self, jobs: tuple[Entry, ...]) -> None:
        self._jobs = jobs

    def __len__(self) -> int:
        return len(self._jobs)

    def __getitem__(self, index: Any) -> Any:
        found = self._jobs[index]
        return tuple(map(Entry.record, found)) if isinstance(index, slice) else found.record()

    def __add__(self, other: Iterable[JobRecord]) -> tuple[JobRecord, ...]:
        return (*self, *other)

    def __radd__(self, other: Iterable[JobRecord]) -> tuple[JobRecord, ...]:
        return (*other, *self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self[:] == tuple(other)

    def __repr__(self) -> str:
        return repr(self[:])
