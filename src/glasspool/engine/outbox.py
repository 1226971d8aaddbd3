"""What the scheduler has decided but may not do under its lock, since it runs user code."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from glasspool.engine.entry import Entry, Sink
from glasspool.engine.letters import Death
from glasspool.model.events import Event, Events

T = TypeVar("T")


class Ending:
    """A job that has ended, other than by success, and whose caller has yet to hear of it."""

    __slots__ = ("death", "error", "event", "evicted", "expected", "job", "sink")

    def __init__(
        self, job: Entry, error: BaseException | None = None, death: Death | None = None
    ) -> None:
        self.job = job
        self.error = error  # This is None if the job was withdrawn while it waited.
        self.death = death  # This is None unless the job is dead.
        self.expected = False  # A shutdown has warned of this death, so it is not logged as unread.
        self.evicted: Death | None = None  # This letter made room, and is dropped outside the lock.
        # `Completion.resolve` sets these: whose callbacks to run, and what to log.
        self.sink: Sink | None = None
        self.event: Event | None = None


class Outbox:
    """Work that is queued under the lock, for the timer to give to future and callback threads."""

    def __init__(self, events: Events, poke: Callable[[], None]) -> None:
        self._events = events
        self._poke = poke
        self._endings: list[Ending] = []
        self._calls: list[Callable[[], object]] = []
        #: How many calls and lists of endings are not done yet. A drain waits for them.
        self.unfinished = 0
        #: These jobs have ended, and their `on_dead_letter` has not returned yet.
        self.owed_letters: set[Entry] = set()

    def owe_letter(self, job: Entry) -> None:
        if job.spec.policy.on_dead_letter is not None:
            self.owed_letters.add(job)

    def conclude(self, ending: Ending) -> None:
        if not self._endings:
            self.unfinished += 1
            self._poke()
        self._endings.append(ending)

    def call(self, fn: Callable[..., object], *args: Any) -> None:
        self.unfinished += 1
        self._calls.append(partial(fn, *args))
        self._poke()

    def announce(self, name: str, level: int, **fields: Any) -> None:
        event = self._events.record(name, level, **fields)
        if self._events.wanted(level):
            self.call(self._events.deliver, event)

    def take(self) -> tuple[list[Ending], list[Callable[[], object]]]:
        taken, self._endings, self._calls = (self._endings, self._calls), [], []
        return taken

    def done(self) -> None:
        self.unfinished -= 1


class CallerEndings:
    """Endings that a caller concludes on its own thread. Its methods run under the lock."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self.endings: list[Ending] = []

    def fill(self, cancel: Callable[[list[Ending]], T]) -> T:
        value = cancel(self.endings)
        self._outbox.unfinished += bool(self.endings)
        return value

    def close(self) -> None:
        """Give the outbox any endings that a Ctrl-C left unconcluded. A second call is harmless."""
        self._outbox.unfinished -= bool(self.endings)
        for ending in self.endings:
            if ending.job.sink is not None:
                self._outbox.conclude(ending)
        self.endings = []
