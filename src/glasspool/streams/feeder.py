"""The feeder of a Redis stream: entries become jobs, and outcomes become acknowledgements."""

import threading
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from glasspool.durable.feeder import MAX_BYTES, Feeder, Phase
from glasspool.durable.redis_connection import ResponseError
from glasspool.model.errors import JobCrashed
from glasspool.model.events import ERROR, INFO, WARNING
from glasspool.model.naming import OTHER
from glasspool.model.sources import SourceStats
from glasspool.model.sourcing import Delivery, Request
from glasspool.model.text import clean, describe
from glasspool.streams.dead import DeadStream
from glasspool.streams.group import ConsumerGroup, GroupCounts
from glasspool.streams.lines import PARKED, KeyLines
from glasspool.streams.message import StreamEntry
from glasspool.task import Task
from glasspool.threads.clock import clock

#: Successes raise the bound on parked entries by this many at most.
MAX_EARNED = 5000

#: After an outage, a consumer leaves the others this many seconds at most to renew their entries.
_GRACE = 10.0
_TIDY_INTERVAL = 60.0
#: Heartbeats come twice a second, so a shorter gap than this is no stall.
_LEAST_STALL = 1.0
#: The fields of `SourceStats` that count what this consumer has done.
_COUNTED = "read", "claimed", "acknowledged", "dead_lettered"


class StreamFeeder(Feeder):
    """One consumer of a group, as its pool's `Source`."""

    #: A stream has no end, so a pool that is asked to finish waits only for the entries in hand.
    busy = False

    def __init__(self, task: Task[..., Any], group: ConsumerGroup) -> None:
        self._task = task  # A pool closes once nothing refers to it or to one of its tasks.
        self._port, self._group = task.port(), group
        super().__init__(self._port.host, "glasspool-stream")
        self.interval = min(group.claim_after / 4, 0.5)
        self.home = DeadStream(group, task.name)
        self.counts: dict[str, Any] = dict.fromkeys(_COUNTED, 0)
        self._lines = KeyLines(self._port)
        #: By id, every entry that Redis has yet to hear the end of. The lease's thread renews them.
        self._entries: dict[bytes, StreamEntry] = {}
        self._lost: deque[StreamEntry] = deque()
        self._totals: GroupCounts | None = None
        self._error: str | None = None
        #: Whether the stream may have new entries, and whether the group may have idle ones.
        self._readable = self._claimable = True
        #: Once a read has reached the stream's end, `listen` waits for an entry after this id.
        self._last_id, self._at_end = b"", threading.Event()
        self._burial_error: ResponseError | None = None
        #: Each success shows that there is no general outage, and lets one more entry be parked.
        self._earned = 0
        self._suspect: StreamEntry | None = None
        self._started_at = self._moved_at = clock()
        self._grace_until = self._tidy_at = self._renew_at = self._suspect_at = 0.0

    def start(self) -> None:
        self._group.in_use = True
        super().start()

    def join(self) -> None:
        self._group.join()
        self._totals = self._group.totals()
        self._started_at = self._moved_at = clock()

    def has_finished(self) -> bool:
        """Whether the consumer is closed, and holds only entries whose jobs have timed out."""
        overdue = [d for d in list(self.held.values()) if d.outcome and d.outcome.overdue]
        at_rest = not self.thread.is_alive() or 0 < len(overdue) == len(self._entries)
        return (self.phase >= Phase.CLOSING and at_rest) or self.left.is_set()

    def emit(self, name: str, level: int, detail: str, **fields: Any) -> None:
        detail = clean(f"{self._group.stream}/{self._group.name}: {detail}")
        self.host.events.emit(
            f"stream.{name}", level, task=self._port.name, detail=detail, **fields
        )

    # What the pool asks of a source.

    def notify(self, request: Request) -> None:
        if request != "wait":
            self.advance(Phase.CLOSING if request == "drain" else Phase.RECALLING)

    def limits(self) -> tuple[Sequence[Any], Sequence[Any]]:
        return (), ()

    def stats(self) -> SourceStats:
        group, totals = self._group, self._totals or GroupCounts()
        consuming = not self.left.is_set()
        connected = consuming and self._totals is not None and self._error is None
        still_for = clock() - self._moved_at
        return SourceStats(
            clean(group.stream),
            "stream",
            clean(group.name),
            consumer=clean(group.consumer),
            connected=connected,
            error=self._error,
            consuming=consuming,
            ready=totals.lag + totals.set_aside if totals.lag >= 0 else 0,
            ready_known=totals.lag >= 0,
            taken=totals.pending - totals.set_aside,
            dead=totals.dead,
            set_aside=totals.set_aside,
            stalled_for=still_for if connected and still_for > _LEAST_STALL else 0.0,
            **self.counts,
        )

    # How many entries to hold.

    @property
    def taking(self) -> bool:
        running = self.host.state == "running" and not self._port.limits.paused
        return super().taking and running and clock() < self.lease_ends

    def width(self) -> int:
        return self._port.width()

    def parked(self) -> int:
        """Bound the parked entries, so that an outage downstream does not draw in the stream."""
        parked = [d for d in self.held.values() if d.parked] if self.host.parks_jobs else []
        if parked and self._port.limits.key is None:  # The task's own limit holds the next too.
            tasks = self.host.stats().tasks
            del parked[(tasks.get(self._port.name) or tasks[OTHER]).scheduled :]
        # An entry that Redis refuses to bury is no longer held, but it counts against the bound.
        unburied = len(self.unsettled) if self._burial_error else 0
        self._earned = min(self._earned, len(parked) + unburied)
        most = max(self._lines.per_key if self._port.limits.key else PARKED, self.width())
        if sum([each.size for each in parked]) < MAX_BYTES:
            most += min(self._earned + sum(map(self._lines.has_line, parked)), MAX_EARNED)
        if self.host.max_queue is not None:
            most = min(most, self.host.max_queue)
        return min(len(parked) + unburied, most) - unburied

    # The lease's thread.

    def renew(self) -> None:
        if (began := clock()) < self._renew_at:
            return
        entries = self._entries.copy()
        if entries and (lost := self._group.renew(entries)):
            self._lost.extend(entries[id] for id in lost)
            self.wake()
        self.lease_ends = began + self._group.claim_after
        # Renewing costs Redis time for each entry, so it is done for 2,000 a second at most.
        self._renew_at = began + min(len(entries) / 2000, self._group.claim_after / 8)

    def listen(self, timeout: float) -> bool:
        if not (self._at_end.wait(timeout) and self._group.wait_for_more(self._last_id, timeout)):
            return False
        self._at_end.clear()
        self._readable = True
        return True

    def disconnect(self) -> None:
        self._group.connection.disconnect()

    # The feeder's thread.

    def report(self, error: Exception | None) -> None:
        address = self._group.connection.address
        self._error, self._moved_at = None if error is None else describe(error), clock()
        if error is None:
            self.emit("reconnected", INFO, f"using {address} again")
        else:
            detail = f"cannot use {address}, and will keep trying"
            self.emit("disconnected", WARNING, detail, error=self._error)

    def heartbeat(self) -> None:
        group = self._group
        if self.host.closed:
            self.advance(Phase.CLOSING)
        if self.failing_since is not None or self._totals is None:
            self.disconnect()  # The address may lead to another server by now.
            self._rejoin()
        totals = group.totals()
        if totals is None:
            self._rejoin()
        self._totals = totals = totals or group.totals() or GroupCounts()
        if clock() >= self._tidy_at:
            self._tidy_at = clock() + _TIDY_INTERVAL
            group.tidy(leaving=False)
        if clock() < self._grace_until:
            # A read that timed out may reach Redis even after the reconnection, so keep looking.
            group.recover(self._entries, clock() - self._started_at + 1)
        if not totals.unread or self._held_on_purpose():
            self._moved_at = clock()
        if opened := self._lines.review(totals.lines, self.held.values()):
            detail = "a key fails or is at its limit, so its further entries wait in Redis, under "
            self.emit("set_aside", INFO, detail + b", ".join(opened).decode(errors="replace"))
        if self._burial_error:
            self._bury()
        self._readable = self._claimable = True

    def _rejoin(self) -> None:
        if self._group.join():
            detail = "the group was gone, so it was made again, from the stream's beginning"
            self.emit("group_recreated", WARNING, detail)
        self._grace_until = clock() + min(self._group.claim_after, _GRACE)

    def _held_on_purpose(self) -> bool:
        """Whether a pause or a timed limit is why no entry is read, so that it is no stall."""
        timed = (h for h in self.host.stats().holds if h.key is None and h.opens_in is not None)
        return not self.taking or any(hold.task in (None, self._port.name) for hold in timed)

    def exchange(self, room: int) -> list[Delivery]:
        try:
            self._recall_lost()
            self._settle()
            return self._take(room)
        except ResponseError as error:
            if "NOGROUP" not in str(error):
                raise
        self._rejoin()
        self.wake()
        return []

    def _recall_lost(self) -> None:
        """Withdraw the waiting jobs whose entries another consumer has claimed."""
        lost = []
        while self._lost:
            entry = self._lost.popleft()
            # An entry that this consumer gave back during the renewal is no longer held.
            delivery = self.held.get(entry.id.decode())
            if delivery is not None and delivery.record is entry and not entry.lost:
                entry.lost = True
                lost.append(delivery)
        if lost:
            self.host.recall(lost)
            detail = "another consumer claimed entries that this one did not renew in time"
            self.emit("lost", WARNING, detail, jobs=len(lost))

    def _ended_as(self, *kinds: str) -> list[Delivery]:
        return [each for each in self.unsettled if each.outcome and each.outcome.kind in kinds]

    def _release(self, deliveries: list[Delivery]) -> None:
        """Forget the deliveries whose outcomes Redis has heard."""
        for delivery in deliveries:
            del self._entries[delivery.record.id]
            if delivery.record is self._suspect:
                self._claimable = True  # More suspects may wait for their turn.
        self.unsettled = [each for each in self.unsettled if each.record.id in self._entries]

    def _settle(self) -> None:
        if done := self._ended_as("done"):
            self._group.acknowledge([each.record.id for each in done])
            self.counts["acknowledged"] += len(done)
            self._earned += len(done)
            self._release(done)
        if unrun := self._ended_as("unrun"):
            for each in unrun:
                if each.record is self._suspect and each.outcome:
                    self._suspect_at = clock() + each.outcome.delay
            self._give_back(unrun)
            self._release(unrun)
            if count := sum([not each.record.set_aside for each in unrun]):
                self.emit("returned", INFO, "gave entries back to the group", jobs=count)
        if not self._burial_error:
            self._bury()
        elif self.phase >= Phase.CLOSING and not self.held:
            raise self._burial_error  # The feeder gives up on a source that keeps failing.

    def _give_back(self, deliveries: Iterable[Delivery]) -> None:
        self._group.give_back([(each.record, bool(each.started)) for each in deliveries])

    def _bury(self) -> None:
        """Move dead entries out. A full Redis refuses that but not reads, so others carry on."""
        buried, group = [], self._group
        try:
            for delivery in self._ended_as("dead", "cancelled"):
                assert delivery.outcome is not None
                fields = self.home.bury(delivery.record, delivery.outcome)
                buried.append(delivery)
                if fields:
                    self.counts["dead_lettered"] += 1
                    self.emit("dead", ERROR, f"moved to {group.dead_stream}", **fields)
            self._burial_error = None
        except ResponseError as error:
            if not self._burial_error and "NOGROUP" not in str(error):
                detail = f"cannot write to {group.dead_stream}: failed entries wait here"
                self.emit("dead_refused", ERROR, detail, error=describe(error))
            self._burial_error = error
        finally:
            self._release(buried)

    def _take(self, room: int) -> list[Delivery]:
        """Take idle entries, then those that were set aside, and then new ones."""
        entries: list[StreamEntry] = []
        if room and self._claimable:
            entries += self._claim(room)
        if not (self._claimable or any(map(self._group.is_suspect, entries))):
            for line, count in self._lines.rooms(self.held.values()).items():
                if (count := min(count, room - len(entries))) > 0:
                    claimed, self._lines.open[line] = self._claim_from(count, True, line)
                    entries += claimed
            if self._readable and len(entries) < room:
                entries += self._read(room - len(entries))
        if room and (self._claimable or self._readable) and not entries:
            self.wake()
        return self._admit(entries)

    def _read(self, count: int) -> list[StreamEntry]:
        self._readable = False  # This comes first, or an arrival in the meantime would be missed.
        entries, last_id = self._group.read(count)
        if last_id:
            self._last_id = last_id
            self._at_end.set()
        else:
            self._readable = True
        self.counts["read"] += len(entries)
        return entries

    def _claim(self, room: int) -> list[StreamEntry]:
        entries, self._claimable = self._claim_from(room, clock() < self._grace_until)
        if entries:
            self.counts["claimed"] += len(entries)
            detail = "took over entries that were given back or that nobody renewed"
            self.emit("claimed", INFO, detail, jobs=len(entries))
        return entries

    def _claim_from(
        self, count: int, only_returned: bool, line: bytes = b""
    ) -> tuple[list[StreamEntry], bool]:
        has_suspect = self._suspect is not None and self._suspect.id in self._entries
        suspects = 0 if has_suspect or line or clock() < self._suspect_at else 1
        entries, trimmed, more = self._group.claim(count, suspects, only_returned, line)
        if trimmed:
            detail = "pending entries were trimmed or deleted, and cannot run: "
            detail += f"{trimmed[0].decode()} to {trimmed[-1].decode()}"
            self.emit("trimmed", WARNING, detail, jobs=len(trimmed))
        return [entry for entry in entries if entry.id not in self._entries], more

    def _admit(self, entries: list[StreamEntry]) -> list[Delivery]:
        """Make jobs of the entries that are to run here."""
        if not entries:
            return []
        self._moved_at, group = clock(), self._group
        # A group that was made again delivers the entries in hand a second time.
        new = {entry.id: entry for entry in entries if entry.id not in self._entries}
        self._entries.update(new)  # The lease covers them before the task's `key` is called.
        try:
            if foreign := [id for id, entry in new.items() if not entry.is_for(group.raw_name)]:
                group.acknowledge(foreign)
            ours = [entry for entry in new.values() if entry.is_for(group.raw_name)]
            if aside := [entry for entry in ours if self._lines.set_aside(entry)]:
                group.give_back([(entry, False) for entry in aside])
                self.pace.note(len(aside))
        except BaseException:
            for id in new:
                del self._entries[id]
            raise
        for id in (*foreign, *(entry.id for entry in aside)):
            del self._entries[id]
            self.wake()
        return [self._prepare(entry) for entry in ours if not entry.set_aside]

    def _prepare(self, entry: StreamEntry) -> Delivery:
        group, id, args = self._group, entry.id.decode(), (entry.message(),)
        try:
            if entry.deliveries > group.max_deliveries:
                raise JobCrashed(
                    f"its consumer died or froze on each of {entry.deliveries - 1} deliveries, "
                    f"and max_deliveries is {group.max_deliveries}"
                )
            delivery = self._port.prepare(self, id, entry, args)
        except BaseException as error:  # The task's `key` and costs may raise anything.
            return self._port.condemn(self, id, entry, (args, {}), None, error)
        delivery.size = entry.size
        if group.is_suspect(entry):
            if self._suspect is None or self._suspect.id != entry.id:
                detail = f"consumers died holding {id}, so it will run alone"
                self.emit("isolated", WARNING, detail, jobs=1)
            self._suspect, delivery.suspicion = entry, 2
        return delivery

    def leave(self) -> None:
        group = self._group
        group.in_use = False
        try:
            if self.held:  # The process is ending, and its jobs with it.
                self._give_back(self.held.values())
            if not self.unsettled and self._error is None:
                self._totals = group.totals()
                group.tidy(leaving=True)
        finally:
            if self.unsettled:
                detail = "closed before Redis heard how entries ended, so they will run again"
                self.emit("unacknowledged", WARNING, detail, jobs=len(self.unsettled))
            self.emit("closed", INFO, f"consumer {group.consumer} has left")
