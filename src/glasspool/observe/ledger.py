"""Adds up readings of pools by name, so that no counter ever falls or counts a job twice.

Each source of readings has an `Account`, which remembers the highest value of each counter that
it has reported. Only growth past that mark is credited, so a reading that is repeated or arrives
late changes nothing, and a source that goes away takes only its gauges with it.

Nothing here is thread-safe: the owner of a `Ledger` guards it with a lock.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import add, attrgetter, sub
from typing import Any, Self, get_args

from glasspool.model.histogram import BOUNDS, Histogram
from glasspool.model.naming import MAX_TASK_NAMES, OTHER
from glasspool.model.outcomes import State
from glasspool.model.sources import SourceStats, TaskBacklog
from glasspool.model.stats import LimitStats, Stats, TaskStats

#: How many names of ended pools keep their own counters. The rest count as `other`.
MAX_ENDED_NAMES = 100

#: From the most alive to the least. Pools of one name show the first state that any of them has.
STATES: tuple[State, ...] = get_args(State)

_COUNTERS_OF_TASK = (
    *("submitted", "succeeded", "dead", "cancelled", "discarded"),
    *("retries", "rejected", "timeouts"),
)
_COUNTERS_OF_POOL = (*_COUNTERS_OF_TASK, "dead_letters_evicted", "returned")
_COUNTERS_OF_STREAM = ("read", "claimed", "acknowledged", "dead_lettered")
_GAUGES_OF_TASK = ("queued", "scheduled", "in_flight")
_GAUGES_OF_POOL = (
    *_GAUGES_OF_TASK,
    *("workers", "overdue", "in_handlers", "blocked_producers", "dead_letters_stored"),
)
_GAUGES_OF_BACKLOG = ("ready", "scheduled", "taken", "dead", "oldest_ready_age")
_GAUGES_OF_SOURCE = (*_GAUGES_OF_BACKLOG, "set_aside", "undeclared", "stalled_for", "ready_known")
_of_task = attrgetter(*_COUNTERS_OF_TASK)
_of_pool = attrgetter(*_COUNTERS_OF_POOL)
_of_stream = attrgetter(*_COUNTERS_OF_STREAM)

# A row holds the counters of the pool (None), of a task (its name) or of a (stream, group).
# The exporter saves rows, so a new counter goes at the end, where a saved row is padded with zeros.
_Key = str | tuple[str, str] | None
_Row = Sequence[Any]
_WAIT = len(_COUNTERS_OF_TASK)
_RUN = _WAIT + len(BOUNDS) + 2
_RETURNED = _RUN + len(BOUNDS) + 2


@dataclass(frozen=True, slots=True, kw_only=True)
class Total(Stats):
    """The pools of one name, added up. Its `limits` are for whole tasks, and name no key."""

    findings: tuple[str, ...] = ()  # the kinds that any of them has


class Account:
    """One source of readings under one name: a pool, or a process's pools of that name."""

    __slots__ = ("findings", "marks", "name")

    def __init__(self, name: str) -> None:
        self.name = name
        self.marks: dict[_Key, _Row] = {}
        self.findings: Sequence[str] = ()  # their kinds, as of the latest reading

    def absorb(self, other: "Account") -> None:
        """Expect the counts of `other`, which are already credited, to be reported here too."""
        for key, row in other.marks.items():
            _add(self.marks, key, row)

    def dump(self) -> list[Any]:
        return [self.name, list(self.marks.items())]

    @classmethod
    def load(cls, saved: list[Any]) -> Self:
        account = cls(saved[0])
        for key, row in saved[1]:
            if isinstance(key, list):
                account.marks[tuple(key)] = tuple(row)
            else:
                width = len(_COUNTERS_OF_POOL) if key is None else _RETURNED + 1
                account.marks[key] = (*row, *[0] * (width - len(row)))
        return account


class Ledger:
    def __init__(self) -> None:
        self._books: dict[str, _Book] = {}
        self._kept: set[str] = set()

    def record(self, account: Account, stats: Stats, findings: Sequence[str] = ()) -> None:
        """Credit what has grown, and show these gauges until the next reading or `close`."""
        book = self._book(account.name)
        marks = account.marks
        for key, row in _rows(stats, book.readings.get(account)):
            mark = marks.get(key)
            if mark is None:
                marks[key] = row
                book.credit(key, row)
            elif row != mark:
                marks[key] = high = tuple(map(max, mark, row))
                book.credit(key, tuple(map(sub, high, mark)))
        book.readings[account], account.findings = stats, findings

    def close(self, account: Account) -> None:
        """Stop showing the account's gauges. Its counts stay."""
        book = self._books.get(account.name)
        if book is None:
            return
        book.readings.pop(account, None)
        if not book.readings and not self.keep(account.name):
            del self._books[account.name]
            for key, row in book.rows.items():
                self._book(OTHER).credit(key, row)

    def keep(self, name: str) -> bool:
        """Have `name` outlast its pools if there is room for it, and return whether it will."""
        if name != OTHER and len(self._kept) < MAX_ENDED_NAMES:
            self._kept.add(name)
        return name == OTHER or name in self._kept

    def totals(self) -> list[Total]:
        """Return a total for each pool name, in order of name."""
        return [self._books[name].total(name) for name in sorted(self._books)]

    def dump(self) -> list[Any]:
        """Return the counters, ready for JSON."""
        return [[name, list(book.rows.items())] for name, book in self._books.items()]

    @classmethod
    def load(cls, saved: list[Any]) -> Self:
        ledger = cls()
        for account in map(Account.load, saved):
            ledger.keep(account.name)
            for key, row in account.marks.items():
                ledger._book(account.name).credit(key, row)
        return ledger

    def _book(self, name: str) -> "_Book":
        return self._books.get(name) or self._books.setdefault(name, _Book())


class _Book:
    """One name's counters, and the latest reading of each of its open accounts."""

    __slots__ = ("named", "readings", "rows")

    def __init__(self) -> None:
        self.rows: dict[_Key, _Row] = {}
        self.readings: dict[Account, Stats] = {}
        self.named = {str: 0, tuple: 0}  # how many tasks, and streams, have a row of their own

    def credit(self, key: _Key, growth: _Row) -> None:
        if key not in self.rows and key is not None and key != OTHER:
            kind = str if isinstance(key, str) else tuple
            if self.named[kind] < MAX_TASK_NAMES:
                self.named[kind] += 1
            else:
                key = OTHER if kind is str else (OTHER, OTHER)
        _add(self.rows, key, growth)

    def total(self, name: str) -> Total:
        readings = self.readings.values()
        live = [stats for stats in readings if stats.state != "stopped"]
        caps = [stats.max_queue for stats in live]
        fields: dict[str, Any] = _sums(readings, _GAUGES_OF_POOL)
        fields.update(zip(_COUNTERS_OF_POOL, self.rows.get(None, ()), strict=False))
        return Total(
            name=name,
            state=min((stats.state for stats in live), key=STATES.index, default="stopped"),
            max_workers=sum(stats.max_workers for stats in live),
            max_queue=None if None in caps else sum(filter(None, caps)),
            oldest_queued_age=max((stats.oldest_queued_age for stats in live), default=0.0),
            stalled_for=max((stats.stalled_for for stats in live), default=0.0),
            stuck=any(stats.stuck for stats in live),
            tasks=self._tasks(),
            limits=self._limits(live),
            findings=tuple(sorted({kind for each in self.readings for kind in each.findings})),
            sources=tuple(self._sources(live)),
            **fields,
        )

    def _tasks(self) -> dict[str, TaskStats]:
        busy: dict[str, list[TaskStats]] = {}
        for stats in self.readings.values():
            for name, task in stats.tasks.items():
                if task.queued or task.scheduled or task.in_flight:
                    busy.setdefault(name if name in self.rows else OTHER, []).append(task)
        return {
            name: TaskStats(
                **dict(zip(_COUNTERS_OF_TASK, row, strict=False)),
                **(_sums(busy[name], _GAUGES_OF_TASK) if name in busy else {}),
                wait=Histogram(tuple(row[_WAIT + 1 : _RUN]), row[_WAIT]),
                run=Histogram(tuple(row[_RUN + 1 : _RETURNED]), row[_RUN]),
                returned=row[_RETURNED],
            )
            for name, row in self.rows.items()
            if isinstance(name, str)
        }

    def _sources(self, live: list[Stats]) -> Iterator[SourceStats]:
        """Yield each store that a live pool has, and each stream that any pool has ever read."""
        stores = [store for stats in live for store in stats.stores]
        for address in dict.fromkeys(store.address for store in stores):
            yield _shared_source([store for store in stores if store.address == address])
        streams = [stream for stats in live for stream in stats.streams]
        for key, row in self.rows.items():
            if isinstance(key, tuple):
                views = [stream for stream in streams if (stream.address, stream.group) == key]
                closed = SourceStats(key[0], "stream", key[1], connected=False, consuming=False)
                counters = dict(zip(_COUNTERS_OF_STREAM, row, strict=True))
                yield replace(_shared_source(views or [closed]), consumer="", **counters)

    def _limits(self, live: list[Stats]) -> tuple[LimitStats, ...]:
        """Count the open breakers. Of any other rule, add up each pool's highest key."""
        values: dict[tuple[str | None, str], float] = {}
        for stats in live:
            by_rule: dict[tuple[str | None, str], list[float]] = {}
            for limit in stats.limits:
                task = limit.task if limit.task in self.rows else OTHER
                by_rule.setdefault((task, limit.rule), []).append(limit.value)
            for (task, rule), each in by_rule.items():
                value = sum(each) if rule == "breaker" else max(each)
                values[task, rule] = values.get((task, rule), 0) + value
        return tuple(
            LimitStats(task=task, key=None, rule=rule, value=value, detail="")
            for (task, rule), value in values.items()
        )


def _rows(stats: Stats, before: Stats | None) -> Iterator[tuple[_Key, _Row]]:
    """Yield the counters in `stats`, less the tasks that are known not to have changed."""
    yield None, _of_pool(stats)
    for name, task in stats.tasks.items():
        if before is None or before.tasks.get(name) is not task:
            wait, run = task.wait, task.run
            times = (wait.sum, *wait.counts, run.sum, *run.counts)
            yield name, (*_of_task(task), *times, task.returned)
    groups: dict[_Key, _Row] = {}
    for stream in stats.streams:
        _add(groups, (stream.address, stream.group), _of_stream(stream))
    yield from groups.items()


def _add(rows: dict[_Key, _Row], key: _Key, row: _Row) -> None:
    rows[key] = tuple(map(add, rows[key], row)) if key in rows else row


def _sums(records: Collection[object], names: tuple[str, ...]) -> dict[str, int]:
    return {name: sum(getattr(record, name) for record in records) for name in names}


def _highest(records: Collection[object], names: tuple[str, ...]) -> dict[str, Any]:
    """Take the highest value of each field, which is None only if it is None in every record."""
    columns = {name: [getattr(record, name) for record in records] for name in names}
    return {
        name: max((value for value in values if value is not None), default=None)
        for name, values in columns.items()
    }


def _shared_source(views: list[SourceStats]) -> SourceStats:
    """Merge several views of one source. Each has its whole backlog, so they are not added."""
    heard = [view for view in views if not view.unopened]
    current = [view for view in heard if view.connected] or heard or views
    by_task: dict[str, list[TaskBacklog]] = {}
    for view in current:
        for name, task in view.tasks.items():
            by_task.setdefault(name, []).append(task)
    fields = (*_GAUGES_OF_BACKLOG, "paused", "schedule", "last_run", "next_run")
    return replace(
        current[0],
        consuming=any(view.consuming for view in views),
        tasks={name: TaskBacklog(**_highest(same, fields)) for name, same in by_task.items()},
        **_highest(current, _GAUGES_OF_SOURCE),
    )
