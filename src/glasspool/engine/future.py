"""`Job`: a standard future that has no lock until somebody watches it."""

from _thread import RLock
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, InvalidStateError
from concurrent.futures._base import CANCELLED_AND_NOTIFIED, FINISHED, PENDING, RUNNING
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

from glasspool.engine.deadlock import wait_for
from glasspool.engine.endings import Unread, withdrawn
from glasspool.engine.work import Late, Work
from glasspool.threads.callbacks import heralds
from glasspool.threads.identity import on_main_thread
from glasspool.threads.waker import Waker

if TYPE_CHECKING:
    from glasspool.engine.scheduler import Scheduler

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


class Job(Future[R]):
    """The future of one job. `id` names it in events and the dashboard.

    The pool stores the outcome and sets `_decided`, and only then looks for a `_watch`. A watcher
    installs the `_watch`, and only then looks at `_decided`. So at least one sees the other, and
    the state never changes behind the back of someone who holds the lock.
    """

    __slots__ = (
        *("_decided", "_exception", "_result", "_scheduler", "_state", "_watch", "_work"),
        *("attempts", "id"),
    )

    id: int  # the door sets this and `_work`
    _work: Work | None

    # Few jobs set these, so they have no slot.
    _asked = False
    _late: Late | None = None
    _unread: Unread | None = None

    def __init__(self, scheduler: "Scheduler") -> None:
        self._scheduler = scheduler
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
            del self  # or the traceback would keep this job, and so itself, alive

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self._state is not FINISHED:
            self._wait(timeout)
        if self._exception is not None and self._unread is not None:
            self._unread.dismiss()
        return self._exception

    def cancel(self) -> bool:
        """Withdraw a waiting job. A running one is asked to cancel, and is not retried."""
        work = self._work
        if work is None or self._decided is FINISHED:
            return self.cancelled()
        self._asked = True
        try:
            won = _claims.setdefault(self, _CALLER) is _CALLER
            if won and self._decided is None and self._watch and self._watch.held_here():
                return True  # a signal handler broke into a watcher, so the pool tells everyone
            first = won and self._withdraw(work)
        finally:
            self._scheduler.post(partial(self._scheduler.settler.cancel, work))
        if first:
            withdrawn(self._scheduler.events, work, self)
        return self.cancelled()

    @property
    def late(self) -> Late | None:
        return self._late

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
        work = self._work
        if work is not None:
            watch, waker = self._watched(), Waker()
            watch.waiters.append(waker)
            try:
                if self._decided is None:
                    wait_for(self._scheduler, self, work.route, waker, timeout)
            finally:
                watch.waiters.remove(waker)
            if self._decided is not None and self._state is not FINISHED:
                self._notify()
        if self._state is not FINISHED:
            raise CancelledError if self.cancelled() else TimeoutError

    def _call(self, fn: Callable[[Self], object]) -> None:
        try:
            fn(self)
        except BaseException as error:
            if not isinstance(error, Exception) and on_main_thread():
                raise
            self._scheduler.events.fault("a done callback", error, job_id=self.id)

    # What `concurrent.futures.wait` and `as_completed` use, beside `_state`.

    @property
    def _condition(self) -> RLock:  # type: ignore[override]
        return self._watched().lock

    @property
    def _waiters(self) -> list[Any]:  # type: ignore[override]
        return self._watched().waiters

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
        except KeyboardInterrupt:  # a free-threaded `with` can be interrupted holding its lock
            with suppress(RuntimeError):
                watch.lock.release()
            raise

    def _publish(self, waiters: list[Any]) -> None:
        state = self._state = self._decided  # type: ignore[assignment]
        self._work = None
        for waiter in list(waiters):  # a waker leaves without the lock
            if type(waiter) is Waker:
                waiter.put()
            elif state is FINISHED and not on_main_thread():
                self._tell(waiter)
            else:  # this may be a signal handler or a finalizer, over a hold of the waiter's lock
                heralds.soon(self._tell, waiter)

    def _tell(self, waiter: Any) -> None:
        """A waiter of `wait` or `as_completed`."""
        if self._state is not FINISHED:
            waiter.add_cancelled(self)
        elif self._exception is None:
            waiter.add_result(self)
        else:
            waiter.add_exception(self)

    def _end(self, state: str, result: Any, exception: BaseException | None) -> bool:
        """False if the job had an outcome already."""
        first = self._decided is None
        if first:
            self._result, self._exception = result, exception
            self._decided = state
        if self._watch is None:
            self._publish([])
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
        self.attempts += starting
        return True

    def _unclaim(self) -> bool:
        if self._asked or self._decided is not None:
            return False
        self._state = PENDING
        _claims.pop(self, None)
        return True

    def _succeed(self, work: Work, value: Any) -> bool:
        if self._decided is None:
            self._result = value
            self._decided = FINISHED
        _claims.pop(self, None)
        if self._watch is not None:
            return False
        self._state = FINISHED
        self._work = None
        return True

    def _notify(self) -> None:
        if (watch := self._watch) is not None:
            self._unless_done(watch, self._publish, watch.waiters)

    def _fail(self, work: Work, error: BaseException, unread: Unread | None) -> None:
        if unread is not None:
            self._unread = unread
        self._end(FINISHED, None, error)

    def _withdraw(self, work: Work) -> bool:
        return self._end(CANCELLED_AND_NOTIFIED, None, None)

    def _run_callbacks(self) -> None:
        while (watch := self._watch) is not None and watch.callbacks:
            try:
                fn = watch.callbacks.pop(0)
            except IndexError:  # two threads cancelled it at once, and the other took the last
                return
            self._call(fn)

    def _note_late(self, state: Late) -> None:
        self._late = state

    def _asked_to_cancel(self) -> bool:
        return self._asked

    def _ready(self) -> bool:
        return self._decided is not None
