"""Finding out whether some code keeps a pool's event loop from turning."""

import threading
from collections.abc import Iterable

from glasspool.model.profile import Frame
from glasspool.model.stats import RunningJob
from glasspool.observe.profile import frames_of
from glasspool.threads.hooks import no_fork
from glasspool.threads.stacks import awaited_by, read_stacks

#: A loop that runs no callback for this long is blocked, unless it is busy with many tasks.
TURN_TIMEOUT = 0.05


def blocked_at(jobs: Iterable[RunningJob]) -> tuple[Frame, ...]:
    """Read the stack of the task that blocks these jobs' loop, or nothing if the loop turns."""
    awaited = next(filter(None, (awaited_by.get(job.thread_id) for job in jobs)), None)
    if awaited is None:
        return ()
    with no_fork():
        from asyncio import current_task

    loop, thread, turned = awaited.loop, awaited.thread, threading.Event()
    task, before = current_task(loop), read_stacks([thread])[thread]
    if task is None:
        return ()
    try:
        loop.call_soon_threadsafe(turned.set)
    except RuntimeError:  # The loop has closed.
        return ()
    if turned.wait(TURN_TIMEOUT):
        return ()
    # Either one task has not given way, or one after another stands still on the same line.
    after = read_stacks([thread])[thread]
    return frames_of(after) if current_task(loop) is task or after == before else ()
