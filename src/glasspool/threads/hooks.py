"""Where a module asks to hear of a fork or of the exit. `engine.process` makes the calls."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from glasspool.threads.clock import clock

Hook = Callable[[], object]

#: How long a fork and a `no_fork` block wait for each other, so that neither can hang the other.
FORK_TIMEOUT = 10.0

_fork_lock = threading.RLock()  # Forks take turns.
# A fork and a `no_fork` block each show themselves here, and then look for the other. They share
# no lock, which a Ctrl-C at the start of a block could leave held for good.
_forking: set[int] = set()  # the thread that is about to fork
_blocks: dict[object, int] = {}  # the thread of each open block
_around_fork: list[tuple[Hook, Hook]] = []
_owed: list[Hook] = []  # what to call in the parent after the fork that is under way
_after_fork: list[Hook] = []
_at_exit: list[Hook] = []
_pid = os.getpid()


def after_fork(hook: Hook) -> Hook:
    """Call `hook` in each forked child, in the order of asking, before a pool is used there."""
    _after_fork.append(hook)
    return hook


def before_fork(hook: Hook, then_in_parent: Hook = lambda: None) -> Hook:
    """Call `hook` in the parent just before a fork that Python knows of, last in first out."""
    _around_fork.append((hook, then_in_parent))
    return hook


@contextmanager
def no_fork() -> Iterator[None]:
    """Make a fork on any other thread wait until this block has ended.

    Every import inside a function needs it. A child that is forked half-way through an import
    inherits the module's lock with no thread to release it, and hangs when it needs the module.
    """
    block, thread, deadline = object(), threading.get_ident(), clock() + FORK_TIMEOUT
    try:
        _blocks[block] = thread
        while _forking and thread not in _forking and clock() < deadline:
            time.sleep(0.001)
        yield
    finally:
        _blocks.pop(block, None)


class LateModule:
    """Stands for a module that is imported on first use. Later uses cost no `no_fork` block."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Tools that inspect every global must not cause the import.
            raise AttributeError(name)
        with no_fork():
            setattr(self, name, value := getattr(import_module(self._module), name))
        return value


def _prepare_fork() -> None:
    thread, deadline = threading.get_ident(), clock() + FORK_TIMEOUT
    _fork_lock.acquire()
    _forking.add(thread)
    while set(_blocks.copy().values()) - {thread} and clock() < deadline:
        _forking.clear()  # A block may need to enter another before it can end.
        time.sleep(0.001)
        _forking.add(thread)
    # The list is read only now, since an import that has just ended may have added to it.
    for hook, then_in_parent in _around_fork[::-1]:
        hook()
        _owed.append(then_in_parent)


def _resume_parent() -> None:
    while _owed:
        _owed.pop()()
    _forking.clear()
    _fork_lock.release()


@after_fork
def _resume_child() -> None:
    global _fork_lock
    _fork_lock = threading.RLock()
    _forking.clear()
    _blocks.clear()
    _owed.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_prepare_fork, after_in_parent=_resume_parent)


def at_exit(hook: Hook) -> Hook:
    """Call `hook` at exit once the pools have closed, last in first out. It may be called twice."""
    _at_exit.append(hook)
    return hook


def forks_in_secret() -> bool:
    """Whether this runs under uWSGI, which forks in C and by default tells Python nothing."""
    return "uwsgi" in sys.modules


def awaits_secret_fork() -> bool:
    """Whether this is uWSGI's master, where a thread that wants the GIL can hang a new worker."""
    uwsgi = sys.modules.get("uwsgi")
    return hasattr(uwsgi, "mule_id") and not (uwsgi.worker_id() or uwsgi.mule_id())  # type: ignore[union-attr]


def notice_fork() -> None:
    """Run the fork hooks if this is a new process and they have not run."""
    global _pid
    if _pid != os.getpid():
        _pid = os.getpid()
        for hook in list(_after_fork):
            hook()


def run_exit_hooks() -> None:
    for hook in _at_exit[::-1]:
        hook()
