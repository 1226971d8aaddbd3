"""The process's side of a pool's life: interpreter exit, SIGTERM and fork."""

import atexit
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from itertools import count
from types import FrameType, TracebackType
from typing import Any
from weakref import WeakSet

from glasspool.engine.engine import Engine, live
from glasspool.engine.unread import report_all_unread
from glasspool.model.errors import PoolClosed
from glasspool.model.events import WARNING
from glasspool.threads import hooks
from glasspool.threads.callbacks import callback_threads
from glasspool.threads.clock import clock
from glasspool.threads.identity import on_main_thread

#: An exit that waits for longer than this says so.
_QUIET_TIMEOUT = 2.0

#: A signal is repeated after this long, so that the main thread has left the hook that asked.
_SIGNAL_DELAY = 0.1

#: Every pool that still exists, so that a fork can reach those that are asleep too.
engines: "WeakSet[Engine]" = WeakSet()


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
        hooks.notice_fork()
        self.begun = True
        if _ended_by_ctrl_c():
            for engine in live.copy():
                engine.interrupt()
        if not (live or _other_threads()):
            _close_all()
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
        hooks.notice_fork()
        if self._waiting:  # Only a Ctrl-C ends the wait for that thread early.
            for engine in live.copy():
                engine.interrupt_wait()
        try:
            _close_all()
        except KeyboardInterrupt:
            report_all_unread()
        if _ended_by_ctrl_c():
            # CPython then dies of SIGINT, as shells expect, but forgets to if any import has run
            # `exec` since. An `exec` that raises reminds it.
            with suppress(KeyboardInterrupt):
                exec("raise KeyboardInterrupt")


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
    while pools := live.copy() - closed:
        closed |= pools
        for engine in pools:
            engine.close(wait=False, exiting=True, linger=True)
        notice = _ExitNotice()
        while len({_wait_idle(pools, notice), _wait_idle(pools, notice)}) > 1:
            pass
        for engine in pools:
            engine.close(wait=False, exiting=True)
        for engine in pools:
            engine.wait_closed()
            if engine.runtime.scheduler.ready.pool.running:
                engine.runtime.shutdown.end_with_process()
                engine.wait_closed()
    report_all_unread()
    hooks.run_exit_hooks()


class _ExitNotice:
    """Logs, once for each pool, what an exit that seems to hang is waiting for."""

    def __init__(self) -> None:
        self._quiet_until = clock() + _QUIET_TIMEOUT
        self._told: set[Engine] = set()

    def check(self, engine: Engine) -> None:
        if engine in self._told or clock() < self._quiet_until:
            return
        self._told.add(engine)
        stats = engine.stats()
        counts = {"running": stats.in_flight, "queued": stats.queued}
        counts["in a delay or backoff"] = stats.scheduled
        jobs = ", ".join(f"{count} {state}" for state, count in counts.items() if count)
        tasks = [name for name, task in stats.tasks.items() if task.unfinished]
        what = f"jobs of {', '.join(tasks[:5])} ({jobs})" if jobs else "a callback or handler"
        detail = f"the exit is waiting for {what}: Ctrl-C stops it, and shutdown_timeout bounds it"
        engine.events.emit("pool.exit_waiting", WARNING, jobs=stats.unfinished, detail=detail)


def _wait_idle(pools: set[Engine], notice: _ExitNotice) -> int:
    """Wait for each to be idle, and count the jobs they have ever had."""
    for engine in pools:
        shutdown, admission = engine.runtime.shutdown, engine.runtime.scheduler.admission
        while not (admission.sealed or shutdown.abandoned or engine.wait_idle(0.05)):
            notice.check(engine)
    return sum(engine.stats().submitted for engine in pools)


class _Sigterm:
    """`handle_signals=True`: shut the pools down, then end the program."""

    def __init__(self) -> None:
        self._previous: Any = None
        self.reset()

    def reset(self) -> None:
        self.received = False
        self._closed = False
        self._claims = count()  # Whoever draws the first ends the program.

    def install(self) -> None:
        if not on_main_thread():
            raise ValueError("handle_signals=True needs the pool to be made on the main thread")
        if signal.getsignal(signal.SIGTERM) != self._handle:
            self._previous = signal.signal(signal.SIGTERM, self._handle)
            self.reset()

    def _handle(self, signum: int, frame: FrameType | None) -> None:
        hooks.notice_fork()
        pools = [engine for engine in live.copy() if engine.settings.handle_signals]
        if self._closed or not pools:
            self._end_program(frame)
        elif self.received:
            for engine in pools:
                engine.stop(0, wait=False)
        else:
            self.received = True
            sys.excepthook = partial(self._excepthook, sys.excepthook)
            for engine in pools:
                engine.close(wait=False, exiting=True)
            callback_threads.soon(self._wait, pools)

    def _wait(self, pools: list[Engine]) -> None:
        for engine in pools:
            engine.wait_closed()
        self._closed = True
        self._signal()

    def _signal(self, delay: float = 0) -> None:
        """Have the main thread end the program, unless it has begun to."""
        time.sleep(delay)
        if self._listening() and next(self._claims) == 0:
            try:
                os.kill(os.getpid(), signal.SIGTERM)
            except SystemExit as end:  # Under gevent the handler runs here, in a greenlet.
                sys.modules["gevent"].get_hub().handle_system_error(SystemExit, end)

    def _listening(self) -> bool:
        return not exiting.begun and signal.getsignal(signal.SIGTERM) == self._handle

    def end_with(self, error: BaseException | None) -> None:
        """End the program from a `with` block after SIGTERM, unless it has an error to show."""
        if (error is None or isinstance(error, PoolClosed)) and not callable(self._previous):
            # If `_wait` was first, its signal is coming, and would be fatal without the handler.
            while next(self._claims) and self._listening():
                time.sleep(0.001)
            self._end_program(None)

    def _end_program(self, frame: FrameType | None) -> None:
        """Do what SIGTERM would have done, but let `finally` blocks and exit hooks run."""
        if self.received and exiting.begun:
            return
        signal.signal(signal.SIGTERM, self._previous or signal.SIG_DFL)
        if callable(self._previous):
            self._previous(signal.SIGTERM, frame)
        elif self.received:
            # Nothing may keep the exception, or its frames would keep their files from closing.
            sys.unraisablehook = partial(self._unraisablehook, sys.unraisablehook)
            raise SystemExit(128 + signal.SIGTERM)
        else:
            signal.raise_signal(signal.SIGTERM)

    def _unraisablehook(self, hook: Any, dropped: Any) -> None:
        """Signal again if the exit was raised inside a finalizer, where Python drops it."""
        if dropped.exc_type is SystemExit and dropped.exc_value.code == 128 + signal.SIGTERM:
            signal.signal(signal.SIGTERM, self._handle)
            self._claims = count()
            callback_threads.soon(self._signal, _SIGNAL_DELAY)
        else:
            hook(dropped)

    def _excepthook(
        self,
        hook: Any,
        kind: type[BaseException],
        error: BaseException,
        trace: TracebackType | None,
    ) -> None:
        """Exit quietly if the uncaught error is only the shutdown's refusal of a producer."""
        if isinstance(error, PoolClosed):
            exiting.begun = True
            raise SystemExit(128 + signal.SIGTERM)
        hook(kind, error, trace)


@hooks.after_fork
def _restart_pools() -> None:
    exiting.reset()
    sigterm.reset()
    live.clear()
    for engine in list(engines):
        if not engine.runtime.shutdown.finished:
            engine.restart_in_child()


exiting = _Exit()
sigterm = _Sigterm()
with suppress(RuntimeError):  # It is too late for this hook if the exit has begun.
    threading._register_atexit(exiting.before_joins)  # type: ignore[attr-defined]
atexit.register(exiting.at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=hooks.notice_fork)
