"""Which queued job starts next. Used only under the scheduler's lock."""

from collections.abc import Callable, Iterator, Sequence
from heapq import heapify, heappop, heappush, heapreplace
from itertools import count
from math import inf

from glasspool.engine.entry import QUEUED, Entry
from glasspool.engine.gate import Gate, HeapItem
from glasspool.engine.heap import SLICE, DeadlineHeap, in_order
from glasspool.rules.hold import RetryAfterHold
from glasspool.rules.limits import Limits
from glasspool.rules.rule import Fault

#: A task's unused gate is kept this long, so that a trickle of jobs does not remake it for each.
_LINGER = 1.0


class ReadyQueue:
    """Jobs start by priority and then by age, as far as the rules allow.

    Each task, or each key, has a gate at which its jobs wait. A gate with jobs has one item in a
    heap, which stands for its first job. If a rule refuses that job, the gate is held: its item
    leaves the heap until the rule may have changed its mind. So a held gate costs the other jobs
    nothing, however long its line. The pool's own rules are asked last, about the job that won.
    """

    def __init__(
        self, limits: Limits, alarm: Callable[[float], None], announce: Callable[..., None]
    ) -> None:
        self.announce = announce
        self.ceiling = 1
        self.auto = False
        self.pool = Gate(self, limits, None, 0)
        self.pool.rules = limits.new_rules(False, None)
        self.gates: dict[object, Gate] = {}
        self.held: dict[Gate, None] = {}
        self.held_jobs = 0
        self.paused: list[Limits] = []  # These are the limits of the paused tasks.
        self._alarm = alarm
        self._heap: list[HeapItem] = []
        self._outdated: list[Gate] = []  # These gates have their rules from before a live change.
        self._order = count()
        self._wakes: DeadlineHeap[Gate] = DeadlineHeap(
            lambda gate, when: gate.wake_at == when, alarm
        )

    def put(self, jobs: Sequence[Entry]) -> None:
        """Queue jobs. A run of jobs that are alike, as in a burst, looks up its lane only once."""
        self.pool.waiting += len(jobs)
        scope = spec = None
        for job in jobs:
            if job.scope is not scope or job.spec is not spec:
                scope, spec = job.scope, job.spec
                gate = self.gates.get(scope) or self._add_gate(job)
                lane = gate.front if spec.rank == gate.rank else gate.lane(spec.rank)
                if gate.heap_item is None or spec.rank < gate.heap_item[0]:
                    self._enter_heap(gate, job)
            lane.append(job)
            gate.waiting += 1
            if gate.held:
                self.held_jobs += 1

    def put_first(self, job: Entry) -> None:
        """Queue a job ahead of the others of its gate and priority."""
        self.put([job])
        (gate := self.gates[job.scope]).lanes[job.spec.rank].rotate(1)
        self._enter_heap(gate)

    def peek(self, now: float, past_pool_rules: bool) -> Gate | None:
        """The gate whose first job may start now. That job is left at the head of its `front`."""
        heap = self._heap
        while self.pool.waiting > self.held_jobs:
            item = heap[0]
            gate = item[3]
            if item is not gate.heap_item or not gate.waiting:
                if heappop(heap) is gate.heap_item:
                    gate.heap_item = None
                continue
            if not gate.front or (job := gate.front[0]).state is not QUEUED:
                job = gate.first()
            # An item is brought up to date only here, and only when it has rivals. Until then it
            # stands for an earlier job of its gate, so it can be too early but never too late.
            if len(heap) > 1 and (job.queued_at != item[1] or gate.rank != item[0]):
                gate.heap_item = (gate.rank, job.queued_at, next(self._order), gate)
                heapreplace(heap, gate.heap_item)
            elif gate.rules and (opens_at := gate.opens_at(job, now)) > now:
                heappop(heap)
                self._hold(gate, opens_at)
            elif self.pool.rules and not past_pool_rules:
                if (opens_at := self.pool.opens_at(job, now)) <= now:
                    return gate
                self._alarm(opens_at)
                return None
            else:
                return gate
        return None

    def take(self, gate: Gate, now: float) -> None:
        """Start the job that `peek` found."""
        job, pool = gate.front.popleft(), self.pool
        gate.waiting -= 1
        pool.waiting -= 1
        gate.running += 1
        pool.running += 1
        if gate.rules:
            for rule in gate.rules:
                rule.started(job, gate, now)
        if pool.rules:
            for rule in pool.rules:
                rule.started(job, pool, now)

    def end(self, gate: Gate, job: Entry, now: float, seconds: float, fault: Fault | None) -> bool:
        """Tell the rules that an attempt is over. Returns whether one excuses its failure."""
        pool, excused = self.pool, False
        gate.running -= 1
        pool.running -= 1
        if fault is not None and fault.hold and RetryAfterHold not in map(type, gate.rules):
            gate.rules.insert(0, RetryAfterHold())
        if gate.rules:
            for rule in gate.rules:
                excused = rule.ended(job, gate, now, seconds, fault) or excused
        if pool.rules:
            for rule in pool.rules:
                excused = rule.ended(job, pool, now, seconds, fault) or excused
        if gate.held or not gate.waiting:
            self.review(gate, now)
        return excused

    def count_overdue(self, gate: Gate, change: int, now: float) -> None:
        gate.overdue += change
        self.pool.overdue += change
        self.review(gate, now)

    def count_blocked(self, gate: Gate, change: int, now: float) -> None:
        gate.blocked += change
        self.pool.blocked += change
        self.review(gate, now)

    def remove(self, job: Entry, now: float) -> None:
        """Stop counting a queued job that has ended without starting."""
        gate = self.gates[job.scope]
        gate.note_ended()
        self.pool.waiting -= 1
        self.held_jobs -= gate.held
        if gate.held or not gate.waiting:
            self.review(gate, now)

    def tick(self, now: float) -> None:
        """Ask the rules of held gates again, and forget gates that are no different from new."""
        self._renew_slice(now)
        for gate in self._wakes.pop_due(now):
            gate.wake_at = inf
            if gate.held:
                self.review(gate, now)
            else:
                self._forget(gate, now)

    def renew_rules(self, changed: Limits | None, now: float) -> None:
        """Apply a live change to the limits of the pool or of a task. None means of every task."""
        if changed is self.pool.limits:
            self.pool.rules = changed.renew_rules(self.pool.rules, False, None)
        self._outdated += [each for each in self.gates.values() if changed in (None, each.limits)]
        self._renew_slice(now)

    def lift_pauses(self, now: float) -> None:
        """Resume every paused task, since at a shutdown its jobs must run or be dropped."""
        for limits in self.paused:
            limits.paused = False
            self.renew_rules(limits, now)
        self.paused = []

    def _renew_slice(self, now: float) -> None:
        for _ in range(min(len(self._outdated), SLICE)):
            gate = self._outdated.pop()
            gate.rules = gate.limits.renew_rules(gate.rules, self.auto, gate.key)
            for rule in gate.rules:
                rule._renewed(gate)
            if gate.held:
                self._enter_heap(gate)
        if self._outdated:
            self._alarm(now)

    def will_open(self, now: float) -> bool:
        """Whether some held gate waits only for time or a resume, and not for a job to end."""
        return any(g.limits.paused or g.opens_at(g.first(), now) < inf for g in self.held)

    def open_gates(self) -> Iterator[Gate]:
        """The gates with jobs that no rule is known to hold, roughly in order."""
        heap = in_order(self._heap)
        return (each[3] for each in heap if each is each[3].heap_item and each[3].waiting)

    def _add_gate(self, job: Entry) -> Gate:
        key = job.scope[1] if isinstance(job.scope, tuple) else None
        gate = self.gates[job.scope] = Gate(self, job.spec.limits, key, job.spec.rank)
        gate.rules = gate.limits.new_rules(self.auto, key)
        return gate

    def _enter_heap(self, gate: Gate, first: Entry | None = None) -> None:
        """Open a gate and put it in the heap, for its first job or one that is about to be."""
        if gate.held:
            gate.held = False
            del self.held[gate]
            self.held_jobs -= gate.waiting
        gate.heap_item = None
        if first is None and not gate.waiting:
            return
        heap, first = self._heap, first or gate.first()
        if len(heap) > 2 * len(self.gates) + 64:
            heap[:] = [item for item in heap if item is item[3].heap_item]
            heapify(heap)
        gate.heap_item = (first.spec.rank, first.queued_at, next(self._order), gate)
        heappush(heap, gate.heap_item)

    def _hold(self, gate: Gate, until: float) -> None:
        gate.held = True
        self.held[gate] = None
        self.held_jobs += gate.waiting
        self._wake(gate, until)

    def review(self, gate: Gate, now: float) -> None:
        """After a change, have a held gate's rules asked again, and forget an unused gate."""
        if gate.held:
            self._enter_heap(gate)
        if gate.limits.key is not None:
            self._forget(gate, now)
        elif gate.wake_at == inf and not gate.waiting:
            self._wake(gate, now + _LINGER)

    def _forget(self, gate: Gate, now: float) -> None:
        if gate.waiting or gate.running or gate.overdue:
            return
        when = max([rule.forgettable_at() for rule in gate.rules], default=now)
        if when > now:
            self._wake(gate, when)
        else:
            gate.heap_item, gate.wake_at = None, inf
            del self.gates[gate.limits if gate.limits.key is None else (gate.limits, gate.key)]
            if not self.gates:
                self._heap.clear()

    def _wake(self, gate: Gate, when: float) -> None:
        if when < gate.wake_at:
            gate.wake_at = when
            self._wakes.add(when, gate)
