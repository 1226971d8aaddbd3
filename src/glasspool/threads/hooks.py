"""Where a module asks to hear of a fork or of the exit. `engine.process` makes the calls."""

import os
import sys
from collections.abc import Callable

Hook = Callable[[], object]

_after_fork: list[Hook] = []
_at_exit: list[Hook] = []
_pid = os.getpid()


def after_fork(hook: Hook) -> Hook:
    """Call `hook` in each forked child, in the order of asking, before a pool is used there."""
    _after_fork.append(hook)
    return hook


def before_fork(hook: Hook, then_in_parent: Hook = bool) -> Hook:
    """Call `hook` in the parent just before a fork that Python knows of."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=hook, after_in_parent=then_in_parent)
    return hook


def at_exit(hook: Hook) -> Hook:
    """Call `hook` at exit once the pools have closed, last in first out. It may be called twice."""
    _at_exit.append(hook)
    return hook


def forks_in_secret() -> bool:
    """uWSGI forks in C, and by default tells Python nothing."""
    return "uwsgi" in sys.modules


def awaits_secret_fork() -> bool:
    """This is uWSGI's master. A thread that wants the GIL at its fork can hang the new worker."""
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
