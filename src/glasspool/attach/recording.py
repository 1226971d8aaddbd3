"""What goes into a pool's flight record, and when."""

import os
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace

from glasspool.attach import folder
from glasspool.attach.codec import plain
from glasspool.attach.errors import ControlError
from glasspool.attach.flight import file, shelf
from glasspool.attach.flight.file import Entry
from glasspool.attach.served import Served
from glasspool.attach.wire import Fate, Moment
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


class Recording:
    """The socket's thread calls `tick`. `end` may come from any thread, or from a finalizer."""

    def __init__(self, served: Served, home: str, instance: str) -> None:
        self._served = served
        self._home = home
        self._instance = instance
        self._path = shelf.path_of(home, instance, served.id)
        self._lock = threading.Lock()
        self._due = served.started + EVERY
        self._stats: Stats | None = None  # as last written
        self._quiet_at = 0.0
        self._profile_due = 0.0
        self._point = 0.0
        self._seq = 0
        self._warned = False

    def tick(self, pools: int) -> None:
        """The `pools` of the process share the time that recording may take."""
        if (now := clock()) < self._due:
            return
        with self._lock:
            if self._served.ended:
                return
            began = time.thread_time()
            try:
                self._write_if_changed(now)
            except (OSError, ValueError, ControlError) as error:
                self._warn(error)
            cost = (time.thread_time() - began) * pools
            self._due = now + min(max(EVERY, cost / SHARE), AT_LEAST_EVERY)
        if self._served.ended:  # by a finalizer on this very thread, which could not get the lock
            self.end()

    def _write_if_changed(self, now: float) -> None:
        """For an idle pool the file's time alone says that its process still lives."""
        pool = self._served.pool
        stats, recent = pool.stats(), pool.events.recent
        if (
            stats != self._stats
            or stats.in_flight
            or stats.overdue
            or self._served.monitor.findings
        ):
            self._quiet_at = now + QUIET_AFTER
        if now > self._quiet_at and not (recent and recent[-1].seq != self._seq):
            with suppress(FileNotFoundError):  # something that tidies files may have removed it
                return os.utime(self._path)
        self._stats = stats
        self._write("live", now)

    def _write(self, fate: Fate, now: float) -> None:
        served = self._served
        shot = served.snapshot(self._point)
        running = served.running(MAX_RUNNING)[:MAX_RUNNING]
        stacks = {stack: place for place, stack in enumerate({job.stack for job in running})}
        moment = Moment(
            snapshot=replace(shot, points=(), fate=fate),
            running=tuple(replace(job, stack=()) for job in running),
            places=tuple(stacks[job.stack] for job in running),
            stacks=tuple(stacks),
            waiting=tuple(served.waiting(MAX_WAITING)),
        )
        rank = sum(8 if finding.severity == "error" else 1 for finding in shot.findings)
        entries = self._new_events()
        if shot.points:
            self._point = shot.points[-1].at
            entries.append(Entry.of(shot.time, file.POINTS, plain(shot.points), rank))
        if now >= self._profile_due or fate != "live":
            profile = served.monitor.profiler.read()
            # A young pool's profile changes quickly, and it may be killed young.
            self._profile_due = now + min(PROFILE_EVERY, shot.uptime / 2)
            profile = replace(profile, stacks=profile.stacks[:MAX_STACKS])
            entries.append(Entry.of(shot.time, file.PROFILES, plain(profile), rank))
        folder.check(self._home)
        file.append(self._path, [*entries, Entry.of(shot.time, file.MOMENTS, plain(moment), rank)])

    def _new_events(self) -> list[Entry]:
        entries, after = [], self._seq
        alike: Counter[str] = Counter()
        for event in reversed(self._served.pool.events.recent.copy()):
            if event.seq > after and alike[event.name] < MAX_ALIKE:
                alike[event.name] += 1
                entries.append(Entry.of(event.time, file.series_of(event.name), plain(event)))
            self._seq = max(self._seq, event.seq)
        return entries[::-1]

    def _warn(self, error: Exception) -> None:
        if not self._warned:
            self._warned = True
            events = self._served.pool.events
            self._served.deliver(
                events.record("pool.record_failed", WARNING, error=describe(error))
            )

    def end(self) -> None:
        """A pool that lived briefly and ended cleanly leaves nothing."""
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
        now, stats = clock(), self._served.pool.stats()
        crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
        clean = not (crashed or stats.discarded or stats.in_flight or stats.overdue)
        if clean and now - self._served.started < WORTH_KEEPING:
            return os.unlink(self._path)
        try:
            self._write("ended", now)
        finally:
            os.rename(self._path, shelf.path_of(self._home, self._instance, self._served.id, True))
        folder.sweep(self._home)
