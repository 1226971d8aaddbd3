"""The findings about the streams and stores that feed a pool."""

from glasspool.model.findings import Finding
from glasspool.model.sources import SourceStats
from glasspool.model.stats import Stats
from glasspool.model.text import clip
from glasspool.observe.wording.words import command, name, plural, rate, seconds


def stream_disconnected(stream: SourceStats) -> Finding:
    return Finding(
        "stream_disconnected",
        "error",
        "A stream is unreachable",
        f"Consumer {name(stream.consumer)} has lost its connection to {name(stream.address)}.",
        "It reconnects by itself. Check the server; the events give the error.",
    )


def stream_stalled(now: Stats, stream: SourceStats) -> Finding:
    return Finding(
        "stream_stalled",
        "error",
        "A consumer takes nothing",
        f"It reaches Redis, but has taken no entry of {name(stream.address)} for "
        f"{seconds(stream.stalled_for)}, with {stream.lag or 0:,} waiting.",
        _why_behind(now, stream),
    )


def stream_lagging(now: Stats, stream: SourceStats, growth: float) -> Finding:
    return Finding(
        "stream_lagging",
        "warning",
        "A stream's lag is growing",
        f"{stream.lag or 0:,} entries of {name(stream.address)} wait for the group "
        f"{name(stream.group)}, and {rate(growth)} join them, though workers are free.",
        _why_behind(now, stream),
    )


def store_disconnected(store: SourceStats) -> Finding:
    return Finding(
        "store_disconnected",
        "error",
        "The store is unreachable",
        f"{clip(store.address, 120)} does not answer"
        + (f": {store.error}" if store.error else "."),
        "Pushes fail until it is back, and stored jobs wait. Check the server or the disk: the "
        "pool reconnects by itself.",
    )


def undeclared(now: Stats, store: SourceStats) -> Finding:
    return Finding(
        "undeclared",
        "error",
        "Stored jobs have no task to run them",
        f"No live process declares the task of {plural(store.undeclared, 'job')} in "
        f"{clip(store.address, 120)}.",
        "Start a process that declares it, under the name that it had when they were pushed.",
    )


def store_backlog(now: Stats, store: SourceStats, growth: float) -> Finding:
    trend = f"{rate(growth)} join them" if store.taken else "no process is taking any"
    return Finding(
        "store_backlog",
        "warning",
        "Stored jobs are piling up",
        f"{plural(store.ready, 'job')} wait in {clip(store.address, 120)}, the oldest for "
        f"{seconds(store.oldest_ready_age)}, and {trend}.",
        "Start a worker process with `glasspool consume MODULE:POOL`, or give those that run "
        "more workers.",
    )


def _why_behind(now: Stats, stream: SourceStats) -> str:
    if 2 * stream.set_aside > (stream.lag or 0):
        cause = "Most belong to keys that fail or are at their limit, so more workers will not help"
    elif now.scheduled:
        cause = f"{plural(now.scheduled, 'job')} wait to be retried, which holds up reading"
    else:
        return "Start another consumer in the group, and check that Redis answers quickly."
    return f"{cause}. {command('events', now)} shows the errors: fix their cause."
