"""`Engine`: a pool without its public face. Threads and registries hold this, never the `Pool`."""

import math
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from time import monotonic
from types import FunctionType, MethodType
from typing import Any, TypeVar

from glasspool.engine import snapshot
from glasspool.engine.door import BLOCK, REFUSE
from glasspool.engine.endings import Ending, conclude
from glasspool.engine.letters import Stored
from glasspool.engine.limits import Limits
from glasspool.engine.scheduler import Scheduler
from glasspool.engine.settings import Settings
from glasspool.engine.tally import Tally
from glasspool.engine.work import Route
from glasspool.events import INFO, Events, Log
from glasspool.protocols import Ids, Source
from glasspool.records import checks
from glasspool.records.errors import PoolClosed, PoolDeadlock, PoolError
from glasspool.records.naming import innermost, name_of
from glasspool.records.options import Policy, RateLimit, check_rate_limit
from glasspool.records.stats import (
    MAX_TASK_NAMES,
    OTHER,
    DeadLetter,
    JobRecord,
    RunningJob,
    ShutdownReport,
    State,
    Stats,
    WaitingJob,
)
from glasspool.records.text import clean
from glasspool.threads.identity import HOLDERS, PARENT, here, must_not_wait
from glasspool.threads.timer import timer
from glasspool.threads.waker import Waker

T = TypeVar("T")

MAX_NAME = 200
_MAX_ROUTES = 1000


class Engine:
    """Implements `protocol.Watched`, whose docstrings hold for it."""

    def __init__(
        self, settings: Settings, policy: Policy, log: Log, watch: Callable[["Engine"], object]
    ) -> None:
        self.name = settings.name
        self.policy = policy
        self.events = Events(settings.name, log)
        self.sources: list[Source] = []
        self._watch = watch
        self._tallies: dict[str, Tally] = {}
        self._routes: dict[object, Route] = {}
        self._end_hooks: list[Callable[[], object]] = []
        self._use(settings)

    def _use(self, settings: Settings) -> None:
        self.settings = settings
        self.scheduler = Scheduler(settings, self.events, self._ended)
        self.admit = self.scheduler.door.admit

    def start(self) -> None:
        self.scheduler.ticker.on_first_use = None
        timer.live.add(self)
        try:
            timer.start()
            self._watch(self)
        except BaseException:
            self._ended()
            raise
        self.events.emit("pool.started", INFO, max_workers=self.settings.max_workers)

    def restart_in_child(self) -> None:
        """After a fork: leave the parent's jobs behind, and wake up empty on first use."""
        old = self.scheduler
        old.inherited, HOLDERS[old] = True, PARENT
        old.crew.poked = True  # for good, so that an open `imap` never sends the timer there
        limit = old.window.limit if old.window else None
        for tally in self._tallies.values():
            tally.reset()
        self.events.recent.clear()
        self.sources, self._end_hooks = [], []
        self._use(replace(self.settings, max_workers=old.crew.size, rate_limit=limit, paused=False))
        self.scheduler.ticker.on_first_use = self.start

    def on_end(self, fn: Callable[[], object]) -> None:
        self._end_hooks.append(fn)
        if self.scheduler.shutdown.finished:
            self._ended()

    def _ended(self) -> None:
        try:
            while self._end_hooks:
                self._end_hooks.pop()()
        finally:
            timer.live.discard(self)

    # Routes.

    def route(self, name: str, policy: Policy, limits: Limits) -> Route:
        name = clean(name, MAX_NAME)
        tallies = self._tallies
        counted = name if name in tallies or len(tallies) < MAX_TASK_NAMES else OTHER
        tally = tallies.get(counted) or tallies.setdefault(counted, Tally(counted))
        return Route(name, tally, policy, limits)

    def route_for(self, fn: Any, args: tuple[Any, ...]) -> Route:
        """The route of a bare function, under the pool's policy. It keeps no hold on `fn`."""
        key: object
        if type(fn) is FunctionType:
            key = fn.__qualname__, fn.__name__
        elif type(fn) is MethodType:
            return self.route_for(fn.__func__, ())
        elif (inner := innermost(fn, args)) is not fn:
            return self.route_for(inner, ())
        else:
            key = name_of(fn)
        if (route := self._routes.get(key)) is not None:
            return route
        if len(self._routes) > _MAX_ROUTES:
            self._routes.clear()
        route = self.route(name_of(fn), self.policy, Limits())
        return self._routes.setdefault(key, route)

    # Reading.

    @property
    def state(self) -> State:
        return self.scheduler.shutdown.state

    @property
    def closed(self) -> bool:
        return self.scheduler.door.closed

    @property
    def max_workers(self) -> int:
        return self.scheduler.crew.size

    def stats(self) -> Stats:
        scheduler, tallies = self.scheduler, self._tallies
        streams = tuple(source.stats() for source in list(self.sources))
        intruding = scheduler.held_here()
        return scheduler.call(
            lambda: snapshot.stats(scheduler, list(tallies.values()), streams, intruding),
            reading=True,
        )

    def running(self) -> list[RunningJob]:
        read = partial(snapshot.running, self.scheduler, self.scheduler.held_here())
        return self.scheduler.call(read, reading=True)

    def waiting(self, limit: int = 50) -> list[WaitingJob]:
        return self.scheduler.call(partial(snapshot.waiting, self.scheduler, limit)) or []

    # Dead letters.

    def dead_letters(self) -> list[DeadLetter]:
        stored = self.scheduler.letters.stored
        letters = self.scheduler.call(lambda: [s.letter for s in stored.values()], reading=True)
        return letters + [each for source in list(self.sources) for each in source.dead_letters()]

    def replay(self, ids: Ids = None, *, block: bool = True) -> int:
        scheduler, letters = self.scheduler, self.scheduler.letters
        wanted, outside = _sort_ids(ids)
        reserved: list[Stored] = []
        count = 0
        try:
            scheduler.call(partial(letters.reserve, wanted, reserved))
            for stored in reserved:
                letter = stored.letter
                assert stored.again is not None and letter.args is not None  # noqa: PT018
                self.admit(
                    *stored.again, letter.args, letter.kwargs, None, BLOCK if block else REFUSE
                )
                scheduler.post(partial(letters.remove, [letter.id]))
                count += 1
        except PoolError as error:
            error.accepted = count
            raise
        finally:
            scheduler.post(partial(letters.release, reserved))
        return count + sum(source.replay(outside) for source in self._sources_for(outside))

    def purge(self, ids: Ids = None) -> int:
        wanted, outside = _sort_ids(ids)
        removed = self.scheduler.call(partial(self.scheduler.letters.remove, wanted)) or ()
        return len(removed) + sum(source.purge(outside) for source in self._sources_for(outside))

    def _sources_for(self, ids: list[str] | None) -> list[Source]:
        return list(self.sources) if ids is None or ids else []

    # Steering.

    def cancel(self, job_id: int) -> bool:
        return bool(self.scheduler.call(partial(self.scheduler.settler.cancel_id, job_id)))

    def pop(self) -> JobRecord | None:
        return None if self.scheduler.held_here() else self._pull(self.scheduler.settler.pop)

    def _pull(self, cancel: Callable[[list[Ending]], T]) -> T | None:
        """Cancel jobs, and run their callbacks on this thread as the standard library does."""
        scheduler = self.scheduler
        endings: list[Ending] = []
        served = here.scheduler
        try:
            value = scheduler.call(partial(cancel, endings))
            here.scheduler = scheduler  # the pool waits for these callbacks: they must not wait too
            conclude(self.events, endings, scheduler.shutdown.note_progress)
            return value
        finally:
            here.scheduler = served
            try:
                scheduler.post(partial(scheduler.settler.pulled, endings))
            except KeyboardInterrupt:  # perhaps before it was posted, and a drain would never end
                scheduler.post(partial(scheduler.settler.pulled, endings))
                raise

    def pause(self) -> None:
        if self.scheduler.door.closed:
            raise PoolClosed(f"pool {self.name!r} is {self.state}, and cannot be paused")
        if self.scheduler.call(partial(self._set_paused, True)):
            self.events.emit("pool.paused", INFO)

    def resume(self) -> None:
        if self.scheduler.call(partial(self._set_paused, False)):
            self.events.emit("pool.resumed", INFO)

    def _set_paused(self, paused: bool) -> bool:
        scheduler = self.scheduler
        changed = scheduler.paused != paused and not scheduler.shutdown.begun
        if changed:
            scheduler.paused = paused
        return changed

    def resize(self, max_workers: int) -> None:
        checks.check_count("max_workers", max_workers, 1)
        self.scheduler.call(partial(self.scheduler.resize, max_workers))
        self.events.emit("pool.resized", INFO, max_workers=max_workers)

    def set_rate_limit(self, limit: RateLimit | None) -> None:
        check_rate_limit(limit)
        self.scheduler.call(partial(self.scheduler.set_rate_limit, limit))
        self.events.emit("pool.rate_limit_set", INFO, detail=str(limit) if limit else "no limit")

    # Waiting and ending.

    def may_wait(self) -> bool:
        own = self.scheduler in (here.scheduler, here.worker and here.worker.scheduler)
        return not (own or must_not_wait() or sys.is_finalizing())

    def wait_idle(self, timeout: float | None = None) -> bool:
        _deadline(timeout)
        scheduler = self.scheduler
        if timeout is None and not self.may_wait():
            raise PoolDeadlock("wait_idle() from the pool's own thread would wait for itself")
        waiters = scheduler.shutdown.idle_waiters
        waker = Waker()
        try:
            scheduler.call(partial(scheduler.shutdown.add_idle_waiter, waker))
            if waker.get(timeout):
                return True
            scheduler.call(bool)  # the worker that took the request counted as busy until now
            return bool(waker.messages)
        finally:
            waiters.discard(waker)

    def drain(self, timeout: float | None = None, wait: bool = True) -> ShutdownReport:
        return self._end(False, timeout, wait, _deadline(timeout))

    def stop(self, timeout: float | None = None, wait: bool = True) -> ShutdownReport:
        return self._end(True, timeout, wait, _deadline(timeout))

    def close(self, wait: bool = True) -> ShutdownReport:
        """End in the way that the pool's options name. Any shutdown's timeout ends the wait."""
        settings = self.settings
        return self._end(settings.shutdown_mode == "immediate", settings.shutdown_timeout, wait, 0)

    def release(self) -> None:
        """Nothing references the `Pool` any more: finish its work and free its threads."""
        if self.scheduler.ticker.on_first_use is None:
            self.scheduler.shutdown.request(False, None)

    def shutdown(self, wait: bool, cancel_futures: bool) -> None:
        if cancel_futures:
            self._pull(self.scheduler.shutdown.begin_and_cancel)
        self._end(False, None, wait, math.inf, strict=True)

    def _end(
        self, stop: bool, timeout: float | None, wait: bool, until: float, strict: bool = False
    ) -> ShutdownReport:
        scheduler = self.scheduler
        scheduler.shutdown.request(stop, timeout, strict)
        if wait and self.may_wait():
            self.wait_closed(until)
        elif wait:
            scheduler.call(bool)  # so that the report covers this request
        return scheduler.shutdown.report()

    def wait_closed(self, until: float = 0) -> None:
        """As `Shutdown.wait`. Ctrl-C stops the pool, and a second one gives up."""
        shutdown = self.scheduler.shutdown
        try:
            shutdown.wait(until)
        except KeyboardInterrupt:
            if shutdown.interrupted:
                shutdown.abandoned = True
            elif not self.settings.transparent:
                self.interrupt()
                self.wait_closed()
            raise

    def interrupt(self) -> None:
        """The program got a Ctrl-C."""
        self.scheduler.shutdown.interrupted = True
        self.scheduler.shutdown.request(True, self.settings.shutdown_timeout)


def _deadline(timeout: float | None) -> float:
    if timeout is None:
        return math.inf
    checks.check_seconds("timeout", timeout)
    return monotonic() + timeout


def _sort_ids(ids: Ids) -> tuple[list[int | str] | None, list[str] | None]:
    """The ids of the pool's own letters, and those that name entries of an outside stream."""
    if ids is None:
        return None, None
    listed: list[int | str] = [ids] if isinstance(ids, int | str) else list(ids)
    for each in listed:
        if type(each) not in (int, str):
            raise checks.refuse(TypeError, "ids", "ids of dead letters", each)
    return listed, [each for each in listed if isinstance(each, str)]
