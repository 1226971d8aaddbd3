"""The live stacks of running jobs: places and source lines, never locals."""

import linecache
import os
from itertools import dropwhile

from glasspool.control.wire import Frame, Working
from glasspool.protocols import Watched
from glasspool.records.stats import RunningJob
from glasspool.threads.stacks import Place, read_stacks

MAX_FRAMES = 60

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_POOL = tuple(os.path.join(_PACKAGE, part) for part in ("engine", "pool.py", "task.py"))
_STANDARD = os.path.dirname(linecache.__file__)
_THREADING = os.path.join(_STANDARD, "threading.py")


def working(pool: Watched, stacks: int, also: int | None) -> list[Working]:
    """Oldest first, with the stacks of the first `stacks` and of the job `also`."""
    jobs = sorted(pool.running(), key=lambda job: -job.age)
    wanted = [job for index, job in enumerate(jobs) if index < stacks or job.id == also]
    places = read_stacks({job.thread_id for job in wanted}) if wanted else {}
    # A thread that has moved on meanwhile may have shown another job's stack.
    still = {(job.id, job.attempt) for job in pool.running()} if wanted else set()
    return [
        _with_stack(job, places.get(job.thread_id, []) if (job.id, job.attempt) in still else [])
        for job in jobs
    ]


def _with_stack(job: RunningJob, places: list[Place]) -> Working:
    own = list(dropwhile(lambda place: place[0].startswith((_THREADING, *_POOL)), places))
    if (extra := len(own) - MAX_FRAMES) > 0:
        own[MAX_FRAMES // 2 : -MAX_FRAMES // 2] = [("", 0, f"… {extra} more calls")]
    fields = (getattr(job, name) for name in RunningJob.__match_args__)
    return Working(*fields, stack=tuple(map(_frame, own)))  # type: ignore[misc]


def _frame(place: Place) -> Frame:
    file, line, function = place
    library = file.startswith((_STANDARD, "<frozen", *_POOL)) or "-packages" + os.sep in file
    source = linecache.getline(file, line).strip().expandtabs(4)
    return Frame(file, line, function.replace(".<locals>", ""), source, library or not file)
