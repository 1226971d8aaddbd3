"""The dead letters that a pool keeps in memory. `Letters` is used only under the lock."""

import time
from collections import OrderedDict
from heapq import merge
from itertools import count

from glasspool.engine.entry import Entry, Late
from glasspool.model.events import Event, Events
from glasspool.model.failure import Failure
from glasspool.model.outcomes import DeadLetter


class Death:
    """How a job died. It becomes a `DeadLetter` only when somebody asks for one."""

    __slots__ = (
        *("attempts", "call", "carrier", "error", "id", "label", "late", "number", "reserved"),
        *("kind", "spec", "steps", "summary", "time", "traceback"),
    )

    def __init__(self, job: Entry, kept: Failure, attempts: int) -> None:
        self.id, self.spec, self.label = job.id, job.spec, job.label
        self.summary, self.traceback, self.kind = kept.summary, kept.traceback, kept.kind
        self.attempts = attempts
        self.time = time.time()
        self.number = 0
        self.late: Late | None = None
        self.reserved = False  # A replay is pushing it now.
        self.steps = count()  # See `Completion.withdraw_letter`.
        # A job with a future leaves only text, since its caller has the rest.
        pushed = job.sink is None
        self.call = job.record() if pushed else None
        self.error = kept.error if pushed else None
        self.carrier = job.carrier if pushed else None

    @property
    def replayable(self) -> bool:
        return self.call is not None and self.late in (None, "failed")

    def record_in(self, events: Events, level: int) -> Event:
        """Record `job.dead`. Its fields go by position: keywords cost a failing job 3% more."""
        job = self.id, self.spec.name, self.label, self.attempts
        times, of_pools = (None,) * 3, (None,) * 4  # A death has no use for these fields.
        error = self.summary, self.traceback
        return events.record("job.dead", level, *job, *times, *error, *of_pools, self.kind)

    def note_late(self, job: Entry, late: Late) -> None:
        self.late = late
        if (sink := job.sink) is not None:  # A callback thread may clear `sink` at any moment.
            sink._note_late(late)

    def letter(self, job: Entry | None = None, error: BaseException | None = None) -> DeadLetter:
        """The letter to keep, or with `job` and `error` the whole one that a handler gets."""
        call = self.call or (None if job is None else job.record())
        return DeadLetter(
            id=self.id,
            task=self.spec.name,
            args=call.args if call else None,
            kwargs=call.kwargs if call and call.args is not None else None,
            function=(self.spec.function or call.fn) if call else None,
            error=self.error if error is None else error,
            attempts=self.attempts,
            traceback=self.traceback,
            summary=self.summary,
            label=self.label,
            time=self.time,
            replayable=self.replayable,
            still_running=self.late == "running",
        )


class Letters:
    """The newest dead letters. Those of futures are evicted first, as a push has no other copy."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.evicted = 0
        self._pushes: OrderedDict[int | str, Death] = OrderedDict()
        self._texts: OrderedDict[int | str, Death] = OrderedDict()
        self._numbers = count()

    def __len__(self) -> int:
        return len(self._pushes) + len(self._texts)

    def add(self, death: Death) -> Death | None:
        """Keep a letter, and return any that was evicted to make room."""
        death.number = next(self._numbers)
        (self._texts if death.call is None else self._pushes)[death.id] = death
        if len(self._pushes) + len(self._texts) <= self.capacity:
            return None
        self.evicted += 1
        return (self._texts or self._pushes).popitem(last=False)[1]

    def all(self) -> list[Death]:
        """Every letter, oldest first."""
        kinds = list(self._pushes.values()), list(self._texts.values())
        return list(merge(*kinds, key=lambda death: death.number))

    def reserve(self, deaths: list[Death], into: list[Death]) -> None:
        """Set letters aside for one replay, so that two replays never push the same one."""
        for death in deaths:
            if death.replayable and not death.reserved and death.id in self._pushes:
                death.reserved = True
                into.append(death)

    def release(self, reserved: list[Death]) -> None:
        for death in reserved:
            death.reserved = False

    def remove(self, deaths: list[Death]) -> int:
        """Forget these letters, and return how many were still here."""
        kinds = [self._texts if death.call is None else self._pushes for death in deaths]
        return sum(
            bool(kind.pop(death.id, None)) for kind, death in zip(kinds, deaths, strict=True)
        )
