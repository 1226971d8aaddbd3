"""Where other threads are now, without their locals."""

import gc
import os
import sys
from collections.abc import Collection, Iterable
from itertools import dropwhile
from types import FrameType

#: A file, a line and a function.
Place = tuple[str, int, str]


_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def is_the_pools(file: str) -> bool:
    """The demo's jobs, in `cli`, count as a user's code."""
    return file.startswith(_PACKAGE) and not file.startswith(_PACKAGE + "cli")


def job_part(places: Iterable[Place]) -> list[Place]:
    """A worker's stack from its job inwards. A tracer may have wrapped the thread's own start."""
    started = dropwhile(lambda place: not place[0].startswith(_PACKAGE + "engine"), places)
    return list(dropwhile(lambda place: is_the_pools(place[0]), started))


def read_stacks(threads: Collection[int]) -> dict[int, list[Place]]:
    """The stack of each thread, from its outermost call. One that has ended has none."""
    # Before 3.11.9 a collection that starts inside `_current_frames` can deadlock.
    guard = sys.version_info < (3, 11, 9) and gc.isenabled()
    if guard:
        gc.disable()
    try:
        frames = sys._current_frames()
    finally:
        if guard:
            gc.enable()
    try:
        return {thread: _walk(frames.get(thread)) for thread in threads}
    finally:
        frames.clear()  # it holds this very frame: a cycle that would pin every thread's locals


def _walk(frame: FrameType | None) -> list[Place]:
    places = []
    while frame is not None:
        code = frame.f_code
        places.append((code.co_filename, frame.f_lineno or 0, code.co_qualname))
        frame = frame.f_back
    return places[::-1]
