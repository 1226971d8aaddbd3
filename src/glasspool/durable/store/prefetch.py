"""How many jobs to take. Enough that no worker waits for the store, and few enough that a backlog
costs no memory and stays where other processes can get it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from glasspool.durable.store.inflight import TakenJob
from glasspool.durable.store.notes import SUSPECTS
from glasspool.durable.store.protocol import StoredJob, Want, count_lines
from glasspool.durable.store.tasks import StoredTask

#: It takes ahead as many jobs as ended in the last one or two periods of this length.
PERIOD = 0.04
MAX_AHEAD = 1000

#: Past this size of arguments in the process, it takes only for idle workers.
MAX_BYTES = 8 << 20


class HeldLine(NamedTuple):
    """The waiting jobs of a line that a limit keeps from starting."""

    jobs: list[TakenJob]
    opens_in: float


class Prefetch:
    def __init__(self) -> None:
        self._ended: Counter[tuple[str, str]] = Counter()
        self._ended_before = self._ended
        self._period_ends = -math.inf

    def note_ended(self, jobs: Iterable[StoredJob], now: float) -> None:
        if now >= self._period_ends:
            self._ended_before = self._ended if now < self._period_ends + PERIOD else Counter()
            self._ended, self._period_ends = Counter(), now + PERIOD
        self._ended.update(count_lines(jobs))

    def wants(
        self,
        tasks: Mapping[str, StoredTask],
        in_flight: Iterable[TakenJob],
        workers: int,
        suspect: bool,
    ) -> tuple[list[Want], list[HeldLine]]:
        """With `suspect`, it also asks for one job of the suspects' line."""
        lines: dict[str, dict[str, _LineUse]] = defaultdict(lambda: defaultdict(_LineUse))
        for (task, key), count in (*self._ended.items(), *self._ended_before.items()):
            lines[task][key].ended += count
        size = 0
        for taken in in_flight:
            job = taken.job
            size += len(job.payload)
            if taken.ticket.running():
                lines[job.task][job.key].running += 1
                workers -= 1
            elif not taken.ticket.done():
                lines[job.task][job.key].waiting.append(taken)
        most_ahead = MAX_AHEAD if size < MAX_BYTES else 1
        held: list[HeldLine] = []
        wants = [
            _want(task, lines[name], max(workers, 0), most_ahead, suspect, held)
            for name, task in tasks.items()
        ]
        return [want for want in wants if want.limit > 0], held


class _LineUse:
    __slots__ = ("ended", "running", "waiting")

    def __init__(self) -> None:
        self.ended = self.running = 0
        self.waiting: list[TakenJob] = []


def _want(
    task: StoredTask,
    lines: Mapping[str, _LineUse],
    idle: int,
    most_ahead: int,
    suspect: bool,
    held: list[HeldLine],
) -> Want:
    """A task always has one job waiting, so that the pool can choose by priority among its tasks.

    So has each held key, so that its rules see the demand, and that job takes no other key's turn.
    """
    keyed, rooms = task.port.key is not None, {}
    ended = running = waiting = 0
    for key, line in lines.items():
        ended += line.ended
        running += line.running
        opens_in = max(task.port.opens_in(line.waiting[0].key), 0) if line.waiting else 0
        if opens_in:
            held.append(HeldLine(line.waiting, opens_in))
        if not (keyed and opens_in):
            waiting += len(line.waiting)
        if keyed and opens_in:
            rooms[key] = max(min(line.ended, most_ahead) - len(line.waiting), 0)
        elif keyed and (used := line.ended + line.running) > 1:
            rooms[key] = used
        elif opens_in:
            idle = 0
    rooms[SUSPECTS] = int(suspect)
    free = min(idle, max(task.port.width() - running, 0))
    limit = free + min(max(ended, 1), most_ahead) - waiting
    return Want(task.name, limit, 2 if keyed else limit, rooms)
