"""What steering a pool did, and how a pool ended, in words."""

import time

from glasspool.attach.wire import Filter, FinalReport, Snapshot
from glasspool.model.sources import TaskBacklog
from glasspool.model.stats import LimitStats
from glasspool.model.text import clip
from glasspool.observe.wording import words
from glasspool.observe.wording.words import plural

NOT_REPLAYABLE = "only a pushed job that is still stored and no longer running can be replayed"
SHUTTING_DOWN = "the pool is shutting down"
CANNOT_PAUSE = "a pool that is shutting down cannot be paused, but a rate limit slows a drain"
QUEUE_FULL = "the queue is full, so try again once it has room"

#: What each verb acts on, and what follows from it.
_ACTIONS = {
    "cancel": (
        "unfinished job",
        "Running ones are asked to end. Pushed ones become dead letters, which can be replayed.",
    ),
    "replay": ("dead letter", "Each runs again, with all its retries."),
    "purge": ("dead letter", "This deletes them for good."),
}


def still_limited(by: LimitStats) -> str:
    """Name a limit that keeps a new rate out of reach, and say how to change it."""
    still = f"{words.held(by)} still has its own limit ({by.detail})"
    if by.weighted:
        return f"{still}, which only the program can change"
    return (
        f"{still}: change that {'without --task' if by.task is None else f'with --task {by.task}'}"
    )


def asked(verb: str, timeout: float | None) -> str:
    return f"asked to {verb}" + ("" if timeout is None else f" within {words.seconds(timeout)}")


def counted(verb: str, count: int) -> str:
    """Such as "cancelled 3 jobs" or "purged 1 dead letter"."""
    if verb == "cancel":
        return f"cancelled {plural(count, 'job')}"
    return f"{verb.removesuffix('e')}ed {plural(count, 'dead letter')}"


def _selected(wanted: Filter) -> str:
    parts = [
        f" with the id {clip(', '.join(wanted.ids), 80)}" if wanted.ids else "",
        wanted.task and f" of the task {words.name(wanted.task)}",
        wanted.label and f" labelled '{words.name(wanted.label)}'",
        wanted.text and f" with '{words.name(wanted.text)}' in the label",
    ]
    return "".join(filter(None, parts))


def question(
    verb: str, count: int | None, wanted: Filter, pool: str, about: str = ""
) -> tuple[str, str]:
    """Ask whether to cancel, replay or purge `count` jobs, and say what follows."""
    noun, then = _ACTIONS[verb]
    jobs = f"the {noun}s" if count is None else plural(count, noun)
    asked = f"{verb.title()} {jobs}{_selected(wanted)} in {words.name(pool)}?"
    return asked, f"{clip(about, 200)}\n{then}".lstrip()


def unmatched(verb: str, wanted: Filter, found: int) -> str:
    noun = _ACTIONS[verb][0]
    return f"there is {f'only {plural(found, noun)}' if found else f'no {noun}'}{_selected(wanted)}"


def status(of: Snapshot) -> str:
    """The one word that matters most about a pool."""
    if of.fate != "live":
        return of.fate
    if not of.has_process:
        return "no process"
    return "not answering" if of.silent_for else "stuck" if of.stats.stuck else of.stats.state


def in_each(total: Snapshot) -> str:
    return f" in each of {len(total.members)} processes" if total.members else ""


def one_host(of: Snapshot) -> str:
    """Warn that a pool with a store, read through its sockets, may have processes elsewhere."""
    local = of.stats.stores and any(one.pid and not one.host for one in of.members or [of])
    return "this host's processes only; --store shows every host" if local else ""


def task_note(of: TaskBacklog) -> str:
    """Say whether a task is paused, and when a periodic one runs."""
    facts = ["paused" * of.paused, of.schedule]
    if of.next_run is not None:
        due_in = round(of.next_run - time.time())
        facts.append(
            f"next in {words.seconds(due_in)}" if due_in >= 0 else f"{words.seconds(-due_in)} late"
        )
    return ", ".join(filter(None, facts))


def consequences(how: str, of: Snapshot) -> str:
    """Say what a drain or a stop will do, before the user agrees to it."""
    now = of.stats
    if how == "drain":
        told = f"It will finish {plural(now.unfinished, 'accepted job')} with their retries"
    else:
        jobs = plural(now.queued + now.scheduled, "waiting job")
        fate = f"drop {jobs}" if not now.sources else f"drop or give back {jobs}"
        told = f"It will {fate}, ask {now.in_flight:,} running to cancel"
    told += ", and end for good. From then on the program's pushes are refused."
    if stored := sum(one.ready + one.scheduled for one in now.distinct_sources()):
        fate = "stay there" if how == "stop" else "stay there unless it runs them"
        told += f" The {plural(stored, 'job')} in its {now.sources[0].kind} {fate}."
    return told


def in_processes(text: str, count: int, total: int) -> str:
    """Something that holds for `count` of the `total` processes that share a pool's name."""
    if total == 1:
        return text
    return f"{text} (in {'all' if count == total else f'{count} of'} {total} processes)"


def ending(of: FinalReport) -> str:
    stored = sum(one.ready + one.scheduled for one in of.snapshot.stats.stores)
    facts = [
        "every accepted job has ended" if of.complete and not stored else "",
        f"{plural(of.unrun, 'job')} dropped unstarted" if of.unrun else "",
        f"{plural(of.still_running, 'job')} left running" if of.still_running else "",
        f"{plural(stored, 'job')} still stored" if stored else "",
        f"{of.dead:,} died meanwhile" if of.dead else "",
    ]
    return ", ".join(filter(None, facts)) or "it was cut short"


def fate(of: Snapshot) -> str:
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
