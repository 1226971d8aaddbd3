"""The SQLite backend: one file, shared by the processes of one host."""

import json
import os
import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from itertools import accumulate
from sqlite3 import Connection
from typing import Any

from glasspool.durable.database import Database
from glasspool.durable.store import tables
from glasspool.durable.store.owners import Owners
from glasspool.durable.store.protocol import (
    Change,
    NewJob,
    Retry,
    StoredJob,
    TaskCount,
    Want,
    count_lines,
)
from glasspool.durable.store.tables import AMONG
from glasspool.threads.clock import clock
from glasspool.threads.wall import wall

#: A producer empties the inbox once it has this many jobs, if no consumer has.
INBOX = 500

#: How often `listen` asks whether another connection has written.
POLL = 0.033

#: Free pages beyond this many are given back to the file system, this many at a time.
SPARE_PAGES = 4000

_MINE = "state = 'taken' AND owner = ?"


class SqliteBackend:
    """See `Backend` for what each method promises."""

    def __init__(self, path: str, pool: str, flush: bool = False) -> None:
        self.address = os.path.realpath(path)
        self._pool = pool
        self._database = Database(self.address, tables.FORMAT, flush)
        self._run = self._database.run
        self._owners = Owners(self.address)
        self._inbox = INBOX  # Its length when last seen. A process's first push looks.
        self._heard: object = None
        self._synced: object = None

    def push(self, jobs: Sequence[NewJob], limit: int | None = None) -> int:
        if len(jobs) == 1 and limit is None and self._inbox < INBOX:
            self._run(self._push_one, jobs[0], begin=None)
            return 1
        return self._run(self._push, jobs, limit)

    def _push_one(self, db: Connection, job: NewJob) -> None:
        """One statement needs no transaction around it, which makes it much cheaper."""
        self._database.check_in_place()
        row = (self._pool, wall(), *job)
        self._inbox = db.execute("INSERT INTO inbox VALUES (?,?,?,?,?,?,?,?)", row).lastrowid or 0

    def _push(self, db: Connection, jobs: Sequence[NewJob], limit: int | None) -> int:
        self._database.check_in_place()
        if limit is not None:
            (backlog,) = db.execute(
                """SELECT total(jobs) + (SELECT count(*) FROM inbox WHERE pool = ?1)
                FROM counts WHERE pool = ?1 AND state != 'dead'""",
                (self._pool,),
            ).fetchone()
            jobs = jobs[: max(limit - int(backlog), 0)]
        if tables.append(db, self._pool, jobs) >= INBOX:
            tables.empty_inbox(db)
        self._inbox = 0
        return len(jobs)

    def join(self, tasks: Collection[str]) -> None:
        row = (self._owners.me, self._pool, json.dumps(sorted(tasks)))

        def join(db: Connection) -> None:
            self._owners.hold()
            if db.execute("SELECT * FROM owners WHERE id = ?", row[:1]).fetchone() != row:
                db.execute("REPLACE INTO owners VALUES (?, ?, ?)", row)

        self._run(join, begin=None)

    def take(self, wants: Sequence[Want], max_bytes: int) -> list[StoredJob]:
        def take(db: Connection) -> list[StoredJob]:
            tables.empty_inbox(db)
            found = []
            for want in wants:
                tables.promote(db, self._pool, want.task)
                found += tables.best(db, self._pool, want)
            found.sort()
            fit = bisect_left(list(accumulate([size for _, _, size in found])), max_bytes) + 1
            jobs = self._own(db, [job for _, job, _ in found[:fit]])
            lines = count_lines(jobs).items()
            left = [(self._pool, task, "ready", key, count) for (task, key), count in lines]
            tables.account(db, left, [])
            return jobs

        return self._run(take)

    def _own(self, db: Connection, ids: list[int]) -> list[StoredJob]:
        if not ids:
            return []
        # An owner whose lock file was deleted has been forgotten. Its jobs must still be found.
        db.execute(
            "INSERT OR IGNORE INTO owners VALUES (?, ?, '[]')", (self._owners.me, self._pool)
        )
        sql = f"UPDATE jobs SET state = 'taken', owner = ? WHERE {AMONG}"
        db.execute(sql, (self._owners.me, json.dumps(ids)))
        return tables.load(db, ids)

    def settle(self, done: Sequence[int], changes: Sequence[Change]) -> None:
        def settle(db: Connection) -> None:
            me, now = self._owners.me, wall()
            db.execute(f"DELETE FROM jobs WHERE {AMONG} AND +owner = ?", (json.dumps(done), me))
            fresh = iter(tables.new_ids(db, sum(isinstance(each, Retry) for each in changes)))
            ids = [next(fresh) if isinstance(each, Retry) else each.id for each in changes]
            # A job that only goes back to its place has been due for as long as before.
            sql = """UPDATE jobs
                SET id = ?1, state = ?2,
                    at = CASE WHEN id = ?1 AND ?2 = 'ready' THEN at ELSE ?3 END,
                    owner = NULL, key = ?4, notes = ?5, letter = ?6
                WHERE id = ?7 AND state = 'taken' AND owner = ?8"""
            values = [
                (new, _state_after(c), now + c.delay, c.key, c.notes, c.letter, c.id, me)
                for new, c in zip(ids, changes, strict=True)
            ]
            tables.move(db, ids, sql, values)

        self._run(settle)

    def rescue(self) -> list[StoredJob]:
        def find_dead(db: Connection) -> list[int]:
            return [owner for owner in self._members(db) if not self._owners.alive(owner)]

        def take_over(db: Connection, owner: int) -> list[StoredJob]:
            db.execute("DELETE FROM owners WHERE id = ?", (owner,))
            self._owners.forget(owner)
            return self._own(db, tables.ids_where(db, _MINE, owner))

        for owner in self._run(find_dead, begin=None):
            if jobs := self._run(take_over, owner):
                return jobs
        return []

    def _members(self, db: Connection) -> dict[int, str]:
        return dict(db.execute("SELECT id, tasks FROM owners WHERE pool = ?", (self._pool,)))

    def owned(self) -> list[StoredJob]:
        me = self._owners.me
        return self._run(lambda db: tables.load(db, tables.ids_where(db, _MINE, me)), begin="BEGIN")

    def leave(self) -> None:
        def leave(db: Connection) -> None:
            mine = tables.ids_where(db, _MINE, self._owners.me)
            tables.assign(db, mine, "state = 'ready', owner = NULL")
            db.execute("DELETE FROM owners WHERE id = ?", (self._owners.me,))

        try:
            self._run(leave)
        finally:
            self._owners.release()

    def listen(self, timeout: float) -> bool:
        end = clock() + timeout
        while True:
            time.sleep(POLL)
            heard, self._heard = self._heard, self._database.version()
            if heard != self._heard:
                return True
            if clock() >= end:
                return False

    def tidy(self) -> None:
        def tidy(db: Connection) -> object:
            now = wall()
            expired = "SELECT rowid FROM kept WHERE expires <= ? LIMIT 20000"
            if db.execute(expired, (now,)).fetchone():
                db.execute(f"DELETE FROM kept WHERE rowid IN ({expired})", (now,))
            if db.execute("PRAGMA freelist_count").fetchone()[0] > 2 * SPARE_PAGES:
                db.executescript(f"PRAGMA incremental_vacuum({SPARE_PAGES})")
            self._database.check_in_place()
            return self._database.version(), db.total_changes

        # Others' writes count too, since a process may be killed before it has flushed its own.
        if (written := self._run(tidy, begin=None)) != self._synced:
            self._database.sync()
            self._synced = written

    def count(self) -> dict[str, TaskCount]:
        return self._run(self._count, begin="BEGIN")

    def _count(self, db: Connection) -> dict[str, TaskCount]:
        now, jobs = wall(), defaultdict[str, Counter[str]](Counter)
        first: dict[tuple[str, str], float] = {}
        for task, state, count, at in tables.rows(db, "task, state, n, at", _COUNT, self._pool):
            jobs[task][state] += count
            if at is not None:
                first[task, state] = min(at, first.get((task, state), at))
        consumers = Counter(
            task
            for owner, tasks in self._members(db).items()
            if self._owners.alive(owner)
            for task in json.loads(tasks)
        )
        return {
            task: TaskCount(
                **states,
                age=max(now - first.get((task, "ready"), now), 0),
                due_in=first[task, "scheduled"] - now if states["scheduled"] else None,
                consumers=consumers[task],
            )
            for task, states in jobs.items()
        }

    def letters(
        self, limit: int, *, newest: bool = True, skip: int = 0
    ) -> list[tuple[StoredJob, str]]:
        order = "at DESC, id DESC" if newest else "at, id"
        query = f"""SELECT id, task, key, priority, payload, notes, letter FROM jobs
            WHERE state = 'dead' AND pool = ? ORDER BY {order} LIMIT ? OFFSET ?"""
        found = self._fetch(query, self._pool, limit, skip)
        return [(StoredJob._make(row[:-1]), row[-1]) for row in (found[::-1] if newest else found)]

    def replay(self, ids: Sequence[int]) -> int:
        revive = "UPDATE jobs SET state = 'ready', letter = NULL, at = ?"
        return self._run(self._change_dead, ids, revive, wall())

    def purge(self, ids: Sequence[int]) -> int:
        return self._run(self._change_dead, ids, "DELETE FROM jobs")

    def _change_dead(self, db: Connection, ids: Sequence[int], sql: str, *values: Any) -> int:
        where = f"{AMONG} AND +state = 'dead' AND pool = ?"
        dead = tables.ids_where(db, where, json.dumps(list(ids)), self._pool)
        tables.move(db, dead, f"{sql} WHERE {AMONG}", [(*values, json.dumps(dead))])
        return len(dead)

    def put(self, key: str, value: str, seconds: float) -> None:
        row = (self._pool, key, wall() + seconds, value)
        self._fetch("REPLACE INTO kept VALUES (?, ?, ?, ?)", *row)

    def get(self, key: str) -> str | None:
        query = "SELECT value FROM kept WHERE pool = ? AND key = ? AND expires > ?"
        found = self._fetch(query, self._pool, key, wall())
        return found[0][0] if found else None

    def pools(self) -> list[str]:
        query = " UNION ".join(f"SELECT pool FROM {each}" for each in ("counts", "inbox", "owners"))
        return [name for (name,) in self._fetch(query)]

    def _fetch(self, sql: str, *values: Any) -> list[Any]:
        return list(self._run(lambda db: db.execute(sql, values).fetchall(), begin=None))

    def close(self) -> None:
        self._database.close()


def _state_after(change: Change) -> str:
    if change.letter is not None:
        return "dead"
    return "scheduled" if change.delay > 0 else "ready"


#: Rows of a task, a state, a number of jobs, and when the first of them was or will be due.
_COUNT = """
SELECT task, state, jobs AS n, CASE state
    WHEN 'scheduled' THEN (
        SELECT min(at) FROM jobs WHERE state = 'scheduled' AND pool = ?1 AND task = counts.task
    )
    WHEN 'ready' THEN (SELECT at FROM jobs WHERE id = (
        SELECT id FROM heads WHERE pool = ?1 AND task = counts.task
        ORDER BY priority DESC, id LIMIT 1
    )) END AS at
FROM counts WHERE pool = ?1 AND jobs > 0
UNION ALL
SELECT task, CASE WHEN delay THEN 'scheduled' ELSE 'ready' END, count(*), min(at + delay)
FROM inbox WHERE pool = ?1 GROUP BY 1, 2
UNION ALL
SELECT task, 'taken', count(*), NULL FROM jobs INDEXED BY taken
WHERE state = 'taken' AND pool = ?1 GROUP BY 1
"""
