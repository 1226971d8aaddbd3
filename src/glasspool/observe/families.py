"""Every metric: its name, its meaning and the field of `Stats` that it shows."""

import math
from collections.abc import Iterator, Mapping
from itertools import accumulate, product
from typing import Any

from prometheus_client import Metric
from prometheus_client.samples import Sample
from prometheus_client.utils import floatToGoString

from glasspool.model.histogram import BOUNDS, Histogram
from glasspool.model.naming import MAX_TASK_NAMES
from glasspool.model.sources import TaskBacklog
from glasspool.observe.findings import KINDS
from glasspool.observe.ledger import STATES, Total

# Each entry: the name after `glasspool_`, the field, the help text.
_POOL_GAUGES = (
    ("queue_depth", "queued", "Jobs waiting for a worker or a limit."),
    ("jobs_scheduled", "scheduled", "Jobs waiting out a backoff or a delay."),
    ("jobs_in_flight", "in_flight", "Jobs running now."),
    ("queue_oldest_age_seconds", "oldest_queued_age", "How long the oldest queued job has waited."),
    ("queue_stalled_seconds", "stalled_for", "Time with a job that may start and none started."),
    ("queue_capacity", "max_queue", "The pool's max_queue, or +Inf without one."),
    ("producers_blocked", "blocked_producers", "Callers waiting for room in a full queue."),
    ("workers", "workers", "Worker threads alive."),
    ("workers_max", "max_workers", "The pool's max_workers."),
    ("workers_overdue", "overdue", "Threads still running a job that has timed out."),
    ("workers_in_handlers", "in_handlers", "Workers in a callback, a handler or the log."),
    ("stuck", "stuck", "1 while overdue threads leave no way to start the queued jobs."),
    ("dead_letters_stored", "dead_letters_stored", "Dead letters held in memory."),
)
_POOL_COUNTERS = (
    ("dead_letters_evicted", "dead_letters_evicted", "Dead letters dropped to make room."),
)
_TASK_COUNTERS = (
    ("jobs_submitted", "submitted", "Jobs accepted."),
    ("jobs_succeeded", "succeeded", "Jobs that returned a value."),
    ("jobs_cancelled", "cancelled", "Jobs that their caller withdrew."),
    ("jobs_discarded", "discarded", "Jobs that a shutdown dropped unstarted."),
    ("jobs_returned", "returned", "Jobs handed back unfinished to their store or stream."),
    ("jobs_rejected", "rejected", "Jobs refused by a full or closed pool."),
    ("retries", "retries", "Failed attempts for which a retry was scheduled."),
    ("dead_letters", "dead", "Jobs that failed for good."),
    ("timeouts", "timeouts", "Expiries of attempt_timeout or total_timeout."),
)
_TASK_HISTOGRAMS = (
    ("job_wait_seconds", "wait", "Time each attempt waited for a worker or a limit."),
    ("job_run_seconds", "run", "Time each attempt ran."),
)
# The families that show one rule each: the rule's name, then an entry as above.
_RULE_GAUGES = {
    "auto": ("concurrency_limit", "value", "The concurrency that a task has found for itself."),
    "breaker": ("breakers_open", "value", "The open breakers of a task and its keys."),
}
_STORE_STATE = (("store_connected", "connected", "1 while the pool reaches its store."),)
_STORE_GAUGES = (
    ("store_ready", "ready", "Stored jobs that are due, and that no process has taken."),
    ("store_scheduled", "scheduled", "Stored jobs in a delay, a backoff or a hold."),
    ("store_taken", "taken", "Stored jobs that are queued or running in some process."),
    ("store_undeclared", "undeclared", "Stored jobs of tasks that no live process declares."),
    ("store_dead_letters_stored", "dead", "Dead letters in the store."),
    ("store_oldest_age_seconds", "oldest_ready_age", "How long the oldest ready job has waited."),
    ("store_stalled_seconds", "stalled_for", "Time with ready jobs to take and none taken."),
)
_STORED_TASK_GAUGES = (
    ("store_task_ready", "ready", "A task's stored jobs that are due and not taken."),
    ("store_task_scheduled", "scheduled", "A task's stored jobs that are due later."),
    ("store_task_taken", "taken", "A task's stored jobs that some process has taken."),
    ("store_task_dead_letters_stored", "dead", "A task's dead letters in the store."),
    ("store_task_oldest_age_seconds", "oldest_ready_age", "The wait of a task's oldest ready job."),
    ("schedule_last_run_timestamp_seconds", "last_run", "When a periodic task last got a job."),
    ("schedule_next_run_timestamp_seconds", "next_run", "When a periodic task is next due."),
)
_STREAM_STATE = (("stream_connected", "connected", "1 while a consumer reaches the server."),)
_STREAM_GAUGES = (
    ("stream_lag", "lag", "Entries that wait in Redis for a consumer of the group."),
    ("stream_set_aside", "set_aside", "Those of them whose key fails or is at its limit."),
    ("stream_stalled_seconds", "stalled_for", "Time with unread entries and none taken."),
    ("stream_pending", "pending", "Entries delivered to the group and not acknowledged."),
    ("stream_dead_letters_stored", "dead", "Entries in the dead-letter stream."),
)
_STREAM_COUNTERS = (
    ("stream_read", "read", "New entries read."),
    ("stream_claimed", "claimed", "Entries taken over, taken back or replayed."),
    ("stream_acknowledged", "acknowledged", "Entries acknowledged after their job succeeded."),
    ("stream_dead_letters", "dead_lettered", "Entries moved to the dead-letter stream."),
)

_LIMITS: list[str] = [floatToGoString(bound) for bound in (*BOUNDS, math.inf)]  # type: ignore[no-untyped-call]

_Table = tuple[tuple[str, str, str], ...]
_Series = list[tuple[dict[str, str], Any]]
_Flags = Iterator[tuple[dict[str, str], bool]]


def families(pools: list[Total]) -> Iterator[Metric]:
    """Yield the metrics of pools whose names are distinct. With no pools, each is empty."""
    by_pool: _Series = [({"pool": pool.name}, pool) for pool in pools]
    by_task: _Series = [
        ({"pool": pool.name, "task": name}, task)
        for pool in pools
        for name, task in pool.tasks.items()
    ]
    by_stream: _Series = [
        ({"pool": pool.name, "stream": stream.address, "group": stream.group}, stream)
        for pool in pools
        for stream in pool.streams
    ]
    by_store: _Series = [
        ({"pool": pool.name, "store": store.address}, store)
        for pool in pools
        for store in pool.stores
        if not store.unopened
    ]
    by_stored_task: _Series = [
        ({**labels, "task": name}, task)
        for labels, store in by_store
        if store.connected
        for name, task in _largest(store.tasks)
    ]
    yield _flags("state", "1 for the state the pool is in, 0 for the rest.", _states(pools))
    yield _flags("task_paused", "1 while a task is paused by itself.", _paused_tasks(pools))
    yield _flags("finding", "1 while the pool has a finding of this kind.", _findings(pools))
    yield from _plain("gauge", _POOL_GAUGES, by_pool, none=math.inf)
    yield from _plain("counter", _POOL_COUNTERS, by_pool)
    yield from _plain("counter", _TASK_COUNTERS, by_task)
    yield from (_histogram(*entry, by_task) for entry in _TASK_HISTOGRAMS)
    for rule, entry in _RULE_GAUGES.items():
        yield from _plain("gauge", (entry,), _by_rule(pools, rule))
    yield from _plain("gauge", _STORE_STATE, by_store)
    # What a process last saw before it lost its store or its server is not the backlog now.
    yield from _plain("gauge", _STORE_GAUGES, [each for each in by_store if each[1].connected])
    yield from _plain("gauge", _STORED_TASK_GAUGES, by_stored_task)
    yield from _plain("gauge", _STREAM_STATE, [each for each in by_stream if not each[1].closed])
    yield from _plain("gauge", _STREAM_GAUGES, [each for each in by_stream if each[1].connected])
    yield from _plain("counter", _STREAM_COUNTERS, by_stream)


def _flags(name: str, text: str, series: _Flags) -> Metric:
    family = Metric(f"glasspool_{name}", text, "gauge")
    family.samples = [Sample(family.name, labels, float(on)) for labels, on in series]
    return family


def _states(pools: list[Total]) -> _Flags:
    for pool, state in product(pools, STATES):
        yield {"pool": pool.name, "state": state}, state == pool.state


def _findings(pools: list[Total]) -> _Flags:
    for pool, kind in product(pools, KINDS):
        if pool.state != "stopped":
            yield {"pool": pool.name, "kind": kind}, kind in pool.findings


def _paused_tasks(pools: list[Total]) -> _Flags:
    for pool in pools:
        stored = {name: task for store in pool.stores for name, task in _largest(store.tasks)}
        paused = {name for name, task in stored.items() if task.paused}
        paused |= {
            one.task for one in pool.limits if one.task and one.rule == "paused" and one.value
        }
        for name in {**pool.tasks, **stored}:
            yield {"pool": pool.name, "task": name}, name in paused


def _largest(tasks: Mapping[str, TaskBacklog]) -> list[tuple[str, TaskBacklog]]:
    """Bound a store's series. Periodic and paused tasks come first, and then the longest lines."""

    def rank(name: str) -> tuple[bool, int, str]:
        task = tasks[name]
        return task.schedule is None and not task.paused, -task.ready - task.scheduled, name

    return [(name, tasks[name]) for name in sorted(tasks, key=rank)[:MAX_TASK_NAMES]]


def _by_rule(pools: list[Total], rule: str) -> _Series:
    return [
        ({"pool": pool.name, "task": limit.task or ""}, limit)
        for pool in pools
        for limit in pool.limits
        if limit.rule == rule
    ]


def _plain(
    kind: str, table: _Table, series: _Series, none: float | None = None
) -> Iterator[Metric]:
    """Yield a family for each entry. A field that is None shows as `none`, or is left out."""
    for name, field, text in table:
        family = Metric(f"glasspool_{name}", text, kind)
        sample = f"{family.name}_total" if kind == "counter" else family.name
        for labels, record in series:
            value = getattr(record, field)
            if (value := none if value is None else value) is not None:
                family.samples.append(Sample(sample, labels.copy(), float(value)))
        yield family


def _histogram(name: str, field: str, text: str, of: _Series) -> Metric:
    name = f"glasspool_{name}"
    family = Metric(name, text, "histogram")
    bucket, samples = f"{name}_bucket", family.samples
    for labels, record in of:
        histogram: Histogram = getattr(record, field)
        samples += [
            Sample(bucket, {**labels, "le": limit}, count)
            for limit, count in zip(_LIMITS, accumulate(histogram.counts), strict=True)
        ]
        samples.append(Sample(f"{name}_count", labels.copy(), samples[-1].value))
        samples.append(Sample(f"{name}_sum", labels.copy(), histogram.sum))
    return family
