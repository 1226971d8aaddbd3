"""Gives back the jobs of processes that have died, and keeps count of who may have killed them."""

from collections.abc import Iterator
from math import inf

from glasspool.durable.backends.protocol import Backend, Change, StoredJob, Survey
from glasspool.durable.store.notes import Notes, read_notes, write_object
from glasspool.model.jobs import PAGE
from glasspool.threads.clock import clock

#: A silent owner is dead once it has been seen silent for this long. Its lease has run out by the
#: store's clock, but that clock may have jumped, or the store may have been away.
SILENCE_TIMEOUT = 3.0
#: After an outage, the other processes get this long to connect again.
RECONNECT_TIMEOUT = 8.0

#: Nobody can tell which job killed a process, so a crash counts against every job that it had.
#: After this many crashes a job is a suspect, and after one more it runs alone.
SUSPECT_AFTER = 3
#: A job is poison if a process then dies with no other job, or after this many deaths in all.
POISON_AFTER = 10


def suspicion_of(notes: Notes) -> int:
    """The job's `Delivery.suspicion`."""
    return int(min(max(notes.get("crashes", 0) - SUSPECT_AFTER + 1, 0), 2))


def taken_by(backend: Backend, survey: Survey, owner: str) -> Iterator[StoredJob]:
    for task in [task for task, count in survey.counts.items() if count.taken]:
        after = None
        while found := backend.find(task, "taken", None, after, PAGE):
            after = found[-1][0]
            yield from (job for _, job in found if job.owner == owner)


class Rescuer:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._silent_since: dict[str, float] = {}
        self._not_before = -inf

    @property
    def watching(self) -> bool:
        """Whether some owner is silent, so that its jobs may be about to come back."""
        return bool(self._silent_since)

    def note_outage(self) -> None:
        self._silent_since, self._not_before = {}, clock() + RECONNECT_TIMEOUT

    def rescue(self, survey: Survey) -> int:
        """Put the jobs of dead owners back in their places, and return how many there were."""
        now, rescued = clock(), 0
        others = {id: owner for id, owner in survey.owners.items() if id != self._backend.me}
        silent = [id for id, owner in others.items() if owner.status == "silent"]
        self._silent_since = {id: self._silent_since.get(id, now) for id in silent}
        for id, owner in others.items():
            given_up = max(self._silent_since.get(id, inf) + SILENCE_TIMEOUT, self._not_before)
            if owner.status == "dead" or now >= given_up:
                jobs = list(taken_by(self._backend, survey, id))
                rescued += self._backend.edit([_blamed(job, len(jobs) == 1) for job in jobs])
                # Its places under the shared limits are free only now, after its jobs are back.
                self._backend.forget(id)
                self._silent_since.pop(id, None)
        return rescued


def _blamed(job: StoredJob, alone: bool) -> Change:
    notes = read_notes(job.notes)
    last_chance = suspicion_of(notes) > 1
    notes["crashes"] = notes.get("crashes", 0) + 1
    if (last_chance and alone) or notes["crashes"] >= POISON_AFTER:
        notes["poison"] = True
    return Change(job, "ready", write_object(notes), in_place=True)
