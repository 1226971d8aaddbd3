"""The pool's own threads, and what the present thread may do."""

import contextvars
import os
import sys
import threading
from collections.abc import Callable, Container
from contextlib import suppress
from typing import NoReturn

from glasspool.threads.hooks import after_fork


class _Here(threading.local):
    #: The pool is counting on this thread to come back at once: it is the timer or an idle worker.
    needed = False


here = _Here()

#: The thread that holds each scheduler's lock: see `engine.lock`.
HOLDERS: dict[object, int] = {}
after_fork(HOLDERS.clear)


def must_not_wait() -> bool:
    """Whether this is a finalizer that fired under a lock, on the timer, or on an idle worker."""
    # Here and throughout, `list(shared)` is the atomic snapshot. On Python 3.11 `dict.copy` and
    # `list.copy` can run a finalizer, and so another thread, half-way.
    return here.needed or (bool(HOLDERS) and threading.get_ident() in list(HOLDERS.values()))


def on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def called_from(codes: Container[int], unless_calling: object = None) -> bool:
    """Whether this thread is inside a function whose code object has one of the ids in `codes`.

    Such a function does not count while it is calling the code object `unless_calling`.
    """
    frame = sys._getframe()
    while (caller := frame.f_back) is not None:
        if id(caller.f_code) in codes and frame.f_code is not unless_calling:
            return True
        frame = caller
    return False


def has_gil() -> bool:
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def refuse_late_patch() -> None:
    """Raise if threading was patched after our import: greenlets would hang on our real locks."""
    if not isinstance(here, threading.local):
        raise RuntimeError(
            "gevent or eventlet patched threading after glasspool was imported, so its pools would "
            "hang: call monkey.patch_all() before the first import of glasspool"
        )


class PoolThread(threading.Thread):
    """A daemon, so that exit can leave a hung job behind. It starts in an empty context."""

    _working = False

    def __init__(self, name: str, target: Callable[[], object]) -> None:
        super().__init__(name=name, target=contextvars.Context().run, args=(target,), daemon=True)

    def start(self) -> None:
        refuse_late_patch()
        super().start()

    def run(self) -> None:
        """Run the target. If user code forks in it, end the child when the target ends there."""
        try:
            self._working = True
            super().run()
        except BaseException as error:
            if on_main_thread():
                _end_child(error)
            raise
        finally:
            self._working = False
        if on_main_thread():
            _end_child(SystemExit())


def _end_child(error: BaseException) -> NoReturn:
    """End a forked child as `multiprocessing` does. Python alone would end only the thread."""
    code = 1
    try:
        if not isinstance(error, SystemExit):
            sys.excepthook(type(error), error, error.__traceback__)
        elif error.code is None or isinstance(error.code, int):
            code = (error.code or 0) & 0xFF
        else:
            print(error.code, file=sys.stderr)
        threading._shutdown()  # type: ignore[attr-defined]
    finally:
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        os._exit(code)


class WorkerThread(PoolThread):
    """A daemon that tells its own jobs it is none, so that threads they start are not daemons."""

    @property
    def daemon(self) -> bool:  # type: ignore[override]
        own = self._working and self.ident == threading.get_ident()
        # If a job forks, this is the child's main thread, which is never a daemon.
        return not (own or self is threading.main_thread())
