"""Where other threads are now, without their locals."""

import gc
import os
import sys
import threading
from collections.abc import Collection
from itertools import dropwhile
from types import FrameType

#: A file, a line and a function.
Place = tuple[str, int, str]


_OUTSIDE_THE_JOB = (threading.__file__, os.path.dirname(os.path.dirname(__file__)) + os.sep)


def job_part(places: list[Place]) -> list[Place]:
    """A worker's stack without the calls that lead to its job."""
    return list(dropwhile(lambda place: place[0].startswith(_OUTSIDE_THE_JOB), places))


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
