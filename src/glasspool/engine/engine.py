"""`Engine`: a pool without its public face. Threads and registries hold this, never the `Pool`."""

import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import inf
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

from glasspool.engine import steering
from glasspool.engine.admission import DRAINING, LINGERING, REFUSING, STOPPING
from glasspool.engine.context import calling_pool
from glasspool.engine.entry import Receipt, TaskSpec
from glasspool.engine.intake import Intake, inline_runners
from glasspool.engine.lock import noop
from glasspool.engine.outbox import CallerEndings, Ending
from glasspool.engine.runtime import Runtime
from glasspool.engine.scheduler import Scheduler
from glasspool.engine.settings import Settings
from glasspool.engine.tasks import Tasks
from glasspool.engine.workers import current
from glasspool.model import checks
from glasspool.model.errors import PoolClosed, PoolDeadlock
from glasspool.model.events import INFO, Events, Log
from glasspool.model.options import Policy, RateLimit, check_concurrency, check_rate_limits
from glasspool.model.outcomes import DeadLetter, JobRecord, ShutdownReport, State
from glasspool.rules.limits import Limits
from glasspool.threads import hooks
from glasspool.threads.clock import clock
from glasspool.threads.identity import must_not_wait, refuse_late_patch
from glasspool.threads.timer import timer
from glasspool.threads.waker import Waker

if TYPE_CHECKING:
    from glasspool.model.jobs import Home
    from glasspool.model.sourcing import Delivery, Fate, JobStore, Request, Source
    from glasspool.model.stats import RunningJob, Stats, WaitingJob

T = TypeVar("T")

#: The pools of this process that have started and not ended.
live: set["Engine"] = set()


class Engine:
    """Implements `sourcing.Host`, where most of these methods are described."""

    def __init__(
        self,
        settings: Settings,
        policy: Policy,
        rates: tuple[RateLimit, ...],
        log: Log,
        on_start: Callable[["Engine"], object],
    ) -> None:
        # The snapshot's records would add a sixth to `import glasspool`, so they wait for a pool.
        with hooks.no_fork():
            from glasspool.engine import snapshot

        self._snapshot = snapshot
        self.name = settings.name
        self.events = Events(settings.name, log)
        self.tasks = Tasks(policy)
        self.limits = Limits(rates=rates)
        self._on_start = on_start
        self.store: JobStore | None = None
        #: By setting and task, what the program had set before an operator changed it.
        self._defaults: dict[tuple[str, str | None], Any] = {}
        self._reset(settings)
        self.intake = Intake(self.runtime.scheduler, self.wake)

    def _reset(self, settings: Settings) -> None:
        self.settings = settings
        self.runtime = Runtime(settings, self.limits, self.events, self._ended)
        self.sources: list[Source] = self.runtime.scheduler.sources
        self._end_hooks: list[Callable[[], object]] = []
        self._asleep, self._waking, self._wake_lock = True, False, threading.RLock()

    def wake(self) -> None:
        hooks.notice_fork()
        if not self._asleep:
            return
        with self._wake_lock:  # No other thread's job may start before the observers are set up.
            if self._asleep and not self._waking:
                self._waking = True
                try:
                    self._start()
                finally:
                    self._waking = False

    def _start(self) -> None:
        refuse_late_patch()
        live.add(self)
        timer.regular.add(self.events.refresh)
        try:
            timer.start()
            self._on_start(self)
        except BaseException:
            self._ended()
            raise
        self._asleep = False
        self._update_intake()
        self.events.emit("pool.started", INFO, max_workers=self.max_workers)

    def _update_intake(self) -> None:
        self.intake.must_prepare = self._asleep or self.limits.weighted or hooks.forks_in_secret()

    def restart_in_child(self) -> None:
        """After a fork: leave the parent's jobs behind, and wake up empty on first use."""
        old = self.runtime.scheduler
        old.lock.leave_to_parent()
        for tally in self.tasks.tallies.values():
            tally.reset()
        self.tasks.listeners.clear()
        self.tasks.loop.forget()
        self.events.recent.clear()
        paused = self._asleep and old.paused
        self._reset(
            replace(self.settings, max_workers=old.workers.size, auto=old.ready.auto, paused=paused)
        )
        self.intake.scheduler, self.intake.must_prepare = self.runtime.scheduler, True
        if self.store is not None:
            self.store.after_fork()
            self.use_store(self.store)
        self.runtime.scheduler.ready.paused = old.ready.paused

    def use_store(self, store: "JobStore") -> None:
        """Share the pool's own limits through a store. No thread of the pool has started yet."""
        self.store, self.limits.permits = store, store.permits
        self.runtime.scheduler.ready.pool.rules = self.limits.new_rules(False, None)

    def on_end(self, fn: Callable[[], object]) -> None:
        self._end_hooks.append(fn)
        if self.runtime.shutdown.finished:
            self._ended()

    def on_task(self, fn: Callable[[str], object]) -> None:
        self.tasks.listeners.append(fn)

    def _ended(self) -> None:
        try:
            while self._end_hooks:
                self._end_hooks.pop()()
        finally:
            self.tasks.loop.close()
            live.discard(self)
            timer.regular.discard(self.events.refresh)

    def policy_with(self, policy: Policy, options: Mapping[str, Any]) -> Policy:
        policy = policy.with_options(options)
        if self.store is None and (policy.keep or policy.connection is not None):
            raise needs_a_store("keep" if policy.keep else "connection")
        return policy

    def view(self, spec: TaskSpec, options: Mapping[str, Any]) -> TaskSpec:
        """Return a task's spec with other options. A breaker among them guards the whole task."""
        policy = self.policy_with(spec.policy, options)
        if spec.limits.fifo and policy.priority != spec.policy.priority:
            raise ValueError(f"{spec.name} is fifo, so none of its jobs may have its own priority")
        if policy.breaker is not None and spec.limits.breaker is None:
            self.change_limits(spec.limits, breaker=policy.breaker)
        return replace(spec, policy=policy)

    def _awake(self) -> Scheduler:
        self.wake()
        return self.runtime.scheduler

    # Reading.

    @property
    def state(self) -> State:
        return self.runtime.shutdown.state

    @property
    def closed(self) -> bool:
        return self.runtime.scheduler.admission.closed

    @property
    def max_workers(self) -> int:
        return self.runtime.scheduler.workers.size

    @property
    def inline(self) -> object:
        return inline_runners[-1] if inline_runners else None

    @property
    def auto(self) -> bool:
        return self.runtime.scheduler.ready.auto

    @property
    def max_queue(self) -> int | None:
        return self.settings.max_queue

    @property
    def usable_workers(self) -> int:
        workers = self.runtime.scheduler.workers
        return workers.size - workers.unreplaced

    @property
    def has_overdue(self) -> bool:
        return self.runtime.scheduler.workers.overdue > 0

    @property
    def parks_jobs(self) -> bool:
        scheduler = self.runtime.scheduler
        return bool(scheduler.scheduled or scheduler.ready.held)

    def stats(self) -> "Stats":
        lock, tallies, max_queue = self._awake().lock, self.tasks.tallies, self.settings.max_queue
        intruding = lock.held_here()
        read = partial(self._snapshot.stats, self.runtime)
        stats = lock.call(lambda: read(list(tallies.values()), max_queue, intruding), reading=True)
        return self._snapshot.with_sources(stats, list(self.sources))

    def running(self) -> "list[RunningJob]":
        scheduler = self._awake()
        return scheduler.lock.call(partial(self._snapshot.running, scheduler), reading=True)

    def waiting(self, limit: int = 50) -> "list[WaitingJob]":
        return self._call(self._snapshot.waiting, limit) or []

    def _call(self, command: Callable[..., T], *args: object) -> T:
        scheduler = self._awake()
        return scheduler.lock.call(partial(command, scheduler, *args))

    @property
    def jobs(self) -> "Home":
        with hooks.no_fork():
            from glasspool.engine.homes import AllHomes

        return AllHomes(self._awake(), self.intake)

    def letters_in_memory(self) -> list[DeadLetter]:
        scheduler = self._awake()
        return [
            death.letter() for death in scheduler.lock.call(scheduler.letters.all, reading=True)
        ]

    # For sources. Every delivery was made by a `TaskPort`, and so is a `Receipt` too.

    def deliver(self, deliveries: "Sequence[Delivery]") -> None:
        receipts = cast("Sequence[Receipt]", deliveries)
        for receipt in receipts if self.events.verbose else ():
            if receipt.job is not None and not receipt.collector.is_store:
                receipt.job.trace(self.events, "job.submitted")
        self._call(Scheduler.deliver, receipts)

    def recall(
        self, deliveries: "Iterable[Delivery]", fate: "Fate" = "unrun", running: bool = False
    ) -> None:
        if receipts := list(deliveries):
            self._call(steering.recall, receipts, fate, running)

    def run_inline(self, delivery: "Delivery") -> None:
        if (job := cast("Receipt", delivery).job) is not None:
            inline_runners[-1](self._awake(), job)

    def locked(self, fn: Callable[[], T]) -> T:
        return self._awake().lock.call(fn)

    # Steering.

    def pop(self) -> JobRecord | None:
        scheduler = self._awake()
        return None if scheduler.lock.held_here() else self._pull(partial(steering.pop, scheduler))

    def _pull(self, cancel: Callable[[list[Ending]], T]) -> T | None:
        """Cancel jobs, and run their callbacks on this thread as the standard library does."""
        scheduler, served = self.runtime.scheduler, current.pool
        pulled = CallerEndings(scheduler.outbox)
        try:
            value = scheduler.lock.call(partial(pulled.fill, cancel))
            current.pool = scheduler  # A drain waits for these callbacks, so they may not drain.
            self.runtime.completion.conclude(list(pulled.endings))
            return value
        finally:
            current.pool = served
            try:
                scheduler.lock.post(pulled.close)
            except KeyboardInterrupt:  # Without this command, a drain would never end.
                scheduler.lock.post(pulled.close)
                raise

    def pause(self, task: str | None = None) -> None:
        if self.closed:
            raise PoolClosed(f"pool {self.name!r} is {self.state}, and cannot be paused")
        self._set_paused(task, True)

    def resume(self, task: str | None = None) -> None:
        self._set_paused(task, False)

    def _set_paused(self, task: str | None, paused: bool) -> None:
        if task is None:
            changed = self._call(steering.set_paused, paused)
        else:
            differing = [limits for limits in self.tasks.limits_of(task) if limits.paused != paused]
            for limits in differing:
                self.change_limits(limits, paused=paused)
            changed = bool(differing)
        if changed:
            self.events.emit("pool.paused" if paused else "pool.resumed", INFO, task=task)

    def _override(self, setting: str, task: str | None, present: Any, wanted: Any) -> Any:
        """The value that an operator means, remembering the program's own for "default"."""
        if wanted == "default":
            return self._defaults.pop((setting, task), present)
        self._defaults.setdefault((setting, task), present)
        return wanted

    def resize(
        self, max_workers: int | Literal["auto", "default"], task: str | None = None
    ) -> None:
        if max_workers != "default":
            max_workers = check_concurrency(
                "max_concurrency" if task else "max_workers", max_workers
            )
        if task is None:
            present = "auto" if self.auto else self.max_workers
            self.set_size(self._override("size", None, present, max_workers))
        else:
            each = self.tasks.limits_of(task)
            size = self._override("size", task, each[0].concurrency, max_workers)
            for limits in each:
                self.set_concurrency(limits, size)

    def set_size(self, size: int | Literal["auto"]) -> None:
        self._call(steering.resize, self.settings, size)
        detail = "auto" if size == "auto" else None
        self.events.emit("pool.resized", INFO, max_workers=self.max_workers, detail=detail)

    def set_concurrency(self, limits: Limits, size: int | Literal["auto"] | None) -> None:
        self.change_limits(limits, concurrency=size)
        detail = f"max_concurrency is {size or 'unlimited'}"
        self.events.emit("pool.resized", INFO, task=limits.task, detail=detail)

    def set_rate_limit(
        self, limit: RateLimit | Literal["default"] | None, task: str | None = None
    ) -> None:
        each = [self.limits] if task is None else self.tasks.limits_of(task)
        present = tuple(rate for rate in each[0].rates if rate.cost is None)
        rates = self._override(
            "rate", task, present, limit if limit == "default" else check_rate_limits(limit)
        )
        for limits in each:
            self.set_rates(limits, (*rates, *(rate for rate in limits.rates if rate.cost)))

    def set_rates(self, limits: Limits, rates: tuple[RateLimit, ...]) -> None:
        self.change_limits(limits, rates=rates)
        detail = " and ".join(map(str, rates)) or "no limit"
        self.events.emit("pool.rate_limit_set", INFO, task=limits.task, detail=detail)

    def change_limits(self, limits: Limits, **changes: object) -> None:
        self._call(steering.change_limits, limits, changes)
        self._update_intake()

    # Waiting and ending.

    def review(self) -> None:
        self.runtime.scheduler.lock.post(noop)

    def may_wait(self) -> bool:
        scheduler, me = self.runtime.scheduler, threading.get_ident()
        if calling_pool() is scheduler or must_not_wait() or sys.is_finalizing():
            return False
        # A finalizer can fire on a new worker's thread before that has set `current.pool`.
        return not any(worker.thread.ident == me for worker in list(scheduler.workers.all))

    def notify(self, request: "Request") -> None:
        self.wake()
        for source in list(self.sources):
            source.notify(request)

    def wait_idle(self, timeout: float | None = None) -> bool:
        timeout = _seconds(timeout)
        if timeout is None and not self.may_wait():
            raise PoolDeadlock("wait_idle() from the pool's own thread would wait for itself")
        self.notify("wait")
        lock, waiters, waker = self._awake().lock, self.runtime.shutdown.idle_waiters, Waker()
        try:
            lock.call(partial(waiters.add, waker))
            if self.tasks.loop.sleep(waker, timeout):
                return True
            lock.call(noop)  # The worker that took the request counted as busy until now.
            return bool(waker.messages)
        finally:
            waiters.discard(waker)

    def drain(self, timeout: float | None = None, wait: bool = True) -> ShutdownReport:
        return self._end("drain", _seconds(timeout), wait)

    def stop(self, timeout: float | None = None, wait: bool = True) -> ShutdownReport:
        return self._end("stop", _seconds(timeout), wait)

    def _end(self, request: "Request", timeout: float | None, wait: bool) -> ShutdownReport:
        self.notify(request)
        self.runtime.shutdown.request(STOPPING if request == "stop" else DRAINING, timeout)
        return self._report(wait, inf if timeout is None else clock() + timeout)

    def close(self, wait: bool = True, exiting: bool = False, linger: bool = False) -> None:
        """End in the way that the pool's options name. Any shutdown's timeout ends the wait."""
        stop, timeout = self.settings.shutdown_mode == "immediate", self.settings.shutdown_timeout
        self.notify("stop" if stop else "exit" if exiting else "drain")
        phase = STOPPING if stop else LINGERING if linger else DRAINING
        self.runtime.shutdown.request(phase, timeout, final=True)
        if wait:
            self._report(True, 0)

    def release(self) -> None:
        """Drain a pool that the program has dropped, so that its threads end."""
        hooks.notice_fork()
        if not self._asleep:
            self.notify("exit")
            self.runtime.shutdown.request(DRAINING)

    def shutdown(self, wait: bool, cancel_futures: bool) -> None:
        self.notify("exit" if cancel_futures else "drain")
        shutdown = self.runtime.shutdown
        try:
            while cancel_futures and self._pull(shutdown.discarder.cancel_slice):
                pass
        finally:
            shutdown.request(REFUSING)
        self._report(wait, inf)

    def _report(self, wait: bool, until: float) -> ShutdownReport:
        scheduler, shutdown = self.runtime.scheduler, self.runtime.shutdown
        if wait and self.may_wait():
            self.wait_closed(until)
        elif wait:  # This thread cannot wait, but its report must list the jobs that a stop drops.
            while scheduler.lock.call(
                lambda: scheduler.admission.sealed and shutdown.discarder.drop_slice()
            ):
                pass
        return shutdown.report()

    def wait_closed(self, until: float = 0) -> None:
        """As `Shutdown.wait`. Ctrl-C stops the pool, and a second one gives up."""
        try:
            self.runtime.shutdown.wait(until, self.tasks.loop.refuse_to_block)
        except KeyboardInterrupt:
            if self.interrupt_wait():
                self.wait_closed()
            raise

    def interrupt(self) -> None:
        """Stop the pool, since the program got a Ctrl-C."""
        self.runtime.shutdown.interrupted = True
        self.notify("stop")
        self.runtime.shutdown.request(STOPPING, self.settings.shutdown_timeout, final=True)

    def interrupt_wait(self) -> bool:
        """Act on a Ctrl-C during a wait for the pool's end. Returns whether to go on waiting."""
        shutdown = self.runtime.shutdown
        if shutdown.interrupted:
            shutdown.abandon()
        self.interrupt()
        return not shutdown.abandoned


def needs_a_store(option: str) -> TypeError:
    return TypeError(f"{option} needs a store: give the pool store= and name=")


def _seconds(timeout: float | None) -> float | None:
    return None if timeout is None else checks.check_seconds("timeout", timeout)
