"""A group's dead-letter stream: burying, listing, replaying and purging."""

import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from glasspool.model.errors import JobCancelled, PoolError
from glasspool.model.failure import Failure
from glasspool.model.jobs import PAGE, JobInfo, Page, Selection
from glasspool.model.sourcing import Outcome
from glasspool.model.text import clean, clean_block
from glasspool.streams import scripts
from glasspool.streams.group import ConsumerGroup
from glasspool.streams.message import REPLAY_MARK, StreamEntry

_STEP = 200  # entries in one call, so that none keeps Redis busy for long
# A page ends early after this many rows that are not selected. Each may stand for a whole step.
_MAX_PASSED = 250

# A dead entry's first fields, each after `glasspool:`. The scripts count on there being eight, and
# on the order of the first three.
_OURS = ("id", "task", "label", "consumer", "attempts", "deliveries", "error", "traceback")


class StreamError(PoolError):
    """Redis could not be reached, or refused. The message never holds a password."""


class DeadStream:
    """The `Home` of a group's dead entries. The group's other entries are not listed."""

    def __init__(self, group: ConsumerGroup, task: str) -> None:
        self._group = group
        self._task = task
        # Two dead streams can give out one id, and both may feed one pool.
        self.where = f"{group.connection.address} {group.dead_stream}"
        self._suffix = f".{zlib.crc32(self.where.encode()) & 0xFFFF:04x}"

    def bury(self, entry: StreamEntry, outcome: Outcome) -> dict[str, Any] | None:
        """Move an entry here, and return its event's fields, or None if it is another's now."""
        group, attempts = self._group, outcome.attempts.failed
        failure = outcome.failure or Failure.of(JobCancelled("the job was cancelled"))
        error, traceback = failure.summary, failure.traceback
        label = clean(f"{group.stream} {entry.first_id.decode(errors='replace')}")
        deliveries = min(entry.deliveries, group.max_deliveries)
        values = self._task, label, group.consumer, attempts, deliveries, error, traceback
        encoded = [entry.first_id, *(str(value).encode() for value in values)]
        ours = [
            part
            for name, value in zip(_OURS, encoded, strict=True)
            for part in (f"glasspool:{name}".encode(), value)
        ]
        dead_id = group.run(scripts.BURY, entry.id, *ours)
        if dead_id is None:  # The entry was trimmed, so this consumer has the last copy.
            dead_id = group.run(scripts.BURY, entry.id, *ours, *entry.pairs)
        if not dead_id:
            return None
        id = dead_id.decode() + self._suffix
        account = {"attempt": attempts, "error": error, "traceback": traceback or None}
        return {"job_id": id, "label": label, **account}

    def page(self, selection: Selection, cursor: str | None = None, limit: int = PAGE) -> Page:
        jobs, passed = list[JobInfo](), 0
        with self._talking("read"):
            for id, job in self._scan(selection, cursor):
                passed += job is None
                if passed > _MAX_PASSED or (job and len(jobs) == limit):
                    return jobs, id.decode()
                if job:
                    jobs.append(job)
        return jobs, None

    def _scan(
        self, selection: Selection, newest: str | None = None
    ) -> Iterator[tuple[bytes, JobInfo | None]]:
        """Yield entry ids from `newest` backwards, each with its job if that is selected."""
        if "dead" in selection.states and selection.shared:
            for id, pairs in self._rows(selection, newest):
                job = self._job(id, pairs)
                yield id, job if selection.matches(job.task, job.label, job.time) else None

    def _rows(self, selection: Selection, newest: str | None) -> Iterator[Any]:
        run = self._group.run
        if selection.ids is None:
            texts = selection.task, selection.label or selection.text
            wanted = [(text or "").encode(errors="replace") for text in texts]
            while rows := run(scripts.LIST_DEAD, newest or "+", _STEP, *wanted):
                yield from rows
                newest = f"({rows[-1][0].decode()}"
            return
        own = self._own(selection.ids)
        start = own.index(newest.encode()) if newest else 0
        while step := own[start : start + _STEP]:
            rows, seen = run(scripts.GET_DEAD, *step)
            yield from rows
            start += seen

    def count(self, selection: Selection) -> int:
        with self._talking("read"):
            return sum(1 for _, job in self._scan(selection) if job)

    def cancel(self, selection: Selection, *, bury: bool = True, by: str | None = None) -> int:
        return 0

    def replay(self, selection: Selection, *, block: bool = True) -> int:
        count = 0
        with self._talking("replay from"):
            for step in self._steps(selection):
                while step:
                    replayed, seen = self._group.run(scripts.REPLAY, REPLAY_MARK, *step)
                    count += replayed
                    del step[:seen]
        return count

    def purge(self, selection: Selection) -> int:
        call, key = self._group.connection.call, self._group.dead_key
        with self._talking("purge"):
            return sum(call("XDEL", key, *step) for step in self._steps(selection))

    def _steps(self, selection: Selection) -> list[list[bytes]]:
        """Choose all the ids first, so that an entry that dies again is not replayed again."""
        ids = [id for id, job in self._scan(selection) if job][::-1]
        return [ids[start : start + _STEP] for start in range(0, len(ids), _STEP)]

    def _own(self, ids: Iterable[str]) -> list[bytes]:
        """Pick out this stream's letter ids, and return their entry ids, newest first."""
        shape = re.compile(rf"([0-9]{{1,19}})-([0-9]{{1,19}}){re.escape(self._suffix)}")
        found = {(int(each[1]), int(each[2])) for each in map(shape.fullmatch, ids) if each}
        return [b"%d-%d" % id for id in sorted(found, reverse=True)]

    @contextmanager
    def _talking(self, verb: str) -> Iterator[None]:
        connection = self._group.connection
        try:
            with connection.explained(f"{verb} {self._group.dead_stream}", StreamError):
                yield
        finally:
            if not self._group.in_use:
                connection.disconnect()

    def _job(self, dead_id: bytes, pairs: list[bytes]) -> JobInfo:
        """Describe a dead entry. Anyone may write to the stream, so nothing in it is trusted."""
        found = dict(zip(pairs[::2], pairs[1::2], strict=True))
        text = {
            name: found.get(f"glasspool:{name}".encode(), b"").decode(errors="replace")
            for name in _OURS
        }
        return JobInfo(
            id=dead_id.decode() + self._suffix,
            task=clean(text["task"]),
            state="dead",
            attempts=int(text["attempts"][:18]) if text["attempts"].isdecimal() else 0,
            traceback=clean_block(text["traceback"]),
            error=clean(text["error"]),
            label=clean(text["label"]),
            time=int(dead_id.partition(b"-")[0]) / 1000,
            replayable=bool(text["id"]),
            source=clean(self._group.stream),
        )
