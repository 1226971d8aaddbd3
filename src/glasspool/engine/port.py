"""The way in for jobs that are kept elsewhere. `model.sourcing` has the docstrings."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any, Literal, Unpack

from glasspool.engine.coroutines import awaited
from glasspool.engine.engine import Engine
from glasspool.engine.entry import OFFERED, QUEUED, SCHEDULED, Details, Entry, Late, Sink, TaskSpec
from glasspool.engine.scheduler import Scheduler
from glasspool.engine.workers import current
from glasspool.model.errors import JobCancelled
from glasspool.model.failure import Failure
from glasspool.model.lazy import LAZY
from glasspool.model.options import PolicyOptions
from glasspool.model.sourcing import Attempts, Checked, Collector, Fate, Outcome
from glasspool.threads.clock import clock

_FRESH, _DONE = Attempts(), Outcome("done")


class SourcedJob(Sink):
    """A job from a source, which sees it as a `Delivery`. To the scheduler it is a `Sink`."""

    __slots__ = (
        *("collector", "id", "job", "outcome", "poison", "record", "scheduler", "size"),
        *("started", "suspicion"),
    )

    def __init__(self, scheduler: Scheduler, collector: Collector, id: str, record: Any) -> None:
        self.scheduler, self.collector, self.id, self.record = scheduler, collector, id, record
        self.size = self.suspicion = 0
        self.started = 0.0
        self.outcome: Outcome | None = None
        self.poison: Failure | None = None
        self.job: Entry | None = None

    @property
    def parked(self) -> bool:
        if (job := self.job) is None or job.state is not QUEUED:
            return job is not None and job.state is SCHEDULED
        gate = self.scheduler.ready.gates.get(job.scope)
        return gate is not None and gate.held

    def release(self) -> None:
        self.job = None

    # The rest is the pool's side.

    def report(
        self,
        job: Entry,
        kind: Fate | Literal["retry"],
        failure: Failure | None = None,
        delay: float = 0,
        hold: float = 0,
    ) -> None:
        attempts = Attempts(job.failed, job.excused)
        overdue = kind == "dead" and job.overdue
        self._end(Outcome(kind, attempts, failure, delay, hold, None, overdue))

    def _end(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self.collector.collect(self)

    def _claim(self, starting: bool) -> bool:
        """Let an attempt start, unless the lease on the job has run out."""
        if starting:
            if (now := clock()) > self.collector.lease_ends:
                return False
            self.started = now
        return True

    def _succeed(self, job: Entry, value: Any) -> bool:
        self._end(_DONE if value is None else Outcome("done", value=value))
        return True

    def _note_late(self, late: Late) -> None:
        """Send a second outcome once the thread of a job that timed out has returned."""
        if self.outcome is not None and late != "running":
            self._end(self.outcome._replace(overdue=False) if late == "failed" else _DONE)


def _run_or_cancel(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a job's function. If it has seen a cancel and then returns, it has not finished."""
    value = fn(*args, **kwargs)
    if type(value) in LAZY:
        value = awaited(value)
    if (worker := current.worker) is not None and worker.saw_cancel:
        raise JobCancelled("the job returned after it had seen that it was cancelled")
    return value


class TaskPort:
    """Makes a source's records into jobs of one task. It implements `Port`."""

    def __init__(self, engine: Engine, fn: Callable[..., Any], spec: TaskSpec) -> None:
        self._spec = replace(spec, sourced=True)
        self._run = partial(_run_or_cancel, fn)
        self.host, self.function = engine, fn
        self.name, self.policy, self.limits = spec.name, spec.policy, spec.limits

    def options(self, **policy: Unpack[PolicyOptions]) -> "TaskPort":
        return TaskPort(self.host, self.function, self.host.view(self._spec, policy))

    def width(self) -> int:
        scheduler = self.host.runtime.scheduler
        return scheduler.lock.call(partial(self._width, scheduler), reading=True)

    def _width(self, scheduler: Scheduler) -> int:
        ready, limits, now = scheduler.ready, self._spec.limits, clock()
        bounds: list[float] = [self.host.usable_workers]
        bounds += [ready.pool.running + rate.n for rate in ready.pool.limits.rates]
        if limits.key is None:
            gate = ready.gates.get(limits)
            bounds += [(gate.running if gate else 0) + rate.n for rate in limits.rates]
            bounds.append(limits.places)
            for rule in gate.rules if gate else ():
                if gate and rule.name == "auto" and (status := rule.status(gate, now)):
                    bounds.append(2 * status.value)  # The limit grows only while jobs wait.
        return int(min(bounds))

    def check(self, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None) -> Checked:
        job = self.host.intake.admit(self._spec, self._run, args, dict(kwargs or {}))
        return Checked(job.scope[1] if isinstance(job.scope, tuple) else None, job.label, job.costs)

    def prepare(
        self,
        collector: Collector,
        id: str,
        record: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None = None,
        label: str | None = None,
        ready_at: float = inf,
        attempts: Attempts = _FRESH,
        time_left: float | None = None,
    ) -> SourcedJob:
        intake, details = self.host.intake, None
        if label or attempts.failed or time_left is not None:
            details = Details(label or None)
            details.failed, details.excused = attempts
            details.deadline = inf if time_left is None else clock() + time_left
        receipt = SourcedJob(intake.scheduler, collector, id, record)
        receipt.job = job = intake.admit(
            self._spec, self._run, args, kwargs, receipt, "block", details
        )
        job.id = id
        if ready_at < job.queued_at:
            job.queued_at = ready_at
        return receipt

    def condemn(
        self,
        collector: Collector,
        id: str,
        record: Any,
        call: tuple[tuple[Any, ...], dict[str, Any]] | None,
        label: str | None,
        error: BaseException,
        attempts: int = 0,
    ) -> SourcedJob:
        receipt = SourcedJob(self.host.intake.scheduler, collector, id, record)
        receipt.poison, receipt.job = Failure.of(error).kept(), (job := Entry())
        job.spec, job.fn, job.sink, job.id = self._spec, self.function, receipt, id
        job.args, job.kwargs = call or (None, None)  # type: ignore[assignment]
        job.details, job.state = Details(label or None, failed=attempts), OFFERED
        return receipt

    def pushed(self, ids: Sequence[str], labels: Iterable[str]) -> None:
        self._count("submitted", len(ids))
        if (events := self.host.events).verbose:
            for id, label in zip(ids, labels, strict=False):
                events.trace("job.submitted", False, id, self.name, label or None)

    def rejected(self, error: Exception) -> Exception:
        self._count("rejected", 1)
        return self.host.intake.announce_refusal(self.name, None, error)

    def ended_outside(self, fate: str, count: int) -> None:
        self._count(fate, count)

    def _count(self, what: str, count: int) -> None:
        if (tally := self._spec.tally).note_outside(what, count):
            self.host.runtime.scheduler.lock.post(tally.fold)
