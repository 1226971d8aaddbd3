"""A store's dead letters and totals, for a pool or for a command that has none."""

import json
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from glasspool.durable.codec import CallCodec
from glasspool.durable.store.protocol import Backend, StoredJob, TaskCount
from glasspool.model.failure import Failure
from glasspool.model.outcomes import DeadLetter
from glasspool.model.stores import StoreStats
from glasspool.model.text import clean
from glasspool.threads.wall import wall

#: How many letters are listed, and how many are replayed or purged in one step.
PAGE = 1000

#: A letter is dropped only when it is older than this and that many newer ones exist. So neither
#: a long outage nor a clock that jumps can empty the store.
KEEP_SECONDS = 30 * 86400
KEEP_LETTERS = 10_000

#: The letters to leave alone. It is asked after each read, since a job may have died meanwhile.
Spared = Callable[[], Container[int]]


def write_letter(failure: Failure, attempts: int, label: str | None) -> str:
    letter = {"summary": failure.summary, "traceback": failure.traceback, "time": wall()}
    return json.dumps({**letter, "attempts": attempts, "label": label})


def read_letter(job: StoredJob, letter: str, codec: CallCodec | None = None) -> DeadLetter:
    """It has arguments only if `codec` can rebuild them. It can be replayed either way."""
    call: tuple[Any, Any] = (None, None)
    if codec is not None:
        with suppress(ValueError):
            call = codec.decode(job.payload)
    fields = json.loads(letter)
    return DeadLetter(f"s{job.id}", clean(job.task), *call, None, **fields, replayable=True)


def pages_of_letters(backend: Backend) -> Iterator[list[DeadLetter]]:
    """Every letter, oldest first, without arguments."""
    skip = 0
    while page := backend.letters(PAGE, newest=False, skip=skip):
        skip += len(page)
        yield [read_letter(*each) for each in page]


def replay(backend: Backend, ids: Iterable[str] | None, spared: Spared = tuple) -> int:
    return sum(map(backend.replay, _pages(backend, ids, spared)))


def purge(backend: Backend, ids: Iterable[str] | None) -> int:
    return sum(map(backend.purge, _pages(backend, ids, tuple)))


def _pages(backend: Backend, ids: Iterable[str] | None, spared: Spared) -> Iterable[list[int]]:
    if ids is not None:
        numbers = [int(each[1:]) for each in ids if re.fullmatch("s[0-9]{1,18}", each)]
        left_out = spared()
        numbers = [number for number in numbers if number not in left_out]
        yield from (numbers[start : start + PAGE] for start in range(0, len(numbers), PAGE))
        return
    # Only as many as there are now, or jobs that die again would be replayed for ever.
    left, skip = sum(count.dead for count in backend.count().values()), 0
    while left and (page := backend.letters(min(left, PAGE), newest=False, skip=skip)):
        left_out = spared()
        numbers = [job.id for job, _ in page if job.id not in left_out]
        left, skip = left - len(page), skip + len(page) - len(numbers)
        yield numbers


def drop_old(backend: Backend, dead: int) -> int:
    def old(limit: int) -> list[int]:
        page, cutoff = backend.letters(limit, newest=False), wall() - KEEP_SECONDS
        return [job.id for job, letter in page if json.loads(letter)["time"] < cutoff]

    if dead <= KEEP_LETTERS or not old(1):
        return 0
    return backend.purge(old(min(dead - KEEP_LETTERS, PAGE)))


def totals(address: str, counts: Mapping[str, TaskCount], consuming: bool) -> StoreStats:
    each = counts.values()
    return StoreStats(
        clean(address),
        ready=sum(count.ready for count in each),
        scheduled=sum(count.scheduled for count in each),
        taken=sum(count.taken for count in each),
        dead=sum(count.dead for count in each),
        undeclared=sum(count.ready + count.scheduled for count in each if not count.consumers),
        oldest_ready_age=max((count.age for count in each), default=0.0),
        consuming=consuming,
    )
