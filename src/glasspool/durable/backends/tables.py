"""The tables of a store in SQL, and the moves that keep them true within one transaction.

A single push only appends to the inbox, and a later write files it among the jobs. `lines` has the
first job of each line, so that a turn passes over a held key without reading its jobs, and `counts`
has the number of jobs in each state but "taken". Taken jobs are few, and are counted when asked.
"""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from itertools import accumulate, chain, groupby
from operator import attrgetter, itemgetter
from typing import Any, Protocol

from glasspool.durable.backends.protocol import Change, Gate, Line, NewJob, StoredJob, Turn

#: The columns of a `StoredJob`. The inbox has them too.
JOB = "id, task, key, rank, digest, label, notes, payload, at, state, seq, owner"

#: One transaction files, makes due or forgets this many jobs or lines at most.
STEP = 2000

#: One transaction files or finds no more jobs once their payloads add up to this.
STEP_BYTES = 1 << 23

_ROW = """seq {seq} NOT NULL, at bigint, size integer, rank {rank}, pool {text}, state {text},
    owner {text}, task {text}, key {text}, id {text}, digest {text}, label text, notes text,
    payload text"""

#: The schema, with each database's own words left to fill in. A column that is looked up in a list
#: leads its index, or PostgreSQL may read every entry and test it against the list.
SCHEMA = f"""
CREATE TABLE IF NOT EXISTS glasspool_inbox (
    {_ROW}, PRIMARY KEY (seq)
){{churns}};
CREATE TABLE IF NOT EXISTS glasspool_jobs (
    {_ROW}, PRIMARY KEY (seq)
){{churns}};
CREATE UNIQUE INDEX IF NOT EXISTS glasspool_ids ON glasspool_jobs (id, pool);
CREATE INDEX IF NOT EXISTS glasspool_ready ON glasspool_jobs (pool, task, key, rank, seq)
    WHERE state = 'ready';
CREATE INDEX IF NOT EXISTS glasspool_timed ON glasspool_jobs (pool, state, task, at, seq)
    WHERE state <> 'ready';
CREATE INDEX IF NOT EXISTS glasspool_twins ON glasspool_jobs (digest, task, pool)
    WHERE digest <> '' AND state IN ('ready', 'scheduled');
CREATE TABLE IF NOT EXISTS glasspool_lines (
    pool {{text}}, task {{text}}, key {{text}}, rank {{rank}}, head bigint, gate text,
    opens bigint DEFAULT 0, expires bigint DEFAULT 0, PRIMARY KEY (key, task, pool)
){{keyed}};
CREATE INDEX IF NOT EXISTS glasspool_open ON glasspool_lines (pool, task, rank, head)
    WHERE opens = 0 AND head IS NOT NULL;
CREATE INDEX IF NOT EXISTS glasspool_closed ON glasspool_lines (pool, task, rank, head)
    WHERE opens > 0 AND head IS NOT NULL;
CREATE INDEX IF NOT EXISTS glasspool_opening ON glasspool_lines (pool, task, opens)
    WHERE opens > 0 AND head IS NOT NULL;
CREATE INDEX IF NOT EXISTS glasspool_empty ON glasspool_lines (pool, expires) WHERE head IS NULL;
CREATE TABLE IF NOT EXISTS glasspool_counts (
    pool {{text}}, task {{text}}, state {{text}}, jobs bigint, PRIMARY KEY (pool, task, state)
){{keyed}};
CREATE TABLE IF NOT EXISTS glasspool_owners (
    pool {{text}}, id {{text}}, expires bigint, declares text DEFAULT '', about text DEFAULT '',
    PRIMARY KEY (pool, id)
){{keyed}};
CREATE TABLE IF NOT EXISTS glasspool_values (
    pool {{text}}, key {{text}}, value text, PRIMARY KEY (pool, key)
){{keyed}};
"""

# SQLite uses a partial index only for a query that repeats the terms of its WHERE.
WAITING = "digest <> '' AND state IN ('ready', 'scheduled')"
TIMED = "pool = :pool AND state <> 'ready'"
OPEN = "pool = :pool AND opens = 0 AND head IS NOT NULL"
CLOSED = "pool = :pool AND opens > 0 AND head IS NOT NULL"

#: The columns of a `StoredJob` with no payload, which costs the same however large the job is.
BARE = JOB.replace("payload", "CAST('' AS text)")

#: A `StoredJob`'s columns, with NULL for a payload over `:small`, which `Tables.fill` reads.
SMALL = JOB.replace("payload", "CASE WHEN size <= :small THEN CAST(payload AS text) END")

#: Some jobs of one task, key and state: how many they are, their rank, and their least `seq`.
Group = tuple[str, str, str, int, float, int]

_as_job = partial(tuple.__new__, StoredJob)

# These read a job's fields by position, which is twice as fast as by name.
_line = itemgetter(1, 2)
_unique = itemgetter(4)
_seq = itemgetter(10)
_place = itemgetter(3, 10)  # Its rank and seq.


class Transaction(Protocol):
    """What SQLite or PostgreSQL does for `Tables`. Each statement may use `:pool` and `:now`."""

    now: int
    #: False if a crash of the server may undo this transaction, which saves waiting for its disk.
    must_last: bool

    def run(self, sql: str, **values: Any) -> None:
        """Run a statement, by the time of the next read at the latest. A list is sent as JSON."""

    def rows(self, columns: str, source: str, **values: Any) -> list[Any]:
        """Return `SELECT columns FROM source` as tuples in any order, read in one step."""

    def insert(self, jobs: Sequence[StoredJob], conflict: str = "") -> None:
        """Insert into `glasspool_jobs`, with an ON CONFLICT clause if there is one."""

    def reserve(self, count: int) -> Sequence[int]:
        """Return rising values of `seq`, above all that have been given out."""

    def batch(self, columns: str) -> str:
        """Return SQL for the table `batch`, whose rows are the lists in `:batch`.

        The columns `n` and `m` are whole numbers, `r` is a rank, and any other is text.
        """

    def among(self, column: str) -> str:
        """Return SQL that tests whether a column's value is in the list `:batch`."""

    def join_jobs(self, selection: str) -> str:
        """Return SQL that joins the jobs of a WHERE, ORDER BY and LIMIT to each row of `batch`."""


def milliseconds(delay: float) -> int:
    """Round a delay up, with a millisecond more for the part that the store's clock cuts off."""
    return math.ceil(min(delay, 1e12) * 1000) + 1 if delay > 0 else 0


@lru_cache(200)
def as_arrays(aggregate: str, columns: str, source: str) -> str:
    """Write the query of `Transaction.rows`, which gives one JSON array for each column."""
    arrays, depth, start = [], 0, 0
    for index, character in enumerate(f"{columns},"):
        depth += (character == "(") - (character == ")")
        if character == "," and not depth:
            arrays.append(f"{aggregate}({columns[start:index]})")
            start = index + 1
    return f"SELECT {', '.join(arrays)} FROM {source}"


def _within(sizes: Iterable[int], max_bytes: int) -> int:
    """Count the first items to read, of which the last may pass `max_bytes`."""
    return bisect_left(list(accumulate(sizes)), max_bytes) + 1


def by_column(jobs: Sequence[StoredJob]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split jobs into the columns that they all share, which are sent once, and the others."""
    shared, varied = {}, {}
    for name, values in zip(JOB.split(", "), zip(*jobs, strict=True), strict=True):
        if name not in ("id", "payload") and values.count(values[0]) == len(values):
            shared[name] = values[0]
        else:
            varied[name] = values
    return shared, varied


def _groups(jobs: Iterable[StoredJob]) -> list[Group]:
    groups = []
    for (task, key, state, rank), run in groupby(jobs, itemgetter(1, 2, 9, 3)):
        seqs = list(map(_seq, run))
        groups.append((task, key, state, len(seqs), rank, min(seqs)))
    return groups


class Tables:
    """One pool's jobs during one transaction. Its writing methods need the pool's lock."""

    def __init__(self, db: Transaction) -> None:
        self.db = db
        self.merged = Counter[str]()
        self.filed = False
        self.news = False  # Whether other processes should hear of this transaction.

    def select(self, source: str, columns: str = JOB, **values: Any) -> list[StoredJob]:
        return list(map(_as_job, self.db.rows(columns, source, **values)))

    def select_first(self, source: str, columns: str, **values: Any) -> list[StoredJob]:
        """Select from a source that has a LIMIT, and so must be a subquery."""
        # With `SELECT *` in that subquery, old SQLite would read even the unwanted payloads.
        named = zip(columns.split(", "), JOB.split(", "), strict=True)
        inner = ", ".join(f"{column} AS {name}" for column, name in named)
        return self.select(f"(SELECT {inner} FROM {source}) AS first", **values)

    def fill(self, jobs: list[StoredJob], max_bytes: int, *tables: str) -> list[StoredJob]:
        """Read the payloads that `SMALL` left out, and drop the jobs that no longer fit."""
        if not (large := [job.seq for job in jobs if job.payload is None]):
            return jobs

        def read(column: str, seqs: list[int]) -> dict[int, Any]:
            sources = [f"{table} WHERE {self.db.among('seq')}" for table in tables]
            return dict(chain(*[self.db.rows(f"seq, {column}", s, batch=seqs) for s in sources]))

        sizes = read("size", large)
        jobs = jobs[: _within([sizes.get(j.seq) or len(j.payload or "") for j in jobs], max_bytes)]
        payloads = read("CAST(payload AS text)", [job.seq for job in jobs if job.payload is None])
        return [job._replace(payload=payloads.get(job.seq, job.payload) or "") for job in jobs]

    def file(self) -> bool:
        """Move the inbox's first jobs among the others, and return whether any may be left."""
        db, self.filed = self.db, True
        first = f"(SELECT * FROM glasspool_inbox WHERE pool = :pool ORDER BY seq LIMIT {STEP}) AS i"
        if not (rows := sorted(db.rows("seq, size, digest", first))):
            return False
        seqs, sizes, uniques = zip(*rows, strict=True)
        seqs = seqs[: _within(sizes, STEP_BYTES)]
        these = f"WHERE {db.among('seq')}"
        filed = f"glasspool_inbox {these}"
        if any(uniques):
            self.add_missing(sorted(self.select(filed, batch=seqs), key=_seq))
        else:  # Jobs that merge with no other are copied by the database alone.
            once = "ON CONFLICT (id, pool) DO NOTHING"  # An id may be pushed twice.
            db.run(f"INSERT INTO glasspool_jobs SELECT * FROM {filed} {once}", batch=seqs)
            lines = f"""(SELECT task, key, rank, state, min(seq) AS head, count(*) AS n
                FROM glasspool_jobs {these} GROUP BY task, key, rank, state) AS lines"""
            self._account([], db.rows("task, key, state, n, rank, head", lines, batch=seqs))
        db.reserve(0)  # SQLite counts on from the inbox's last row, which is about to go.
        db.run(f"DELETE FROM {filed}", batch=seqs)
        return len(rows) == STEP or len(seqs) < len(rows)

    def add_missing(self, jobs: list[StoredJob]) -> None:
        source = f"glasspool_jobs WHERE {self.db.among('id')} AND pool = :pool"
        known = {id for (id,) in self.db.rows("id", source, batch=[job.id for job in jobs])}
        self._add(list({job.id: job for job in jobs if job.id not in known}.values()))

    def push(self, jobs: Sequence[NewJob], limit: int | None = None) -> list[str]:
        now, room = self.db.now, math.inf
        if limit is not None:
            backlog = """(SELECT sum(jobs) AS n FROM glasspool_counts
                WHERE pool = :pool AND state IN ('ready', 'scheduled')
                UNION ALL SELECT count(*) FROM glasspool_inbox WHERE pool = :pool) AS backlog"""
            room = limit - sum(count or 0 for (count,) in self.db.rows("n", backlog))
        stored = [
            _as_job((*job[:8], now + milliseconds(job.delay), "scheduled", seq, ""))
            if job.delay > 0
            else _as_job((*job[:8], now, "ready", seq, ""))
            for job, seq in zip(jobs, self.db.reserve(len(jobs)), strict=True)
        ]
        ids = self._add(stored, room)
        self.news |= bool(ids)
        return ids

    def _add(self, jobs: list[StoredJob], room: float = math.inf) -> list[str]:
        """Insert the first jobs that fit, or merge them into their twins. Return their ids."""
        ids, rewritten = [job.id for job in jobs], dict[str, StoredJob]()
        if any(map(_unique, jobs)):
            twins, new = self._twins(jobs), dict[str, StoredJob]()
            for number, job in enumerate(jobs):
                if job.unique and (twin := twins.get((job.task, job.unique))):
                    newer = twin._replace(label=job.label, notes=job.notes, payload=job.payload)
                    (new if twin.id in new else rewritten)[twin.id] = newer
                    self.merged[job.task] += 1
                    ids[number] = twin.id
                elif len(new) < room:
                    twins[job.task, job.unique] = new[job.id] = job
                else:
                    del ids[number:]
                    break
            jobs = list(new.values())
        elif len(jobs) > room:
            del ids[(fit := max(int(room), 0)) :]
            jobs = jobs[:fit]
        self._rewrite(list(rewritten.values()), "label, notes, payload, size")
        self.db.insert(jobs)
        self._account([], _groups(jobs))
        return ids

    def _twins(self, jobs: Iterable[StoredJob]) -> dict[tuple[str, str], StoredJob]:
        """Find the waiting jobs that have the same task and `unique` as one of these."""
        if not (wanted := {(job.task, job.unique) for job in jobs if job.unique}):
            return {}
        twin = f"pool = :pool AND task = batch.t AND digest = batch.d AND {WAITING} LIMIT 1"
        source = f"{self.db.batch('t, d')} {self.db.join_jobs(twin)}"
        return {(j.task, j.unique): j for j in self.select(source, BARE, batch=list(wanted))}

    def _rewrite(self, jobs: Sequence[StoredJob], columns: str) -> None:
        """Set some columns of existing jobs. SQLite has UPDATE FROM only since version 3.33."""
        assigned = ", ".join(f"{name} = excluded.{name}" for name in columns.split(", "))
        self.db.insert(jobs, f"ON CONFLICT (id, pool) DO UPDATE SET {assigned}")

    def change(self, changes: Sequence[Change]) -> int:
        """Apply the changes whose jobs have not moved meanwhile, and return how many applied."""
        if not changes:
            return 0
        db, ids = self.db, [change.job.id for change in changes]
        source = f"glasspool_jobs WHERE {db.among('id')} AND pool = :pool"
        stored = {job.id: job for job in self.select(source, BARE, batch=ids)}
        waiting = set(self._twins(stored.values()))
        before, after, gone = [], [], []
        for change, seq in zip(changes, db.reserve(len(changes)), strict=True):
            job = stored.get(change.job.id)
            if job is None or (job.state, job.owner) != (change.job.state, change.job.owner):
                continue
            before.append(stored.pop(job.id))
            name, waits = (job.task, job.unique), change.state in ("ready", "scheduled")
            if job.state in ("ready", "scheduled"):
                waiting.discard(name)
            if twin := waits and name in waiting:
                self.merged[job.task] += 1
            if twin or change.state is None:
                gone.append(job.id)
                continue
            if waits and job.unique:
                waiting.add(name)
            self.news |= waits
            keeps_time = change.in_place and change.delay <= 0
            at = job.at if keeps_time else db.now + milliseconds(change.delay)
            job = job._replace(key=change.job.key, notes=change.notes, state=change.state, owner="")
            after.append(job._replace(at=at, seq=job.seq if change.in_place else seq))
        if gone:
            db.run(f"DELETE FROM {source}", batch=gone)
        self._rewrite(after, "seq, at, state, owner, key, notes")
        self._account(_groups(before), _groups(after))
        return len(before)

    def overdue(self, task: str, state: str) -> list[StoredJob]:
        """Find the first jobs of a task and state whose time has come."""
        due = f"""glasspool_jobs WHERE {TIMED} AND state = :state AND task = :task AND at <= :now
            ORDER BY at, seq LIMIT {STEP}"""
        columns = BARE.replace("notes", "CAST('' AS text)")
        return self.select_first(due, columns, task=task, state=state)

    def promote(self, tasks: Iterable[str]) -> None:
        """Put the first scheduled jobs that are due at the back of their lines, earliest first."""
        due = [job for task in tasks for job in self.overdue(task, "scheduled")]
        due = sorted(due, key=attrgetter("at", "seq"))[:STEP]
        ready = [
            _as_job((*job[:9], "ready", seq, ""))
            for job, seq in zip(due, self.db.reserve(len(due)), strict=True)
        ]
        self._rewrite(ready, "seq, state")
        self._account(_groups(due), _groups(ready))

    def take(self, jobs: list[StoredJob], owner: str) -> list[StoredJob]:
        """Give ready jobs to an owner, and return them as they now are."""
        self._leave(jobs, "UPDATE glasspool_jobs SET state = 'taken', owner = :owner", owner=owner)
        return [_as_job((*job[:9], "taken", job[10], owner)) for job in jobs]

    def delete(self, jobs: list[StoredJob]) -> None:
        self._leave(jobs, "DELETE FROM glasspool_jobs")

    def _leave(self, jobs: list[StoredJob], verb: str, **values: Any) -> None:
        if jobs:
            seqs = list(map(_seq, jobs))
            self.db.run(f"{verb} WHERE {self.db.among('seq')}", batch=seqs, **values)
            self._account(_groups(jobs), [])

    def _account(self, left: list[Group], entered: list[Group]) -> None:
        """Bring the counts and the lines up to date, once jobs have left and entered states."""
        db, counts = self.db, defaultdict[tuple[str, str], int](int)
        for sign, groups in (-1, left), (1, entered):
            for task, _, state, count, _, _ in groups:
                counts[task, state] += sign * count
        shortened = {group[:2] for group in left if group[2] == "ready"}
        if changed := [(*place, n) for place, n in counts.items() if n and place[1] != "taken"]:
            db.run(
                f"""INSERT INTO glasspool_counts SELECT :pool, t, s, n FROM {db.batch("t, s, n")}
                WHERE true ON CONFLICT (pool, task, state)
                DO UPDATE SET jobs = glasspool_counts.jobs + excluded.jobs""",
                batch=changed,
            )
        ready = [group for group in entered if group[2] == "ready"]
        ready.sort(key=itemgetter(4, 5), reverse=True)
        if firsts := {group[:2]: group[4:] for group in ready}:
            db.run(
                f"""INSERT INTO glasspool_lines AS line (pool, task, key, rank, head)
                SELECT :pool, t, k, r, n FROM {db.batch("t, k, r, n")} WHERE true
                ON CONFLICT (key, task, pool)
                DO UPDATE SET rank = excluded.rank, head = excluded.head
                WHERE line.head IS NULL
                OR (excluded.rank, excluded.head) < (line.rank, line.head)""",
                batch=[line + place for line, place in firsts.items()],
            )
        for these, values in self.by_task(shortened):
            # Starting at the old head skips the index entries that PostgreSQL has yet to drop.
            db.run(
                f"""UPDATE glasspool_lines AS line SET (rank, head) = (
                    SELECT rank, seq FROM glasspool_jobs
                    WHERE state = 'ready' AND pool = :pool AND task = :task AND key = line.key
                    AND (rank, seq) >= (line.rank, line.head) ORDER BY rank, seq LIMIT 1
                ) WHERE {these}""",
                **values,
            )

    def open_due_lines(self, task: str) -> None:
        """Open the first closed lines of a task whose time has come."""
        due = f"""(SELECT * FROM glasspool_lines WHERE {CLOSED} AND task = :task AND opens <= :now
            ORDER BY opens LIMIT {STEP}) AS due"""
        self.open_lines(self.db.rows("task, key", due, task=task))

    def open_lines(self, lines: Iterable[Line]) -> None:
        for these, values in self.by_task(lines):
            self.db.run(f"UPDATE glasspool_lines SET opens = 0 WHERE {these}", **values)

    def by_task(self, lines: Iterable[Line]) -> list[tuple[str, dict[str, Any]]]:
        """Return a WHERE and its values for each task's share of some lines."""
        keys: dict[str, list[str]] = {}
        for task, key in lines:
            keys.setdefault(task, []).append(key)
        these = f"pool = :pool AND task = :task AND {self.db.among('key')}"
        return [(these, {"task": task, "batch": some}) for task, some in keys.items()]

    def set_gates(self, gates: Iterable[tuple[Line, Gate]]) -> None:
        now = self.db.now
        rows = [(*line, g.state, g.opens if g.opens > now else 0, g.expires) for line, g in gates]
        if rows:
            self.db.run(
                f"""INSERT INTO glasspool_lines (pool, task, key, gate, opens, expires)
                SELECT :pool, t, k, s, n, m FROM {self.db.batch("t, k, s, n, m")} WHERE true
                ON CONFLICT (key, task, pool) DO UPDATE
                SET gate = excluded.gate, opens = excluded.opens, expires = excluded.expires""",
                batch=rows,
            )

    def best(self, turn: Turn, tasks: Iterable[str]) -> tuple[list[StoredJob], dict[Line, str]]:
        """Read the jobs that a turn may take, and their gates. `tasks` may have open lines."""
        db, wants = self.db, {want.task: want for want in turn.wants}
        columns, lines = "rank, head, task, key, gate", set()
        for these, values in self.by_task(turn.lines):
            lines.update(db.rows(columns, f"glasspool_lines WHERE {these}", **values))
        for task in tasks:
            first = f"""(SELECT * FROM glasspool_lines WHERE {OPEN} AND task = :task
                ORDER BY rank, head LIMIT :n) AS first"""
            lines.update(db.rows(columns, first, task=task, n=turn.limit + len(wants[task].rooms)))
        gates = {(task, key): gate for _, _, task, key, gate in lines if gate is not None}
        starts = [
            (rank, head, task, key, room)
            for rank, head, task, key, _ in lines
            if head is not None and task in wants
            if (room := wants[task].rooms.get(key, wants[task].per_key)) > 0
        ]
        rows = self._merge(sorted(starts)[: turn.limit], turn)
        return self.fill(rows, turn.max_bytes, "glasspool_jobs"), gates

    def _merge(self, starts: list[Any], turn: Turn) -> list[StoredJob]:
        """Read the best jobs of some lines, each given as a rank, seq, task, key and room.

        Each round reads a little of every line, and the next goes deeper only into those whose
        last job is still among the best. So a turn reads a few times its limit at most.
        """
        limit, depth = turn.limit, 0
        found: list[StoredJob] = []
        line = """state = 'ready' AND pool = :pool AND task = batch.t AND key = batch.k
            AND (rank, seq) >= (batch.r, batch.n) ORDER BY rank, seq LIMIT :depth"""
        source = f"{self.db.batch('r, n, t, k')} {self.db.join_jobs(line)}"
        while starts:
            depth = max(2 * depth, limit // len(starts) + 1)
            depth = min(depth, limit, max(start[-1] for start in starts))
            values = {"batch": starts, "depth": depth, "small": turn.max_bytes // limit}
            read: dict[Line, list[StoredJob]] = defaultdict(list)
            for name, run in groupby(self.select(source, SMALL, **values), _line):
                read[name] += run
            deeper = []
            for _, _, task, key, room in starts:
                found += (rows := sorted(read[task, key], key=_place)[:room])
                if len(rows) == depth < room:
                    rank, seq = _place(rows[-1])
                    deeper.append((rank, seq + 1, task, key, room - depth))
            found = sorted(found, key=_place)[:limit]
            worst = _place(found[-1]) if len(found) == limit else (math.inf, 0)
            starts = [start for start in deeper if start[:2] < worst]
        return found
