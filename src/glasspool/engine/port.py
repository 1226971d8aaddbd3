"""A task's way in for jobs that are kept elsewhere. `protocols.Port` has the docstrings."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from math import inf
from typing import Any, TypeVar, Unpack

from glasspool.engine.engine import Engine
from glasspool.engine.future import Job
from glasspool.engine.job import Details, TaskSpec
from glasspool.engine.keys import inert
from glasspool.engine.scheduler import Scheduler
from glasspool.model.options import PolicyOptions
from glasspool.model.protocols import Attempts
from glasspool.threads.clock import clock

T = TypeVar("T")

_FRESH = Attempts()


class TaskPort:
    def __init__(self, engine: Engine, fn: Callable[..., Any], spec: TaskSpec) -> None:
        self._spec = replace(spec, outside=True)
        self.host, self.function = engine, fn
        self.name, self.policy, self.key = spec.name, spec.policy, spec.limits.key

    def options(self, **policy: Unpack[PolicyOptions]) -> "TaskPort":
        return TaskPort(self.host, self.function, self.host.view(self._spec, policy))

    def width(self) -> int:
        return self._read(self._width)

    def _width(self, scheduler: Scheduler) -> int:
        ready, limits, now = scheduler.ready, self._spec.limits, clock()
        bounds: list[float] = [scheduler.workers.size - scheduler.workers.unreplaced]
        bounds += [ready.pool.running + rate.n for rate in ready.pool.limits.rates]
        if limits.key is None:
            gate = ready.gates.get(limits)
            bounds += [(gate.running if gate else 0) + rate.n for rate in limits.rates]
            if isinstance(limits.concurrency, int):
                bounds.append(limits.concurrency)
            for rule in gate.rules if gate else ():
                if gate and rule.name == "auto" and (status := rule.status(gate, now)):
                    bounds.append(2 * status.value)  # It grows only while jobs wait for it.
        return int(min(bounds))

    def held(self) -> int:
        limits = self._spec.limits
        return self._read(
            lambda scheduler: sum([g.waiting for g in scheduler.ready.held if g.limits is limits])
        )

    def opens_in(self, key: Hashable) -> float:
        limits = self._spec.limits
        scope = limits if limits.key is None else (limits, inert(key))

        def read(scheduler: Scheduler) -> float:
            gate, now = scheduler.ready.gates.get(scope), clock()
            return gate.opens_at(gate.first(), now) - now if gate and gate.waiting else 0.0

        return self._read(read)

    def _read(self, read: Callable[[Scheduler], T]) -> T:
        scheduler = self.host.runtime.scheduler
        return scheduler.lock.call(lambda: read(scheduler), reading=True)

    def submit(
        self,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any] | None = None,
        *,
        attempts: Attempts = _FRESH,
        hand_back_after: float | None = None,
        time_left: float | None = None,
        job_id: int = 0,
    ) -> Job[Any]:
        job: Job[Any] = Job()
        job.id, details = job_id, None
        if attempts.failed or hand_back_after is not None or time_left is not None:
            details = Details()
            details.failed, details.excused = attempts
            details.hand_back_after = inf if hand_back_after is None else hand_back_after
            details.deadline = inf if time_left is None else clock() + time_left
            job.attempts = attempts.failed
        named = dict(kwargs) if kwargs else None
        self.host.intake.admit(self._spec, self.function, args, named, job, "defer", details)
        return job
