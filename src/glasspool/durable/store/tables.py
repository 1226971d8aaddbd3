"""The tables of an SQLite store, and the statements that move jobs within one transaction.

Python gives up the GIL for each row that it steps through, and may wait 5 ms to get it back while
it holds the file's write lock. So batches travel in one step, as a JSON array for each column.
"""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from sqlite3 import Connection
from typing import Any

from glasspool.durable.database import Format
from glasspool.durable.store.protocol import NewJob, StoredJob, StoreError, Want
from glasspool.threads.wall import wall

_SCHEMA = """
-- A push appends here, which writes one page. Jobs then move on to `jobs` many at a time.
CREATE TABLE IF NOT EXISTS inbox (
    pool TEXT, at REAL, task TEXT, key TEXT, priority REAL, delay REAL, payload TEXT, notes TEXT
);
-- `at` is when a job was or will be due, or when it died.
CREATE TABLE IF NOT EXISTS jobs (
    id INTEGER PRIMARY KEY AUTOINCREMENT, state TEXT, owner INTEGER, at REAL, pool TEXT, task TEXT,
    key TEXT, priority NUMERIC, size INTEGER, notes TEXT, letter TEXT, payload TEXT
);
CREATE INDEX IF NOT EXISTS ready ON jobs (pool, task, key, priority DESC) WHERE state = 'ready';
CREATE INDEX IF NOT EXISTS scheduled ON jobs (pool, task, at) WHERE state = 'scheduled';
CREATE INDEX IF NOT EXISTS taken ON jobs (owner) WHERE state = 'taken';
CREATE INDEX IF NOT EXISTS dead ON jobs (pool, at) WHERE state = 'dead';
-- The first job of each line, so that a take can skip a held key without reading its jobs.
CREATE TABLE IF NOT EXISTS heads (
    pool TEXT, task TEXT, key TEXT, priority NUMERIC, id INTEGER, PRIMARY KEY (pool, task, key)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS best_heads ON heads (pool, task, priority DESC, id);
CREATE TABLE IF NOT EXISTS counts (
    pool TEXT, task TEXT, state TEXT, jobs INTEGER, PRIMARY KEY (pool, task, state)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS owners (id INTEGER PRIMARY KEY, pool TEXT, tasks TEXT);
CREATE TABLE IF NOT EXISTS kept (
    pool TEXT, key TEXT, expires REAL, value TEXT, PRIMARY KEY (pool, key)
);
CREATE INDEX IF NOT EXISTS expiring ON kept (expires);
"""

FORMAT = Format("store", int.from_bytes(b"GPst"), 1, _SCHEMA, StoreError)

#: Selects the jobs whose ids are in a JSON array.
AMONG = "id IN (SELECT value FROM json_each(?))"

#: The most scheduled jobs of one task that one transaction makes ready.
PROMOTED = 2000

#: SQLite before 3.32 takes 999 parameters in a statement.
_ROWS = 100

_as_job = partial(tuple.__new__, StoredJob)


def rows(db: Connection, columns: str, query: str, *values: Any) -> Iterator[Any]:
    """The `columns` of each row of `query`, as a tuple. Its ORDER BY only serves its LIMIT."""
    arrays = ", ".join([f"json_group_array({column})" for column in columns.split(",")])
    found = db.execute(f"SELECT {arrays} FROM ({query})", values).fetchone()
    return zip(*map(json.loads, found), strict=True)


def append(db: Connection, pool: str, jobs: Sequence[NewJob]) -> int:
    """Add jobs to the inbox, and return how many it now has."""
    now, length = wall(), 0
    for start in range(0, len(jobs), _ROWS):
        some = jobs[start : start + _ROWS]
        sql = f"INSERT INTO inbox VALUES {','.join(['(?1,?2,?,?,?,?,?,?)'] * len(some))}"
        length = db.execute(sql, (pool, now, *chain.from_iterable(some))).lastrowid or 0
    return length


def empty_inbox(db: Connection) -> None:
    filed = db.execute(
        """INSERT INTO jobs (state, at, pool, task, key, priority, size, notes, payload)
        SELECT CASE WHEN delay THEN 'scheduled' ELSE 'ready' END, at + delay,
            pool, task, key, priority, length(payload), notes, payload
        FROM inbox ORDER BY rowid"""
    )
    if filed.rowcount:
        db.execute("DELETE FROM inbox")
        account(db, [], _places(db, "id > ?", (filed.lastrowid or 0) - filed.rowcount))


def new_ids(db: Connection, count: int) -> range:
    """Ids above that of every job that has been pushed."""
    if not count:
        return range(0)
    empty_inbox(db)
    (last,) = db.execute("SELECT seq FROM sqlite_sequence WHERE name = 'jobs'").fetchone()
    db.execute("UPDATE sqlite_sequence SET seq = ? WHERE name = 'jobs'", (last + count,))
    return range(last + 1, last + 1 + count)


def move(db: Connection, ids: Collection[int], sql: str, values: Iterable[Sequence[Any]]) -> None:
    """Run a statement that changes only these jobs, and keep the counts and heads true."""
    if ids:
        among = json.dumps(list(ids))
        before = _places(db, AMONG, among)
        db.executemany(sql, values)
        account(db, before, _places(db, AMONG, among))


def assign(db: Connection, ids: Collection[int], columns: str, *values: Any) -> None:
    sql = f"UPDATE jobs SET {columns} WHERE {AMONG}"
    move(db, ids, sql, [(*values, json.dumps(list(ids)))])


def _places(db: Connection, where: str, value: Any) -> list[Any]:
    """Taken jobs are few, so they are counted when somebody asks."""
    query = f"""SELECT pool, task, state, key, count(*) AS n FROM jobs
        WHERE {where} AND state != 'taken' GROUP BY 1, 2, 3, 4"""
    return list(rows(db, "pool, task, state, key, n", query, value))


def account(db: Connection, left: list[Any], entered: list[Any]) -> None:
    """Jobs have left and entered these places, each a pool, task, state, key and number of jobs."""
    counts: dict[tuple[str, str, str], int] = {}
    lines: dict[tuple[str, str], set[str]] = {}
    for sign, places in (-1, left), (1, entered):
        for pool, task, state, key, jobs in places:
            counts[pool, task, state] = counts.get((pool, task, state), 0) + sign * jobs
            if state == "ready":
                lines.setdefault((pool, task), set()).add(key)
    db.executemany(
        """INSERT INTO counts VALUES (?, ?, ?, ?)
        ON CONFLICT (pool, task, state) DO UPDATE SET jobs = jobs + excluded.jobs""",
        [(*place, jobs) for place, jobs in counts.items()],
    )
    for (pool, task), keys in lines.items():
        values = (pool, task, json.dumps(list(keys)))
        db.execute(
            """DELETE FROM heads
            WHERE pool = ? AND task = ? AND key IN (SELECT value FROM json_each(?))""",
            values,
        )
        db.execute(
            """INSERT INTO heads SELECT pool, task, jobs.key, priority, jobs.id
            FROM json_each(?3) AS line CROSS JOIN jobs ON jobs.id = (
                SELECT id FROM jobs
                WHERE state = 'ready' AND pool = ?1 AND task = ?2 AND key = line.value
                ORDER BY priority DESC, id LIMIT 1
            )""",
            values,
        )


def ids_where(db: Connection, where: str, *values: Any) -> list[int]:
    return [each for (each,) in rows(db, "id", f"SELECT id FROM jobs WHERE {where}", *values)]


def promote(db: Connection, pool: str, task: str) -> None:
    due = f"state = 'scheduled' AND pool = ? AND task = ? AND at <= ? ORDER BY at LIMIT {PROMOTED}"
    assign(db, ids_where(db, due, pool, task, wall()), "state = 'ready'")


def best(db: Connection, pool: str, want: Want) -> list[Any]:
    """The jobs that a take should get, each as (-priority, id, size)."""
    heads = """SELECT priority, id, key FROM heads WHERE pool = ? AND task = ?
        ORDER BY priority DESC, id LIMIT ?"""
    line = """SELECT priority, id, size FROM jobs
        WHERE state = 'ready' AND pool = ? AND task = ? AND key = ?
        ORDER BY priority DESC, id LIMIT ?"""
    found: list[Any] = []
    enough = want.limit + len(want.rooms)
    for rank, job, key in sorted(rows(db, "-priority, id, key", heads, pool, want.task, enough)):
        if len(found) == want.limit and (not found or (rank, job) > found[-1]):
            break
        if room := min(want.rooms.get(key, want.per_key), want.limit):
            found += rows(db, "-priority, id, size", line, pool, want.task, key, room)
            if len(found) >= want.limit:
                found = sorted(found)[: want.limit]
    return found


def load(db: Connection, ids: Sequence[int]) -> list[StoredJob]:
    """These jobs, in this order."""
    query = "SELECT jobs.* FROM json_each(?) AS wanted CROSS JOIN jobs ON jobs.id = wanted.value"
    found = rows(db, "id, task, key, priority, payload, notes", query, json.dumps(ids))
    return list(map(_as_job, found))
