"""Tracers and error trackers follow a job by patching `ThreadPoolExecutor.submit`.

A pool overrides that method, so their patch would never see its jobs. Instead each job is also
submitted to an executor that has no threads. Whatever wrapper comes out of its queue restores the
submitter's trace or scope, exactly as it would on a standard worker.
"""

import threading
from collections.abc import Callable
from concurrent.futures import thread
from concurrent.futures.thread import ThreadPoolExecutor
from contextvars import Context, copy_context
from functools import partial
from types import MethodType
from typing import Any

from glasspool.engine.unread import Carrier


def _is_standard(submit: Any) -> bool:
    return not hasattr(submit, "__wrapped__") and getattr(submit, "__globals__", 0) is vars(thread)


#: While `ThreadPoolExecutor.submit` is this, nobody has patched it.
STANDARD_SUBMIT = ThreadPoolExecutor.submit if _is_standard(ThreadPoolExecutor.submit) else None


class _Threadless(ThreadPoolExecutor):
    def _adjust_thread_count(self) -> None:
        pass


class _Local(threading.local):
    executor: _Threadless | None = None
    capturing = False
    pending: Callable[[], Any] | None = None


_local = _Local()


def capture(copy: bool, follow_patch: bool) -> Carrier | None:
    """What carries this thread's context variables, if `copy`, and its patched context to a job."""
    patched = follow_patch and ThreadPoolExecutor.submit is not STANDARD_SUBMIT
    carrier = _through_patch() if patched else None
    if not copy:
        return carrier
    in_copy = MethodType(_in_copy, copy_context())  # A method is a third of a partial's size.
    return in_copy if carrier is None else partial(in_copy, carrier)


def _in_copy(context: Context, fn: Callable[..., Any], *args: Any) -> Any:
    return context.copy().run(fn, *args)


def _through_patch() -> Carrier | None:
    if _local.capturing:  # This is a signal handler or finalizer, and `submit` is not re-entrant.
        return None
    try:
        _local.capturing = True
        executor = _local.executor or _Threadless(1, "glasspool")
        _local.executor = None  # If this is interrupted, its queue may keep an item: drop it.
        executor.submit(_call_pending)
        item: Any = executor._work_queue.get_nowait()
        _local.executor = executor
    except RuntimeError:  # The standard executor refuses jobs once the main thread has ended.
        return None
    finally:
        _local.capturing = False
    fn, args, kwargs = getattr(item, "task", None) or (item.fn, item.args, item.kwargs)
    return None if fn is _call_pending else partial(_in_wrapper, partial(fn, *args, **kwargs))


def _in_wrapper(wrapper: Callable[[], Any], fn: Callable[..., Any], *args: Any) -> Any:
    outer, _local.pending = _local.pending, partial(fn, *args)
    try:
        return wrapper()
    finally:
        _local.pending = outer


def _call_pending() -> Any:
    assert _local.pending is not None
    return _local.pending()
