"""The limits of tasks and keys at work. Used only under the scheduler's lock."""

import math
from collections.abc import Callable, Hashable
from heapq import heapify, heappop, heappush

from glasspool.engine.agenda import Agenda
from glasspool.engine.limits import Gate, Limits
from glasspool.engine.work import Work

#: Minus the priority, when it was queued, a tie-break, the job and its gate.
Entry = tuple[float, float, int, Work, Gate]


class Gates:
    """A job that finds its gate closed is parked in that gate's line.

    When the gate opens, the head of its line also enters `scouts`, to compete with the lanes.
    So a closed gate costs the other jobs nothing. A task or key with no gate is open.
    """

    def __init__(self, alarm: Callable[[float], None]) -> None:
        self.scouts: list[Entry] = []  # a heap
        self.known: dict[tuple[Limits, Hashable], Gate] = {}
        self.closed: dict[Gate, None] = {}  # those that keep jobs waiting
        #: The gates whose line has reached each length since it was last empty, for snapshots.
        self.crowded: dict[int, dict[Gate, None]] = {4096: {}, 256: {}, 16: {}}
        self.parked = 0  # jobs in all the lines
        self._wakes: Agenda[Gate] = Agenda(lambda gate, when: gate.wake_at == when, alarm)

    def barring(self, work: Work, now: float) -> Gate | None:
        """The gate at which a job must be parked, if there is one."""
        gate = self.known.get((work.route.limits, work.key))
        return gate if gate is not None and (gate.line or gate.opens_at() > now) else None

    def park(self, entry: Entry, now: float) -> None:
        gate = entry[4]
        heappush(gate.line, entry)
        gate.waiting += 1
        self.parked += 1
        if gate.waiting in self.crowded:
            self.crowded[gate.waiting][gate] = None
        if gate.line[0] is entry:
            self._review(gate, now)

    def enter(self, work: Work, now: float) -> Gate:
        """Count a start. If the gate has a line, this job is its scout."""
        gate = self.known.get((work.route.limits, work.key)) or self._make(work)
        gate.running += 1
        if gate.window is not None:
            gate.window.record(now)
        if gate.line:
            heappop(gate.line)
            self.unpark(gate, now)
        return gate

    def leave(self, gate: Gate, now: float) -> None:
        """An attempt that started through `gate` has returned."""
        gate.running -= 1
        if gate.scout is None and (gate.line or gate.wake_at == math.inf):
            self._review(gate, now)

    def unpark(self, gate: Gate, now: float) -> None:
        """A job of its line has started or ended."""
        gate.waiting -= 1
        self.parked -= 1
        if len(gate.line) > 2 * gate.waiting + 8:
            _sweep(gate.line)
        self._review(gate, now)

    def hold(self, work: Work, until: float, now: float) -> None:
        """Start no job of this one's task, or key, before `until`."""
        work.route.limits.gated = True
        gate = self.known.get((work.route.limits, work.key)) or self._make(work)
        gate.held_until = max(gate.held_until, until)
        self._review(gate, now)

    def waits_for_time(self) -> bool:
        """Whether time alone will open some gate that has a line."""
        return any(gate.opens_at() < math.inf for gate in self.closed)

    def tick(self, now: float) -> None:
        for gate in self._wakes.pop_due(now):
            gate.wake_at = math.inf
            self._review(gate, now)

    def sweep(self) -> None:
        _sweep(self.scouts)

    def _make(self, work: Work) -> Gate:
        route = work.route
        gate = self.known[route.limits, work.key] = Gate(route.name, route.limits, work.key)
        return gate

    def _review(self, gate: Gate, now: float) -> None:
        """Send an open gate's first job ahead, book a closed one's waking, drop an idle one."""
        line = gate.line
        while line and line[0][3].since is None:
            heappop(line)
        if line and (opens_at := gate.opens_at()) > now:
            gate.scout = None
            self.closed[gate] = None
            self._wake(gate, opens_at)
            return
        self.closed.pop(gate, None)
        if line:
            if gate.scout is not line[0]:
                gate.scout = line[0]
                heappush(self.scouts, line[0])
            return
        gate.scout = None
        if gate in self.crowded[16]:
            for gates in self.crowded.values():
                gates.pop(gate, None)
        if not gate.running:
            if (idle_at := gate.forgettable_at()) > now:
                self._wake(gate, idle_at)
            else:
                gate.wake_at = math.inf
                del self.known[gate.limits, gate.key]

    def _wake(self, gate: Gate, when: float) -> None:
        if when < gate.wake_at:
            gate.wake_at = when
            self._wakes.add(when, gate)


def stands(entry: Entry) -> bool:
    """Whether an entry of `scouts` is still good."""
    return entry is entry[4].scout


def _sweep(heap: list[Entry]) -> None:
    """Drop the entries of jobs that ended while they waited."""
    heap[:] = [entry for entry in heap if entry[3].since is not None]
    heapify(heap)
