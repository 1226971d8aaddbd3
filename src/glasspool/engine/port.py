"""A task's way in for jobs that are kept elsewhere: see `protocols.Port`."""

from collections.abc import Callable, Mapping
from typing import Any

from glasspool.engine.door import AWAIT
from glasspool.engine.engine import Engine
from glasspool.engine.future import Job
from glasspool.engine.work import Route


class TaskPort:
    def __init__(self, engine: Engine, fn: Callable[..., Any], route: Route) -> None:
        route.outside = True
        self._route = route
        self.host, self.function = engine, fn
        self.name, self.policy, self.key = route.name, route.policy, route.limits.key

    def width(self) -> int:
        most = self._route.limits.max_concurrency if self.key is None else self.host.max_workers
        return int(min(self.host.max_workers, most))

    def held(self) -> int:
        return self.host.scheduler.backlog.gates.parked

    def submit(self, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None = None) -> Job[Any]:
        job: Job[Any] = Job(self.host.scheduler)
        self.host.admit(self._route, self.function, args, dict(kwargs or {}), job, AWAIT)
        return job
