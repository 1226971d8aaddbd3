"""The process's side of a pool's life: interpreter exit, SIGTERM and fork."""

import atexit
import os
import signal
import sys
import threading
from contextlib import suppress
from functools import partial
from types import FrameType, TracebackType
from typing import Any

from glasspool.engine import limits
from glasspool.engine.endings import forget_all_unread, report_all_unread
from glasspool.engine.engine import Engine
from glasspool.records.errors import PoolClosed
from glasspool.threads.callbacks import couriers, heralds
from glasspool.threads.identity import HOLDERS, PARENT, here, on_main_thread
from glasspool.threads.timer import timer


class _Exit:
    """Finishes every pool after the program's other threads, which may still be submitting.

    `atexit` is too late for that: it cannot start a thread on 3.12, and a `multiprocessing` child
    skips it. So one of `threading`'s own hooks starts a thread that outlives the others.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.begun = False
        self._waiting = False

    def before_joins(self) -> None:
        self.begun = True
        if _ended_by_ctrl_c():
            self._interrupt()
        if not (timer.live or _other_threads()):
            report_all_unread()
            return
        self._waiting = True
        try:
            threading.Thread(target=self._outlive, name="glasspool-exit", daemon=False).start()
        except RuntimeError:
            self._waiting = False

    def _outlive(self) -> None:
        while others := _other_threads():
            others[0].join()
        _close_all()
        self._waiting = False

    def at_exit(self) -> None:
        if self._waiting:  # only a Ctrl-C ends the wait for that thread early
            for engine in timer.live.copy():
                shutdown = engine.scheduler.shutdown
                if shutdown.interrupted or engine.settings.transparent:
                    shutdown.abandoned = True
            self._interrupt()
        try:
            _close_all()
        except KeyboardInterrupt:
            report_all_unread()
        if _ended_by_ctrl_c():
            # CPython then dies of SIGINT, as shells expect, but forgets to if any import has run
            # `exec` since. An `exec` that raises reminds it.
            with suppress(KeyboardInterrupt):
                exec("raise KeyboardInterrupt")

    def _interrupt(self) -> None:
        for engine in timer.live.copy():
            if not engine.settings.transparent:
                engine.interrupt()


def _ended_by_ctrl_c() -> bool:
    return isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(
        sys, "ps1"
    )


def _other_threads() -> list[threading.Thread]:
    skipped = (threading.current_thread(), threading.main_thread())
    threads = threading.enumerate()
    return [each for each in threads if not each.daemon and each not in skipped and each.is_alive()]


def _close_all() -> None:
    """Pools may feed each other, so each takes the others' jobs until all are idle together."""
    closed: set[Engine] = set()
    while engines := timer.live.copy() - closed:
        closed |= engines
        for engine in engines:
            settings = engine.settings
            stop = settings.shutdown_mode == "immediate"
            engine.scheduler.shutdown.request(stop, settings.shutdown_timeout, linger=True)
        while len({_settle(engines), _settle(engines)}) > 1:
            pass
        for engine in engines:
            engine.close(wait=False)
        for engine in engines:
            engine.wait_closed()
    report_all_unread()


def _settle(engines: set[Engine]) -> int:
    """Wait for each to be idle, and count the jobs they have ever had."""
    for engine in engines:
        while not (engine.scheduler.shutdown.sealed or engine.wait_idle(0.05)):
            if engine.scheduler.shutdown.abandoned:
                break
    return sum(engine.stats().submitted for engine in engines)


class _Sigterm:
    """`handle_signals=True`: shut the pools down, then end the program."""

    def __init__(self) -> None:
        self._previous: Any = None
        self.reset()

    def reset(self) -> None:
        self.received = False
        self._closed = False

    def install(self) -> None:
        if not on_main_thread():
            raise ValueError("handle_signals=True needs the pool to be made on the main thread")
        if signal.getsignal(signal.SIGTERM) != self._handle:
            self._previous = signal.signal(signal.SIGTERM, self._handle)
            self.reset()

    def _handle(self, signum: int, frame: FrameType | None) -> None:
        engines = [engine for engine in timer.live.copy() if engine.settings.handle_signals]
        if self._closed or not engines:
            self._end_program(frame)
        elif self.received:
            for engine in engines:
                engine.stop(0, wait=False)
        else:
            self.received = True
            sys.excepthook = partial(self._excepthook, sys.excepthook)
            for engine in engines:
                engine.close(wait=False)
            couriers.soon(self._wait, engines)

    def _wait(self, engines: list[Engine]) -> None:
        for engine in engines:
            engine.wait_closed()
        self._closed = True
        if not exiting.begun and signal.getsignal(signal.SIGTERM) == self._handle:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def end_with(self, error: BaseException | None) -> None:
        """A `with` block has closed its pool after the signal. A real error keeps its traceback."""
        if (error is None or isinstance(error, PoolClosed)) and not callable(self._previous):
            self._end_program(None)

    def _end_program(self, frame: FrameType | None) -> None:
        """Do what SIGTERM would have done, but let `finally` blocks and exit hooks run."""
        if self.received and exiting.begun:
            return
        signal.signal(signal.SIGTERM, self._previous or signal.SIG_DFL)
        if callable(self._previous):
            self._previous(signal.SIGTERM, frame)
        elif self.received:
            raise SystemExit(128 + signal.SIGTERM)
        else:
            signal.raise_signal(signal.SIGTERM)

    def _excepthook(
        self,
        hook: Any,
        kind: type[BaseException],
        error: BaseException,
        trace: TracebackType | None,
    ) -> None:
        """A producer that the shutdown refused is how the program ends, not a crash."""
        if isinstance(error, PoolClosed):
            exiting.begun = True
            raise SystemExit(128 + signal.SIGTERM)
        hook(kind, error, trace)


def _after_fork() -> None:
    engines = timer.live
    for scheduler in list(HOLDERS):
        if HOLDERS[scheduler] != PARENT:
            del HOLDERS[scheduler]
    here.worker = here.scheduler = None
    for each in (timer, couriers, heralds, exiting, sigterm):
        each.reset()
    limits.reset_after_fork()
    forget_all_unread()
    for engine in engines:
        engine.restart_in_child()


exiting = _Exit()
sigterm = _Sigterm()
threading._register_atexit(exiting.before_joins)  # type: ignore[attr-defined]
atexit.register(exiting.at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
