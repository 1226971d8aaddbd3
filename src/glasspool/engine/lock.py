"""The scheduler's lock, and how each kind of thread gets something done under it.

- Nobody sleeps on the lock. Under the GIL a sleeper would be handed the lock without the GIL, and
  every job would then cost a thread switch. A thread that finds it taken naps and tries again.
- The main thread never takes the lock of a live pool. It alone receives signals, so this keeps a
  Ctrl-C or a signal handler from catching the scheduler half-way. It posts a command, which the
  next holder runs.
- A finalizer can fire on the thread that holds the lock. It may read, and posts its changes too.
"""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from glasspool.threads.identity import HOLDERS, has_gil, on_main_thread

T = TypeVar("T")
Command = Callable[[], object]

#: `try_lock(lock, me)` takes a free lock and records its holder in one atomic step, and returns
#: the holder. `del HOLDERS[lock]` releases it.
try_lock = HOLDERS.setdefault

#: In a forked child, this false thread id holds the parent's locks for good.
_PARENT = -1

_yield_core = getattr(os, "sched_yield", None)  # Windows has none.
_WORTH_A_TRY, _MOST_TRIES = 4e-6, 250


def noop(*_: object) -> None:
    """Do nothing. As a command, this makes the scheduler review its state."""


class Lock:
    def __init__(self, on_enter: Command, on_leave: Command, nudge: Command) -> None:
        """Make the lock. `nudge` must get another thread to take it soon and run the commands."""
        self._on_enter, self._on_leave, self._nudge = on_enter, on_leave, nudge
        self.commands: deque[Command] = deque()
        #: The pool has ended, so no thread may be left to run a command.
        self.unattended = False
        #: This is a forked child, and the lock guards a scheduler of the parent's.
        self.inherited = False
        self._turnstile = threading.Lock()

    def acquire(self, me: int, in_line: bool = False, worth: float = 0) -> None:
        """Wait for the lock, napping between tries.

        Workers wait `in_line`, so that one naps at a time: thousands would starve the holder.

        Without the GIL the holder is about to leave, and a nap lasts as long as ten holds. So a
        worker first keeps trying for `worth` seconds, which is how long its last job took. After a
        tiny job it naps at once, since one worker is then faster than two.
        """
        if self.inherited:
            raise SystemExit  # A job forked and the child returned from it: see `PoolThread`.
        if _yield_core is not None and not has_gil():
            for _ in range(min(int(worth / _WORTH_A_TRY), _MOST_TRIES)):
                _yield_core()
                if self not in HOLDERS and try_lock(self, me) == me:
                    return
        with self._turnstile if in_line else nullcontext():
            nap = 1e-6
            while try_lock(self, me) != me:
                time.sleep(nap)
                nap = min(nap * 4, 1e-3)

    def leave_to_parent(self) -> None:
        self.inherited, HOLDERS[self] = True, _PARENT

    def held_here(self) -> bool:
        return HOLDERS.get(self) == threading.get_ident()

    def post(self, command: Command) -> None:
        """Have `command` run under the lock soon. This is safe in a signal handler or finalizer."""
        if self.inherited:
            return
        self.commands.append(command)
        if not self.unattended:
            self._nudge()
        if self.unattended and not self.held_here():
            self.hold()

    def send(self, command: Command) -> None:
        """Run a command now if this thread may take the lock, or else `post` it."""
        if self._may_take():
            self.commands.append(command)
            self.hold()
        else:
            self.post(command)

    def call(self, fn: Callable[[], T], reading: bool = False) -> T:
        """Run `fn` under the lock and return its value.

        For a finalizer under the lock, a `reading` runs at once, and a change returns None.
        """
        if self._may_take():
            return self.hold(fn)  # type: ignore[no-any-return]
        if self.held_here():
            if reading:
                return fn()
            self.post(fn)
            return None  # type: ignore[return-value]
        reply: SimpleQueue[tuple[Any, Exception | None]] = SimpleQueue()
        self.post(partial(_answer, fn, reply))
        value, error = reply.get()
        if error is not None:
            raise error
        return value  # type: ignore[no-any-return]

    def _may_take(self) -> bool:
        if self.held_here():
            return False
        return not on_main_thread() or self.unattended or sys.is_finalizing()

    def hold(self, fn: Callable[[], Any] | None = None, in_line: bool = False) -> Any:
        """Take the lock on this thread, whichever it is, and run the commands and then `fn`."""
        if sys.is_finalizing():
            HOLDERS.pop(self, None)  # At finalization, a daemon that holds it never runs again.
        me = threading.get_ident()
        try:
            if try_lock(self, me) != me:
                self.acquire(me, in_line)
            self._on_enter()
            value = None if fn is None else fn()
            self._on_leave()
            return value
        finally:
            try:  # There is no call here, since a Ctrl-C could land at one and leave it locked.
                if HOLDERS[self] == me:
                    del HOLDERS[self]
            except KeyError:
                pass


def _answer(fn: Callable[[], Any], reply: SimpleQueue[tuple[Any, Exception | None]]) -> None:
    try:
        reply.put((fn(), None))
    except Exception as error:
        reply.put((None, error))
