"""What becomes of jobs and of pools: the records that outlast them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

State = Literal["running", "paused", "draining", "stopping", "stopped"]


class JobRecord(NamedTuple):
    """A job that was taken out of the pool or left behind, with what it takes to run it again."""

    id: int | str
    task: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    fn: Any

    def __repr__(self) -> str:
        return f"JobRecord(id={self.id}, task={self.task!r})"


@dataclass(frozen=True, slots=True)
class DeadLetter:
    """A job that failed for good.

    A handler gets every field. In `Pool.dead_letters()` a job that had a future is a text
    record: its `args`, `kwargs` and `error` are None.
    """

    id: int | str  # a string for a job of a store or a stream
    task: str
    args: tuple[Any, ...] | None = field(repr=False)
    kwargs: dict[str, Any] | None = field(repr=False)
    error: BaseException | None = field(repr=False)
    attempts: int
    traceback: str = field(repr=False)
    summary: str = ""  # the error's type and message, on one line
    label: str | None = None
    time: float = 0.0  # seconds since the epoch
    replayable: bool = False
    still_running: bool = False  # it timed out, and its thread has not returned
    function: Callable[..., Any] | None = field(default=None, repr=False)


@dataclass(frozen=True, slots=True)
class ShutdownReport:
    """The whole shutdown so far, whichever call asked."""

    complete: bool  # it is over, and nothing was dropped, cut short or left running
    dead: int  # jobs that died since it began
    unrun: Sequence[JobRecord] = ()
    still_running: Sequence[JobRecord] = ()

    def __repr__(self) -> str:
        return (
            f"ShutdownReport(complete={self.complete}, dead={self.dead}, "
            f"unrun=<{len(self.unrun)} jobs>, still_running=<{len(self.still_running)} jobs>)"
        )
