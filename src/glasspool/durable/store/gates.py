"""One process's dealings with the shared gates: what each turn tells them and gets back."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from copy import copy
from heapq import heappop, heappush
from itertools import islice
from math import inf
from weakref import WeakValueDictionary

from glasspool.durable.backends.protocol import Decision, Line, Offer, StoredJob
from glasspool.durable.pace import Pace
from glasspool.durable.store.gate import SharedGate
from glasspool.durable.store.notes import digest, read_notes
from glasspool.durable.store.permits import RECHECK, Claim, Permits, PlainJob
from glasspool.durable.store.tasks import DeclaredTask
from glasspool.model.sources import SourceStats
from glasspool.model.sourcing import Delivery, Host
from glasspool.model.stats import Hold, LimitStats
from glasspool.rules.limits import Limits
from glasspool.threads.clock import clock

#: The line of the pool's own rate limit, in which no job waits.
POOL: Line = ("", "")

#: The gates of this many lines are kept for the pool's stats, each for this many seconds.
_MAX_SHOWN, _SHOWN_FOR = 100, 60.0

#: A key that its limit refused may be let in early, as when the limit is raised. So each such key
#: asks the store again every second, up to this many asks a second in all.
_ASKS_A_SECOND = 50

#: A probe costs a turn about half a millisecond. So that thousands of open breakers leave time for
#: the healthy keys, each failed probe books the key's next one at this pace.
_PROBES_A_SECOND = 400


class Gates:
    """Carries each line's `Claim` into a turn, and its `SharedGate`'s answer to its `Permits`.

    `permits` runs under the scheduler's lock, and the rest on the feeder's thread.
    """

    def __init__(
        self, host: Host, me: str, tasks: Mapping[str, DeclaredTask], wake: Callable[[], None]
    ) -> None:
        self._host, self._me, self._tasks, self._wake = host, me, tasks, wake
        self._pace = Pace()
        # The scheduler's lock guards these. Permits live while a gate or one of these has them.
        self._permits: WeakValueDictionary[Line, Permits] = WeakValueDictionary()
        self._telling: dict[Line, Permits] = {}  # These have news for the next turn.
        self._asking: dict[Line, Permits] = {}  # These ask for credit as the pool has room.
        self._in_use: dict[Line, Permits] = {}  # The store counts jobs or credit of these.
        self._refused: list[tuple[float, Line]] = []  # This heap says when each asks again.

        #: Until then, the pool's own rate limit lets no job start.
        self.pool_opens = -inf
        #: Another process has said that a gate has changed.
        self.notified = False
        self._probes_booked_until = -inf
        self._shown: dict[Line, tuple[SharedGate, str | None, float]] = {}

        # These belong to the turn that is under way.
        self.claims: dict[Line, tuple[Permits, Claim]] = {}
        self._gates: dict[Line, SharedGate] = {}
        self._taken: Counter[Line] = Counter()
        self._has_room = self._memory_first = self._refusals = False

    def permits(self, limits: Limits, key: Hashable) -> Permits:
        """The rule for a task's key, or for the pool."""
        return self._permits_of((limits.task or "", digest(key) if limits.key else ""))

    def _permits_of(self, line: Line) -> Permits:
        if (permits := self._permits.get(line)) is None:
            permits = self._permits[line] = Permits(line, self._limits(line), self._call)
        return permits

    def _limits(self, line: Line) -> Limits:
        limits: Limits = self._host.limits if line == POOL else self._tasks[line[0]].limits
        return limits

    def _call(self, permits: Permits, news: bool) -> None:
        (self._telling if news else self._asking)[permits.line] = permits
        self._wake()

    @property
    def active(self) -> bool:
        return bool(self._telling or self._asking or self._refused or self._in_use)

    @property
    def due_at(self) -> float:
        if self._telling or (self._asking and self._has_room):
            return -inf
        return self._refused[0][0] if self._refused else inf

    # Before a turn.

    def claim(
        self, holds: dict[Line, float], held: Collection[Delivery], refresh: bool, round_trip: float
    ) -> None:
        """Gather the next turn's claims, with one for each line in `holds`, even for no seconds.

        With `refresh`, the lines in use give back unused credit, and closed ones are read again.
        """
        self.claims, self._gates = {}, {}
        if refresh:
            closed = [line for line, (gate, *_) in self._shown.items() if gate.alarming]
            closed += [POOL] if self.pool_opens > clock() else []
            holds = dict.fromkeys(closed, 0.0) | holds
        if holds or self.active:
            self._taken = Counter((each.record.task, each.record.key) for each in held)
            begun = Counter((each.record.task, each.record.key) for each in held if each.started)
            width = self._host.usable_workers
            most = width + self._pace.ahead(width, round_trip)
            self._host.locked(lambda: self._claim(holds, self._taken - begun, refresh, most))

    def _claim(
        self, holds: dict[Line, float], unstarted: Counter[Line], refresh: bool, most: int
    ) -> None:
        now = clock()
        telling, self._telling = self._telling | (self._in_use if refresh else {}), {}
        for line, hold in holds.items():
            telling[line] = permits = self._permits_of(line)
            permits.hold_until = max(permits.hold_until, now + hold)
        self._asking.update({line: each for line, each in telling.items() if each.wanted})
        soon, self.notified = now + RECHECK * self.notified, False
        while self._refused and self._refused[0][0] <= soon:
            when, line = heappop(self._refused)
            if (due := self._permits.get(line)) and due.wanted and due.ask_at == when:
                self._asking[line] = due

        # A process asks only for jobs that it is about to start, or it would starve the others.
        pool = self._asking.pop(POOL, None)
        room = most - sum(p.workers_needed(now) for line, p in self._in_use.items() if line != POOL)
        asking = {line: self._asking.pop(line) for line in list(islice(self._asking, max(room, 0)))}
        shares = {line: room // len(asking) for line in asking}
        if pool is not None:  # The jobs that have their task's credit need the pool's as well.
            asking[POOL], shares[POOL] = pool, max(most - pool.running, 1)
        self._has_room = room > 0
        for line, permits in (telling | asking).items():
            waiting = unstarted.total() if line == POOL else unstarted[line]
            claim = permits.claim(now, waiting, shares.get(line, 0))
            self.claims[line] = permits, claim
            self._pace.note(claim.spent[None] if line != POOL or not self._tasks else 0)

    # Inside the store's transaction.

    def decide(self, offer: Offer) -> Decision:
        for line, (_, claim) in self.claims.items():
            (gate := self._gate(line, offer)).record(claim, self._taken[line])
            if claim.ended and gate.breaker is not None:
                slot = max(self._probes_booked_until, now := clock())
                if gate.put_off_probe(slot - now):
                    self._probes_booked_until = slot + 1 / _PROBES_A_SECOND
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
        longest_wait = max((len(self._refused) + len(self._asking)) / _ASKS_A_SECOND, 1)
        for line, (_, claim) in self.claims.items():
            if claim.wanted:
                self._gates[line].ask(claim.wanted, longest_wait)

    def _grant(self, stored: StoredJob, offer: Offer) -> bool:
        pool = [self._gates[POOL]] if POOL in self._gates else []
        if any(gate.opens > gate.now for gate in pool):
            return False
        gates = [self._gate((stored.task, stored.key), offer), *pool]
        failed = read_notes(stored.notes).get("failed", 0)
        job = PlainJob(stored.id, failed, self._tasks[stored.task].costs(stored), stored.at / 1000)
        if not all(gate.admits(job, stored=True) for gate in gates):
            return False
        for gate in gates:
            if gate.limits.is_shared:
                gate.grant(job, stored=True)
        return True

    # After the turn.

    def abort(self) -> bool:
        """Leave to the next turn a decision that may not be written. Returns if there was one."""
        return bool(self.claims or self._gates) and self._host.locked(self._abort)

    def _abort(self) -> bool:
        for permits, claim in self.claims.values():
            permits.unclaim(claim)
        self._telling.update({line: self._permits_of(line) for line in self.claims | self._gates})
        return True

    def commit(self) -> bool:
        """Hand the credit to the pool. Returns whether jobs were refused, and so hid others."""
        self._host.locked(self._commit)
        for line, gate in self._gates.items():
            key = self._shown[line][1]
            for event, level, detail in gate.announced:
                detail = f"key {key}: {detail}" if key else detail
                self._host.events.emit(event, level, task=line[0] or None, detail=detail)
        self._shown = dict(list(self._shown.items())[-_MAX_SHOWN:])
        return self._refusals and clock() >= self.pool_opens

    def _commit(self) -> None:
        now = clock()
        for line, gate in self._gates.items():
            permits, offset = self._permits_of(line), gate.now - now
            permits.follow(copy(gate.breaker), gate.others, offset)
            permits.grant(gate.granted, now, gate.revoked)
            permits.name, permits.why = gate.blocker.name, gate.holding()
            permits.opens = gate.opens - offset
            known = self._shown.pop(line, (gate, line[1] or None))[1]
            self._shown[line] = gate, permits.load.key_text() if permits.load else known, now
            if line == POOL:
                self.pool_opens = gate.retry_at(inf) - offset
            if gate.used_here:
                self._in_use[line] = permits
            else:
                self._in_use.pop(line, None)
            if gate.ask_at is not None and not gate.granted:
                permits.ask_at = gate.ask_at - offset
                heappush(self._refused, (permits.ask_at, line))

    # For the pool's stats, from any thread.

    def describe(self, backlog: SourceStats) -> tuple[Sequence[Hold], Sequence[LimitStats]]:
        """The gates that this process has seen lately, and the stored jobs that they hold."""
        holds: dict[str, Hold] = {}
        limits = []
        # The store counts waiting jobs by task, so a task has one hold: that of its longest wait.
        shown = sorted(self._shown.copy().items(), key=lambda item: item[1][0].opens)
        keys = Counter(task for (task, _), _ in shown)
        for (task, _), (gate, key, seen) in shown:
            if (age := clock() - seen) > _SHOWN_FOR and gate.opens < gate.now + age:
                continue
            statuses = {rule: rule.status(gate.load, gate.now + age) for rule in gate.rules}
            limits += [LimitStats(task or None, key, r.name, *s) for r, s in statuses.items() if s]
            waiting = sum(each.ready for name, each in backlog.tasks.items() if task in ("", name))
            opens_in = gate.opens - gate.now - age
            if waiting and gate.opens > gate.now and opens_in > -1:
                status = statuses.get(gate.blocker)
                holds[task] = Hold(
                    task=task or None,
                    key=key if keys[task] == 1 else None,
                    reason=gate.blocker.name,
                    waiting=waiting,
                    opens_in=None if gate.running >= gate.limits.places else max(opens_in, 0),
                    detail=gate.holding() + (f" on key {key}" if keys[task] > 1 else ""),
                    weighted=bool(status and status.weighted),
                )
        return list(holds.values()), limits
