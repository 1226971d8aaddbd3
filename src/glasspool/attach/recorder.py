"""What goes into a pool's flight record, and when."""

import os
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace

from glasspool.attach import flight, folder, record_files
from glasspool.attach.codec import plain
from glasspool.attach.errors import ControlError
from glasspool.attach.flight import Chunk
from glasspool.attach.session import Session
from glasspool.attach.wire import Fate, Query
from glasspool.model.events import WARNING
from glasspool.model.stats import Stats
from glasspool.model.text import describe
from glasspool.observe.history import RATE_WINDOW
from glasspool.threads.clock import clock

EVERY = 1.9  # seconds between moments, which is every second beat
AT_LEAST_EVERY = 4.9  # when moments are costly
SHARE = 0.003  # of a core, that a process's recording aims to stay under
QUIET_AFTER = RATE_WINDOW + AT_LEAST_EVERY  # by then the rates of the last change are 0
PROFILE_EVERY = 15.0
WORTH_KEEPING = 60.0  # seconds that a pool must live for its record to outlast a clean end
MAX_RUNNING = 100
MAX_WAITING = 5
MAX_STACKS = 30  # of a profile
MAX_ALIKE = 10  # events of one name, with each moment


class Recorder:
    """Writes one pool's record. `end` may come from any thread, or from a finalizer."""

    def __init__(self, session: Session, home: str, instance: str) -> None:
        self._session = session
        self._home = home
        self._closed_path = record_files.path_of(home, instance, session.id, closed=True)
        self._path = record_files.path_of(home, instance, session.id)
        self._lock = threading.Lock()
        self._due = session.started + EVERY
        self._stats: Stats | None = None  # as last written
        self._quiet_at = 0.0
        self._profile_due = 0.0
        self._point = 0.0
        self._seq = 0
        self._warned = False

    def tick(self, pools: int) -> None:
        """Write a moment if one is due. The process's `pools` share the time that this may take."""
        if (now := clock()) < self._due:
            return
        with self._lock:
            if self._session.ended:
                return
            began = time.thread_time()
            try:
                self._write_if_changed(now)
            except (OSError, ValueError, ControlError) as error:
                self._warn(error)
            cost = (time.thread_time() - began) * pools
            self._due = now + min(max(EVERY, cost / SHARE), AT_LEAST_EVERY)
        if self._session.ended:  # by a finalizer on this very thread, which could not get the lock
            self.end()

    def _write_if_changed(self, now: float) -> None:
        """Write a moment or, for an idle pool, touch the file to say that its process lives."""
        pool = self._session.pool
        stats, recent = pool.stats(), pool.events.recent
        if (
            stats != self._stats
            or stats.in_flight
            or stats.overdue
            or self._session.monitor.findings
        ):
            self._quiet_at = now + QUIET_AFTER
        if now > self._quiet_at and not (recent and recent[-1].seq != self._seq):
            with suppress(FileNotFoundError):  # something that tidies files may have removed it
                return os.utime(self._path)
        self._stats = stats
        self._write("live", now)

    def _write(self, fate: Fate, now: float) -> None:
        session = self._session
        moment = session.moment(Query(points_after=self._point), MAX_RUNNING, MAX_WAITING)
        shot = moment.snapshot
        moment = replace(moment, snapshot=replace(shot, points=(), fate=fate))
        rank = sum(8 if finding.severity == "error" else 1 for finding in shot.findings)
        chunks = self._new_events()
        if shot.points:
            self._point = shot.points[-1].at
            chunks.append(Chunk.of(shot.time, flight.POINTS, plain(shot.points), rank))
        if now >= self._profile_due or fate != "live":
            profile = session.monitor.profiler.read()
            # A young pool's profile changes quickly, and it may be killed young.
            self._profile_due = now + min(PROFILE_EVERY, shot.uptime / 2)
            profile = replace(profile, stacks=profile.stacks[:MAX_STACKS])
            chunks.append(Chunk.of(shot.time, flight.PROFILES, plain(profile), rank))
        folder.check(self._home)
        flight.append(
            self._path, [*chunks, Chunk.of(shot.time, flight.MOMENTS, plain(moment), rank)]
        )

    def _new_events(self) -> list[Chunk]:
        chunks, after = [], self._seq
        alike: Counter[str] = Counter()
        for event in reversed(self._session.pool.events.recent.copy()):
            if event.seq > after and alike[event.name] < MAX_ALIKE:
                alike[event.name] += 1
                chunks.append(Chunk.of(event.time, flight.series_of(event.name), plain(event)))
            self._seq = max(self._seq, event.seq)
        return chunks[::-1]

    def _warn(self, error: Exception) -> None:
        if not self._warned:
            self._warned = True
            self._session.monitor.log("pool.record_failed", WARNING, error=describe(error))

    def end(self) -> None:
        """Close the record, or remove that of a pool that lived briefly and ended cleanly."""
        if not self._lock.acquire(timeout=0.5):
            return
        try:
            if self._stats is not None:
                self._stats = None
                with suppress(OSError, ValueError, ControlError):
                    self._close()
        finally:
            self._lock.release()

    def _close(self) -> None:
        now, stats = clock(), self._session.pool.stats()
        crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
        clean = not (crashed or stats.discarded or stats.in_flight or stats.overdue)
        if clean and now - self._session.started < WORTH_KEEPING:
            return os.unlink(self._path)
        try:
            self._write("ended", now)
        finally:
            os.rename(self._path, self._closed_path)
        record_files.sweep(self._home)
