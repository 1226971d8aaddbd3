"""Flight records, read at a chosen time as if they were live pools."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

from glasspool.attach.codec import typed
from glasspool.attach.discovery import matches
from glasspool.attach.errors import ControlError
from glasspool.attach.flight import file
from glasspool.attach.flight.file import Entry
from glasspool.attach.letters import as_text, groups, select
from glasspool.attach.reader import TIMEOUT, Reader
from glasspool.attach.together import Together
from glasspool.attach.wire import (
    Cursor,
    Fate,
    Group,
    Letter,
    Moment,
    Selection,
    Snapshot,
    Tail,
    Waiting,
    Working,
)
from glasspool.model.events import RECENT, Event
from glasspool.model.outcomes import DeadLetter
from glasspool.model.profile import Profile
from glasspool.model.text import clean
from glasspool.model.trends import Point
from glasspool.observe.history import KEPT

T = TypeVar("T")

TOGETHER = 5.0  # seconds within which the last signs of life of two pools count as one time
SERIES = {
    "moments": file.MOMENTS,
    "points": file.POINTS,
    "profiles": file.PROFILES,
    "events": file.FIRST_EVENT,
}


class BadRecord(ControlError):
    """A file is damaged, of another format, or no record at all."""

    def __init__(self, source: str, why: object) -> None:
        super().__init__(f"cannot read {clean(source)}: {clean(str(why))}")


class Track:
    """One pool's record. Entries are unpacked only when they are looked at."""

    def __init__(self, source: str, entries: Iterable[Entry], fate: Fate, last_seen: float) -> None:
        self.source = source
        self.fate = fate
        self.series: list[list[Entry]] = [[] for _ in range(file.FIRST_EVENT + 1)]
        for entry in entries:
            self.series[min(entry.series, file.FIRST_EVENT)].append(entry)
        self.moments = self.series[file.MOMENTS]
        if not self.moments:
            raise BadRecord(source, "it is torn, and holds no whole moment")
        self.last = self.read(Moment, self.moments[-1]).snapshot
        self.last_seen = max(last_seen, self.last.time)

    def matches(self, target: str | None) -> bool:
        return matches(target, self.last.stats.name, self.last.pid, self.last.id)

    def read(self, kind: type[T], entry: Entry) -> T:
        try:
            return typed(kind, entry.value())
        except (TypeError, ValueError, RecursionError) as error:
            raise BadRecord(self.source, f"it is damaged: {error}") from None

    @cached_property
    def events(self) -> list[Event]:
        return [self.read(Event, entry) for entry in self.series[file.FIRST_EVENT]]

    def until(self, series: int, time: float) -> list[Entry]:
        entries = self.series[series]
        return entries[: bisect_right(entries, time, key=lambda entry: entry.time)]


class Past(Reader):
    """One pool as it was at `time`."""

    def __init__(self, track: Track, time: float) -> None:
        self.track = track
        self.name = track.last.stats.name
        self._time = time

    def __str__(self) -> str:
        return f"{self.pid}/{self.name}"

    @property
    def pid(self) -> int:
        return self.track.last.pid

    @cached_property
    def _moment(self) -> Moment:
        track = self.track
        return track.read(Moment, (track.until(file.MOMENTS, self._time) or track.moments)[-1])

    def snapshot(self, points_after: float | None = None, timeout: float = TIMEOUT) -> Snapshot:
        track, shot = self.track, self._moment.snapshot
        points: list[Point] = []
        if points_after is not None:
            for entry in reversed(track.until(file.POINTS, self._time)):
                points[:0] = track.read(list[Point], entry)
                if len(points) >= KEPT:
                    break
            points = [point for point in points[-KEPT:] if point.at > points_after]
        if self._time < track.last_seen:
            return replace(shot, points=tuple(points))
        idle = track.last_seen - shot.time  # nothing changed meanwhile, so nothing was written
        return replace(
            shot,
            points=tuple(points),
            fate=track.fate,
            time=track.last_seen,
            uptime=shot.uptime + idle,
        )

    def running(self, stacks: int = 0, job: int | None = None) -> list[Working]:
        moment = self._moment
        pairs = zip(moment.running, moment.places, strict=True)
        return [replace(one, stack=moment.stacks[place] if stacks else ()) for one, place in pairs]

    def waiting(self, limit: int = 50) -> list[Waiting]:
        return list(self._moment.waiting)

    def _events(self) -> list[Event]:
        return [event for event in self.track.events if event.time <= self._time]

    def events(self, cursor: Cursor, limit: int = RECENT, everything: bool = False) -> Tail:
        newer = [event for event in self._events() if event.seq > cursor.seq]
        seq = max((event.seq for event in newer), default=cursor.seq)
        kept = newer[max(0, len(newer) - limit) :]
        return Tail(tuple(kept), seq - cursor.seq - len(kept), Cursor(seq))

    def _deaths(self) -> list[DeadLetter]:
        return [
            DeadLetter(
                id=event.job_id or 0,
                task=event.task or "",
                args=None,
                kwargs=None,
                error=None,
                attempts=event.attempt or 0,
                traceback=event.traceback or "",
                summary=event.error or "",
                label=event.label,
                time=event.time,
            )
            for event in self._events()
            if event.name == "job.dead"
        ]

    def dead_letters(self, letters: Selection) -> list[Letter]:
        origin = self.track.last.origin
        return [as_text(one, origin) for one in select(self._deaths(), letters)]

    def dead_groups(self) -> list[Group]:
        return groups(self._deaths(), self.track.last.origin)

    def profile(self, seconds: float = 60, watch: float = 3) -> Profile:
        earlier = self.track.until(file.PROFILES, self._time)
        return self.track.read(Profile, earlier[-1]) if earlier else Profile()


class Pasts(Together):
    """The pools of a record at one time."""

    def __init__(self, record: "Record", members: Sequence[Past]) -> None:
        super().__init__(members[0].name, {one.track.last.origin: one for one in members})
        self.record = record


@dataclass(frozen=True)
class Record:
    """The records of some pools, newest first, and what was wrong with any of their files."""

    tracks: Sequence[Track]
    faults: Sequence[str] = field(default_factory=list)

    def names(self) -> list[str]:
        return sorted({track.last.stats.name for track in self.tracks})

    @cached_property
    def times(self) -> list[float]:
        """The times worth stepping through, oldest first. No kill is stepped over."""
        every = sorted(entry for track in self.tracks for entry in track.moments)
        kills = [track.last_seen for track in self.tracks if track.fate == "killed"]
        end = max(track.last_seen for track in self.tracks)
        return sorted({*(entry.time for entry in file.thin(every)[:-1]), *kills, end})

    def at(self, time: float) -> Reader:
        """The pools that lived at `time`, added up. Between two lives it is the earlier."""
        first = min(track.moments[0].time for track in self.tracks)
        time = max(time, first)
        begun = [track for track in self.tracks if track.moments[0].time <= time]
        latest = min(time, max(track.last_seen for track in begun))
        there = [x for x in begun if x.fate == "live" or latest <= x.last_seen + TOGETHER]
        return Pasts(self, [Past(track, time) for track in reversed(there)])

    def last(self) -> Reader:
        return self.at(self.times[-1])

    def each(self) -> list[Past]:
        """Each pool at its own last moment."""
        return [Past(track, track.last_seen) for track in self.tracks]

    def dump(self) -> dict[str, Any]:
        """As a JSON document."""
        pools = []
        for track in self.tracks:
            try:
                series = {
                    name: [
                        {"time": one.time, "rank": one.rank, "value": one.value()}
                        for one in track.series[number]
                    ]
                    for name, number in SERIES.items()
                }
            except ValueError as error:
                raise BadRecord(track.source, f"it is damaged: {error}") from None
            who = {"pid": track.last.pid, "pool": track.last.stats.name}
            pools.append({**who, "fate": track.fate, "last_seen": track.last_seen, **series})
        return {"format": file.FORMAT, "version": file.VERSION, "pools": pools}
