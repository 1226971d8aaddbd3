"""What a pool's screen is to show: the present, the way it ended, or a moment of its record."""

import time
from collections import deque
from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import NamedTuple

from glasspool.attach.errors import ControlError, Gone
from glasspool.attach.opening import find, record_of
from glasspool.attach.past import Record
from glasspool.attach.reader import Following, Reader
from glasspool.attach.wire import Ending, Snapshot
from glasspool.model.trends import Point
from glasspool.observe.history import KEPT
from glasspool_dashboard import reading

NEWS = 300.0  # seconds for which the killing of one of the processes is mentioned


def records(target: str | None, silent: Collection[int] = ()) -> list[tuple[Reader, Snapshot]]:
    """The last moment on record of each pool that has ended, or whose pid is `silent`."""
    found: list[tuple[Reader, Snapshot]] = []
    for last in find(target, ended=not silent).each():
        if (shot := last.snapshot()).fate != "live":
            found.append((last, shot))
        elif shot.pid in silent:
            found.append((last, replace(shot, silent_for=time.time() - shot.time)))
    return found


class Scene(NamedTuple):
    reader: Reader  # of what the snapshot lacks
    snapshot: Snapshot  # with all the points of its charts
    ending: Ending | None = None
    back: int = 0  # how many of the record's moments it lies before the present
    moments: int = 0  # how far back one can go
    killed: Snapshot | None = None  # the last moment of a process that has just left the totals

    @property
    def live(self) -> bool:
        return self.reader.live and not self.ending


class Timeline:
    """Its methods block, and are called one at a time."""

    def __init__(self, pool: Reader) -> None:
        self._pool = pool
        self._points: deque[Point] = deque(maxlen=KEPT)
        self._slow = False
        self._origins: set[str] = set()
        self._killed: Snapshot | None = None
        self._follower: Following | None = None
        self._held = ExitStack()
        self._end: Scene | None = None
        self._record: Record | None = None  # as it was at the first step back
        self._past: Scene | None = None

    def present(self) -> Scene:
        """It goes on asking after the end, since another pool of the name may start."""
        self._record = self._past = None
        try:
            snapshot = self._snapshot()
        except Gone:
            self._end = self._end or self._last()
            return self._end
        if self._pool.live and not self._follower:
            with suppress(ControlError):  # the next snapshot will tell what is wrong
                self._follower = self._held.enter_context(self._pool.follow())
        self._end = None
        return Scene(self._pool, snapshot, killed=self._lately_killed(snapshot))

    def _lately_killed(self, now: Snapshot) -> Snapshot | None:
        before, self._origins = self._origins, {one.origin for one in now.members or [now]}
        if gone := before - self._origins:
            killed = (last for _, last in records(self._pool.name) if last.fate == "killed")
            self._killed = next((last for last in killed if last.origin in gone), self._killed)
        return self._killed if self._killed and now.time - self._killed.time < NEWS else None

    def _snapshot(self) -> Snapshot:
        # A process that is only very busy needs longer to get an answer out.
        patience, self._slow = reading.PATIENCE * (4 if self._slow else 1), True
        asked = time.monotonic()
        snapshot = self._pool.snapshot(self._points[-1].at if self._points else 0.0, patience)
        self._slow = time.monotonic() - asked > reading.PATIENCE / 2
        self._points.extend(snapshot.points)
        return replace(snapshot, points=tuple(self._points))

    def _last(self) -> Scene:
        """The pool's final report or, if it was killed, its record. Raises `Gone` for neither."""
        follower, self._follower = self._follower, None
        with suppress(ControlError), self._held:
            if follower and (ending := follower.wait(reading.PATIENCE)):
                last = replace(ending.snapshot, points=tuple(self._points))
                return Scene(self._pool, last, ending)
        moment = record_of(self._pool).last()
        return Scene(moment, moment.snapshot(0.0))

    def past(self, back: int) -> Scene:
        record = self._record = self._record or record_of(self._pool)
        times = list({int(one): one for one in record.times}.values())  # at most one a second
        if self._end or not self._pool.live:  # the last of them is on the screen already
            times = times[:-1] or times
        back = min(back, len(times))
        if not (self._past and self._past.back == back):
            moment = record.at(times[-back])
            self._past = Scene(moment, moment.snapshot(0.0), None, back, len(times))
        return self._past

    def close(self) -> None:
        self._held.close()
