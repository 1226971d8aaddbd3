"""Findings about work that has been halted: by an outage, a pause, or the lack of a process."""

import time

from glasspool.model.findings import Finding
from glasspool.model.text import clip
from glasspool.observe.findings.case import Case, detector, stored_tasks
from glasspool.observe.wording import words
from glasspool.observe.wording.words import command, name, plural, seconds

OVERDUE_AFTER = 60.0  # seconds past the time of a tick


@detector("stream_disconnected")
def stream_disconnected(case: Case) -> Finding | None:
    lost = [stream for stream in case.now.streams if not stream.connected and not stream.closed]
    if not lost:
        return None
    return Finding(
        "stream_disconnected",
        "error",
        "A stream is unreachable",
        f"Consumer {name(lost[0].consumer)} has lost its connection to {name(lost[0].address)}.",
        "It reconnects by itself. Check the server; the events give the error.",
    )


@detector("store_disconnected")
def store_disconnected(case: Case) -> Finding | None:
    store = next((store for store in case.now.stores if not store.connected), None)
    if store is None:
        return None
    return Finding(
        "store_disconnected",
        "error",
        "The store is unreachable",
        f"{clip(store.address, 120)} does not answer{f': {store.error}' if store.error else '.'}",
        "Pushes fail until it is back, and stored jobs wait. Check the server or the disk: the "
        "pool reconnects by itself.",
    )


@detector("paused", at_once=True)
def paused(case: Case) -> Finding | None:
    now = case.now
    if now.state != "paused" or not now.backlog:
        return None
    age = max([now.oldest_queued_age, *(source.oldest_ready_age for source in now.sources)])
    oldest = f", the oldest for {seconds(age)}" if age else ""
    return Finding(
        "paused",
        "warning",
        "Paused with work waiting",
        f"{plural(now.backlog, 'job')} queued{oldest}.",
        f"{command('resume', now)} starts them.",
    )


@detector("task_paused", unless=["paused"], at_once=True)
def task_paused(case: Case) -> Finding | None:
    """Name the paused task that has the most jobs waiting."""
    now = case.now
    waiting = {task: stored.ready for task, stored in stored_tasks(now).items() if stored.paused}
    for hold in now.holds:
        if hold.reason == "paused" and hold.task is not None:
            waiting[hold.task] = waiting.get(hold.task, 0) + hold.waiting
    if not any(waiting.values()):
        return None
    task = max(waiting, key=waiting.__getitem__)
    return Finding(
        "task_paused",
        "warning",
        f"{name(task)} is paused with work waiting",
        f"It has {plural(waiting[task], 'job')} ready.",
        f"{command('resume', now, task=task)} starts them.",
        task,
    )


@detector("limit_tripped")
def limit_tripped(case: Case) -> Finding | None:
    limits = [limit for limit in case.now.limits if limit.alarming]
    if not limits:
        return None
    limit = limits[0]
    others = f" So have {len(limits) - 1:,} more." if len(limits) > 1 else ""
    if limit.rule == "breaker":
        did = "has tripped"
        remedy = "Fix what its jobs depend on. The pool needs no steering: it carries on by itself."
    else:
        did, remedy = "has raised an alarm", "That rule decides when its jobs start, not the pool."
    return Finding(
        "limit_tripped",
        "error",
        f"The {words.limit(limit)} of {words.held(limit)} {did}",
        f"Its state: {clip(limit.detail, 240).removesuffix('.')}.{others}",
        remedy,
        limit.task,
    )


@detector("undeclared", unless=["store_disconnected"])
def undeclared(case: Case) -> Finding | None:
    for store in case.now.stores:
        # When no process consumes at all, every task is undeclared, which `store_backlog` reports.
        if store.undeclared and (store.consuming or store.taken):
            return Finding(
                "undeclared",
                "error",
                "Stored jobs have no task to run them",
                f"No live process declares the task of {plural(store.undeclared, 'job')} in "
                f"{clip(store.address, 120)}.",
                "Start a process that declares it, under the name that it had when they were "
                "pushed.",
            )
    return None


@detector("schedule_overdue", unless=["store_disconnected", "paused"])
def schedule_overdue(case: Case) -> Finding | None:
    """Name the periodic task whose tick is the latest, unless someone has paused it."""
    tasks = stored_tasks(case.now)
    late = {
        task: time.time() - stored.next_run
        for task, stored in tasks.items()
        if stored.next_run is not None and not stored.paused
    }
    if max(late.values(), default=0.0) < OVERDUE_AFTER:
        return None
    task = max(late, key=late.__getitem__)
    return Finding(
        "schedule_overdue",
        "error",
        f"{name(task)} is overdue",
        f"Its schedule is {tasks[task].schedule}, and a run was due {seconds(late[task])} ago.",
        "If its last job is unfinished, find it with `glasspool jobs`. Otherwise start a process "
        "that declares it, with `glasspool consume MODULE:POOL`.",
        task,
    )
