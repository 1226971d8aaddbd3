"""The Redis backend: one server, shared by the processes of many hosts."""

import json
import secrets
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any
from urllib.parse import quote

from glasspool.durable.redis_connection import Argument, RedisConnection, Script
from glasspool.durable.store import redis_scripts as scripts
from glasspool.durable.store.protocol import (
    Change,
    NewJob,
    Retry,
    StoredJob,
    StoreError,
    TaskCount,
    Want,
)
from glasspool.durable.store.redis_layout import POOLS
from glasspool.threads.clock import clock

#: An owner that Redis has not heard from for this many seconds is dead.
LEASE = 15.0

_FIELD, _ROW = b"\xff", b"\xfe"


class RedisBackend:
    """See `Backend` for what each method promises, and `redis_layout` for the layout."""

    def __init__(self, url: str, pool: str, lease: float = LEASE) -> None:
        self._redis = RedisConnection(url)
        self.address = f"{url.strip().partition(':')[0]}://{self._redis.address}"
        self._prefix = f"glasspool:{{{quote(pool, safe='')}}}:".encode()
        self._keys = [self._prefix + b"meta", POOLS]
        self._identity = pool, secrets.token_hex(8), int(lease * 1000)
        self._fence = 0
        self._last_change = b"0"

    def _run(self, doing: str, script: Script, *args: Argument) -> Any:
        with self._redis.explained(doing, StoreError):
            return self._redis.run(script, self._keys, *self._identity, self._fence, *args)

    def _call(self, doing: str, *command: Argument) -> Any:
        with self._redis.explained(doing, StoreError):
            return self._redis.call(*command)

    def push(self, jobs: Sequence[NewJob], limit: int | None = None) -> int:
        args: list[Argument] = [-1 if limit is None else limit]
        for job in jobs:
            fields = job.task, job.key, str(-float(job.priority)), str(job.delay * 1000), job.notes
            args += _FIELD.join(map(str.encode, fields)), job.payload.encode()
        return int(self._run("store jobs", scripts.PUSH, *args))

    def join(self, tasks: Collection[str]) -> None:
        self._run("renew the lease on stored jobs", scripts.JOIN, json.dumps(list(tasks)))

    def take(self, wants: Sequence[Want], max_bytes: int) -> list[StoredJob]:
        asked = json.dumps([{**want._asdict(), "rooms": dict(want.rooms)} for want in wants])
        return _jobs(self._run("take stored jobs", scripts.TAKE, max_bytes, asked))

    def settle(self, done: Sequence[int], changes: Sequence[Change]) -> None:
        # An id goes as text, because Lua would print so large a number rounded.
        rows = [
            (str(one.id), one.key, one.notes, one.delay * 1000, one.letter, isinstance(one, Retry))
            for one in changes
        ]
        self._run("record how jobs ended", scripts.SETTLE, _joined(done), json.dumps(rows))

    def rescue(self) -> list[StoredJob]:
        return _jobs(self._run("rescue stored jobs", scripts.RESCUE))

    def owned(self) -> list[StoredJob]:
        self._fence += 1
        return _jobs(self._run("read stored jobs", scripts.OWNED))

    def leave(self) -> None:
        self._run("give back stored jobs", scripts.LEAVE)

    def listen(self, timeout: float) -> bool:
        key, end = self._prefix + b"changes", clock() + timeout
        # An error leaves this at the start, since the next server may have an earlier clock.
        after, self._last_change = self._last_change, b"0"
        while True:
            block = min(max(int((end - clock()) * 1000), 1), self._redis.block_ms)
            if reply := self._call("wait for jobs", "XREAD", "BLOCK", block, "STREAMS", key, after):
                self._last_change = dict(reply)[key][-1][0]  # RESP2 gives pairs, and RESP3 a map.
                return True
            if clock() >= end:
                self._last_change = after
                return False

    def tidy(self) -> None:
        """Redis flushes, expires and frees by itself."""

    def count(self) -> dict[str, TaskCount]:
        found, declared = self._run("count stored jobs", scripts.COUNT)
        consumers = Counter(task for tasks in declared for task in json.loads(tasks))
        counts = defaultdict[str, dict[str, Any]](dict)
        for field, jobs, due_in_ms in found:
            state, _, task = field.decode().partition(":")
            counts[task][state] = int(jobs)
            if state == "ready":
                counts[task]["age"] = max(-float(due_in_ms) / 1000, 0)
            elif state == "scheduled":
                counts[task]["due_in"] = float(due_in_ms) / 1000
        return {task: TaskCount(**each, consumers=consumers[task]) for task, each in counts.items()}

    def letters(
        self, limit: int, *, newest: bool = True, skip: int = 0
    ) -> list[tuple[StoredJob, str]]:
        start, end, order = (b"+inf", b"-inf", "REV") if newest else (b"-inf", b"+inf", "")
        found: list[tuple[StoredJob, str]] = []
        while (left := min(limit - len(found), 1000)) > 0:
            page = self._run("read dead letters", scripts.LETTERS, start, end, order, skip, left)
            if not page:
                break
            found += ((_job(row), letter.decode()) for _, row, letter in page)
            start, skip = b"(" + page[-1][0], 0
        return found[::-1] if newest else found

    def replay(self, ids: Sequence[int]) -> int:
        return int(self._run("replay dead letters", scripts.UNBURY, "replay", _joined(ids)))

    def purge(self, ids: Sequence[int]) -> int:
        return int(self._run("purge dead letters", scripts.UNBURY, "purge", _joined(ids)))

    def put(self, key: str, value: str, seconds: float) -> None:
        self._call("keep a value", "SET", self._value(key), value, "PX", max(int(seconds * 1e3), 1))

    def get(self, key: str) -> str | None:
        value = self._call("read a value", "GET", self._value(key))
        return None if value is None else str(value, "utf-8")

    def _value(self, key: str) -> bytes:
        return self._prefix + b"value:" + key.encode()

    def pools(self) -> list[str]:
        return sorted(name.decode() for name in self._call("list pools", "SMEMBERS", POOLS))

    def close(self) -> None:
        self._redis.disconnect()


def _joined(ids: Iterable[int]) -> str:
    return " ".join(map(str, ids))


def _jobs(rows: bytes) -> list[StoredJob]:
    """Best first."""
    jobs = [_job(row) for row in rows.split(_ROW) if row]
    return sorted(jobs, key=lambda job: (-job.priority, job.id))


def _job(row: bytes) -> StoredJob:
    id, task, key, rank, _, notes, payload = row.split(_FIELD)
    priority = -float(rank)
    return StoredJob(
        int(id), task.decode(), key.decode(), priority, payload.decode(), notes.decode()
    )
