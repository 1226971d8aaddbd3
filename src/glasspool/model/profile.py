"""Where a pool's workers spend their time: places and source lines, never locals."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

MAX_STACKS = 200  # in one profile


@dataclass(frozen=True, slots=True)
class Frame:
    file: str
    line: int
    function: str
    source: str
    library: bool  # in the standard library, an installed package or the pool itself


@dataclass(frozen=True, slots=True)
class Stack:
    """The time that one task's workers spent in one place, added up over the workers."""

    task: str
    frames: tuple[Frame, ...]  # the outermost call first; none for the pool's own code
    seconds: float
    computing: float  # those of the seconds in which they computed, or waited their turn to


@dataclass(frozen=True, slots=True)
class Line:
    """The time spent on one of the user's lines, and in the library calls that it makes."""

    frame: Frame | None  # None for the pool's own code
    inside: Frame | None  # the library's line on which it is most often found
    seconds: float
    computing: float
    stack: tuple[Frame, ...]  # its most common stack


@dataclass(frozen=True, slots=True)
class TaskProfile:
    task: str
    seconds: float
    computing: float
    lines: tuple[Line, ...]  # the heaviest first


@dataclass(frozen=True, slots=True)
class Profile:
    seconds: float = 0.0  # how long a time it covers
    samples: int = 0
    stacks: tuple[Stack, ...] = ()  # the heaviest first

    @classmethod
    def merge(cls, profiles: Iterable["Profile"]) -> "Profile":
        """Add up profiles that cover the same time, such as those of several processes."""
        profiles = list(profiles)
        every = (stack for profile in profiles for stack in profile.stacks)
        stacks = [
            Stack(same[0].task, same[0].frames, *_totals(same))
            for same in grouped(every, lambda stack: (stack.task, stack.frames))
        ]
        return cls(
            seconds=max((profile.seconds for profile in profiles), default=0.0),
            samples=sum(profile.samples for profile in profiles),
            stacks=tuple(sorted(stacks, key=lambda stack: -stack.seconds)[:MAX_STACKS]),
        )

    def tasks(self) -> list[TaskProfile]:
        """Add up each task's time by the user's own lines, the heaviest task first."""
        tasks = []
        for stacks in grouped(self.stacks, lambda stack: stack.task):
            lines = map(_line, grouped(stacks, lambda stack: own_frame(stack.frames)))
            heaviest_first = tuple(sorted(lines, key=lambda line: -line.seconds))
            tasks.append(TaskProfile(stacks[0].task, *_totals(stacks), heaviest_first))
        return sorted(tasks, key=lambda task: -task.seconds)


class _WithStack(Protocol):
    @property
    def task(self) -> str: ...
    @property
    def stack(self) -> tuple[Frame, ...]: ...


T = TypeVar("T")
J = TypeVar("J", bound=_WithStack)


def own_frame(frames: Sequence[Frame]) -> Frame | None:
    """Find the user's innermost line, or the job's own function if it is all library code."""
    own = [frame for frame in frames if not frame.library] or frames[:1]
    return own[-1] if own else None


def group_by_stack(jobs: Iterable[J]) -> list[list[J]]:
    """Group the running jobs of one task that are in the same place, the largest group first."""
    return sorted(grouped(jobs, lambda job: (job.task, job.stack)), key=len, reverse=True)


def speedscope(profile: Profile, name: str) -> dict[str, object]:
    """Make a document for speedscope.app, with one sampled profile for each task."""
    numbers: dict[Frame, int] = {}
    tasks = [
        {
            "type": "sampled",
            "name": stacks[0].task,
            "unit": "seconds",
            "startValue": 0,
            "endValue": _totals(stacks)[0],
            "samples": [
                [numbers.setdefault(frame, len(numbers)) for frame in stack.frames]
                for stack in stacks
            ],
            "weights": [stack.seconds for stack in stacks],
        }
        for stacks in grouped(profile.stacks, lambda stack: stack.task)
    ]
    frames = [{"name": one.function, "file": one.file, "line": one.line} for one in numbers]
    return {
        "$schema": "https://www.speedscope.app/file-format-schema.json",
        "exporter": "glasspool",
        "name": name,
        "shared": {"frames": frames},
        "profiles": tasks,
    }


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _totals(stacks: Sequence[Stack]) -> tuple[float, float]:
    return sum(stack.seconds for stack in stacks), sum(stack.computing for stack in stacks)


def _line(stacks: Sequence[Stack]) -> Line:
    frames = max(stacks, key=lambda stack: stack.seconds).frames
    own = own_frame(frames)
    inside = frames[-1] if frames and frames[-1] != own else None
    return Line(own, inside, *_totals(stacks), frames)
