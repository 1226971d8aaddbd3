"""An attempt that is a coroutine. It runs on the pool's loop while its worker waits for it."""

import threading
from collections.abc import Coroutine
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from contextvars import ContextVar, copy_context
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from glasspool.engine.context import JobContext, coroutine_job
from glasspool.engine.entry import Entry
from glasspool.engine.event_loop import SharedLoop
from glasspool.engine.wait import end_awaits
from glasspool.engine.workers import Worker, current
from glasspool.model.errors import JobCancelled, PoolClosed
from glasspool.threads.hooks import LateModule
from glasspool.threads.identity import on_main_thread
from glasspool.threads.stacks import Awaited, awaited_by
from glasspool.threads.waker import Waker

if TYPE_CHECKING:
    import asyncio

    from glasspool.threads.loops import LoopThread
else:
    asyncio = LateModule("asyncio")

#: A loop tells nobody that it has closed, so a waiting worker looks this often.
_CHECK_INTERVAL = 1.0
_LOOP_ENDED = "the event loop ended, or cancelled all its tasks, while this job was running on it"

#: The pool's loop is blocked by an inline job, of which this code is a part.
_loop_is_waiting = ContextVar("glasspool_loop_is_waiting", default=False)

#: A value and an error.
_Outcome = tuple[Any, BaseException | None]


def awaited(value: Any) -> Any:
    """On a worker: the result of what a task's function returned, if that is a coroutine.

    Anything else comes back as it is. So does the coroutine of a function that is no task, as it
    would from a standard executor.
    """
    if type(value) is not CoroutineType or (worker := current.worker) is None or worker.job is None:
        return value
    job = worker.job
    if job.spec.function is None:
        return value
    try:
        if not ((home := job.spec.loop.get()).here or _loop_is_waiting.get()):
            return _Attempt(worker, job, value, home).run()
        # Under `inline()` the loop's own thread is the one that waits, so a spare loop stands in.
        spare, before = SharedLoop(), _loop_is_waiting.set(True)
        try:
            return _Attempt(worker, job, value, spare.get()).run()
        finally:
            _loop_is_waiting.reset(before)
            spare.close()
    finally:
        if value.cr_frame is not None and not (value.cr_running or value.cr_suspended):
            value.close()  # Otherwise Python warns that it was never awaited.


class _Attempt:
    def __init__(
        self, worker: Worker, job: Entry, body: Coroutine[Any, Any, Any], home: "LoopThread"
    ) -> None:
        self._worker, self._job, self._body, self._home = worker, job, body, home
        self._context = JobContext()
        self._waker = Waker()
        self._task: asyncio.Task[None] | None = None
        self._cancelled = False  # The pool has cancelled the task.
        self._result: _Outcome | None = None  # This is how the coroutine ended.
        self._outcome: _Outcome | None = None  # This is what the worker is to make of that.

    # On the worker's thread.

    def run(self) -> Any:
        worker, me = self._worker, threading.get_ident()
        variables = copy_context()
        variables.run(coroutine_job.set, self._context)
        worker.sleepers.add(self._waker)
        awaited_by[me] = Awaited(self._body, self._home.loop, self._home.thread.ident or 0)
        try:
            with suppress(RuntimeError):  # The loop has closed, which the wait finds out.
                self._home.loop.call_soon_threadsafe(self._start, me, context=variables)
            value, error = self._wait()
        except KeyboardInterrupt:  # Under `inline()` this may be the main thread.
            self._home.loop.call_soon_threadsafe(self._cancel)
            raise
        finally:
            worker.sleepers.discard(self._waker)
            awaited_by.pop(me, None)
            self._outcome = None
        if error is None:
            return value
        try:
            raise error
        finally:
            del error  # Otherwise the error and this frame would keep each other alive.

    def _wait(self) -> _Outcome:
        asked = False
        while self._outcome is None:
            if self._home.gone:
                return self._outcome or (None, PoolClosed(_LOOP_ENDED))
            if not asked and (self._worker.asked is not None or self._job.withdrawn):
                asked = True
                with suppress(RuntimeError):
                    self._home.loop.call_soon_threadsafe(self._cancel)
            self._waker.get(_CHECK_INTERVAL)
        return self._outcome

    # On the loop's thread.

    def _start(self, waiting_thread: int) -> None:
        main = self._main()
        if (known := awaited_by.get(waiting_thread)) and known.coroutine is self._body:
            awaited_by[waiting_thread] = known._replace(coroutine=main)  # It includes `around`.
        name = f"{self._job.spec.name} {self._context.id}"
        self._task = self._home.loop.create_task(main, name=name)
        self._task.add_done_callback(self._ended)

    def _cancel(self) -> None:
        if self._task is not None and self._task.cancel():
            # A coroutine that swallows the cancel has seen it, just as a thread that asks has.
            self._cancelled = self._context.cancelled

    async def _main(self) -> None:
        try:
            self._result = await self._inside_around(), None
        except GeneratorExit:  # The loop has closed, and the coroutine is being collected.
            raise
        except BaseException as error:  # A `SystemExit` that got out would end the whole loop.
            self._result = None, error
            if isinstance(error, KeyboardInterrupt) and on_main_thread():
                raise

    async def _inside_around(self) -> Any:
        spec = self._job.spec
        async with AsyncExitStack() as stack:
            for make in spec.around if spec.is_async else ():
                manager: Any = make()
                if isinstance(manager, AbstractAsyncContextManager):
                    await stack.enter_async_context(manager)
                else:
                    stack.enter_context(manager)
            return await self._body
        return None  # A context manager suppressed the error.

    def _ended(self, task: "asyncio.Task[None]") -> None:
        end_awaits(self._worker)
        # A task that is cancelled before its first step never enters `_main`.
        value, error = self._result or (None, asyncio.CancelledError())
        if isinstance(error, asyncio.CancelledError) and task.cancelling():
            cause = error
            asked = f"job {self._context.id} was asked to cancel"
            error = JobCancelled(asked) if self._cancelled else PoolClosed(_LOOP_ENDED)
            error.__cause__ = cause  # Its traceback shows the line at which the coroutine waited.
        self._outcome, self._result, self._task = (value, error), None, None
        self._waker.put()
