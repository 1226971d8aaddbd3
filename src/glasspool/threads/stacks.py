"""Where other threads are now, without their locals."""

import gc
import os
import sys
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import dropwhile
from types import FrameType
from typing import Any, NamedTuple

from glasspool.threads.hooks import after_fork, before_fork

#: A file, a line and a function.
Place = tuple[str, int, str]


_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Awaited(NamedTuple):
    """A coroutine, the event loop that it runs on, and that loop's thread."""

    coroutine: Any
    loop: Any
    thread: int


#: The coroutine of each thread that waits for one.
awaited_by: dict[int, Awaited] = {}
after_fork(awaited_by.clear)

_lock = threading.RLock()
before_fork(lambda: _lock.acquire(), lambda: _lock.release())


def is_the_pools(file: str) -> bool:
    """Whether a file is glasspool's own. The demo's jobs, in `cli`, count as a user's code."""
    return file.startswith(_PACKAGE) and not file.startswith(_PACKAGE + "cli")


def job_part(places: Iterable[Place]) -> list[Place]:
    """Cut a worker's stack down to its job, even if a tracer has wrapped the thread's start."""
    started = dropwhile(lambda place: not place[0].startswith(_PACKAGE + "engine"), places)
    return list(dropwhile(lambda place: is_the_pools(place[0]), started))


def read_stacks(threads: Collection[int]) -> dict[int, list[Place]]:
    """Read the stack of each thread, from its outermost call. One that has ended has none.

    The stack of a thread that waits for a coroutine goes on into that coroutine.
    """
    with _collections_held_off():
        frames = sys._current_frames()
        stacks = {thread: _stack(thread, frames) for thread in threads}
    frames.clear()  # The dict holds this very frame, a cycle that would pin every thread's locals.
    return stacks


@contextmanager
def _collections_held_off() -> Iterator[None]:
    """Keep Python 3.11 from collecting garbage inside `_current_frames` and `f_back`.

    A finalizer could let the other thread run on, and the frame that came back would be freed.
    The lock keeps one reader from turning the collector on under another, or a fork from leaving
    it off.
    """
    with _lock:
        guard = sys.version_info < (3, 12) and gc.isenabled()
        if guard:
            gc.disable()
        try:
            yield
        finally:
            if guard:
                gc.enable()


@after_fork
def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


def _stack(thread: int, frames: dict[int, FrameType]) -> list[Place]:
    places = _walk(frames.get(thread))
    if (awaited := awaited_by.get(thread)) is None:
        return places
    coroutine = awaited.coroutine
    places = [place for place in places if is_the_pools(place[0])]  # This drops a tracer's frames.
    if coroutine.cr_running:
        return places + _walk(frames.get(awaited.thread), coroutine.cr_frame)
    while frame := getattr(coroutine, "cr_frame", None) or getattr(coroutine, "gi_frame", None):
        places.append(_place(frame))
        coroutine = getattr(coroutine, "cr_await", None) or getattr(coroutine, "gi_yieldfrom", None)
    return places


def _walk(frame: FrameType | None, outermost: FrameType | None = None) -> list[Place]:
    places = []
    while frame is not None:
        places.append(_place(frame))
        frame = None if frame is outermost else frame.f_back
    return places[::-1]


def _place(frame: FrameType) -> Place:
    return frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_qualname
