"""Moves the contents of an SQLite store of format 1 into the tables of format 2.

The old tables are dropped in the same transaction, so a process that still runs the old code gets
an error from each push. The jobs that it has taken stay its own until it ends.
"""

from collections.abc import Callable, Iterator
from functools import partial
from sqlite3 import Connection

from glasspool.durable.backends.protocol import StoredJob
from glasspool.durable.backends.tables import STEP, STEP_BYTES, Tables, Transaction
from glasspool.durable.backends.upgrade import upgrade_job, upgrade_value

_FILE_INBOX = """INSERT INTO jobs (state, at, pool, task, key, priority, notes, payload)
    SELECT CASE WHEN delay THEN 'scheduled' ELSE 'ready' END, at + delay,
        pool, task, key, priority, notes, payload
    FROM inbox ORDER BY rowid"""

_JOBS = """SELECT id, task, key, -priority, '', '', coalesce(notes, ''), payload,
        CAST(at * 1000 AS INTEGER), state, id,
        CASE WHEN state = 'taken' THEN printf('%x', owner) ELSE '' END, letter
    FROM jobs WHERE pool = ? ORDER BY id"""


def migrate(connection: Connection, transaction: Callable[[str], Transaction]) -> None:
    """Convert every pool's jobs, within the caller's transaction and in flat memory."""
    connection.execute(_FILE_INBOX)
    connection.execute("UPDATE glasspool_seq SET last = (SELECT coalesce(max(id), 0) FROM jobs)")
    connection.execute(
        """INSERT INTO glasspool_owners (pool, id, expires)
        SELECT DISTINCT pool, printf('%x', owner), 0 FROM jobs WHERE state = 'taken'"""
    )
    for (pool,) in connection.execute("SELECT pool FROM jobs UNION SELECT pool FROM kept"):
        db, size = transaction(pool), 0
        jobs: dict[str, StoredJob] = {}
        for job in _converted(connection, pool, db):
            jobs.setdefault(job.id, job)
            size += len(job.payload) + len(job.notes)
            if len(jobs) >= STEP or size >= STEP_BYTES:
                Tables(db).add_missing(list(jobs.values()))
                jobs, size = {}, 0
        Tables(db).add_missing(list(jobs.values()))
    for table in "inbox", "jobs", "heads", "counts", "owners", "kept":
        connection.execute(f"DROP TABLE {table}")


def _converted(connection: Connection, pool: str, db: Transaction) -> Iterator[StoredJob]:
    value = partial(_kept, connection, pool, db.now / 1000)
    for id, *fields, letter in connection.execute(_JOBS, (pool,)):
        yield upgrade_job(StoredJob(str(id), *fields), letter, value)
    kept = "SELECT key, value, expires FROM kept WHERE pool = ? AND expires > ?"
    for key, text, expires in connection.execute(kept, (pool, db.now / 1000)):
        if job := upgrade_value(key, text, int(min(expires, 1e15) * 1000)):
            yield job._replace(seq=db.reserve(1)[0])


def _kept(connection: Connection, pool: str, now: float, key: str) -> str | None:
    query = "SELECT value FROM kept WHERE pool = ? AND key = ? AND expires > ?"
    found = connection.execute(query, (pool, key, now)).fetchone()
    return found[0] if found else None
