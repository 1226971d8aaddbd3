"""What steering a pool did, and how a pool ended, in words."""

from collections.abc import Sequence
from typing import Protocol

from glasspool.model.options import RateLimit
from glasspool.model.stats import LimitStats, Stats
from glasspool.observe.wording import words
from glasspool.observe.wording.words import plural

NOT_REPLAYABLE = "only a pushed job that is still stored and no longer running can be replayed"
SHUTTING_DOWN = "the pool is shutting down"
CANNOT_PAUSE = "a pool that is shutting down cannot be paused, but a rate limit slows a drain"
QUEUE_FULL = "the queue is full, so try again once it has room"
NOT_STORED = "they are no longer stored"


class _Ending(Protocol):
    @property
    def complete(self) -> bool: ...
    @property
    def dead(self) -> int: ...
    @property
    def unrun(self) -> int: ...
    @property
    def still_running(self) -> int: ...


class _Moment(Protocol):
    @property
    def fate(self) -> str: ...
    @property
    def stats(self) -> Stats: ...


def resized(size: int | str, task: str | None) -> str:
    if task is not None:
        return f"concurrency of {words.name(task)} set to {size}"
    return f"resized to {plural(size, 'worker') if isinstance(size, int) else size}"


def rate_set(limit: RateLimit | None, task: str | None, binding: Sequence[LimitStats]) -> str:
    """`binding` are the other limits that keep the new rate from being reached."""
    whose = "" if task is None else f" of {words.name(task)}"
    done = f"rate limit{whose} {f'set to {limit}' if limit else 'removed'}"
    if not binding:
        return done
    still = f"{done}, but {words.held(binding[0])} still has its own limit ({binding[0].detail})"
    if binding[0].weighted:
        return f"{still}, which only the program can change"
    how = "without --task" if binding[0].task is None else f"with --task {binding[0].task}"
    return f"{still}: change that {how}"


def inherited(done: str) -> str:
    return f"{done}, as were all pools of this name"


def cancelled(job: int, was_running: bool) -> str:
    return f"asked running job {job} to cancel" if was_running else f"cancelled job {job}"


def asked(verb: str, timeout: float | None) -> str:
    return f"asked to {verb}" + ("" if timeout is None else f" within {words.seconds(timeout)}")


def letters(verb: str, done: int, left: int, why: str, missed: Sequence[str]) -> str:
    undone = [f"{left:,} not {verb}: {why}"] if left > 0 else []
    return "; ".join([f"{verb} {plural(done, 'dead letter')}", *undone, *missed])


def missed_letters(unlisted: int, unknown_ids: Sequence[str], empty_task: str | None) -> list[str]:
    facts = [
        unlisted and f"{unlisted:,} older ones were not looked at: run it again",
        unknown_ids and f"no dead letter has the id {', '.join(unknown_ids[:10])}",
        empty_task is not None and f"no dead letter is of the task {empty_task}",
    ]
    return [fact for fact in facts if isinstance(fact, str)]


def in_processes(text: str, count: int, total: int) -> str:
    """Something that holds for `count` of the `total` processes that share a pool's name."""
    if total == 1:
        return text
    return f"{text} (in {'all' if count == total else f'{count} of'} {total} processes)"


def ending(of: _Ending) -> str:
    facts = [
        "every accepted job has ended" if of.complete else "",
        f"{plural(of.unrun, 'job')} dropped unstarted" if of.unrun else "",
        f"{plural(of.still_running, 'job')} left running" if of.still_running else "",
        f"{of.dead:,} died meanwhile" if of.dead else "",
    ]
    return ", ".join(filter(None, facts)) or "it was cut short"


def fate(of: _Moment) -> str:
    """How the last moment of a record ended."""
    now = of.stats
    if of.fate == "live":
        return "still alive"
    if of.fate == "ended":
        dropped = f", {plural(now.discarded, 'job')} dropped" if now.discarded else ""
        return f"ended{dropped}" + (f", {now.in_flight:,} left running" if now.in_flight else "")
    waiting = plural(now.queued + now.scheduled, "waiting job")
    lost = "; those from a store or stream run again" if now.sources else " lost"
    return f"killed with {now.in_flight:,} running and {waiting}{lost}"
