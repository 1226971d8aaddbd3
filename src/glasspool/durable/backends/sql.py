"""The back end that SQLite and PostgreSQL share. See `Backend` for what each method promises."""

import math
import os
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

from glasspool.durable.backends.protocol import (
    Change,
    NewJob,
    Offer,
    Owner,
    Position,
    State,
    StoredJob,
    Survey,
    Taken,
    TaskCount,
    Turn,
)
from glasspool.durable.backends.tables import (
    CLOSED,
    OPEN,
    SMALL,
    STEP,
    STEP_BYTES,
    TIMED,
    Tables,
    Transaction,
)
from glasspool.threads.clock import clock

T = TypeVar("T")

#: A producer files the inbox once it has added this many jobs or bytes, in case nobody else does.
INBOX_JOBS = 500
INBOX_BYTES = 1 << 20

#: A job with a longer payload than this skips the inbox, so that it is written only once.
LARGE = 1 << 14

_JOB_TABLES = ("glasspool_jobs", "glasspool_inbox")

# These subqueries give the next due time, next opening and first job of the task `t`.
_DUE = f"""(SELECT at FROM glasspool_jobs WHERE {TIMED} AND state = 'scheduled' AND task = t
    ORDER BY at LIMIT 1)"""
_OPENS = f"(SELECT opens FROM glasspool_lines WHERE {CLOSED} AND task = t ORDER BY opens LIMIT 1)"
_HEAD = "(SELECT head FROM glasspool_lines WHERE {} AND task = t ORDER BY rank, head LIMIT 1)"

_UNFILED = "(SELECT seq FROM glasspool_inbox WHERE pool = :pool ORDER BY seq LIMIT 1)"
_WATCHED = "(SELECT value FROM glasspool_values WHERE pool = :pool AND key = :watch)"

# The tasks that have waiting jobs. The nameless one is there so that a query always gives a row.
_WAITING_TASKS = """(SELECT task AS t FROM glasspool_counts WHERE pool = :pool
    AND state IN ('ready', 'scheduled') AND jobs > 0 UNION SELECT '') AS tasks"""


class SqlBackend(ABC):
    """Implements `Backend` in SQL. A subclass connects, appends to the inbox and listens."""

    address: str  # A subclass sets this and `lease`.
    lease: float
    caution: str | None = None

    def __init__(self, pool: str, create: bool) -> None:
        self.me = os.urandom(8).hex()
        self.merged = Counter[str]()
        self._pool, self._create = pool, create
        self._unfiled = (INBOX_JOBS, 0)  # A script that pushes once must also file the inbox.
        self._busy = False  # The next turn is likely to find jobs.
        self._turn_in_doubt = False  # A turn failed, and may yet commit under the lock.
        self._texts = ("", "")
        self._renewed = -math.inf

    @abstractmethod
    def _transact(
        self, work: Callable[[Transaction], T], mode: Literal["read", "own", "lock"]
    ) -> T:
        """Call `work` on a snapshot, to write this owner's row, or with the pool's lock."""

    @abstractmethod
    def _append(self, job: NewJob) -> None:
        """Add a job to the inbox."""

    @abstractmethod
    def _push_within(self, connection: Any, jobs: Sequence[NewJob], limit: int | None) -> list[str]:
        """Add jobs to the inbox in a caller's transaction."""

    @abstractmethod
    def listen(self, timeout: float) -> bool: ...

    @abstractmethod
    def close(self) -> None: ...

    def _status(self, owner: str, expired: bool) -> Literal["live", "silent", "dead"]:
        return "silent" if expired else "live"

    def _mark_news(self, db: Transaction) -> None:  # noqa: B027
        """Leave a mark for other processes' `listen`, in a database where that polls."""

    def _announce(self) -> None:  # noqa: B027
        """Wake the other processes after a commit, in a database that can notify."""

    def _check_space(self, size: int) -> None:  # noqa: B027
        """Raise if jobs of this many bytes must not be pushed, though they could be written."""

    def _read_merged(self, work: Callable[[Tables], T]) -> T:
        """Read, but first file any unique jobs that callers' transactions left in the inbox."""
        unique = "(SELECT 1 FROM glasspool_inbox WHERE pool = :pool AND digest <> '' LIMIT 1) AS u"

        def read(tables: Tables) -> list[T]:
            return [] if self._create and tables.db.rows("1", unique) else [work(tables)]

        return (self._read(read) or [self._write(work)])[0]

    def _read(self, work: Callable[[Tables], T]) -> T:
        return self._transact(lambda db: work(Tables(db)), "read")

    def _write(self, work: Callable[[Tables], T], file: bool = True) -> T:
        """Call `work` under the pool's lock. With `file`, move the inbox among the jobs first."""

        def write(db: Transaction) -> tuple[Tables, T]:
            tables = Tables(db)
            if file:
                tables.file()
            result = work(tables)
            if tables.news:
                self._mark_news(db)
            return tables, result

        tables, result = self._transact(write, "lock")
        if tables.filed:
            self._unfiled = 0, 0
        self.merged.update(tables.merged)
        if tables.news:
            self._announce()
        return result

    def push(
        self, jobs: Sequence[NewJob], limit: int | None = None, connection: Any = None
    ) -> list[str]:
        if connection is not None:
            return self._push_within(connection, jobs, limit)
        size = sum([len(job.payload) for job in jobs])
        self._check_space(size)
        count, total = self._unfiled
        simple = len(jobs) == 1 and limit is None and size < LARGE and not jobs[0].unique
        if simple and count < INBOX_JOBS and total < INBOX_BYTES:
            self._unfiled = count + 1, total + size
            self._append(jobs[0])
            return [jobs[0].id]
        return self._write(lambda tables: tables.push(jobs, limit))

    def turn(self, turn: Turn) -> Taken:
        writes = turn.done or turn.changes or turn.lines or self._busy or self._turn_in_doubt
        if not writes and not self._lease_is_old():
            idle = self._read(lambda tables: self._idle(tables.db, turn))
            if idle is not None:
                return idle
        self._turn_in_doubt = True
        offers: list[Offer] = []
        taken = self._write(lambda tables: self._turn(tables, turn, offers), file=False)
        self._turn_in_doubt, self._busy = False, bool(taken.jobs)
        return taken

    def _lease_is_old(self) -> bool:
        return self._renewed > -math.inf and clock() - self._renewed > self.lease / 10

    def _read_wanted(self, db: Transaction, turn: Turn) -> list[Any]:
        """For each wanted task that has waiting jobs, read when one is next due, when a held line
        next opens, the best job that may start, the first job in the inbox and the watched value.
        """
        columns = f"t, {_DUE}, {_OPENS}, {_HEAD.format(OPEN)}, {_UNFILED}, {_WATCHED}"
        wanted = {"", *[want.task for want in turn.wants]}
        return [
            row for row in db.rows(columns, _WAITING_TASKS, watch=turn.watch) if row[0] in wanted
        ]

    def _idle(self, db: Transaction, turn: Turn) -> Taken | None:
        """Answer a turn that has nothing to do, without taking the pool's lock."""
        tasks = self._read_wanted(db, turn)
        due_in = _due_in(tasks, db.now)
        work = any(unfiled or (head and turn.limit) for *_, head, unfiled, _ in tasks)
        return None if work or due_in <= 0 else Taken([], due_in, False, tasks[0][-1])

    def _turn(self, tables: Tables, turn: Turn, offers: list[Offer]) -> Taken:
        """Take a turn. If a full disk undid it after it had made `offers`, it decides nothing."""
        db = tables.db
        undone = tables.file() or bool(offers)
        if turn.done:
            sql = f"DELETE FROM glasspool_jobs WHERE {db.among('seq')} AND owner = :me"
            db.run(sql, batch=[job.seq for job in turn.done], me=self.me)
        tables.change(turn.changes)
        tasks, stale, open_tasks = self._read_wanted(db, turn), False, []
        if due_tasks := {task for task, due, *_ in tasks if due is not None and due <= db.now}:
            tables.promote(due_tasks)
        for task, _, opens, head, *_ in tasks:
            is_due = task in due_tasks
            if is_opening := opens is not None and opens <= db.now:
                tables.open_due_lines(task)
            if turn.limit and (head or is_due or is_opening):
                open_tasks.append(task)
            stale = stale or is_due or is_opening

        jobs, gates = tables.best(turn, open_tasks)
        limited = {want.task for want in turn.wants if want.limited}
        offered = [job for job in jobs if job.task in limited] if limited else []
        chosen, decided = set(), False
        if turn.decide is not None and (offered or turn.lines) and not offers:
            shown = {(job.task, job.key) for job in offered}.union(turn.lines)
            gates = {line: gates[line] for line in shown if line in gates}
            owners = {id for (id,) in db.rows("id", "glasspool_owners WHERE pool = :pool")}
            offers.append(Offer(db.now, offered, gates, owners | {self.me}))
            decision = turn.decide(offers[0])
            tables.set_gates(decision.gates.items())
            tables.news |= decision.notify
            chosen, decided = {job.id for job in decision.take}, True
            stale = stale or any(gate.opens > db.now for gate in decision.gates.values())
        if offered:
            jobs = [job for job in jobs if job.task not in limited or job.id in chosen]
        jobs = tables.take(jobs, self.me)
        if stale or (decided and any(opens for _, _, opens, *_ in tasks)):
            tasks = self._read_wanted(db, turn)
        # If a server crash loses a deletion, the job only runs again. If it loses a take, two
        # processes could run the job at once, so that commit must reach the disk.
        db.must_last = bool(jobs or turn.changes or due_tasks or decided)
        if jobs or decided or self._lease_is_old():
            self._write_lease(db)
        return Taken(jobs, 0 if undone else max(_due_in(tasks, db.now), 0), decided, tasks[0][-1])

    def _write_lease(self, db: Transaction, texts: bool = False) -> None:
        """Write this owner's row, with a lease a tenth longer so that idle turns need not."""
        columns = ("expires", "declares", "about") if texts else ("expires",)
        db.run(
            f"""INSERT INTO glasspool_owners VALUES (:pool, :me, :expires, :declares, :about)
            ON CONFLICT (pool, id) DO UPDATE
            SET {", ".join(f"{name} = excluded.{name}" for name in columns)}""",
            me=self.me,
            expires=db.now + int(self.lease * 1100) if self.lease < math.inf else 0,
            declares=self._texts[0],
            about=self._texts[1],
        )
        self._renewed = clock()

    def edit(self, changes: Sequence[Change]) -> int:
        ids = [change.job.id for change in changes]

        def edit(tables: Tables) -> int | None:
            source = f"glasspool_inbox WHERE pool = :pool AND {tables.db.among('id')}"
            if tables.file() and tables.db.rows("seq", source, batch=ids):
                return None  # A caller's transaction has left more jobs than one step files.
            return tables.change(changes)

        while (applied := self._write(edit, file=False)) is None:
            pass
        return applied

    def reopen(self, task: str, keys: Sequence[str] | None = None) -> None:
        def reopen(tables: Tables) -> None:
            if keys is not None:
                tables.open_lines((task, key) for key in keys)
            else:  # The closed lines that have jobs, and those that have none, each have an index.
                for closed in CLOSED, CLOSED.replace("NOT NULL", "NULL"):
                    sql = f"UPDATE glasspool_lines SET opens = 0 WHERE {closed} AND task = :task"
                    tables.db.run(sql, task=task)
            tables.news = True

        self._write(reopen)

    def renew(self, declares: str, about: str) -> None:
        self._texts = declares, about

        def renew(db: Transaction) -> None:
            self._write_lease(db, texts=True)
            db.must_last = False

        self._transact(renew, "own")

    def forget(self, owner: str) -> None:
        self._write(lambda tables: self._forget(tables.db, owner), file=False)

    def _forget(self, db: Transaction, owner: str) -> bool:
        has = f"glasspool_jobs WHERE {TIMED} AND state = 'taken' AND owner = :owner LIMIT 1"
        if db.rows("seq", f"(SELECT seq FROM {has}) AS has", owner=owner):
            return False
        row = "glasspool_owners WHERE pool = :pool AND id = :owner"
        if owner == self.me:
            self._renewed = -math.inf
        elif self._owners(db, "declares").get(owner, ("dead",))[0] == "live":
            return False
        else:
            row += " AND expires <= :now"  # It renews its lease without the pool's lock.
        db.run(f"DELETE FROM {row}", owner=owner)
        return True

    def _owners(self, db: Transaction, text: str) -> dict[str, Any]:
        """Read each owner's status and one of its texts."""
        rows = db.rows(f"id, expires, {text}", "glasspool_owners WHERE pool = :pool")
        return {id: (self._status(id, expires <= db.now), said) for id, expires, said in rows}

    def tidy(self) -> None:
        empty = """FROM glasspool_lines WHERE pool = :pool AND head IS NULL AND expires <= :now
            ORDER BY expires"""
        expired = f"""(SELECT task AS t FROM glasspool_counts
            WHERE pool = :pool AND state = 'succeeded' AND jobs > 0) AS tasks
            WHERE {_DUE.replace("scheduled", "succeeded")} <= :now"""

        def untidy(tables: Tables) -> bool:
            columns = f"{_UNFILED}, (SELECT 1 {empty} LIMIT 1), (SELECT 1 FROM {expired} LIMIT 1)"
            return any(tables.db.rows(columns, "(SELECT 1) AS one")[0])

        def tidy(tables: Tables) -> bool:
            """Take one step, and return whether it left work. New pushes can wait for a turn."""
            more = tables.file()
            for (task,) in tables.db.rows("t", expired):
                tables.delete(jobs := tables.overdue(task, "succeeded"))
                more |= len(jobs) == STEP
            lines = tables.db.rows("task, key", f"(SELECT * {empty} LIMIT {STEP}) AS expired")
            for these, values in tables.by_task(lines):
                tables.db.run(f"DELETE FROM glasspool_lines WHERE {these}", **values)
            return more or len(lines) == STEP

        end, more = clock() + 0.1, self._read(untidy)
        while more and clock() < end:
            more = self._write(tidy, file=False)

    def put(
        self,
        values: Mapping[str, str | None],
        expect: Mapping[str, str | None] | None = None,
        jobs: Sequence[NewJob] = (),
    ) -> bool:
        def put(tables: Tables) -> bool:
            db = tables.db
            these = f"glasspool_values WHERE pool = :pool AND {db.among('key')}"
            if expect:
                held = dict(db.rows("key, value", these, batch=list(expect)))
                if any(held.get(key) != value for key, value in expect.items()):
                    return False
            db.run(f"DELETE FROM {these}", batch=list(values))
            db.run(
                f"INSERT INTO glasspool_values SELECT :pool, k, s FROM {db.batch('k, s')}",
                batch=[item for item in values.items() if item[1] is not None],
            )
            tables.push(jobs)
            tables.news = True
            return True

        if jobs:
            self._check_space(sum(len(job.payload) for job in jobs))
        return self._write(put)

    def survey(self) -> Survey:
        def survey(tables: Tables) -> Survey:
            db = tables.db
            owners = {id: Owner(*owner) for id, owner in self._owners(db, "declares").items()}
            values = dict(db.rows("key, value", "glasspool_values WHERE pool = :pool"))
            return Survey(db.now, _count(db), owners, values)

        return self._read_merged(survey)

    def members(self) -> dict[str, str]:
        owners = self._read(lambda tables: self._owners(tables.db, "about"))
        return {id: about for id, (status, about) in owners.items() if status == "live"}

    def get(self, ids: Sequence[str]) -> list[StoredJob]:
        def get(tables: Tables) -> list[StoredJob]:
            where = f"""{tables.db.among("id")} AND pool = :pool
                AND (state <> 'succeeded' OR at > :now)"""
            found = [
                tables.select(f"{table} WHERE {where}", batch=list(ids)) for table in _JOB_TABLES
            ]
            return found[0] + found[1]

        return self._read(get)

    def find(
        self, task: str, state: State, label: str | None, after: Position | None, limit: int
    ) -> list[tuple[Position, StoredJob]]:
        sign = -1 if state == "dead" else 1

        def position(job: StoredJob) -> Position:
            if state == "ready":
                return [job.task, job.key, job.rank, job.seq]
            return [sign * job.at, sign * job.seq]

        values = {"task": task, "label": label, "n": limit, "small": STEP_BYTES // max(limit, 1)}
        where, order = f"{TIMED} AND state = :state", "at, seq"
        if state == "ready":
            where, order = "pool = :pool AND state = 'ready'", "key, rank, seq"
            if after is not None and after[0] > task:
                return []
            if after is not None and after[0] == task:
                where += " AND (key, rank, seq) > (:key, :rank, :seq)"
                values.update(key=after[1], rank=after[2], seq=after[3])
        elif after is not None:
            where += f" AND (at, seq) {'<' if state == 'dead' else '>'} (:at, :seq)"
            values.update(at=sign * after[0], seq=sign * after[1])
        if state == "dead":
            order = "at DESC, seq DESC"
        if state == "succeeded":
            where += " AND at > :now"
        if label:
            where += " AND replace(label, :label, '') <> label"

        def find(tables: Tables) -> list[StoredJob]:
            rows = []
            for table in _JOB_TABLES if state in ("ready", "scheduled") else _JOB_TABLES[:1]:
                source = f"{table} WHERE {where} AND task = :task ORDER BY {order} LIMIT :n"
                rows += tables.select_first(source, SMALL, state=state, **values)
            return tables.fill(sorted(rows, key=position)[:limit], STEP_BYTES, *_JOB_TABLES)

        jobs = self._write(find) if self._turn_in_doubt else self._read_merged(find)
        return [(position(job), job) for job in jobs]

    def pools(self) -> list[str]:
        tables = ("counts", "inbox", "owners", "values")
        names = " UNION ".join(f"SELECT pool FROM glasspool_{table}" for table in tables)
        rows = self._read(lambda tables: tables.db.rows("pool", f"({names}) AS names"))
        return sorted(name for (name,) in rows)


def _due_in(tasks: list[Any], now: int) -> float:
    times = [time for _, due, opens, *_ in tasks for time in (due, opens) if time is not None]
    return (min(times, default=math.inf) - now) / 1000


def _count(db: Transaction) -> dict[str, TaskCount]:
    counts = defaultdict[str, Counter[str]](Counter)
    source = f"""(SELECT task, state, jobs FROM glasspool_counts WHERE pool = :pool AND jobs > 0
        UNION ALL SELECT task, state, count(*) FROM glasspool_jobs
            WHERE {TIMED} AND state = 'taken' GROUP BY state, task
        UNION ALL SELECT task, state, count(*) FROM glasspool_inbox
            WHERE pool = :pool GROUP BY state, task) AS counts"""
    for task, state, jobs in db.rows("task, state, jobs", source):
        counts[task][state] += jobs

    # The inbox's best and first jobs compete with those that have been filed.
    unfiled = "FROM glasspool_inbox AS i WHERE pool = :pool AND task = t AND state ="
    gate = "(SELECT opens FROM glasspool_lines WHERE pool = :pool AND task = t AND key = i.key)"
    columns = f"""t, {_DUE}, (SELECT min(at) {unfiled} 'scheduled'),
        {_OPENS}, (SELECT min(coalesce({gate}, 0)) {unfiled} 'ready'),
        {_HEAD.format(OPEN)}, {_HEAD.format(CLOSED)},
        (SELECT seq {unfiled} 'ready' ORDER BY rank, seq LIMIT 1)"""
    tasks = db.rows(columns, db.batch("t"), batch=[[task] for task in counts])
    heads = [seq for row in tasks for seq in row[5:] if seq is not None]
    firsts = [
        row
        for table in _JOB_TABLES
        for row in db.rows("rank, seq, task, at", f"{table} WHERE {db.among('seq')}", batch=heads)
    ]
    since = {task: at for _, _, task, at in sorted(firsts, reverse=True)}
    return {
        task: TaskCount(
            **counts[task],
            ready_since=since.get(task),
            due=_least(due, unfiled_due),
            opens=0 if head else _least(opens, unfiled_opens),
        )
        for task, due, unfiled_due, opens, unfiled_opens, head, _, _ in tasks
    }


def _least(*times: int | None) -> int | None:
    return min((time for time in times if time is not None), default=None)
