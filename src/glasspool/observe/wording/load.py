"""The findings about what limits a pool whose jobs wait for workers."""

from collections.abc import Sequence

from glasspool.model.findings import Ceiling, Finding
from glasspool.model.profile import Frame, Line
from glasspool.model.stats import Stats
from glasspool.observe.wording.words import command, mostly_at, name, plural, rate, seconds, where


def saturated(
    now: Stats, growth: float, ended: float, needed: int | None, line: Line | None
) -> Finding:
    if not ended:
        remedy = f"No job has ended lately.{mostly_at(line)}"
    elif needed is None:
        remedy = "Wait a moment: it is still measuring what this many workers can do."
    else:
        remedy = (
            f"Resize to about {needed} workers with {command('resize', now, needed)}, or submit "
            f"less. {command('resize', now, 'auto')} finds the size by itself."
        )
    return Finding(
        "saturated",
        "warning",
        "Saturated, and the backlog is growing",
        f"Jobs arrive at {rate(ended + growth)}, and its {plural(now.max_workers, 'worker')} can "
        f"end {rate(ended)}; {_waiting(now)}.",
        remedy,
    )


def limit_elsewhere(now: Stats, ceiling: Ceiling, line: Line | None) -> Finding:
    remedy = "Give that service more capacity, or submit less."
    if now.max_workers > 1.25 * ceiling.workers:
        remedy += f" {_shrink(now, ceiling)}"
    return Finding(
        "limit_elsewhere",
        "warning",
        "The limit is outside the pool, so more workers will not help",
        f"{_shown_by(ceiling)}{mostly_at(line)} The backlog grows: {_waiting(now)}.",
        remedy,
    )


def too_many_workers(now: Stats, ceiling: Ceiling, line: Line | None) -> Finding:
    return Finding(
        "too_many_workers",
        "warning",
        "Far too many workers",
        f"{_shown_by(ceiling)} The rest of its {now.max_workers:,} workers only queue "
        f"there.{mostly_at(line)}",
        _shrink(now, ceiling),
    )


def too_few_workers(now: Stats, left: int, pace: float, line: Line | None) -> Finding:
    return Finding(
        "too_few_workers",
        "warning",
        "A long batch has few workers",
        f"{plural(left, 'job')} will take {seconds(left / pace)} at {rate(pace)}, and its "
        f"{plural(now.max_workers, 'worker')} hardly compute.{mostly_at(line)}",
        f"If more may run at once, {command('resize', now, 'auto')} adds workers as long as they "
        "help.",
    )


def lock_convoy(
    now: Stats, task: str, waiting: int, stack: Sequence[Frame], holder: Sequence[Frame]
) -> Finding:
    held = f" The others are{where(holder)}." if holder else ""
    return Finding(
        "lock_convoy",
        "warning",
        "Workers queue for a lock, so more will not help",
        f"About {waiting:,} workers of {name(task)} wait for a lock, a semaphore "
        f"or a pooled connection{where(stack)}.{held}",
        "Do less while holding it, or let more threads hold it at once.",
        task,
    )


def cpu_bound(now: Stats, cores: float, available: int | None, line: Line | None) -> Finding:
    """`available` is None where the interpreter lock is the limit."""
    ceiling = "and they take turns at the interpreter lock"
    if available is not None:
        ceiling = f"with little to spare on {plural(available, 'core')}"
    remedy = "Make that line cheaper, or spread the jobs over more processes or machines."
    if now.max_workers > 16 * (available or 1) and not now.auto:
        remedy += f" Fewer workers would do as much: {command('resize', now, 'auto')}."
    return Finding(
        "cpu_bound",
        "warning",
        "CPU-bound, so more threads will not help",
        f"The workers use {cores:.0%} of a core, {ceiling}.{mostly_at(line)}",
        remedy,
    )


def _waiting(now: Stats) -> str:
    outside = [f"{one.lag:,} wait in {name(one.address)}" for one in now.streams[:1] if one.lag]
    outside += [f"{store.ready:,} wait in the store" for store in now.stores if store.ready]
    return " and ".join([f"{now.queued:,} are queued", *outside])


def _shown_by(ceiling: Ceiling) -> str:
    serves = "What the jobs call serves"
    if ceiling.resize is None:
        return f"{serves} {rate(ceiling.rate)}, and at most {ceiling.workers:,} at once."
    small, pace, large = ceiling.resize
    return (
        f"{serves} about {ceiling.workers:,} at once: going from {small:,} to {large:,} workers "
        f"took the rate from {rate(pace)} to {rate(ceiling.rate)}, and made each run slower."
    )


def _shrink(now: Stats, ceiling: Ceiling) -> str:
    return f"{command('resize', now, ceiling.workers)} keeps the pace, with quicker runs."
