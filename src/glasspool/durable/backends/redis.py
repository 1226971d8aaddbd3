"""The Redis back end: one server, shared by the processes of many hosts."""

import json
import math
import random
import secrets
import threading
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import quote

from glasspool.durable.backends import redis_scripts as scripts
from glasspool.durable.backends.protocol import (
    Change,
    Decision,
    NewJob,
    Offer,
    Owner,
    Position,
    State,
    StoredJob,
    StoreError,
    Survey,
    Taken,
    TaskCount,
    Turn,
)
from glasspool.durable.backends.redis_layout import OUTDATED, POOLS, jobs_of, rank_digits, text_of
from glasspool.durable.backends.redis_upgrade import upgrade
from glasspool.durable.redis_connection import SCRIPT_BYTES, RedisConnection, ResponseError, Script
from glasspool.threads.clock import clock

#: An owner that has not written its decision after this many seconds loses the decision lock.
DECISION_TIMEOUT = 2.0
#: An owner that finds another one deciding tries again after a time between these, in seconds.
_RETRY_AFTER = 0.001, 0.004
#: The most scripts that one call of `tidy` runs.
_TIDY_STEPS = 25

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class RedisBackend:
    """Keeps jobs in Redis, as `redis_layout` describes. `Backend` has each method's promises."""

    lease = 15.0

    def __init__(self, url: str, pool: str, *, create: bool = True, allow_eviction: bool = False):
        self._redis = RedisConnection(url, self._check_server if create else None)
        self.address = f"{url.strip().partition(':')[0]}://{self._redis.address}"
        self.me = secrets.token_hex(8)
        self.caution: str | None = None
        self.merged = Counter[str]()
        self._pool, self._create, self._allow_eviction = pool, create, allow_eviction
        self._prefix = f"glasspool:{{{quote(pool, safe='')}}}:".encode()
        self._last_change = b"0"
        self._turn_lock = threading.Lock()
        # A turn that raised may still be on its way to Redis. A higher fence shuts it out.
        self._fence, self._must_fence = 0, False

    def _check_server(self, info: Mapping[str, str] | None) -> None:
        if info is None:
            self.caution = (
                "This Redis user may not run INFO, so glasspool cannot check that Redis keeps a "
                "log and evicts no job. Give the user +info."
            )
            return
        policy = info.get("maxmemory_policy", "")
        evicts = policy.startswith("allkeys-") and info.get("maxmemory") != "0"
        if evicts and not self._allow_eviction:
            raise ResponseError(
                f"its maxmemory-policy is {policy}, which deletes waiting jobs when memory is "
                "short. Set it to noeviction, or accept that with Store(url, allow_eviction=True)"
            )
        self.caution = None
        if info.get("aof_enabled") == "0":
            self.caution = (
                "Redis keeps no append-only log, so a crash of Redis loses every job pushed since "
                "its last snapshot. Set `appendonly yes`."
            )

    def _script(self, script: Script, *args: Any) -> Any:
        identity = self.me, self._pool, int(self.lease * 1000), self._fence
        encoded = _encode(args).encode(errors="surrogatepass")
        reply = self._redis.run(script, [self._prefix + b"meta", POOLS], *identity, encoded)
        if script.read_only:
            return reply
        if reply[1]:
            self.merged.update(map(text_of, reply[1]))
        return reply[0]

    def _run(self, doing: str, script: Script, *args: Any) -> Any:
        """Run a script, after upgrading the layout if that is needed."""
        with self._redis.explained(doing, StoreError):
            try:
                return self._script(script, *args)
            except ResponseError as error:
                if not str(error).startswith(OUTDATED):
                    raise
        if not self._create:
            raise StoreError(
                f"cannot {doing} on {self.address}: an earlier glasspool wrote its layout. "
                "Start the program with this version, which upgrades it."
            )
        with self._redis.explained("upgrade the stored jobs", StoreError):
            upgrade(self._script, self._old_value)
            return self._script(script, *args)

    def _old_value(self, key: str) -> str | None:
        value = self._redis.call("GET", self._prefix + b"value:" + key.encode())
        return None if value is None else text_of(value)

    def _call(self, doing: str, *command: bytes | str | int) -> Any:
        with self._redis.explained(doing, StoreError):
            return self._redis.call(*command)

    def push(
        self, jobs: Sequence[NewJob], limit: int | None = None, connection: Any = None
    ) -> list[str]:
        if connection is not None:
            raise TypeError(
                "A store in Redis cannot write a job in your transaction: connection= needs a "
                "store in PostgreSQL."
            )
        ids = self._run("store jobs", scripts.PUSH, _new(jobs), _or_false(limit), {}, {})
        return text_of(ids).split("\0") if ids else []

    def put(
        self,
        values: Mapping[str, str | None],
        expect: Mapping[str, str | None] | None = None,
        jobs: Sequence[NewJob] = (),
    ) -> bool:
        args = _new(jobs), False, dict(values), dict(expect or {})
        return self._run("store a value", scripts.PUSH, *args) is not None

    def turn(self, turn: Turn) -> Taken:
        with self._turn_lock:
            self._raise_fence()
            try:
                return self._turn(turn)
            except BaseException as error:
                self._fence, self._must_fence = self._fence + 1, True
                if not isinstance(error, StoreError):  # Redis is there, so unlock at once.
                    with suppress(StoreError):
                        self._raise_fence()
                raise

    def _raise_fence(self) -> None:
        if self._must_fence:
            self._run("take stored jobs", scripts.FENCE)
            self._must_fence = False

    def _turn(self, turn: Turn) -> Taken:
        me, done = self.me, defaultdict(list)
        for job in turn.done:
            done[job.task].append(f"{job.at:015}\0{job.id}\0{me}")
        wants = [(*want[:3], dict(want.rooms)) for want in turn.wants]
        asked = wants, turn.limit, turn.max_bytes, list(turn.lines), DECISION_TIMEOUT * 1000
        run = partial(self._run, "take stored jobs")
        reply = run(scripts.TURN, done, _changes(turn.changes), *asked, turn.watch)
        rows, due_ms, blocked, watched, *offer = reply
        jobs, decided = jobs_of(rows, me), False
        if offer:
            decision = turn.decide(_offer(*offer)) if turn.decide else Decision((), {}, False)
            granted = [(job.task, job.key, _ready_position(job)) for job in decision.take]
            gates = [(*line, *gate) for line, gate in decision.gates.items()]
            tasks = [[want.task] for want in turn.wants]
            reply = run(scripts.DECIDE, granted, gates, decision.notify, tasks)
            decided, blocked = reply is not None, reply is None
            if decided:
                rows, due_ms = reply
                jobs = sorted(jobs + jobs_of(rows, me), key=lambda job: (job.rank, job.seq))
        due_in = math.inf if due_ms is None else due_ms / 1000
        if blocked:
            due_in = min(due_in, random.uniform(*_RETRY_AFTER))
        return Taken(jobs, due_in, decided, None if watched is None else text_of(watched))

    def edit(self, changes: Sequence[Change]) -> int:
        return int(self._run("change stored jobs", scripts.EDIT, _changes(changes)) or 0)

    def reopen(self, task: str, keys: Sequence[str] | None = None) -> None:
        step = partial(self._run, "apply new limits", scripts.REOPEN, task, _or_false(keys))
        cursor = step("0")
        while cursor != b"0":
            cursor = step(cursor.decode())

    def renew(self, declares: str, about: str) -> None:
        self._run("renew the lease on stored jobs", scripts.RENEW, declares, about)

    def forget(self, owner: str) -> None:
        self._run("end a lease", scripts.FORGET, owner)

    def listen(self, timeout: float) -> bool:
        key, end = self._prefix + b"changes", clock() + timeout
        # An error leaves this at the start, since the next server may have an earlier clock.
        after, self._last_change = self._last_change, b"0"
        while True:
            block = max(int(min((end - clock()) * 1000, self._redis.block_ms)), 1)
            if reply := self._call("wait for jobs", "XREAD", "BLOCK", block, "STREAMS", key, after):
                self._last_change = dict(reply)[key][-1][0]  # RESP2 gives pairs, and RESP3 a map.
                return True
            if clock() >= end:
                self._last_change = after
                return False

    def tidy(self) -> None:
        for _ in range(_TIDY_STEPS):
            if not self._run("drop expired results", scripts.TIDY):
                return

    def survey(self) -> Survey:
        now, counts, owners, values = self._run("count stored jobs", scripts.SURVEY)
        return Survey(
            now,
            {text_of(task): TaskCount(*count) for task, *count in counts},
            {
                text_of(owner): Owner("live" if live else "silent", text_of(declares))
                for owner, live, declares in owners
            },
            dict(zip(map(text_of, values[::2]), map(text_of, values[1::2]), strict=True)),
        )

    def members(self) -> dict[str, str]:
        found = self._run("list processes", scripts.MEMBERS)
        return {text_of(owner): text_of(about) for owner, about in found}

    def get(self, ids: Sequence[str]) -> list[StoredJob]:
        return jobs_of(self._run("read stored jobs", scripts.GET, list(ids)))

    def find(
        self, task: str, state: State, label: str | None, after: Position | None, limit: int
    ) -> list[tuple[Position, StoredJob]]:
        if self._must_fence:
            with self._turn_lock:
                self._raise_fence()
        found: list[tuple[Position, StoredJob]] = []
        cursor, budget = after[0] if after else False, SCRIPT_BYTES
        while len(found) < limit and budget > 0:
            asked = task, state, _or_false(label), cursor, limit - len(found)
            places, rows, last = self._run("list stored jobs", scripts.FIND, *asked)
            if last is None:
                break
            found += zip(([text_of(place)] for place in places), jobs_of(rows), strict=True)
            cursor, budget = text_of(last), budget - len(rows)
        return found

    def pools(self) -> list[str]:
        return sorted(map(text_of, self._call("list pools", "SMEMBERS", POOLS)))

    def close(self) -> None:
        self._redis.disconnect()


def _or_false(value: object) -> object:
    """Replace None with False, since Lua takes JSON's null for true."""
    return False if value is None else value


def _new(jobs: Sequence[NewJob]) -> list[tuple[Any, ...]]:
    return [(*job[:3], rank_digits(job.rank), *job[4:]) for job in jobs]


def _changes(changes: Sequence[Change]) -> list[tuple[Any, ...]]:
    return [(job.id, job.state, job.owner, *rest) for job, *rest in changes]


def _ready_position(job: StoredJob) -> str:
    return f"{job.key}\0{rank_digits(job.rank)}{job.seq:016}{job.at:015}\0{job.id}"


def _offer(now: int, rows: bytes, gates: list[bytes], owners: list[bytes]) -> Offer:
    parts = (text_of(gate).split("\0", 2) for gate in gates)
    states = {(task, key): state for task, key, state in parts}
    return Offer(now, jobs_of(rows), states, set(map(text_of, owners)))
