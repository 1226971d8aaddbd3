"""Reading and steering pools through their store, from any machine."""

import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Self

from glasspool.attach import jobs, messages
from glasspool.attach.errors import ControlError
from glasspool.attach.reader import Member, Reader
from glasspool.attach.verbs import READ_TIMEOUT
from glasspool.attach.wire import Filter, ListedJob, Page, Query, Reply, Snapshot
from glasspool.durable.store import Store, StoreError, letters
from glasspool.model.sources import TaskBacklog
from glasspool.model.stats import Stats
from glasspool.model.text import clean
from glasspool.model.trends import Trend


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (StoreError, ValueError, ModuleNotFoundError) as error:
        raise ControlError(clean(str(error))) from None


class Stored(Member):
    """The jobs that a store keeps for one pool name."""

    refusal = "that needs a live process"

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name = store, name
        with closing(store.open(name)) as backend:
            counts = backend.count()
        tasks = {
            task: TaskBacklog(ready=n.ready, scheduled=n.scheduled, taken=n.taken, dead=n.dead)
            for task, n in counts.items()
        }
        source = replace(letters.totals(backend.address, counts, consuming=False), tasks=tasks)
        stats = Stats(name=clean(name), state="stopped", max_workers=0, sources=(source,))
        self.last = Snapshot(0, "", 0.0, stats, Trend(), time=time.time())

    def snapshot(self, query: Query) -> Snapshot:
        return self.last

    def _letters(self, wanted: Filter) -> list[ListedJob]:
        with _explained(), closing(self._store.open(self._name)) as backend:
            pages = letters.pages_of_letters(backend)
            every = [jobs.letter(one, "") for page in pages for one in page]
        return [one for one in reversed(every) if jobs.matches(one, wanted)]

    def jobs(self, wanted: Filter) -> Page:
        return Page(jobs.present(self._letters(wanted), wanted))

    def count(self, wanted: Filter) -> int:
        return len(self._letters(wanted))

    def replay(self, wanted: Filter) -> Reply:
        return self._act("replay", wanted)

    def purge(self, wanted: Filter) -> Reply:
        return self._act("purge", wanted)

    def _act(self, verb: str, wanted: Filter) -> Reply:
        ids = [str(one.id) for one in self._letters(wanted)]
        with _explained(), closing(self._store.open(self._name)) as backend:
            done = getattr(letters, verb)(backend, ids)
        return Reply(messages.counted(verb, done), jobs=done)


class StoreReader(Reader):
    """The pools that use the store at `address`, and that `target` names."""

    live = True

    def __init__(self, address: str, target: str | None = None) -> None:
        super().__init__((), target)
        with _explained():
            self._store = Store(address)
        self.place = clean(self._store.path or "the store")

    def refresh(self, timeout: float = READ_TIMEOUT) -> Self:
        if (path := self._store.path) and not (os.path.isfile(path) and os.path.getsize(path)):
            raise ControlError(f"there is no store at {self.place}")
        with _explained(), closing(self._store.open("any")) as backend:
            found = [Stored(self._store, name) for name in sorted(backend.pools())]
        self.members = [one for one in found if one.matches(self.target)]
        return self
