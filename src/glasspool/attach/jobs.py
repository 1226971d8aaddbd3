"""Listing, counting, cancelling, replaying and purging the jobs that a client's filter selects."""

import re
import time
import zlib
from collections.abc import Callable, Iterable
from dataclasses import replace

from glasspool.attach import merge, messages
from glasspool.attach.wire import DEAD, PAGE, UNFINISHED, Filter, ListedJob, Page, Reply
from glasspool.model.errors import PoolClosed, QueueFull
from glasspool.model.outcomes import DeadLetter
from glasspool.model.protocols import Watched
from glasspool.model.text import clean, clean_block

ROOM_TIMEOUT = 3.0  # seconds that a replay waits for a full queue to take one more
MAX_GROUPS = 100  # in one page
NEWEST = 50  # letters of one group, in one page

# What varies between errors of one kind. Status codes and errnos tell kinds apart, so they stay.
_VARIABLE = re.compile(
    r"((?i:http|status|error|errno|code)[ :=]+\d{1,3}\b)"
    r"""|(?<!\w)'[^']*'|"[^"]*"|(?<!\S)[^\s/]*/\S+|\b[\w-]*\d[\w.-]*"""
)
_STATES = {"queued": "ready", "limit": "ready", "delay": "scheduled", "backoff": "scheduled"}


def _group(letter: ListedJob) -> str:
    kind, _, message = (letter.error or "").partition(":")
    shape = _VARIABLE.sub(lambda found: found[1] or "*", message)
    return f"{zlib.crc32(ascii((letter.task, kind, shape)).encode()):08x}"


def matches(job: ListedJob, wanted: Filter) -> bool:
    return (
        (wanted.ids is None or str(job.id) in wanted.ids)
        and wanted.task in (None, clean(job.task))
        and wanted.label in (None, job.label)
        and (wanted.text or "") in (job.label or "")
        and (wanted.states is None or _STATES.get(job.reason, job.reason) in wanted.states)
        and (wanted.until is None or job.time <= wanted.until)
    )


def present(found: Iterable[ListedJob], wanted: Filter) -> tuple[ListedJob, ...]:
    """Group one page of jobs, or keep one group of it, and drop the unwanted tracebacks."""
    if wanted.grouped:
        found = merge.groups(replace(one, group=_group(one)) for one in found)[:MAX_GROUPS]
    elif wanted.group is not None:
        found = [one for one in found if _group(one) == wanted.group][:NEWEST]
    return tuple(one if wanted.tracebacks else replace(one, traceback="") for one in found)


def letter(of: DeadLetter, origin: str) -> ListedJob:
    return ListedJob(
        id=of.id,
        task=of.task,
        label=of.label and clean(of.label),
        attempts=of.attempts,
        reason="dead",
        time=of.time,
        age=max(0, time.time() - of.time),
        error=clean(of.summary),
        traceback=clean_block(of.traceback),
        replayable=of.replayable,
        origin="" if isinstance(of.id, str) else origin,
    )


def _select(pool: Watched, wanted: Filter, origin: str = "") -> list[ListedJob]:
    every = []
    if wanted.states != DEAD:
        for job in pool.running():
            facts = {"id": job.id, "task": job.task, "label": job.label, "age": job.age}
            every.append(ListedJob(**facts, attempts=job.attempt, reason="running", origin=origin))  # type: ignore[arg-type]
        for one in pool.waiting(PAGE):
            fields = {name: getattr(one, name) for name in one.__match_args__}
            every.append(ListedJob(**fields, time=time.time() - one.age, origin=origin))
    if wanted.states is None or "dead" in wanted.states:
        every += [
            letter(one, origin)
            for one in sorted(pool.dead_letters(), key=lambda one: -one.time)
            if wanted.shared or not isinstance(one.id, str)
        ]
    return [job for job in every if matches(job, wanted)]


def _ids(pool: Watched, wanted: Filter) -> list[int | str]:
    return [one.id for one in _select(pool, wanted) if wanted.group in (None, _group(one))]


def page(pool: Watched, wanted: Filter, origin: str) -> Page:
    every, start = _select(pool, wanted, origin), int(wanted.cursor or 0)
    end = start + max(1, min(wanted.limit, PAGE))
    return Page(present(every[start:end], wanted), str(end) if end < len(every) else None)


def count(pool: Watched, wanted: Filter) -> int:
    return len(_ids(pool, wanted))


def act(
    verb: str, pool: Watched, wanted: Filter, by: str, still_wanted: Callable[[], bool]
) -> Reply:
    """Cancel, replay or purge. Jobs are chosen once, so one that dies again is not replayed."""
    ids = _ids(pool, replace(wanted, states=UNFINISHED if verb == "cancel" else DEAD))
    why = messages.NOT_REPLAYABLE
    running = count(pool, replace(wanted, states=("running",))) if verb == "cancel" else 0
    if verb == "cancel":
        done = sum(pool.cancel(int(one)) for one in ids)
    elif verb == "purge":
        done = pool.purge(ids) if ids else 0
    else:
        done, why = _replay(pool, ids, still_wanted)
    told = messages.counted(verb, done)
    if running:
        told += f", of which {running:,} had started and must notice it"
    if verb == "replay" and done < len(ids):
        return Reply(f"{told}; {len(ids) - done:,} not replayed: {why}", False, done)
    return Reply(told, True, done)


def _replay(
    pool: Watched, ids: list[int | str], still_wanted: Callable[[], bool]
) -> tuple[int, str]:
    """Returns how many were replayed, and why any others were not."""
    done, deadline = 0, time.monotonic() + ROOM_TIMEOUT
    while True:
        try:
            return done + pool.replay(ids, block=False), messages.NOT_REPLAYABLE
        except PoolClosed as error:
            return done + error.accepted, messages.SHUTTING_DOWN
        except QueueFull as error:
            done += error.accepted
            if error.accepted:
                deadline = time.monotonic() + ROOM_TIMEOUT
            if time.monotonic() > deadline or not still_wanted():
                return done, messages.QUEUE_FULL
            time.sleep(0.01)
