"""Telling the world how a job ended: its future, the log, callbacks and handlers.

All of this runs outside the lock, after the scheduler has counted the job.
"""

import sys
import time
from collections.abc import Callable, Iterable
from itertools import count
from typing import NamedTuple

from glasspool.engine.work import Sink, Work
from glasspool.events import DEBUG, ERROR, Event, Events
from glasspool.records.failure import Failure
from glasspool.records.stats import DeadLetter
from glasspool.threads.callbacks import couriers
from glasspool.threads.identity import must_not_wait

_unread: dict[int, tuple[Events, Event]] = {}
_tickets = count()


class Unread:
    """Travels with a failed future, and logs the failure if it is dropped before anyone looks."""

    __slots__ = ("_ticket",)

    def __init__(self, events: Events, death: Event) -> None:
        self._ticket = next(_tickets)
        _unread[self._ticket] = events, death

    def dismiss(self) -> None:
        _unread.pop(self._ticket, None)

    def __del__(self) -> None:
        if sys.is_finalizing() or self._ticket not in _unread:
            return
        if must_not_wait():
            couriers.soon(_report_unread, self._ticket)
        else:
            _report_unread(self._ticket)


def _report_unread(ticket: int) -> None:
    if (found := _unread.pop(ticket, None)) is not None:
        events, death = found
        fields = {**death.fields(), "detail": "a job failed and nobody read its exception"}
        del fields["pool"]
        events.emit("job.unread", ERROR, **fields)


def report_all_unread() -> None:
    for ticket in list(_unread):
        _report_unread(ticket)


def forget_all_unread() -> None:
    _unread.clear()


class Ending(NamedTuple):
    """A job that did not succeed. With no `failure`, its caller withdrew it."""

    work: Work
    failure: Failure | None = None
    letter: DeadLetter | None = None  # what the handler gets; None unless the job is dead
    unread_matters: bool = True  # False when a shutdown's one warning covers it
    running: bool = False  # its worker still needs it, and empties it later
    given_back: bool = False  # to its outside stream, so it is no matter for the handler
    evicted: object = None  # a letter pushed out of the store, to be dropped outside the lock


def conclude(events: Events, endings: Iterable[Ending], progress: Callable[[], object]) -> None:
    """Every future is resolved before any user code runs, since that may be slow."""
    tell(events, resolve(events, endings), progress)


_Step = tuple[Ending, Sink | None, Event | None]


def resolve(events: Events, endings: Iterable[Ending]) -> list[_Step]:
    """Wake the callers. This runs no user code."""
    return [(ending, ending.work.sink, _resolve(events, ending)) for ending in endings]


def tell(events: Events, steps: list[_Step], progress: Callable[[], object]) -> None:
    for _, sink, event in steps:
        if sink is not None and event is not None:
            sink._run_callbacks()
            progress()
    for ending, _, event in steps:
        if event is not None:
            events.deliver(event)
        if ending.letter is not None and not ending.given_back:
            hand_over(events, ending.work, ending.letter)
            if ending.work.sink is None:
                _drop_frames(ending.letter.error)
        if not ending.running:
            ending.work.empty()
        progress()


def _resolve(events: Events, ending: Ending) -> Event | None:
    work, failure = ending.work, ending.failure
    sink = work.sink
    if failure is not None and ending.letter is not None:
        event = events.record(
            "job.dead",
            ERROR if sink is None else DEBUG,
            **work.describe(),
            attempt=ending.letter.attempts,
            error=failure.summary,
            traceback=failure.traceback,
        )
        if sink is not None:
            sink._fail(
                work, failure.error, Unread(events, event) if ending.unread_matters else None
            )
        return event
    if sink is not None:
        if failure is not None:
            sink._fail(work, failure.error, None)
        elif not sink._withdraw(work):
            return None
    return events.record("job.cancelled", DEBUG, **work.describe())


def withdrawn(events: Events, work: Work, sink: Sink) -> None:
    """The caller's own thread finishes a cancellation that it won."""
    work.drop_call()
    sink._run_callbacks()
    events.emit("job.cancelled", DEBUG, **work.describe())


def conclude_unrun(
    events: Events,
    dropped: list[Work],
    error: Callable[[], Exception],
    progress: Callable[[], object],
) -> None:
    """Jobs that a shutdown dropped. They keep their arguments, for its report."""
    futures = [work for work in dropped if work.sink is not None]
    handled = [
        work
        for work in dropped
        if work.sink is None and work.route.policy.on_dead_letter is not None
    ]
    for work in futures:
        assert work.sink is not None
        work.sink._fail(work, error(), None)
    for work in futures:
        assert work.sink is not None
        work.sink._run_callbacks()
        work.sink = None
        progress()
    for work in handled:
        cause = error()
        failure = Failure(cause, f"{type(cause).__name__}: {cause}", "")
        hand_over(events, work, letter_of(work, failure, 0))
        progress()


def letter_of(work: Work, failure: Failure, attempts: int, replayable: bool = False) -> DeadLetter:
    return DeadLetter(
        *(work.id, work.route.name, work.args, work.kwargs or {}, failure.error, attempts),
        *(failure.traceback, failure.summary, work.label, time.time(), replayable),
    )


def hand_over(events: Events, work: Work, letter: DeadLetter) -> None:
    handler = work.route.policy.on_dead_letter
    if handler is not None:
        try:
            handler(letter)
        except BaseException as error:
            events.fault("on_dead_letter", error, **work.describe())


def _drop_frames(error: BaseException | None) -> None:
    """A stored letter has its traceback as text, and must not pin the failed job's locals."""
    pending, seen = [error], set()
    while pending:
        if (error := pending.pop()) is not None and id(error) not in seen:
            seen.add(id(error))
            BaseException.with_traceback(error, None)
            pending += (error.__cause__, error.__context__)
            if isinstance(error, BaseExceptionGroup):
                pending += error.exceptions
