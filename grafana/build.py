"""Writes dashboards/glasspool.json. Run `python -m grafana.build` from the repository's root."""

import json
from itertools import count
from pathlib import Path

from grafana_foundation_sdk.builders.dashboard import (
    Dashboard,
    DatasourceVariable,
    QueryVariable,
    Row,
)
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as model

from glasspool.observe.ledger import STATES
from grafana.panels import DATASOURCE, graph, light, sheet, spread, tally

OUTPUT = Path(__file__).parent / "dashboards" / "glasspool.json"

POOLS = 'job=~"$job", instance=~"$instance", pool=~"$pool"'
TASKS = f'{POOLS}, task=~"$task"'
BY_TASK = "{{pool}} / {{task}}"
BY_STORE = "{{pool}} / {{store}}"
BY_GROUP = "{{stream}} / {{group}}"


def now(name):
    return f"glasspool_{name}{{{POOLS}}}"


def rate(name, by="", of=TASKS):
    grouping = f" by ({by}) " if by else ""
    return f"sum{grouping}(rate(glasspool_{name}{{{of}}}[$__rate_interval]))"


def quantile(q, name, by="le"):
    return f"histogram_quantile({q}, {rate(f'job_{name}_seconds_bucket', by)})"


def quantiles(name):
    return {f"p{q}": quantile(q / 100, name) for q in (50, 95, 99)}


def per_pool(expr, how="sum"):
    return {"{{pool}}": f"{how} by (pool) ({expr})"}


def per_group(name):
    """Every consumer reports its whole group's figure, so these must not be summed."""
    return {BY_GROUP: f"max by (stream, group) ({now(f'stream_{name}')})"}


def stored(name):
    """Every process on a store reports its whole backlog, so these must not be summed."""
    return f"max by (pool, store) ({now(f'store_{name}')})"


def stored_by_task(name):
    return f"sum by (pool, task) (max by (pool, store, task) (glasspool_{name}{{{TASKS}}}))"


def health():
    yield tally(
        "Pools",
        "Pools in each state. Those of one name in one scrape target count once.",
        f"sum by (state) ({now('state')} == 1)",
        "state",
        STATES,
    )
    yield light(
        "Stalled for",
        "The longest that a pool has had a job it may start and has started none.",
        f"max({now('queue_stalled_seconds')})",
        "s",
        amber=30,
        red=300,
    )
    yield light(
        "Oldest queued job",
        "How long the oldest job, in memory or in a store, has waited for a worker or a limit.",
        f"max({now('queue_oldest_age_seconds')} or {stored('oldest_age_seconds')})",
        "s",
        amber=60,
        red=600,
    )
    dead = rate("dead_letters_total")
    yield light(
        "Failing for good",
        "Dead letters as a share of the jobs that have just succeeded or died.",
        f"{dead} / clamp_min({dead} + {rate('jobs_succeeded_total')}, 1e-9)",
        "percentunit",
        amber=0.01,
        red=0.05,
    )
    yield light(
        "Dead letters held",
        "Dead letters in memory and in stores now. List them with `glasspool dead`.",
        f"sum({now('dead_letters_stored')} or {stored('dead_letters_stored')})",
        "short",
        amber=1,
        red=1000,
    )
    yield light(
        "Overdue workers",
        "Threads still running a job that has timed out. Find them with `glasspool jobs`.",
        f"sum({now('workers_overdue')})",
        "short",
        amber=1,
        red=5,
    )
    yield graph(
        "Findings",
        "What the pools say is wrong with them. `glasspool top` gives the evidence and the remedy.",
        {"{{pool}}: {{kind}}": f"sum by (pool, kind) ({now('finding')} == 1)"},
        "short",
        width=16,
    )
    yield graph(
        "Stuck pools",
        "Scrape targets where threads in timed-out jobs leave no way to start the queued ones.",
        per_pool(now("stuck")),
        "short",
    )


def backlog():
    yield graph(
        "Queued jobs",
        "Jobs waiting for a worker or a limit, in memory or in a store.",
        per_pool(f"{now('queue_depth')} or {stored('ready')}"),
        "short",
    )
    yield graph(
        "Age of the oldest queued job",
        "About how long a job that arrives now will wait.",
        per_pool(f"{now('queue_oldest_age_seconds')} or {stored('oldest_age_seconds')}", "max"),
        "s",
    )
    yield graph(
        "Jobs in backoff or delay",
        "Jobs that may not start yet. They hold no worker.",
        per_pool(f"{now('jobs_scheduled')} or {stored('scheduled')}"),
        "short",
    )
    yield graph(
        "Workers",
        "Busy workers against the most allowed. A backlog beside idle workers is held by a limit.",
        {
            "running": f"sum({now('jobs_in_flight')})",
            "overdue": f"sum({now('workers_overdue')})",
            "in handlers": f"sum({now('workers_in_handlers')})",
            "threads": f"sum({now('workers')})",
            "max_workers": f"sum({now('workers_max')})",
        },
        "short",
    )
    unfinished = " + ".join(map(now, ("queue_depth", "jobs_scheduled", "jobs_in_flight")))
    beyond_workers = f"clamp_min({unfinished} - {now('workers_max')}, 0)"
    yield graph(
        "Queue fullness",
        "The share of max_queue in use, at the fullest instance. A pool without one stays at 0.",
        per_pool(f"{beyond_workers} / clamp_min({now('queue_capacity')}, 1)", "max"),
        "percentunit",
    ).axis_soft_max(1)
    yield graph(
        "Blocked producers",
        "Callers waiting for room in a full queue.",
        per_pool(now("producers_blocked")),
        "short",
    )


def throughput():
    yield graph(
        "Jobs in and out",
        "Jobs accepted and jobs that succeeded, each second. The gap is backlog or failure.",
        {name: rate(f"jobs_{name}_total") for name in ("submitted", "succeeded")},
        "ops",
    )
    yield graph(
        "Failures",
        "Retries, timeouts and jobs that failed for good, each second.",
        {
            "retries": rate("retries_total"),
            "timeouts": rate("timeouts_total"),
            "dead": rate("dead_letters_total"),
        },
        "ops",
    )
    yield graph(
        "Refused and dropped",
        "Jobs refused, withdrawn or dropped by a shutdown, and dead letters pushed out of memory.",
        {
            **{name: rate(f"jobs_{name}_total") for name in ("rejected", "cancelled", "discarded")},
            "dead letters evicted": rate("dead_letters_evicted_total", of=POOLS),
        },
        "ops",
    )


def latency():
    meanings = {"wait": "waited for a worker or a limit", "run": "ran"}
    for name, meaning in meanings.items():
        text = f"How long attempts {meaning}, estimated from the histogram's buckets."
        yield graph(f"{name.title()} time", text, quantiles(name), "s", width=12)
    for name, meaning in meanings.items():
        text = f"Attempts each second, by how long they {meaning}."
        yield spread(f"{name.title()} time spread", text, rate(f"job_{name}_seconds_bucket", "le"))


def tasks():
    def by_task(name):
        return {BY_TASK: rate(name, "pool, task")}

    yield graph(
        "Succeeded", "Jobs that succeeded, each second.", by_task("jobs_succeeded_total"), "ops"
    )
    yield graph("Retries", "Retries scheduled, each second.", by_task("retries_total"), "ops")
    yield graph(
        "Dead letters",
        "Jobs that failed for good, each second.",
        by_task("dead_letters_total"),
        "ops",
    )
    for name in ("wait", "run"):
        yield graph(
            f"{name.title()} time, p95",
            f"19 attempts in 20 {name} no longer than this.",
            {BY_TASK: quantile(0.95, name, "pool, task, le")},
            "s",
        )
    yield graph(
        "Workers used",
        "Seconds of run time finished each second: the workers that a task keeps busy.",
        by_task("job_run_seconds_sum"),
        "short",
    )
    counters = {
        "Submitted": "jobs_submitted",
        "Succeeded": "jobs_succeeded",
        "Dead": "dead_letters",
        "Cancelled": "jobs_cancelled",
        "Discarded": "jobs_discarded",
        "Rejected": "jobs_rejected",
        "Retries": "retries",
        "Timeouts": "timeouts",
    }
    yield sheet(
        "Totals",
        "Exact counts since each scraped process, or the exporter, started.",
        {
            column: f"sum by (pool, task) (glasspool_{name}_total{{{TASKS}}})"
            for column, name in counters.items()
        },
    )


def limits():
    def by_task(name):
        return {BY_TASK: f"sum by (pool, task) (glasspool_{name}{{{TASKS}}})"}

    yield graph(
        "Automatic concurrency",
        "The limit that each task has found, summed over processes. With keys, the highest key's.",
        by_task("concurrency_limit"),
        "short",
        width=12,
    )
    yield graph(
        "Open breakers",
        "Each process has a breaker for the task, or one for each of its keys.",
        by_task("breakers_open"),
        "short",
        width=12,
    )


def stores():
    yield graph(
        "Stored backlog",
        "Jobs in the stores, counted once however many processes share them.",
        {name: f"sum({stored(name)})" for name in ("ready", "scheduled", "taken", "undeclared")},
        "short",
    )
    yield graph(
        "Stored dead letters",
        "List them with `glasspool dead --store`.",
        {BY_STORE: stored("dead_letters_stored")},
        "short",
    )
    yield graph(
        "Jobs handed back",
        "Jobs each second that went back to their store or stream, to wait or for another process.",
        {"returned": rate("jobs_returned_total")},
        "ops",
    )
    yield graph(
        "Store stalled for",
        "The longest that a process has had ready jobs to take and has taken none.",
        {BY_STORE: stored("stalled_seconds")},
        "s",
        width=12,
    )
    yield graph(
        "Store connected",
        "Scrape targets that reach the store.",
        {BY_STORE: f"sum by (pool, store) ({now('store_connected')})"},
        "short",
        width=12,
    )
    yield graph(
        "Ready, by task",
        "Each task's stored jobs that are due, counted once however many processes share them.",
        {BY_TASK: stored_by_task("store_task_ready")},
        "short",
        width=12,
    )
    yield graph(
        "Oldest ready job, by task",
        "How long each task's oldest stored job has been due.",
        {BY_TASK: f"max by (pool, task) (glasspool_store_task_oldest_age_seconds{{{TASKS}}})"},
        "s",
        width=12,
    )
    states = {name.title(): name for name in ("ready", "scheduled", "taken")}
    yield sheet(
        "Stored tasks",
        "Each task's jobs in the stores now. Paused is 1 for a task that waits for a resume.",
        {
            **{
                column: stored_by_task(f"store_task_{name}")
                for column, name in {**states, "Dead": "dead_letters_stored"}.items()
            },
            "Paused": f"max by (pool, task) (glasspool_task_paused{{{TASKS}}})",
        },
    )


def schedules():
    def at(run):
        return f"max by (pool, task) (glasspool_schedule_{run}_run_timestamp_seconds{{{TASKS}}})"

    yield graph(
        "Since the last run",
        "How long ago each periodic task last got a job. It grows while ticks are skipped.",
        {BY_TASK: f"time() - {at('last')}"},
        "s",
    )
    yield graph(
        "Until the next run",
        "How long until each periodic task is due.",
        {BY_TASK: f"clamp_min({at('next')} - time(), 0)"},
        "s",
    )
    yield graph(
        "Overdue by",
        "How long each periodic task has been due, with no process to push its job.",
        {BY_TASK: f"clamp_min(time() - {at('next')}, 0)"},
        "s",
    )


def streams():
    yield graph("Lag", "Entries that wait in Redis for a consumer.", per_group("lag"), "short")
    yield graph("Pending", "Entries delivered and not acknowledged.", per_group("pending"), "short")
    yield graph(
        "Dead entries held",
        "Entries in the dead-letter stream.",
        per_group("dead_letters_stored"),
        "short",
    )
    counters = {name: name for name in ("read", "acknowledged", "claimed")}
    yield graph(
        "Entries in and out",
        "Entries each second. Claimed ones were left by another consumer, or replayed.",
        {
            legend: rate(f"stream_{name}_total", of=POOLS)
            for legend, name in {**counters, "dead": "dead_letters"}.items()
        },
        "ops",
        width=24,
    )
    yield graph(
        "Set aside",
        "The part of the lag whose key fails or is at its limit. More workers will not help it.",
        per_group("set_aside"),
        "short",
    )
    yield graph(
        "Consumer stalled for",
        "The longest that a consumer has reached Redis, had unread entries and taken none.",
        per_group("stalled_seconds"),
        "s",
    )
    yield graph(
        "Connected",
        "Scrape targets with a consumer that reaches Redis.",
        {BY_GROUP: f"sum by (stream, group) ({now('stream_connected')})"},
        "short",
    )


def variable(name, series):
    query = f"label_values({series}, {name})"
    return (
        QueryVariable(name)
        .label(name.title())
        .datasource(DATASOURCE)
        .query(query)
        .definition(query)
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".*")
        .current(model.VariableOption(selected=True, text=["All"], value=["$__all"]))
    )


def render():
    board = (
        Dashboard("glasspool")
        .uid("glasspool")
        .description("Health, backlog, throughput and latency of glasspool thread pools.")
        .tags(["glasspool", "python"])
        .time("now-15m", "now")
        .refresh("10s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .with_variable(DatasourceVariable("datasource").label("Data source").type("prometheus"))
        .with_variable(variable("job", "glasspool_state"))
        .with_variable(variable("instance", 'glasspool_state{job=~"$job"}'))
        .with_variable(variable("pool", 'glasspool_state{job=~"$job", instance=~"$instance"}'))
        .with_variable(variable("task", now("jobs_submitted_total")))
    )
    ids = count(1)
    for title, panels in {
        "Is it healthy?": health,
        "Backlog and saturation": backlog,
        "Throughput and failures": throughput,
        "Wait and run latency": latency,
        "Per task": tasks,
    }.items():
        board.with_row(Row(title).id(next(ids)))
        for panel in panels():
            board.with_panel(panel.id(next(ids)))
    optional = {
        "Limits that adapt": limits,
        "Stored jobs": stores,
        "Periodic jobs": schedules,
        "Redis Streams": streams,
    }
    for title, panels in optional.items():
        folded = Row(title).id(next(ids))
        for panel in panels():
            folded.with_panel(panel.id(next(ids)))
        board.with_row(folded)
    data = json.loads(JSONEncoder().encode(board.build()))
    data["id"] = None
    data["templating"]["list"][0]["refresh"] = model.VariableRefresh.ON_DASHBOARD_LOAD
    return json.dumps(data, indent=2, sort_keys=True) + "\n"


if __name__ == "__main__":
    OUTPUT.write_text(render())
