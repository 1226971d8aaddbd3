"""The dead letters kept in memory. Used only under the scheduler's lock."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from glasspool.engine.work import Route, Work
from glasspool.records.stats import DeadLetter


@dataclass(slots=True)
class Stored:
    letter: DeadLetter
    again: tuple[Route, Callable[..., Any]] | None  # None for a job that had a future
    reserved: bool = False  # a replay is pushing it now


class Letters:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.stored: OrderedDict[int | str, Stored] = OrderedDict()
        self.evicted = 0

    def add(self, work: Work, letter: DeadLetter) -> Stored | None:
        """Returns the letter that had to make room."""
        if work.sink is None:
            self.stored[letter.id] = Stored(letter, (work.route, work.fn))
        else:
            text = (letter.attempts, letter.traceback, letter.summary, letter.label, letter.time)
            record = DeadLetter(letter.id, letter.task, None, None, None, *text)
            self.stored[letter.id] = Stored(record, None)
        if len(self.stored) <= self.capacity:
            return None
        self.evicted += 1
        return self.stored.popitem(last=False)[1]

    def failed_late(self, job_id: int) -> None:
        """A job that was still running when it timed out has now failed: it may run again."""
        stored = self.stored.get(job_id)
        if stored is not None and stored.again is not None:
            stored.letter = replace(stored.letter, replayable=True)

    def _select(self, ids: list[int | str] | None) -> list[Stored]:
        if ids is None:
            return list(self.stored.values())
        return [self.stored[each] for each in dict.fromkeys(ids) if each in self.stored]

    def reserve(self, ids: list[int | str] | None, into: list[Stored]) -> None:
        """Set letters aside for one replay, so that two replays never push the same one."""
        for stored in self._select(ids):
            if stored.letter.replayable and not stored.reserved:
                stored.reserved = True
                into.append(stored)

    def release(self, reserved: list[Stored]) -> None:
        for stored in reserved:
            stored.reserved = False

    def remove(self, ids: list[int | str] | None) -> list[Stored]:
        return [self.stored.pop(stored.letter.id) for stored in self._select(ids)]
