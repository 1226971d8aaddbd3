"""How the screens read pools: the present, the way that a pool ended, or a moment of its record.

Every reading is made on a thread, so that a frozen pool never freezes the screen.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, ParamSpec, TypeVar

from textual.worker import get_current_worker

from glasspool.attach import merge, records
from glasspool.attach.errors import Gone
from glasspool.attach.host import HostReader
from glasspool.attach.reader import Reader
from glasspool.attach.records import FlightRecord, RecordReader
from glasspool.attach.wire import FinalReport, Snapshot
from glasspool.model.trends import Point
from glasspool.observe.history import KEPT

P = ParamSpec("P")
T = TypeVar("T")

INTERVAL = 1.0
GLANCE = 0.25  # how long a new screen waits for an answer before it is drawn without one
ANSWER_TIMEOUT = 2.5  # seconds before a pool is shown as not answering


async def ask(call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Run a blocking call on a daemon thread, since quitting would wait for `asyncio.to_thread`."""
    answer: Future[T] = Future()
    answer.set_running_or_notify_cancel()

    def run() -> None:
        try:
            answer.set_result(call(*args, **kwargs))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=run, name="glasspool-dashboard", daemon=True).start()
    try:
        return await asyncio.wrap_future(answer)
    finally:
        # Textual cancels a screen's workers only after it has removed the screen's widgets.
        if not get_current_worker().node.is_running:
            raise asyncio.CancelledError


async def rest(poked: asyncio.Event) -> None:
    """Wait until it is time for the next reading, or somebody wants it now."""
    with suppress(TimeoutError):
        async with asyncio.timeout(INTERVAL):
            await poked.wait()
    poked.clear()


NEWS = 300.0  # seconds for which the killing of one of the processes is mentioned


def on_record(pools: Reader) -> list[tuple[Reader, Snapshot]]:
    """Read the last moment of each of a host's pools that has ended, or has never answered."""
    if not isinstance(pools, HostReader):
        return []
    unread = pools.silent.keys() - {one.last.pid for one in pools.members}
    found: list[tuple[Reader, Snapshot]] = []
    for one in records.find(pools.name or pools.target, ended=not unread).each():
        reader, shot = RecordReader(FlightRecord([one.track]), [one]), one.last
        if shot.fate != "live":
            found.append((reader, shot))
        elif shot.pid in unread:
            found.append((reader, replace(shot, silent_for=time.time() - shot.time)))
    return found


def _record_of(pools: Reader) -> FlightRecord:
    if isinstance(pools, RecordReader):
        return pools.record
    if not isinstance(pools, HostReader):
        raise Gone("each process keeps its record on its own host")
    record = records.find(pools.target).select(None, pools.name)
    if not record.tracks:
        raise Gone("; ".join([f"{pools.name} has no record yet", *record.faults]))
    return record


class Scene(NamedTuple):
    reader: Reader  # Panes ask this for what the snapshot lacks, such as lists of jobs.
    snapshot: Snapshot  # Its `points` are the whole chart, not only those of the last reading.
    ending: FinalReport | None = None
    back: int = 0  # how many of the record's moments it lies before the present
    moments: int = 0  # how far back one can go
    killed: Snapshot | None = None  # the last moment of a process that has just left the totals

    @property
    def live(self) -> bool:
        return self.reader.live and not self.ending


class Timeline:
    """Reads the scenes of one screen. Its methods block, and are called one at a time."""

    def __init__(self, pool: Reader) -> None:
        self._pool = pool
        self._points: deque[Point] = deque(maxlen=KEPT)
        self._origins: set[str] = set()
        self._killed: Snapshot | None = None
        self._end: Scene | None = None
        self._record: FlightRecord | None = None  # as it was at the first step back
        self._past: Scene | None = None

    def present(self) -> Scene:
        """Read the pool now. After its end this goes on asking, as another may take its name."""
        self._record = self._past = None
        try:
            after = self._points[-1].at if self._points else 0.0
            snapshot = self._pool.snapshot(after, ANSWER_TIMEOUT)
        except Gone:
            self._end = self._end or self._last()
            return self._end
        self._pool.follow()
        self._points.extend(snapshot.points)
        self._end, snapshot = None, replace(snapshot, points=tuple(self._points))
        return Scene(self._pool, snapshot, killed=self._lately_killed(snapshot))

    def _lately_killed(self, now: Snapshot) -> Snapshot | None:
        before, self._origins = self._origins, {one.origin for one in now.members or [now]}
        if gone := before - self._origins:
            killed = (last for _, last in on_record(self._pool) if last.fate == "killed")
            self._killed = next((last for last in killed if last.origin in gone), self._killed)
        return self._killed if self._killed and now.time - self._killed.time < NEWS else None

    def _last(self) -> Scene:
        """Read the pool's final report or, if it was killed, its record. Else raises `Gone`."""
        self._pool.wait(ANSWER_TIMEOUT)
        ended = self._pool.reports.values()
        if reports := [one for one in ended if isinstance(one, FinalReport)]:
            total = merge.reports(reports)
            total = replace(total, complete=total.complete and len(reports) == len(ended))
            return Scene(self._pool, replace(total.snapshot, points=tuple(self._points)), total)
        moment = _record_of(self._pool).last()
        return Scene(moment, moment.snapshot(0.0))

    def past(self, back: int) -> Scene:
        record = self._record = self._record or _record_of(self._pool)
        times = list({int(one): one for one in record.times}.values())  # at most one a second
        if self._end or not self._pool.live:  # the last of them is on the screen already
            times = times[:-1] or times
        back = min(back, len(times))
        if not (self._past and self._past.back == back):
            moment = record.at(times[-back])
            self._past = Scene(moment, moment.snapshot(0.0), None, back, len(times))
        return self._past
