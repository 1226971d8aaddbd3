"""One process's dealings with the shared gates: what each turn tells them and gets back."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from copy import copy
from heapq import heappop, heappush
from itertools import islice
from math import inf
from typing import Any
from weakref import WeakValueDictionary

from glasspool.durable.backends.protocol import Decision, Line, Offer, StoredJob
from glasspool.durable.pace import Pace
from glasspool.durable.store.gate import SharedGate
from glasspool.durable.store.notes import digest, read_notes
from glasspool.durable.store.permits import Claim, Permits, PlainJob
from glasspool.durable.store.tasks import DeclaredTask
from glasspool.model.sources import SourceStats
from glasspool.model.sourcing import Host
from glasspool.model.stats import Hold, LimitStats
from glasspool.rules.limits import Limits
from glasspool.threads.clock import clock

#: The line of the pool's own rate limit, in which no job waits.
POOL: Line = ("", "")

#: The gates of this many lines are kept for the pool's stats, each for this many seconds.
_MAX_SHOWN, _SHOWN_FOR = 100, 60.0


class Gates:
    """`permits` and `touch` run under the scheduler's lock, and the rest on the feeder's thread."""

    def __init__(self, host: Host, me: str, tasks: Mapping[str, DeclaredTask], wake: Any) -> None:
        self._host, self._me, self._tasks, self._wake = host, me, tasks, wake
        self._pace = Pace()
        # The scheduler's lock guards these. Permits live while a gate or one of these has them.
        self._permits: WeakValueDictionary[Line, Permits] = WeakValueDictionary()
        self._touched: dict[Line, Permits] = {}  # These have something to tell, or to ask.
        self._starved: dict[Line, Permits] = {}  # These may ask once the pool has room.
        self._refused: dict[Line, Permits] = {}  # Another process may make room for these.
        self._in_use: dict[Line, Permits] = {}
        self._retries: list[tuple[float, Line]] = []

        #: How many jobs of each `fifo` line this process has taken and not settled.
        self.stored: Counter[Line] = Counter()
        #: Until then, the pool's own rate limit lets no job start.
        self.pool_opens = -inf
        #: Another process has said that a gate has changed.
        self.notified = False
        self._shown: dict[Line, tuple[SharedGate, str | None, float]] = {}

        # These belong to the turn that is under way.
        self.claims: dict[Line, tuple[Permits, Claim]] = {}
        self._gates: dict[Line, SharedGate] = {}
        self._revoked: set[Line] = set()
        self._began = 0.0
        self._memory_first = self._refusals = False

    def permits(self, limits: Limits, key: Hashable) -> Permits:
        """The rule for a task's key, or for the pool."""
        return self._permits_of((limits.task or "", digest(key) if limits.key else ""))

    def _permits_of(self, line: Line) -> Permits:
        if (permits := self._permits.get(line)) is None:
            permits = self._permits[line] = Permits(line, self._limits(line), self._touch)
        return permits

    def _limits(self, line: Line) -> Limits:
        limits: Limits = self._host.limits if line == POOL else self._tasks[line[0]].limits
        return limits

    def _touch(self, permits: Permits) -> None:
        if permits.line not in self._touched:
            self._touched[permits.line] = permits
            self._wake()

    @property
    def active(self) -> bool:
        return bool(self._touched or self._starved or self._retries or self._in_use)

    @property
    def due_at(self) -> float:
        return -inf if self._touched else self._retries[0][0] if self._retries else inf

    # Before a turn.

    def claim(self, lines: Mapping[Line, float], refresh: bool, round_trip: float) -> None:
        """Gather the claims for the next turn, and those of `lines`, each with a hold to add.

        With `refresh`, every line in use is claimed, so that unused credit goes back.
        """
        self.claims, self._gates, self._revoked, self._began = {}, {}, set(), clock()
        if refresh:  # Another process may have closed a breaker that this one shows as open.
            alarming = [line for line, shown in self._shown.items() if _alarming(shown[0])]
            lines = {**dict.fromkeys(alarming, 0.0), **lines}
        if lines or self.active:
            self._host.locked(lambda: self._claim(lines, refresh, round_trip))

    def _claim(self, lines: Mapping[Line, float], refresh: bool, round_trip: float) -> None:
        now, width = self._began, self._host.usable_workers
        telling, self._touched = {**self._touched, **(self._in_use if refresh else {})}, {}
        for line, hold in lines.items():
            telling[line] = permits = self._permits_of(line)
            permits.hold_until = max(permits.hold_until, now + hold)
        if self.notified:
            self._starved, self._refused, self.notified = self._refused | self._starved, {}, False
        while self._retries and self._retries[0][0] <= now:
            if (due := self._permits.get(heappop(self._retries)[1])) and due.wanted:
                self._starved[due.line] = due
        self._starved.update({line: each for line, each in telling.items() if each.wanted})
        # A process asks only for jobs that it is about to start, or it would starve the others.
        most = width + self._pace.ahead(width, round_trip)
        room = most - sum(each.in_use for line, each in self._in_use.items() if line != POOL)
        asking = dict(islice(self._starved.items(), max(room, 1)))
        if POOL in self._starved:
            asking[POOL] = self._starved[POOL]
        for line, permits in (telling | asking).items():
            share = most - permits.running if line == POOL else room // max(len(asking), 1)
            claim = permits.claim(now, max(share, 1) if line in asking and room > 0 else 0)
            if claim.asks or claim.wanted is None:
                self._starved.pop(line, None)
                self._refused.pop(line, None)
            if claim.asks or line in telling:
                self.claims[line] = permits, claim
            self._pace.note(claim.spent[None] if line != POOL or not self._tasks else 0)

    # Inside the store's transaction.

    def decide(self, offer: Offer) -> Decision:
        for line, (_, claim) in self.claims.items():
            if self._gate(line, offer).record(claim, self.stored[line], clock()):
                self._revoked.add(line)
        # Jobs in memory and stored jobs take turns at being served first.
        self._memory_first = not self._memory_first
        if self._memory_first:
            self._ask()
        take = [job for job in offer.jobs if self._grant(job, offer)]
        self._refusals = len(take) < len(offer.jobs)
        if not self._memory_first:
            self._ask()
        closed = {line: gate.close() for line, gate in self._gates.items()}
        notify = any(news for _, news in closed.values())
        return Decision(take, {line: gate for line, (gate, _) in closed.items()}, notify)

    def _gate(self, line: Line, offer: Offer) -> SharedGate:
        if line not in self._gates:
            state = offer.gates.get(line)
            self._gates[line] = SharedGate(state, self._limits(line), offer, self._me)
        return self._gates[line]

    def _ask(self) -> None:
        for line, (_, claim) in self.claims.items():
            if claim.asks and claim.wanted is not None:
                self._gates[line].ask(claim.wanted, claim.asks)

    def _grant(self, stored: StoredJob, offer: Offer) -> bool:
        gates = [self._gates[POOL]] if POOL in self._gates else []
        if any(gate.opens > gate.now for gate in gates):
            return False
        gates.insert(0, self._gate((stored.task, stored.key), offer))
        failed, costs = (
            read_notes(stored.notes).get("failed", 0),
            self._tasks[stored.task].costs(stored),
        )
        job = PlainJob(stored.id, failed, costs, stored.at / 1000)
        if not all(gate.admits(job, stored=True) for gate in gates):
            return False
        for gate in gates:
            if gate.limits.is_shared:
                gate.grant(job, stored=True)
        return True

    # After the turn.

    def abort(self) -> bool:
        """Leave to the next turn a decision that may not be written. Returns if there was one."""
        if owed := bool(self.claims or self._gates):
            self._host.locked(self._abort)
        return owed

    def _abort(self) -> None:
        for permits, claim in self.claims.values():
            permits.unclaim(claim)
        for line in (*self.claims, *self._gates):
            self._touched[line] = self._permits_of(line)

    def commit(self) -> bool:
        """Hand the credit to the pool. Returns whether jobs were refused, and so hid others."""
        keys = self._host.locked(self._commit)
        for line, gate in self._gates.items():
            self._shown.pop(line, None)
            self._shown[line] = gate, keys[line], self._began
            for event, level, detail in gate.announced:
                detail = f"key {keys[line]}: {detail}" if keys[line] else detail
                self._host.events.emit(event, level, task=line[0] or None, detail=detail)
        self._shown = dict(list(self._shown.items())[-_MAX_SHOWN:])
        return self._refusals and clock() >= self.pool_opens

    def _commit(self) -> dict[Line, str | None]:
        now, keys = clock(), {}
        for line, gate in self._gates.items():
            permits, offset = self._permits_of(line), gate.now - now
            permits.follow(copy(gate.breaker), gate.others, offset)
            permits.grant(gate.granted, now, line in self._revoked)
            permits.name, permits.opens = gate.blocker.name, gate.opens - offset
            permits.why = gate.holding()
            keys[line] = permits.key or line[1] or None
            if line == POOL:
                self.pool_opens = gate.retry_at - offset
            if gate.used_here:
                self._in_use[line] = permits
            else:
                self._in_use.pop(line, None)
            if line in self.claims and self.claims[line][1].asks and not gate.granted:
                heappush(self._retries, (gate.retry_at - offset, line))
                if gate.retry_at <= gate.now + 1:
                    self._refused[line] = permits
        return keys

    # For the pool's stats, from any thread.

    def describe(self, backlog: SourceStats) -> tuple[Sequence[Hold], Sequence[LimitStats]]:
        """The gates that this process has seen lately, and the stored jobs that they hold."""
        holds: dict[str, Hold] = {}
        limits = []
        for (task, _), (gate, key, seen) in list(self._shown.items()):
            if (age := clock() - seen) > _SHOWN_FOR and gate.opens < gate.now + age:
                continue
            load: Any = gate
            statuses = [(rule, rule.status(load, gate.now + age)) for rule in gate.rules]
            limits += [LimitStats(task or None, key, r.name, *s) for r, s in statuses if s]
            tasks = backlog.tasks.values() if not task else filter(None, [backlog.tasks.get(task)])
            waiting, opens_in = sum(each.ready for each in tasks), gate.opens - gate.now - age
            if waiting and gate.opens > gate.now and opens_in > -1:
                status = dict(statuses).get(gate.blocker)
                # The store counts waiting jobs by task, so a task's held keys share one entry.
                holds[task] = Hold(
                    task=task or None,
                    key=None if task in holds else key,
                    reason=gate.blocker.name,
                    waiting=waiting,
                    opens_in=None if gate.blocker.name == "max_concurrency" else max(opens_in, 0),
                    detail=gate.holding(),
                    weighted=bool(status and status.weighted),
                )
        return list(holds.values()), limits


def _alarming(gate: SharedGate) -> bool:
    load: Any = gate
    status = gate.breaker and gate.breaker.status(load, gate.now)
    return bool(status and status.alarming)
