"""Listing, counting, cancelling, replaying and purging the jobs that a client's filter selects."""

import re
import time
import zlib
from collections.abc import Callable, Iterable
from dataclasses import replace

from glasspool.attach import merge, messages
from glasspool.attach.wire import DEAD, PAGE, Filter, ListedJob, Page, Reply
from glasspool.model.errors import PoolClosed, QueueFull
from glasspool.model.jobs import Home, JobInfo, Selection

ROOM_TIMEOUT = 3.0  # seconds that a replay waits for a full queue to take one more
NEWEST = 50  # letters of one group, in one page

# What varies between errors of one kind. Status codes and errnos tell kinds apart, so they stay.
_VARIABLE = re.compile(
    r"((?i:http|status|error|errno|code)[ :=]+\d{1,3}\b)"
    r"""|(?<!\w)'[^']*'|"[^"]*"|(?<!\S)[^\s/]*/\S+|\b[\w-]*\d[\w.-]*"""
)


def _group(letter: ListedJob | JobInfo) -> str:
    kind, _, message = (letter.error or "").partition(":")
    shape = _VARIABLE.sub(lambda found: found[1] or "*", message)
    return f"{zlib.crc32(ascii((letter.task, kind, shape)).encode()):08x}"


def present(found: Iterable[ListedJob], wanted: Filter) -> tuple[ListedJob, ...]:
    """Group one page of jobs, or keep one group of it, and drop the unwanted tracebacks."""
    if wanted.grouped:
        found = merge.groups(replace(one, group=_group(one)) for one in found)
    elif wanted.group is not None:
        found = [one for one in found if _group(one) == wanted.group][:NEWEST]
    return tuple(one if wanted.tracebacks else replace(one, traceback="") for one in found)


def _listed(job: JobInfo, origin: str, now: float) -> ListedJob:
    later, due = job.state == "scheduled", job.due or job.time
    since = due if job.state == "ready" else job.time
    reasons = {"ready": "queued", "scheduled": "backoff" if job.error else "delay"}
    return ListedJob(
        id=job.id,
        task=job.task,
        label=job.label,
        attempts=job.attempts,
        reason=reasons.get(job.state, job.state),
        time=since,
        age=max(0, now - since),
        priority=job.priority,
        starts_in=max(0, due - now) if later else None,
        error=job.error,
        traceback=job.traceback,
        replayable=job.replayable,
        origin="" if job.source else origin,
    )


def page(home: Home, wanted: Filter, origin: str = "") -> Page:
    found, cursor = home.page(wanted.selection(), wanted.cursor, max(1, min(wanted.limit, PAGE)))
    now = time.time()
    return Page(present((_listed(job, origin, now) for job in found), wanted), cursor)


def _selection(home: Home, wanted: Filter) -> Selection:
    """Make the selection of a filter. A group is no field of a job, so its letters are listed."""
    if wanted.group is None:
        return wanted.selection()
    ids = (str(x.id) for x in wanted.selection().every_job(home) if _group(x) == wanted.group)
    return replace(wanted.selection(), ids=tuple(ids))


def count(home: Home, wanted: Filter) -> int:
    selection = _selection(home, wanted)
    return home.count(selection) if wanted.group is None else len(selection.ids or ())


def act(
    verb: str, home: Home, wanted: Filter, by: str, still_wanted: Callable[[], bool] = lambda: True
) -> Reply:
    """Cancel, replay or purge the jobs that match."""
    if verb == "cancel":
        running = home.count(wanted.selection().within("running"))
        done = home.cancel(wanted.selection(), by=by)
        started = f", of which {running:,} had started and may yet finish" if running else ""
        return Reply(messages.counted(verb, done) + started, jobs=done)
    letters = _selection(home, replace(wanted, states=DEAD))
    if verb == "purge":
        done = home.purge(letters)
        return Reply(messages.counted(verb, done), jobs=done)
    chosen = home.count(letters)
    done, why = _replay(home, letters, still_wanted)
    left = f"; {chosen - done:,} not replayed: {why}" if done < chosen else ""
    return Reply(messages.counted(verb, done) + left, not left, done)


def _replay(home: Home, letters: Selection, still_wanted: Callable[[], bool]) -> tuple[int, str]:
    """Replay, waiting for room. Returns how many were replayed, and why any others were not."""
    if letters.until is None:  # A letter that dies again during a wait is not replayed again.
        newest = (home.page(one, limit=1)[0] for one in (letters, replace(letters, shared=False)))
        letters = replace(letters, until=max([time.time(), *(x[0].time for x in newest if x)]))
    done, deadline = 0, time.monotonic() + ROOM_TIMEOUT
    while True:
        try:
            return done + home.replay(letters, block=False), messages.NOT_REPLAYABLE
        except PoolClosed as error:
            return done + error.accepted, messages.SHUTTING_DOWN
        except QueueFull as error:
            done += error.accepted
            if error.accepted:
                deadline = time.monotonic() + ROOM_TIMEOUT
            if time.monotonic() > deadline or not still_wanted():
                return done, messages.QUEUE_FULL
            time.sleep(0.01)
