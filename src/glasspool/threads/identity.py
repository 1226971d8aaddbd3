"""Which thread is this, and may it wait? Also the scheduler's lock, which knows its holder."""

import contextvars
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from glasspool.engine.scheduler import Scheduler
    from glasspool.engine.worker import Worker


class _Here(threading.local):
    worker: "Worker | None" = None
    scheduler: "Scheduler | None" = None  # of the pool that this worker or courier serves
    timer = False


here = _Here()

#: The thread that holds each locked scheduler. `setdefault` takes a lock and records the holder in
#: one atomic step, and `del` releases it. Nobody sleeps *on* the lock: under the GIL a sleeper
#: would be handed the lock without the GIL, and every job would then cost a thread switch.
HOLDERS: dict[object, int] = {}
try_lock = HOLDERS.setdefault  # returns the holder

#: Holds, for good, each scheduler that a forked child has inherited.
PARENT = -1


def lock(scheduler: object) -> None:
    me = threading.get_ident()
    nap = 1e-6
    while (holder := try_lock(scheduler, me)) != me:
        if holder == PARENT:
            raise SystemExit  # a job forked and the child returned from it: see `PoolThread`
        time.sleep(nap)
        nap = min(nap * 4, 1e-3)


def must_not_wait() -> bool:
    """True for a finalizer that fired under a lock, on the timer, or on a worker counted idle."""
    if here.timer or (here.worker is not None and here.worker.status == "idle"):
        return True
    # Here and throughout, `list(shared)` is the atomic snapshot. On Python 3.11 `dict.copy` and
    # `list.copy` can run a finalizer, and so another thread, half-way.
    return threading.get_ident() in list(HOLDERS.values())


def on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


class PoolThread(threading.Thread):
    """A daemon, so that exit can leave a hung job behind. It starts in an empty context."""

    def __init__(self, name: str, target: Callable[[], object]) -> None:
        super().__init__(name=name, target=contextvars.Context().run, args=(target,), daemon=True)

    def run(self) -> None:
        """If user code forks here, this is the child's main thread, and its end is the child's."""
        try:
            super().run()
        except BaseException as error:
            if on_main_thread():
                _end_child(error)
            raise
        if on_main_thread():
            _end_child(SystemExit())


def _end_child(error: BaseException) -> NoReturn:
    """As a `multiprocessing` child ends. Python would end only the thread, and flush nothing."""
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
    """A thread that a job starts copies `daemon` from its worker, and must not become one."""

    @property
    def daemon(self) -> bool:  # type: ignore[override]
        own = here.worker is not None and here.worker.thread is self
        return not (own or self is threading.main_thread())  # which it is in a job's fork
