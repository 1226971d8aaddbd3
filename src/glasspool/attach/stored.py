"""Reading and steering pools through their store, from any machine."""

import getpass
import os
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import Any, Literal, Self

from glasspool.attach import jobs, messages, orders, published, verbs
from glasspool.attach.errors import ControlError, Refused
from glasspool.attach.reader import Member, Reader
from glasspool.attach.records import Written
from glasspool.attach.verbs import READ_TIMEOUT, Q, T, Verb
from glasspool.attach.wire import Filter, Order, Query, Reply, Snapshot
from glasspool.durable.store import Backlog, StoreError
from glasspool.model.stats import Stats
from glasspool.model.text import clean, redact
from glasspool.model.trends import Point, Trend
from glasspool.observe.ledger import Total
from glasspool.observe.wording.words import through_store

SILENT_AFTER = 7.0  # seconds with no new summary, after which a process's figures count as old


@lru_cache(maxsize=256)
def _unpack(text: str) -> tuple[published.Summary | None, float]:
    """Decode a summary once, and note when it was first seen, which needs no common clock."""
    return published.unpack(text), time.monotonic()


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (StoreError, ValueError, ModuleNotFoundError) as error:
        raise ControlError(redact(str(error))) from None


def _operator() -> str:
    try:
        user = os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):
        user = f"user {os.geteuid()}"
    return f"{user} (glasspool on {socket.gethostname()}, pid {os.getpid()})"


class Stored(Member):
    """The jobs and orders that a store keeps for one name. It stands for a pool with no process."""

    def __init__(self, backlog: Backlog, name: str) -> None:
        self.backlog, source = backlog, backlog.stats()
        paused = source.orders and any(one[:2] == ("paused", None) for one in backlog.orders())
        stats = Stats(
            name=clean(name),
            state="paused" if paused else "stopped",
            max_workers=0,
            sources=(source,),
        )
        point = Point(-1, 0, 0, 0, 0, None, None, source.ready)
        self.last = Snapshot(0, "", 0.0, stats, Trend(), points=(point,), time=time.time())

    def ask(self, verb: Verb[Q, T], request: Q) -> T:
        answer: Any
        with _explained():
            if isinstance(request, Order):
                answer = orders.keep(self.backlog, request, _operator())
            elif not isinstance(request, Filter):  # With no process, there is nothing else to read.
                answer = self.last if verb is verbs.SNAPSHOT else verb.merge([])
            elif verb.method == "GET":
                answer = (jobs.page if verb is verbs.JOBS else jobs.count)(self.backlog, request)
            else:
                answer = jobs.act(verb.name, self.backlog, request, _operator())
                if answer.jobs:
                    self.backlog.order(None, by=_operator(), **{verb.name: answer.message})
        return answer  # type: ignore[no-any-return]


class Published(Written):
    """A process on any host, as it last described itself to its store."""

    refusal = "a process tells that only on its own host, without --store"

    def __init__(
        self, instance: str, summary: published.Summary, seen: float, stored: Snapshot, place: str
    ) -> None:
        self.instance, self.moment, self.past_events = instance, summary.moment, summary.events
        shot, (backlog,) = summary.moment.snapshot, stored.stats.sources
        stats = shot.stats
        own = next(iter(stats.stores), backlog)
        link = replace(backlog, consuming=own.consuming, stalled_for=own.stalled_for)
        stats = replace(stats, sources=(link, *stats.streams))
        age = time.monotonic() - seen
        findings = tuple(replace(x, remedy=through_store(x.remedy, place)) for x in shot.findings)
        self.last = replace(
            shot, stats=stats, findings=findings, silent_for=age * (age > SILENT_AFTER)
        )


class StoreReader(Reader):
    """The pools of every host that use the store at `address`, and that `target` names."""

    live = True

    def __init__(self, address: str, target: str | None = None) -> None:
        super().__init__((), target)
        self.place, self._address = redact(address), address
        self._backlogs: dict[str, Backlog] = {}  # Its narrowed readers share these.
        self._stored: dict[str, Stored] = {}
        self._asked_to_end: set[str] = set()

    def __exit__(self, *error: object) -> None:
        while self._backlogs and not self.name:
            self._backlogs.popitem()[1].close()

    def refresh(self, timeout: float = READ_TIMEOUT) -> Self:
        found: list[Member] = []
        stored = {}
        with _explained():
            names = [*self._backlogs] if self.name else Backlog.names(self._address)
            wanted = self.name or (self.target if self.target in [*map(clean, names)] else None)
            for name in (name for name in names if wanted in (None, clean(name))):
                if name not in self._backlogs:
                    self._backlogs[name] = Backlog.open(self._address, name)
                home = stored[clean(name)] = Stored(self._backlogs[name], name)
                summaries = {id: _unpack(text) for id, text in home.backlog.members().items()}
                processes = [
                    Published(id, x, seen, home.last, self.place)
                    for id, (x, seen) in summaries.items()
                    if x
                ]
                found += sorted(processes, key=lambda one: (one.last.host, one.last.pid)) or [home]
        self._stored, self.members = stored, [one for one in found if one.matches(self.target)]
        return self

    def totals(self, timeout: float) -> dict[tuple[str, int], list[Total]]:
        def total(shot: Snapshot) -> Total:
            fields = {name: getattr(shot.stats, name) for name in Stats.__dataclass_fields__}
            return Total(**fields, findings=tuple(one.kind for one in shot.findings))

        return {
            (getattr(one, "instance", one.name), one.last.pid): [total(one.last)]
            for one in self.refresh().members
        }

    def _asked(self, verb: Verb[Any, Any]) -> Sequence[Member]:
        """The store answers for jobs and orders, and the processes for everything else."""
        if verb.request is Query:
            return self.members
        one_process = any(self.target not in (None, x.name) for x in self.members)
        if verb.request is not Filter and one_process:
            raise Refused("a store steers every process of a name: steer one on its own host", 409)
        return [self._stored[name] for name in dict.fromkeys(one.name for one in self.members)]

    def shut_down(self, how: Literal["drain", "stop"], timeout: float | None = None) -> Reply:
        self._asked(verbs.SHUTDOWNS[how])
        if timeout is not None:
            raise Refused("a store carries no timeout: give one on each host, without --store")
        self._asked_to_end = {one.last.origin for one in self.members if one.last.pid}
        if not self._asked_to_end:
            raise Refused("no process runs this pool", 409)
        with _explained():
            self._stored[self.name].backlog.order(None, by=_operator(), shutdown=how)
        return Reply(messages.asked(how, None))

    def wait(self, timeout: float) -> bool:
        """Wait for the processes that were asked to end. They leave no report in a store."""
        time.sleep(timeout)
        there = {one.last.origin for one in self.refresh().members if one.last.pid}
        return bool(there & self._asked_to_end if self._asked_to_end else there)
