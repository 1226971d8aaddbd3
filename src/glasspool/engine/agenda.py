"""Things that fall due, in order of time."""

import math
from collections.abc import Callable, Iterator
from heapq import heapify, heappop, heappush
from itertools import count
from typing import Generic, TypeVar

T = TypeVar("T")


class Agenda(Generic[T]):
    """Nothing is ever removed early. An entry that `stands` denies is skipped, or swept out."""

    __slots__ = ("_alarm", "_heap", "_order", "_stands", "_sweep_at")

    def __init__(self, stands: Callable[[T, float], bool], alarm: Callable[[float], None]) -> None:
        self._stands = stands
        self._alarm = alarm
        self._heap: list[tuple[float, int, T]] = []
        self._order = count()
        self._sweep_at = 256

    def add(self, when: float, subject: T) -> None:
        heap = self._heap
        if len(heap) > self._sweep_at:
            heap[:] = [entry for entry in heap if self._stands(entry[2], entry[0])]
            heapify(heap)
            self._sweep_at = 2 * len(heap) + 256
        heappush(heap, (when, next(self._order), subject))
        self._alarm(when)

    def pop_due(self, now: float) -> Iterator[T]:
        """Yield what is due, then set the alarm for the rest."""
        heap = self._heap
        while heap and heap[0][0] <= now:
            when, _, subject = heappop(heap)
            if self._stands(subject, when):
                yield subject
        self._alarm(heap[0][0] if heap else math.inf)

    def __iter__(self) -> Iterator[T]:
        return (subject for when, _, subject in in_order(self._heap) if self._stands(subject, when))

    def everything(self) -> list[T]:
        return [subject for when, _, subject in sorted(self._heap) if self._stands(subject, when)]


E = TypeVar("E")


def in_order(heap: list[E]) -> Iterator[E]:
    """Walk a heap from its least entry, at a cost that depends only on how far one goes."""
    frontier = [(heap[0], 0)] if heap else []
    while frontier:
        entry, index = heappop(frontier)
        yield entry
        for child in range(2 * index + 1, min(2 * index + 3, len(heap))):
            heappush(frontier, (heap[child], child))
