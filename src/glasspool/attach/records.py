"""Reading what pools have written down: flight records, the files of `dump`, and final reports."""

import json
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NoReturn, TypeVar

from glasspool.attach import flight, folder, jobs, record_files
from glasspool.attach.codec import typed
from glasspool.attach.errors import ControlError, Gone
from glasspool.attach.flight import Chunk
from glasspool.attach.reader import Member, Reader
from glasspool.attach.wire import (
    EventCursor,
    Fate,
    Filter,
    FinalReport,
    ListedJob,
    Moment,
    Page,
    Query,
    Snapshot,
    Tail,
    Working,
)
from glasspool.model.events import Event
from glasspool.model.profile import Profile
from glasspool.model.text import clean
from glasspool.model.trends import Point
from glasspool.observe.history import KEPT

T = TypeVar("T")

TOGETHER = 5.0  # seconds within which the last signs of life of two pools count as one time
SERIES = {
    "moments": flight.MOMENTS,
    "points": flight.POINTS,
    "profiles": flight.PROFILES,
    "events": flight.FIRST_EVENT,
}


class BadRecord(ControlError):
    """A file is damaged, of another format, or no record at all."""

    def __init__(self, source: str, why: object) -> None:
        super().__init__(f"cannot read {clean(source)}: {clean(str(why))}")


class Track:
    """One pool's record. Chunks are unpacked only when they are looked at."""

    def __init__(self, source: str, chunks: Iterable[Chunk], fate: Fate, last_seen: float) -> None:
        self.source = source
        self.fate = fate
        self.series: list[list[Chunk]] = [[] for _ in range(flight.FIRST_EVENT + 1)]
        for chunk in chunks:
            self.series[min(chunk.series, flight.FIRST_EVENT)].append(chunk)
        self.moments = self.series[flight.MOMENTS]
        if not self.moments:
            raise BadRecord(source, "it is torn, and holds no whole moment")
        self.last = self.read(Moment, self.moments[-1]).snapshot
        self.last_seen = max(last_seen, self.last.time)

    def read(self, kind: type[T], chunk: Chunk) -> T:
        try:
            return typed(kind, chunk.value())
        except (TypeError, ValueError, RecursionError) as error:
            raise BadRecord(self.source, f"it is damaged: {error}") from None

    @cached_property
    def events(self) -> list[Event]:
        return [self.read(Event, chunk) for chunk in self.series[flight.FIRST_EVENT]]

    def until(self, series: int, time: float) -> list[Chunk]:
        chunks = self.series[series]
        return chunks[: bisect_right(chunks, time, key=lambda chunk: chunk.time)]


class Written(Member):
    """A pool that is known from one moment, and from the events that led up to it."""

    moment: Moment
    past_events: Sequence[Event]

    def snapshot(self, query: Query) -> Snapshot:
        return self.last

    def running(self, query: Query) -> list[Working]:
        stacks = (self.moment.stacks[place] if query.stacks else () for place in self.moment.places)
        pairs = zip(self.moment.running, stacks, strict=True)
        return [replace(job, stack=stack, origin=self.last.origin) for job, stack in pairs]

    def events(self, query: Query) -> Tail:
        start = query.cursor.seq
        newer = [event for event in self.past_events if event.seq > start]
        seq = max((event.seq for event in newer), default=start)
        kept = newer[max(0, len(newer) - query.limit) :]
        return Tail(tuple(kept), seq - start - len(kept), EventCursor(seq))


class Ended(Written):
    """A pool as its final report describes it."""

    live, refusal = False, "the pool has ended"

    def __init__(self, report: FinalReport) -> None:
        self.last, self.past_events = report.snapshot, report.events
        self.moment = Moment(report.snapshot, (), (), (), ())

    def jobs(self, request: object) -> NoReturn:
        raise Gone(self.refusal)

    profile = jobs


class Recorded(Written):
    """A pool as its flight record has it at `time`."""

    live, refusal = False, "this is a record, not a live pool"

    def __init__(self, track: Track, time: float) -> None:
        self.track, self._time = track, time
        self.moment = track.read(Moment, (track.until(flight.MOMENTS, time) or track.moments)[-1])
        self.last = shot = self.moment.snapshot
        if time >= track.last_seen:
            idle = track.last_seen - shot.time  # nothing changed meanwhile, so nothing was written
            self.last = replace(
                shot, fate=track.fate, time=track.last_seen, uptime=shot.uptime + idle
            )

    @property
    def past_events(self) -> Sequence[Event]:  # type: ignore[override]
        return [event for event in self.track.events if event.time <= self._time]

    def snapshot(self, query: Query) -> Snapshot:
        points: list[Point] = []
        if query.points_after is not None:
            for chunk in reversed(self.track.until(flight.POINTS, self._time)):
                points[:0] = self.track.read(list[Point], chunk)
                if len(points) >= KEPT:
                    break
        return replace(self.last, points=tuple(points[-KEPT:]))

    def jobs(self, wanted: Filter) -> Page:
        """Search the few waiting jobs of the moment, and the `job.dead` events."""
        dead = (
            ListedJob(
                id=event.job_id or 0,
                task=event.task or "",
                label=event.label,
                attempts=event.attempt or 0,
                reason="dead",
                time=event.time,
                age=max(0, self.last.time - event.time),
                error=event.error,
                traceback=event.traceback or "",
                origin=self.last.origin,
            )
            for event in reversed(self.past_events)
            if event.name == "job.dead"
        )
        every = [(x, "ready" if x.starts_in is None else "scheduled") for x in self.moment.waiting]
        found = (
            job
            for job, state in [*every, *((letter, "dead") for letter in dead)]
            if state in wanted.states and wanted.matches(job.task, job.label, job.time)
            if wanted.ids is None or str(job.id) in wanted.ids
        )
        return Page(jobs.present(found, wanted))

    def profile(self, query: Query) -> Profile:
        earlier = self.track.until(flight.PROFILES, self._time)
        return self.track.read(Profile, earlier[-1]) if earlier else Profile()


class RecordReader(Reader):
    """Some pools of a record, at one time."""

    def __init__(self, record: "FlightRecord", members: Iterable[Recorded]) -> None:
        super().__init__(members)
        self.record = record


@dataclass(frozen=True)
class FlightRecord:
    """The records of some pools, newest first, and what was wrong with any of their files."""

    tracks: Sequence[Track]
    faults: Sequence[str] = field(default_factory=list)

    @cached_property
    def times(self) -> list[float]:
        """The times worth stepping through, oldest first. No kill is stepped over."""
        every = sorted(chunk for track in self.tracks for chunk in track.moments)
        kills = [track.last_seen for track in self.tracks if track.fate == "killed"]
        end = max(track.last_seen for track in self.tracks)
        return sorted({*(chunk.time for chunk in flight.thin(every)[:-1]), *kills, end})

    def at(self, time: float) -> Reader:
        """Read the pools that lived at `time` or, if none did, those that lived last before it."""
        first = min(track.moments[0].time for track in self.tracks)
        time = max(time, first)
        begun = [track for track in self.tracks if track.moments[0].time <= time]
        latest = min(time, max(track.last_seen for track in begun))
        there = [x for x in begun if x.fate == "live" or latest <= x.last_seen + TOGETHER]
        return RecordReader(self, [Recorded(track, time) for track in reversed(there)])

    def select(self, target: str | None, name: str = "") -> "FlightRecord":
        """Keep the pools that `target` names and, if a `name` is given, that have it."""
        chosen = (one for one in self.each() if one.matches(target) and name in ("", one.name))
        return replace(self, tracks=[one.track for one in chosen])

    def names(self) -> list[str]:
        return sorted({track.last.stats.name for track in self.tracks})

    def last(self) -> Reader:
        return self.at(self.times[-1])

    def each(self) -> list[Recorded]:
        """Each pool at its own last moment."""
        return [Recorded(track, track.last_seen) for track in self.tracks]

    def dump(self) -> dict[str, Any]:
        """Convert it to a JSON document."""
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
        return {"format": flight.FORMAT, "version": flight.VERSION, "pools": pools}


def pid_in(target: str | None) -> int | None:
    """The pid with which a target begins, if it does."""
    first = (target or "").strip().partition("/")[0]
    return int(first) if first.isdecimal() and len(first) < 19 else None


def find(target: str | None, ended: bool = False) -> FlightRecord:
    """Read the records of the pools that `target` names, or only of those that have `ended`.

    It reads files alone, so it also works for a frozen or a killed process.
    """
    tracks, faults = [], []
    for one in folder.search(record_files.sweep):
        if pid_in(target) not in (None, one.pid):
            continue
        fate: Fate = (
            "ended" if one.closed else "live" if record_files.is_listening(one) else "killed"
        )
        if ended and fate == "live":
            continue
        try:
            track, torn = _track(one.path, _content(one.path), fate, one.last_seen)
            if not FlightRecord([track]).select(target).tracks:
                continue
            tracks.append(track)
        except BadRecord as error:
            torn = [str(error)]
        faults += torn if fate != "live" else []  # a live one may be half written just now
    return FlightRecord(tracks, faults)


def _content(path: str) -> bytes:
    try:
        with open(path, "rb") as stream:
            return stream.read()
    except OSError as error:
        raise BadRecord(path, error.strerror) from None


def _track(path: str, content: bytes, fate: Fate, last_seen: float) -> tuple[Track, list[str]]:
    try:
        chunks, torn = flight.parse(content)
    except ValueError as error:
        raise BadRecord(path, error) from None
    faults = [f"the end of {path} is torn, so its last moment is an earlier one"] if torn else []
    return Track(path, chunks, fate, 0.0 if torn else last_seen), faults


def load(path: str) -> FlightRecord:
    """Read the output of `dump`, or a copy of a file in the runtime folder."""
    content = _content(path)
    if content.startswith(flight.FORMAT.encode()):
        track, faults = _track(path, content, "ended" if path.endswith("ended") else "killed", 0.0)
        return FlightRecord([track], faults)
    try:
        document = json.loads(content)
    except (ValueError, RecursionError):
        torn = flight.FORMAT.encode() in content[:100]
        raise BadRecord(path, "it is torn" if torn else "it is not a glasspool record") from None
    try:
        if not isinstance(document, dict) or document.get("format") != flight.FORMAT:
            raise ValueError("it is not a glasspool record")
        flight.check_version(document.get("version"))
        if not (tracks := [_dumped(path, pool) for pool in document["pools"]]):
            raise ValueError("it holds no pool")
    except ValueError as error:
        raise BadRecord(path, error) from None
    except (KeyError, TypeError) as error:
        raise BadRecord(path, f"it is damaged: {error!r}") from None
    return FlightRecord(tracks)


def _dumped(path: str, pool: Any) -> Track:
    chunks = [
        Chunk.of(typed(float, one["time"]), series, one["value"], typed(int, one["rank"]))
        for name, series in SERIES.items()
        for one in pool[name]
    ]
    kind: Any = Fate
    return Track(path, chunks, typed(kind, pool["fate"]), typed(float, pool["last_seen"]))
