"""`Job`: a standard future that has no lock until somebody watches it."""

import threading
from _thread import RLock
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Future, InvalidStateError, _base
from concurrent.futures._base import CANCELLED_AND_NOTIFIED, FINISHED, PENDING, RUNNING
from contextlib import suppress
from functools import partial
from typing import Any, Self, TypeVar

from glasspool.engine.entry import Entry, Late, TaskSpec
from glasspool.engine.scheduler import Scheduler
from glasspool.engine.unread import UnreadFailure
from glasspool.engine.wait import wait_for
from glasspool.model.events import DEBUG
from glasspool.threads.callbacks import future_threads
from glasspool.threads.identity import called_from, must_not_wait, on_main_thread
from glasspool.threads.waker import Waker

R = TypeVar("R")

# The pool and a cancelling caller race for a waiting job with `setdefault`, so the scheduler never
# waits for a thread that holds a future's lock. A claim is dropped once the state has moved on.
_claims: dict[object, str] = {}
_POOL, _CALLER = "pool", "caller"


class _Watch:
    __slots__ = ("callbacks", "lock", "waiters")

    def __init__(self) -> None:
        self.lock = RLock()
        self.waiters: list[Any] = []
        self.callbacks: list[Callable[[Any], object]] = []

    def held_here(self) -> bool:
        return self.lock._is_owned()  # type: ignore[attr-defined, no-any-return]


class _OfWatch:
    """Makes a job's `_condition` and `_waiters` on first use. They are then plain attributes."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, job: "Job[Any] | None", owner: type | None = None) -> Any:
        if job is None:
            return self
        watch, fields = job._watched(), job.__dict__
        fields["_condition"], fields["_waiters"] = watch.lock, watch.waiters
        return fields[self._name]


class Job(Future[R]):
    """The future of one job. `id` names it in events and the dashboard.

    The pool stores the outcome and sets `_decided`, and only then looks for a `_watch`. A watcher
    installs the `_watch`, and only then looks at `_decided`. So at least one sees the other, and
    the state never changes behind the back of someone who holds the lock. A caller that only
    sleeps in `result` needs no lock, and joins `_sleepers` in the same way.
    """

    __slots__ = (
        *("_decided", "_entry", "_exception", "_result", "_scheduler", "_state", "_watch"),
        *("attempts", "id"),
    )

    id: int  # `Intake.admit` sets these three.
    _entry: Entry | None
    _scheduler: Scheduler

    # Few jobs set these attributes, so they have no slots.
    _asked = False
    _unread: UnreadFailure | None = None
    _sleepers: list[Waker] | None = None

    def __init__(self) -> None:
        self._state = PENDING
        self._decided: str | None = None
        self._result = self._exception = None
        self._watch: _Watch | None = None
        #: How many attempts have started.
        self.attempts = 0

    # The caller's side.

    def result(self, timeout: float | None = None) -> R:
        if self._state is not FINISHED:
            self._wait(timeout)
        if self._exception is None:
            return self._result  # type: ignore[return-value]
        try:
            raise self.exception()  # type: ignore[misc]
        finally:
            del self  # Otherwise the traceback would keep this job, and so itself, alive.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self._state is not FINISHED:
            self._wait(timeout)
        if self._exception is not None and (unread := self._unread) is not None:
            unread.dismiss()
            self._unread = None
        return self._exception

    def cancel(self) -> bool:
        """Withdraw a waiting job. A running one is asked to cancel, and is not retried."""
        job, scheduler, won = self._entry, self._scheduler, False
        if job is None or self._decided is FINISHED:
            return self.cancelled()
        self._asked = True
        try:
            won = _claims.setdefault(self, _CALLER) is _CALLER
            # A signal handler or finalizer that broke into a watcher, or into the pool, must not
            # wait for this job's lock or change the state under it. The pool then tells everyone.
            held = self._watch is not None and self._watch.held_here()
            if won and (held or must_not_wait() or called_from(_LOCKING, _ASLEEP)):
                if self._decided is not None:  # The job has ended, so nobody else drops the claim.
                    _claims.pop(self, None)
                return self._decided is not FINISHED
            first = won and self._withdraw(job)
        finally:
            scheduler.lock.post(partial(scheduler.cancel, job))
        if first:
            carrier = job.carrier
            job.empty()
            self._run_callbacks()
            event = scheduler.events.record("job.cancelled", DEBUG, **job.describe())
            if scheduler.events.wanted(DEBUG):
                carrier(scheduler.events.deliver, event, None, job.from_log)
        return self.cancelled()

    def cancelled(self) -> bool:
        return self._state is CANCELLED_AND_NOTIFIED

    def running(self) -> bool:
        return self._state is RUNNING

    def done(self) -> bool:
        return self._state is FINISHED or self._state is CANCELLED_AND_NOTIFIED

    def add_done_callback(self, fn: Callable[[Self], object]) -> None:
        watch = None if self.done() else self._watched()
        if watch is None or not self._unless_done(watch, watch.callbacks.append, fn):
            self._call(fn)

    def set_result(self, result: R) -> None:
        self._set(result, None)

    def set_exception(self, exception: BaseException | None) -> None:
        self._set(None, exception)

    def _set(self, result: Any, exception: BaseException | None) -> None:
        if not self._end(FINISHED, result, exception):
            raise InvalidStateError(f"{self._state}: {self!r}")
        self._run_callbacks()

    def _wait(self, timeout: float | None) -> None:
        job = self._entry
        if job is not None:
            sleepers, waker = self.__dict__.setdefault("_sleepers", []), Waker()
            sleepers.append(waker)
            try:
                if self._decided is None:
                    self._sleep(job.spec, waker, timeout)
            finally:
                sleepers.remove(waker)
            if self._decided is not None and self._state is not FINISHED:
                self._watched()
                self._notify()
        if self._state is not FINISHED:
            raise CancelledError if self.cancelled() else TimeoutError

    def _sleep(self, spec: TaskSpec, waker: Waker, timeout: float | None) -> None:
        wait_for(self._scheduler, self, spec, waker, timeout)

    def _call(self, fn: Callable[[Self], object]) -> None:
        try:
            fn(self)
        except BaseException as error:
            if not isinstance(error, Exception) and on_main_thread():
                raise
            self._scheduler.events.fault(
                "a done callback", error, kind="done_callback", job_id=self.id
            )

    def _get_snapshot(self) -> tuple[bool, bool, Any, BaseException | None]:
        """Give asyncio the outcome. From Python 3.15 it calls this in place of `exception`."""
        if self._state is FINISHED:
            return True, False, self._result, self.exception()
        cancelled = self.cancelled()
        return cancelled, cancelled, None, None

    # What `concurrent.futures.wait` and `as_completed` use, beside `_state`.

    _condition: Any = _OfWatch()
    _waiters: Any = _OfWatch()

    def _watched(self) -> _Watch:
        if self._watch is None:
            self._watch = self.__dict__.setdefault("_first_watch", _Watch())
        watch: _Watch = self._watch
        # The pool may have missed a new watch. But `wait`, under the lock, has read the state and
        # has yet to add its waiter: a change now would pass it by.
        if self._decided is not None and not self.done() and not watch.held_here():
            self._notify()
        return watch

    def _unless_done(self, watch: _Watch, action: Callable[[Any], object], argument: Any) -> bool:
        try:
            with watch.lock:
                if self._state is FINISHED or self._state is CANCELLED_AND_NOTIFIED:
                    return False
                action(argument)
                return True
        except KeyboardInterrupt:  # A free-threaded `with` can be interrupted holding its lock.
            with suppress(RuntimeError):
                watch.lock.release()
            raise

    def _publish(self, waiters: Iterable[Any]) -> None:
        state = self._state = self._decided  # type: ignore[assignment]
        self._entry = None
        if self._sleepers:
            self._wake(self._sleepers)
        for waiter in list(waiters):
            if state is FINISHED and not on_main_thread():
                self._tell(waiter)
            else:  # A signal handler or a finalizer may have interrupted the waiter's lock holder.
                future_threads.soon(self._tell, waiter)

    def _tell(self, waiter: Any) -> None:
        """Give the outcome to a waiter of `wait` or `as_completed`."""
        if self._state is not FINISHED:
            waiter.add_cancelled(self)
        elif self._exception is None:
            waiter.add_result(self)
        else:
            waiter.add_exception(self)

    def _end(self, state: str, result: Any, exception: BaseException | None) -> bool:
        """Store an outcome and wake the waiters. False if the job had an outcome already."""
        first = self._decided is None
        if first:
            self._result, self._exception = result, exception
            self._decided = state
        if self._watch is None:
            self._publish(())
        else:
            self._notify()
        _claims.pop(self, None)
        return first

    # The pool's side: see `Sink`.

    def _claim(self, starting: bool) -> bool:
        if _claims.setdefault(self, _POOL) is not _POOL:
            return False
        if self._decided is not None:
            _claims.pop(self, None)
            return False
        self._state = RUNNING
        if starting:
            self.attempts += 1
        return True

    def _unclaim(self) -> bool:
        if self._asked or self._decided is not None:
            return False
        self._state = PENDING
        _claims.pop(self, None)
        return True

    def _succeed(self, job: Entry, value: Any) -> bool:
        if self._decided is None:
            self._result = value
            self._decided = FINISHED
        _claims.pop(self, None)
        if self._watch is not None:
            return False
        self._state = FINISHED
        self._entry = None
        if self._sleepers:
            self._wake(self._sleepers)
        return True

    def _wake(self, sleepers: list[Waker]) -> None:
        for waker in list(sleepers):
            waker.put()

    def _notify(self) -> None:
        if (watch := self._watch) is not None:
            self._unless_done(watch, self._publish, watch.waiters)

    def _fail(self, job: Entry, error: BaseException, unread: UnreadFailure | None) -> None:
        if unread is not None:
            self._unread = unread
        self._end(FINISHED, None, error)

    def _withdraw(self, job: Entry) -> bool:
        return self._end(CANCELLED_AND_NOTIFIED, None, None)

    def _run_callbacks(self) -> None:
        while (watch := self._watch) is not None and watch.callbacks:
            try:
                fn = watch.callbacks.pop(0)
            except IndexError:  # Two threads cancelled it at once, and the other took the last.
                return
            self._call(fn)

    def _note_late(self, late: Late) -> None:
        """A future has its error for good, whatever its overdue thread goes on to do."""

    def _asked_to_cancel(self) -> bool:
        return self._asked

    def _resolved(self) -> bool:
        return self.done()

    def _ready(self) -> bool:
        return self._decided is not None


# A thread inside one of these may hold some job's lock, unless it is asleep in `Event.wait` there.
_WATCHERS = (_base.wait, _base.as_completed, _base._yield_finished_futures, Job._unless_done)  # type: ignore[attr-defined]
_LOCKING = frozenset(id(function.__code__) for function in _WATCHERS)
_ASLEEP = getattr(threading.Event.wait, "__code__", None)
