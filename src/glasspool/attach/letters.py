"""Choosing, grouping, replaying and purging a pool's dead letters for a client."""

import re
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from glasspool.attach.wire import MAX_GROUPS, NEWEST, Group, Letter, Outcome, Selection
from glasspool.model.errors import PoolClosed, QueueFull
from glasspool.model.outcomes import DeadLetter
from glasspool.model.protocols import Watched
from glasspool.model.text import clean
from glasspool.observe.history import STREAM_LISTS, unlisted_letters
from glasspool.observe.wording import outcomes

ROOM_PATIENCE = 3.0  # seconds that a replay waits for a full queue to take one more

# What varies between errors of one kind. Status codes and errnos tell kinds apart, so they stay.
_VARIABLE = re.compile(
    r"((?i:http|status|error|errno|code)[ :=]+\d{1,3}\b)"
    r"""|(?<!\w)'[^']*'|"[^"]*"|(?<!\S)[^\s/]*/\S+|\b[\w-]*\d[\w.-]*"""
)


def _group_key(letter: DeadLetter) -> str:
    kind, _, message = letter.summary.partition(":")
    shape = _VARIABLE.sub(lambda found: found[1] or "*", message)
    return f"{zlib.crc32(ascii((letter.task, kind, shape)).encode()):08x}"


def as_text(letter: DeadLetter, origin: str, traceback: bool = True) -> Letter:
    return Letter(
        id=letter.id,
        task=letter.task,
        label=letter.label,
        summary=letter.summary,
        attempts=letter.attempts,
        time=letter.time,
        replayable=letter.replayable,
        traceback=letter.traceback if traceback else "",
        origin=origin,
    )


class _Chosen(NamedTuple):
    ids: list[int | str]
    unlisted: int  # older letters in streams, which may match too


def _choose(pool: Watched, wanted: Selection) -> _Chosen:
    now, listed = pool.stats(), pool.dead_letters()
    ids = [letter.id for letter in select(listed, wanted)]
    if sum(isinstance(letter.id, str) for letter in listed) < STREAM_LISTS:
        return _Chosen(ids, 0)
    if wanted.ids is None:
        return _Chosen(ids, unlisted_letters(now))
    if wanted.task is None:  # a stream finds a letter by its id, however old
        ids += sorted({one for one in wanted.ids if not one.isdecimal()} - set(ids))
    return _Chosen(ids, 0)


def select(letters: list[DeadLetter], wanted: Selection) -> list[DeadLetter]:
    ids = None if wanted.ids is None else set(wanted.ids)
    return [
        letter
        for letter in letters
        if (ids is None or str(letter.id) in ids)
        and (wanted.task is None or clean(letter.task) == wanted.task)
        and (wanted.until is None or letter.time <= wanted.until)
        and (wanted.group is None or _group_key(letter) == wanted.group)
    ]


def groups(every: Iterable[DeadLetter], origin: str) -> list[Group]:
    """The largest first."""
    found: dict[str, list[DeadLetter]] = defaultdict(list)
    for letter in sorted(every, key=lambda letter: -letter.time):
        found[_group_key(letter)].append(letter)
    return [
        Group(
            key,
            len(letters),
            sum(letter.replayable for letter in letters),
            tuple(as_text(letter, origin, traceback=False) for letter in letters[:NEWEST]),
            sum(isinstance(letter.id, str) for letter in letters),
        )
        for key, letters in sorted(found.items(), key=lambda pair: -len(pair[1]))[:MAX_GROUPS]
    ]


def replay(pool: Watched, wanted: Selection, still_wanted: Callable[[], bool]) -> Outcome:
    """The letters are chosen once, so one that dies again is not replayed again."""
    ids, unlisted = _choose(pool, wanted)
    done, deadline = 0, time.monotonic() + ROOM_PATIENCE
    why = outcomes.NOT_REPLAYABLE
    if unlisted and wanted == Selection() and all(isinstance(one, str) for one in ids):
        done = pool.replay(None, block=False)  # streams alone, which never wait for room
        return _outcome("replayed", done, len(ids) + unlisted, why)
    while ids:
        try:
            done += pool.replay(ids, block=False)
            break
        except PoolClosed as error:
            done, why = done + error.accepted, outcomes.SHUTTING_DOWN
            break
        except QueueFull as error:
            done += error.accepted
            if error.accepted:
                deadline = time.monotonic() + ROOM_PATIENCE
            if time.monotonic() > deadline or not still_wanted():
                why = outcomes.QUEUE_FULL
                break
            time.sleep(0.01)
    return _outcome("replayed", done, len(ids), why, *_missed(wanted, ids, unlisted))


def purge(pool: Watched, wanted: Selection) -> Outcome:
    """Purging a stream's newest letters brings older ones into its listing."""
    ids: list[int | str] = []
    done = 0
    while True:
        more, unlisted = _choose(pool, wanted)
        removed = pool.purge(more) if more else 0
        ids, done = ids + more, done + removed
        if not (unlisted and removed):
            missed = _missed(wanted, ids, unlisted)
            return _outcome("purged", done, len(ids), outcomes.NOT_STORED, *missed)


def _missed(wanted: Selection, ids: list[int | str], unlisted: int) -> list[str]:
    unknown = sorted(set(wanted.ids or ()) - set(map(str, ids)))
    empty_task = None if unknown or ids or unlisted else wanted.task
    return outcomes.missed_letters(unlisted, unknown, empty_task)


def _outcome(verb: str, done: int, chosen: int, why: str, *missed: str) -> Outcome:
    message = outcomes.letters(verb, done, chosen - done, why, missed)
    return Outcome(message, done >= chosen and not missed, done)
