"""Reporting how a job ended: to its future, the log, its callbacks and its handler.

All of this runs outside the lock, after the scheduler has counted the job.
"""

from collections.abc import Callable, Sequence
from typing import Any

from glasspool.engine.entry import CANCELLED, Entry, declared
from glasspool.engine.letters import Death
from glasspool.engine.outbox import Ending
from glasspool.engine.unread import UnreadFailure
from glasspool.model.events import DEBUG, ERROR, WARNING, Events
from glasspool.model.lazy import check_ran
from glasspool.threads.clock import clock


class Completion:
    def __init__(self, events: Events, owed_letters: set[Entry]) -> None:
        self._events = events
        self._owed_letters = owed_letters
        self._warned_of_eviction = False
        #: When a callback or handler last returned. A shutdown waits while this keeps moving.
        self.progress_at = 0.0

    def conclude(self, endings: Sequence[Ending]) -> None:
        self.resolve(endings)
        self.tell(endings)

    def resolve(self, endings: Sequence[Ending]) -> None:
        """Give each job's outcome to its future, and wake its waiters. This runs no user code."""
        events = self._events
        for ending in endings:
            job, error, death = ending.job, ending.error, ending.death
            sink, unread = job.sink, None
            if death is not None and error is not None:
                pushed = job.pushed
                ending.event = event = death.record_in(events, ERROR if pushed else DEBUG)
                if not (pushed or ending.expected):
                    unread = UnreadFailure(events, event, error, job.from_log, job.carrier)
            if sink is not None and error is not None:
                sink._fail(job, error, unread)
            elif sink is not None and not sink._withdraw(job):
                continue  # The caller that cancelled the job runs its callbacks.
            ending.sink = sink
            if job.state is CANCELLED:
                ending.event = events.record("job.cancelled", DEBUG, **job.describe())

    def tell(self, endings: Sequence[Ending]) -> None:
        """Run the callbacks, the log and the handlers of resolved endings, which may be slow."""
        for ending in endings:
            if ending.sink is not None:
                ending.sink._run_callbacks()
                self.progress_at = clock()
        for ending in endings:
            job, event = ending.job, ending.event
            if event is not None and self._events.wanted(event.level):
                job.carrier(self._events.deliver, event, ending.error, job.from_log)
            if ending.death is not None and job.spec.policy.on_dead_letter is not None:
                self._hand_over(job, ending.death, ending.error)
            if ending.evicted is not None and ending.evicted.call is not None:
                self._warn_of_eviction(ending.evicted, job)
            if not job.overdue:  # A timed-out thread needs the sink later, to report its outcome.
                job.empty()
                job.sink = None
            self.progress_at = clock()

    def conclude_unrun(self, dropped: list[Entry], make_error: Callable[[], Exception]) -> None:
        """Fail the jobs that a shutdown dropped. They keep their arguments, for its report."""
        sinks = [(job, job.sink) for job in dropped if job.sink is not None]
        pushes = [job for job in dropped if job in self._owed_letters] if self._owed_letters else []
        for job, sink in sinks:
            sink._fail(job, make_error(), None)
        for job, sink in sinks:
            sink._run_callbacks()
            job.sink, self.progress_at = None, clock()
        for job in pushes:
            error = make_error()
            self._hand_over(job, Death(job, declared(error), 0), error)
            self.progress_at = clock()

    def _hand_over(self, job: Entry, death: Death, error: BaseException | None) -> None:
        self._call_handler(job, job.spec.policy.on_dead_letter, death, error)
        self._owed_letters.discard(job)
        if death.late is not None:
            self.withdraw_letter(job, death)

    def withdraw_letter(self, job: Entry, death: Death) -> None:
        """Tell a handler that has a `withdraw` method that a job which timed out has succeeded.

        The handler's thread calls this after the letter, and the job's thread after its success.
        They race, so whichever comes second does it.
        """
        withdraw = getattr(job.spec.policy.on_dead_letter, "withdraw", None)
        if withdraw is not None and next(death.steps):
            self._call_handler(job, withdraw, death, None)

    def _call_handler(
        self, job: Entry, handler: Any, death: Death, error: BaseException | None
    ) -> None:
        try:
            check_ran("the handler", job.carrier(handler, death.letter(job, error)))
        except BaseException as raised:
            self._events.fault("on_dead_letter", raised, job.from_log, **job.describe())

    def _warn_of_eviction(self, evicted: Death, cause: Entry) -> None:
        only_copy = evicted.spec.policy.on_dead_letter is None
        if only_copy and evicted.id != cause.id and not self._warned_of_eviction:
            self._warned_of_eviction = True
            detail = (
                "max_dead_letters is reached, so the oldest dead pushes can no longer be "
                "replayed: keep them with on_dead_letter=DeadLetterFile(...) or a store"
            )
            self._events.emit("pool.letters_evicted", WARNING, detail=detail)
