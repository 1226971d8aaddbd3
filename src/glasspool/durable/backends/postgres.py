"""The PostgreSQL back end. Writers of one pool name take turns under an advisory lock.

A push to the inbox takes no lock, so a caller's open transaction holds up nobody.
"""

import hashlib
import json
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import psycopg

from glasspool.durable.backends import tables
from glasspool.durable.backends.postgres_connection import TIMEOUT, PostgresConnection, parse_url
from glasspool.durable.backends.protocol import NewJob, StoredJob, StoreError
from glasspool.durable.backends.sql import SqlBackend
from glasspool.durable.backends.tables import JOB, WAITING, Transaction, milliseconds
from glasspool.durable.connections import Connections, NoPlace
from glasspool.threads.clock import clock

T = TypeVar("T")

VERSION = 1

#: The most connections in use at once, besides one to renew the lease and one to listen.
CONNECTIONS = 3

#: A process notifies once in this many seconds at most, and listeners look again that much later.
NOTIFY_GAP = 0.005

#: How often `listen` asks for news behind a pooler, which passes on no notification.
POLL = 0.033

#: The server ends a transaction whose process has been frozen or cut off for this many seconds.
HOLD_TIMEOUT = 4

# By default a table is vacuumed once a fifth of it is dead, which is late for a long backlog.
_VACUUM = "autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_cost_delay = 0"

#: Makes the tables in the current schema. It changes nothing when it is run again.
SCHEMA = tables.SCHEMA.format(
    seq="bigint",
    rank="double precision",
    text='text COLLATE "C"',
    churns=f" WITH ({_VACUUM})",
    keyed=f" WITH ({_VACUUM}, fillfactor = 50)",
) + (
    f"""CREATE INDEX IF NOT EXISTS glasspool_unfiled ON glasspool_inbox (pool, seq);
CREATE INDEX IF NOT EXISTS glasspool_inbox_twins ON glasspool_inbox (digest, task, pool)
    WHERE digest <> '';
CREATE SEQUENCE IF NOT EXISTS glasspool_seq;
CREATE SEQUENCE IF NOT EXISTS glasspool_news;
CREATE TABLE IF NOT EXISTS glasspool_format (version integer PRIMARY KEY);
INSERT INTO glasspool_format VALUES ({VERSION}) ON CONFLICT DO NOTHING;
"""
)

_NOW = "floor(extract(epoch FROM clock_timestamp()) * 1000)::bigint"

# A queue's statistics are always out of date, so the planner is left no way but the indexes.
_SETTINGS = f"""SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off;
    SET LOCAL enable_sort = off; SET LOCAL jit = off;
    SET LOCAL statement_timeout = {TIMEOUT * 900}; SET LOCAL lock_timeout = {TIMEOUT * 800};
    SET LOCAL idle_in_transaction_session_timeout = {HOLD_TIMEOUT * 1000};
    SET LOCAL tcp_user_timeout = {HOLD_TIMEOUT * 1000}"""

_NO_FLUSH = "SET LOCAL synchronous_commit = off"
_WRITE = f"BEGIN ISOLATION LEVEL READ COMMITTED; {_SETTINGS}"
_BEGIN = {
    "read": f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {_SETTINGS}; SELECT {_NOW}",
    "own": f"{_WRITE}; SELECT {_NOW}",
    "lock": f"{_WRITE}; SELECT pg_advisory_xact_lock(:lock); SELECT {_NOW}",
}

_FIND_TABLES = b"""SELECT relnamespace::regnamespace, current_database() || oid FROM pg_class
    WHERE relname = 'glasspool_format' AND pg_table_is_visible(oid)"""

_APPEND = f"""INSERT INTO glasspool_inbox ({JOB}, pool, size)
    VALUES ($1, $2, $3, $4, $5, $6, $7, $8, {_NOW} + $9, $10, nextval('glasspool_seq'), '', $11,
        length($8))""".encode()

#: The columns that are not text, of a job or a batch.
_CASTS = dict.fromkeys(["at", "seq", "n", "m"], "::bigint") | {"rank": "::float8", "r": "::float8"}


class PostgresTransaction:
    """A `Transaction` that sends statements which return nothing with the next query."""

    def __init__(self, connection: PostgresConnection, pool: str, now: int) -> None:
        self._connection = connection
        self._pool = pool
        self._unsent: list[bytes] = []
        self.now = now
        self.must_last = True

    def run(self, sql: str, **values: Any) -> None:
        values.update(pool=self._pool, now=self.now)
        self._unsent.append(self._connection.bind(sql, values))

    def send(self, sql: str, **values: Any) -> list[Any]:
        self.run(sql, **values)
        unsent, self._unsent = self._unsent, []
        return self._connection.query(b";".join(unsent))

    def rows(self, columns: str, source: str, **values: Any) -> list[Any]:
        arrays = self.send(tables.as_arrays("json_agg", columns, source), **values)
        return list(zip(*map(json.loads, arrays), strict=True)) if arrays[0] else []

    def insert(self, jobs: Sequence[StoredJob], conflict: str = "") -> None:
        if not jobs:
            return
        shared, varied = tables.by_column(jobs)
        arrays = ", ".join(f"json_array_elements_text(:new_{name})" for name in varied)
        fields = [f":new_{name}" for name in shared] + [n + _CASTS.get(n, "") for n in varied]
        self.run(
            f"""INSERT INTO glasspool_jobs ({", ".join([*shared, *varied])}, pool, size)
            SELECT {", ".join(fields)}, :pool, length(payload)
            FROM ROWS FROM ({arrays}) AS new ({", ".join(varied)}) {conflict}""",
            **{f"new_{name}": value for name, value in (shared | varied).items()},
        )

    def reserve(self, count: int) -> Sequence[int]:
        if not count:
            return []
        numbers = "SELECT json_agg(nextval('glasspool_seq')) FROM generate_series(1, :n)"
        return sorted(json.loads(self.send(numbers, n=count)[0]))

    def batch(self, columns: str) -> str:
        names = enumerate(columns.split(", "))
        fields = ", ".join([f"(e ->> {n}){_CASTS.get(name, '')} AS {name}" for n, name in names])
        return f"(SELECT {fields} FROM jsonb_array_elements(:batch) AS e) AS batch"

    def among(self, column: str) -> str:
        cast = _CASTS.get(column, "")
        return f"{column} = ANY(ARRAY(SELECT json_array_elements_text(:batch){cast}))"

    def join_jobs(self, selection: str) -> str:
        return f"CROSS JOIN LATERAL (SELECT * FROM glasspool_jobs WHERE {selection}) AS jobs"


class _Location(NamedTuple):
    """Where the tables were found."""

    schema: str  # Quoted for SQL.
    identity: str  # The database's name and a table's oid tell this store from another.
    lock: int
    pooled: bool  # Whether a pooler, such as PgBouncer, stands before the server.


class PostgresBackend(SqlBackend):
    """Keeps jobs in PostgreSQL. See `Backend` for what each method promises."""

    lease = 15.0
    _location: _Location

    def __init__(self, url: str, pool: str, *, create: bool = True) -> None:
        super().__init__(pool, create)
        self._settings, self.address = parse_url(url)
        if create:  # Of several hosts, libpq then finds the primary.
            self._settings.setdefault("target_session_attrs", "read-write")
        self._connections = Connections[PostgresConnection]()
        self._listeners = Connections[PostgresConnection]()
        self._notified = -math.inf
        self._look_again = math.inf
        self._heard: object = None

    def _error(self, why: object) -> StoreError:
        if isinstance(why, psycopg.errors.LockNotAvailable):
            why = "another process has held its lock for too long"
        elif isinstance(why, psycopg.Error):  # The details may quote a job's arguments.
            why = why.diag.message_primary or " ".join(str(why).split())
        return StoreError(f"The store {self.address} cannot be used: {str(why).rstrip('.')}.")

    def _use(self, work: Callable[[PostgresConnection], T], use: str = "") -> T:
        """Call `work` with a connection. For "listen", or one's "own" lease, it skips the line."""
        try:
            if use == "listen":
                return self._listeners.lend(partial(self._connect, listen=True), work)
            if use == "own":
                return self._connections.lend(self._connect, work)
            return self._connections.lend_in_turn(self._connect, work, CONNECTIONS, TIMEOUT)
        except NoPlace:
            raise self._error(f"it has not answered for {TIMEOUT} s") from None
        except (psycopg.Error, UnicodeError) as error:
            raise self._error(error) from None

    def _connect(self, listen: bool = False) -> PostgresConnection:
        connection = PostgresConnection(self._settings)
        try:
            self._prepare(connection)
            if listen and not self._location.pooled:
                connection.listen(f"glasspool_{self._location.lock}")
                self._look_again = 0  # News may have come while nobody was listening.
        except BaseException:
            connection.close()
            raise
        return connection

    def _prepare(self, connection: PostgresConnection) -> None:
        """Find or make the tables, and learn what kind of server this is."""
        found = connection.query(_FIND_TABLES) or self._make_tables(connection)
        version, pid, flushes = connection.query(
            b"""SELECT max(version), pg_backend_pid(), current_setting('fsync') = 'on'
            AND current_setting('synchronous_commit') <> 'off' FROM glasspool_format"""
        )
        if int(version or 0) > VERSION:
            why = f"its format is version {int(version)}, which is newer than this glasspool"
            raise self._error(f"{why}. Upgrade glasspool")
        if flushes != b"t":
            self.caution = (
                f"The store {self.address} has fsync or synchronous_commit off, so a crash of its "
                "server may lose jobs."
            )
        schema, identity = (value.decode() for value in found)
        lock = int(hashlib.sha256(f"{schema}.{self._pool}".encode()).hexdigest()[:15], 16)
        # A pooler makes up the process id that it gives its clients.
        self._location = _Location(schema, identity, lock, int(pid) != connection.backend_pid)

    def _make_tables(self, connection: PostgresConnection) -> list[Any]:
        if not self._create:
            raise self._error("it has no tables of glasspool's")
        connection.query(connection.bind(_BEGIN["lock"], {"lock": int.from_bytes(b"GPst")}))
        if not connection.query(_FIND_TABLES):  # Another process may have made them meanwhile.
            try:
                connection.query(SCHEMA.encode())
            except psycopg.errors.InsufficientPrivilege as error:
                raise self._error(
                    f"it has no tables yet ({error.diag.message_primary}). As a role that may "
                    f"create them, run the SQL in {__name__}.SCHEMA"
                ) from None
        return connection.query(b"COMMIT;" + _FIND_TABLES)

    def _transact(self, work: Callable[[Transaction], T], mode: str) -> T:
        def transact(connection: PostgresConnection) -> T:
            (now,) = connection.query(connection.bind(_BEGIN[mode], {"lock": self._location.lock}))
            result = work(db := PostgresTransaction(connection, self._pool, int(now)))
            db.send("COMMIT" if db.must_last else f"{_NO_FLUSH}; COMMIT")
            return result

        return self._use(transact, mode)

    def _append(self, job: NewJob) -> None:
        state = "scheduled" if job.delay > 0 else "ready"
        values = (*job[:8], milliseconds(job.delay), state, self._pool)
        self._use(lambda connection: connection.repeat(_APPEND, values, not self._location.pooled))
        self._announce()

    def _announce(self) -> None:
        """Notify apart from the commit, since commits that notify wait for each other's flush."""
        if clock() - self._notified < NOTIFY_GAP:
            return
        self._notified = clock()
        notify = f"pg_notify('glasspool_{self._location.lock}', '{self.me}')"
        sql = f"{_NO_FLUSH}; SELECT nextval('glasspool_news'), {notify}".encode()
        with suppress(StoreError):  # The write itself stands.
            self._use(lambda connection: connection.query(sql))

    def listen(self, timeout: float) -> bool:
        return self._use(partial(self._listen_until, clock() + timeout), "listen")

    def _listen_until(self, end: float, connection: PostgresConnection) -> bool:
        while not self._hear(connection, min(end, self._look_again) - clock()):
            if clock() >= self._look_again:
                self._look_again = math.inf
                return True
            if clock() >= end:
                return False
        self._look_again, self._busy = clock() + NOTIFY_GAP, True
        return True

    def _hear(self, connection: PostgresConnection, timeout: float) -> bool:
        if not self._location.pooled:
            return any(sender != self.me for sender in connection.notices(timeout))
        time.sleep(max(min(POLL, timeout), 0))
        news = """SELECT last_value, is_called,
            (SELECT max(seq) FROM glasspool_inbox WHERE pool = :pool) FROM glasspool_news"""
        heard = self._heard
        self._heard = connection.query(connection.bind(news, {"pool": self._pool}))
        return heard != self._heard

    def _borrow(self, connection: Any) -> Callable[..., Any]:
        """Check a caller's connection, and return a function that runs a query of one value."""
        execute = _executor(connection)
        if not hasattr(self, "_location"):
            self.members()
        home = self._location

        def ask(sql: str, **values: Any) -> Any:
            try:
                sql = sql.format(home.schema.replace("%", "%%"))
                return execute(sql, pool=self._pool, **home._asdict(), **values)
            except Exception as error:  # Each library has its own errors.
                why = str(getattr(error, "orig", error)).partition("\n")[0]
                raise self._error(f"a query failed on your connection: {why}") from error

        # An error would abort the caller's transaction, so a query that cannot fail comes first.
        if not ask(_MAY_PUSH):
            raise self._error(
                "the connection that was passed is to another database, is read-only, or has a "
                "role with no rights to the store's tables"
            )
        return ask

    def get_within(self, connection: Any, id: str) -> StoredJob | None:
        """Find a job that was pushed in the open transaction of a caller's connection."""
        row = self._borrow(connection)(_GET, id=id)
        return StoredJob(*json.loads(row)) if row else None

    def _push_within(self, connection: Any, jobs: Sequence[NewJob], limit: int | None) -> list[str]:
        ask, twins, room = self._borrow(connection), {}, math.inf
        names = [[job.task, job.unique] for job in jobs if job.unique]
        if names or limit is not None:
            look = ask(_LOOK, names=json.dumps(names), counted=limit is not None)
            backlog, found = json.loads(look)
            twins = {(task, unique): id for task, unique, id in found or () if id}
            room = math.inf if limit is None else limit - backlog
        ids, rows = [], []
        for job in jobs:
            if (id := twins.get((job.task, job.unique))) is None:
                if (room := room - 1) < 0:
                    break
                if job.unique:
                    twins[job.task, job.unique] = job.id
            ids.append(id or job.id)
            rows.append([*job[:8], milliseconds(job.delay)])
        ask(_PUSH, rows=json.dumps(rows, ensure_ascii=False))
        return ids

    def close(self) -> None:
        self._connections.close()
        self._listeners.close()


_MAY_PUSH = """SELECT current_setting('transaction_read_only') = 'off' AND count(*) = 5
    AND bool_or(current_database() || oid = %(identity)s)
    AND bool_and(has_schema_privilege(relnamespace, 'USAGE') AND CASE
        WHEN relkind = 'S' THEN has_sequence_privilege(oid, 'USAGE')
        ELSE has_table_privilege(oid, 'SELECT') AND has_table_privilege(oid, 'INSERT') END)
    FROM pg_class WHERE relnamespace = to_regnamespace(%(schema)s) AND relname IN (
        'glasspool_format', 'glasspool_inbox', 'glasspool_jobs', 'glasspool_counts', 'glasspool_seq'
    )"""

# Serializable transactions that both read and wrote the inbox would abort each other.
_INBOX = "{0}.glasspool_inbox WHERE current_setting('transaction_isolation') <> 'serializable'"

# The inbox may hold many of the caller's own jobs, which no statistics know of. So `|| ''` and
# `+ 0` keep the planner from finding a twin by any index but that of the digests.
_LOOK = f"""SELECT json_build_array(
    (SELECT count(*) FROM {_INBOX} AND pool = %(pool)s AND %(counted)s)
    + (SELECT coalesce(sum(jobs), 0) FROM {{0}}.glasspool_counts
        WHERE pool = %(pool)s AND state IN ('ready', 'scheduled')),
    (SELECT json_agg(json_build_array(e -> 0, e -> 1, coalesce(
        (SELECT id FROM {{0}}.glasspool_jobs
            WHERE pool = %(pool)s AND task = e ->> 0 AND digest = e ->> 1 AND {WAITING} LIMIT 1),
        (SELECT id FROM {_INBOX} AND task = e ->> 0 AND digest = e ->> 1 AND digest <> ''
            AND pool || '' = %(pool)s ORDER BY seq + 0 LIMIT 1)
    ))) FROM jsonb_array_elements(%(names)s::jsonb) AS e)
)::text"""

_GET = f"""SELECT (SELECT json_build_array({JOB})::text FROM {{0}}.glasspool_inbox
    WHERE pool = %(pool)s AND id = %(id)s LIMIT 1)"""

_PUSH = f"""WITH pushed AS (
    INSERT INTO {{0}}.glasspool_inbox ({JOB}, pool, size)
    SELECT e ->> 0, e ->> 1, e ->> 2, (e ->> 3)::float8, e ->> 4, e ->> 5, e ->> 6, e ->> 7,
        {_NOW} + (e ->> 8)::bigint, CASE e ->> 8 WHEN '0' THEN 'ready' ELSE 'scheduled' END,
        nextval((%(schema)s || '.glasspool_seq')::regclass), '', %(pool)s, length(e ->> 7)
    FROM jsonb_array_elements(%(rows)s::jsonb) AS e
) SELECT pg_notify('glasspool_' || %(lock)s::bigint, '')::text"""


def _executor(connection: Any) -> Callable[..., Any]:
    """Return a function that runs a query on a caller's connection and gives its one value."""
    kinds = {
        f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(connection).__mro__
    }
    if kinds & {"sqlalchemy.Session", "sqlalchemy.scoped_session"}:
        return _executor(connection.connection())
    if "sqlalchemy.Connection" in kinds:
        if connection.dialect.driver in ("psycopg", "psycopg2"):
            return lambda sql, **values: connection.exec_driver_sql(sql, values).scalar()
    elif "psycopg.Connection" in kinds:  # Its own cursors may make other rows, or take $1.
        cursor = psycopg.Cursor(connection, row_factory=psycopg.rows.scalar_row)
        return lambda sql, **values: cursor.execute(sql, values).fetchone()
    elif "psycopg2.connection" in kinds or getattr(connection, "vendor", "") == "postgresql":

        def execute(sql: str, **values: Any) -> Any:
            with connection.cursor() as cursor:
                cursor.execute(sql, values)
                row = cursor.fetchone()
            return next(iter(row.values() if isinstance(row, Mapping) else row))

        return execute
    kind = type(connection)
    raise TypeError(
        "connection= takes a connection to PostgreSQL that is not async: one of psycopg 2 or 3 or "
        f"of Django, or a SQLAlchemy session or connection. This is a {kind.__module__}."
        f"{kind.__name__}."
    )
