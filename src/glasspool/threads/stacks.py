"""Where other threads are now, without their locals."""

import gc
import sys
from collections.abc import Collection
from types import FrameType

#: A file, a line and a function.
Place = tuple[str, int, str]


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
