"""What makes a pool pass for a `ThreadPoolExecutor` with code that looks inside one."""

import threading
from collections.abc import Callable
from concurrent.futures.thread import ThreadPoolExecutor
from functools import cached_property
from typing import Any, Generic, TypeVar

from glasspool.engine.engine import Engine

T = TypeVar("T")


class Live(Generic[T]):
    """An attribute read from the engine. Unlike a property, a subclass may assign over it."""

    def __init__(self, read: Callable[[Engine], T]) -> None:
        self._read = read

    def __get__(self, pool: Any, owner: type | None = None) -> T:
        return self if pool is None else self._read(pool._engine)  # type: ignore[return-value]


class _QueueView:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def qsize(self) -> int:
        return self._engine.stats().queued

    def empty(self) -> bool:
        return not self.qsize()


def _threads(engine: Engine) -> set[threading.Thread]:
    workers = list(engine.runtime.scheduler.workers.all)
    return {worker.thread for worker in workers if worker.thread.ident is not None}


def _broken(engine: Engine) -> str | bool:
    broken = engine.runtime.scheduler.admission.broken
    return broken[0] if broken else False


class ExecutorInsides(ThreadPoolExecutor):
    """The private attributes that libraries read from an executor."""

    _engine: Engine
    _threads: Any = Live(_threads)
    _broken: Any = Live(_broken)
    _shutdown: Any = Live(lambda engine: engine.closed)
    _work_queue: Any = Live(_QueueView)
    _initializer: Any = Live(lambda engine: engine.settings.initializer)
    _initargs: Any = Live(lambda engine: engine.settings.initargs)
    _shutdown_lock: Any = cached_property(lambda self: threading.Lock())

    @property
    def _max_workers(self) -> int:
        return self._engine.max_workers

    @_max_workers.setter
    def _max_workers(self, n: int) -> None:
        if hasattr(self, "_engine"):  # A subclass may set it before calling `__init__`.
            self._engine.resize(n)
