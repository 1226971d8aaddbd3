"""A heap of things that fall due."""

from collections.abc import Callable, Iterator
from heapq import heapify, heappop, heappush
from itertools import count
from math import inf
from typing import Generic, TypeVar

T = TypeVar("T")

#: The most jobs that one hold of the lock deals with in bulk. All pools share the timer thread, so
#: a longer hold in one would make the timeouts of the others late.
SLICE = 2000


class DeadlineHeap(Generic[T]):
    """Items by their due time. One that `valid(item, when)` denies is skipped or swept out."""

    def __init__(self, valid: Callable[[T, float], bool], alarm: Callable[[float], None]) -> None:
        self._valid = valid
        self._alarm = alarm
        self._heap: list[tuple[float, int, T]] = []
        self._order = count()
        self._sweep_at = 256

    def add(self, when: float, item: T) -> None:
        heap = self._heap
        if len(heap) > self._sweep_at:
            heap[:] = [entry for entry in heap if self._valid(entry[2], entry[0])]
            heapify(heap)
            self._sweep_at = 2 * len(heap) + 256
        heappush(heap, (when, next(self._order), item))
        self._alarm(when)

    def pop_due(self, now: float) -> Iterator[T]:
        """Yield a slice of what is due, and then set the alarm for the rest."""
        heap = self._heap
        for _ in range(SLICE):
            if not heap or heap[0][0] > now:
                break
            when, _, item = heappop(heap)
            if self._valid(item, when):
                yield item
        self._alarm(heap[0][0] if heap else inf)

    def clear(self) -> None:
        self._heap.clear()

    def __iter__(self) -> Iterator[T]:
        """Yield the valid items, soonest first."""
        return (item for when, _, item in in_order(self._heap) if self._valid(item, when))

    def unordered(self) -> list[T]:
        """Everything, valid or not, which is far quicker for a large heap."""
        return [entry[2] for entry in self._heap]


def in_order(heap: list[T]) -> Iterator[T]:
    """Walk a heap from its least entry, at a cost that depends only on how far one goes."""
    frontier = [(heap[0], 0)] if heap else []
    while frontier:
        entry, index = heappop(frontier)
        yield entry
        for child in range(2 * index + 1, min(2 * index + 3, len(heap))):
            heappush(frontier, (heap[child], child))
