"""The backend as Django sees it. Django makes one for each thread, and they share a runner."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from threading import Lock
from typing import Any

from django.conf import settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import request_started, setting_changed
from django.tasks import Task, TaskResult, task_backends
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist
from django.utils.module_loading import autodiscover_modules

from glasspool import Pool
from glasspool.django.results import to_result
from glasspool.django.runner import Runner
from glasspool.model.checks import check_period

#: How long a finished result is kept, unless the settings give `KEEP_RESULTS`.
KEEP_RESULTS = 86400

_runners: dict[str, Runner] = {}
_making = Lock()
_started_in: set[int] = set()


@dataclass(frozen=True, slots=True, kw_only=True, init=False)
class PoolTask(Task):
    """A task that also takes the options of `Pool.task`, as in `@task(retries=3)`."""

    options: Mapping[str, Any] = field(compare=False, repr=False)

    def __init__(self, *, options: Mapping[str, Any] | None = None, **given: Any) -> None:
        djangos = {each.name: given.pop(each.name) for each in fields(Task) if each.name in given}
        object.__setattr__(self, "options", {**(options or {}), **given})
        Task.__init__(self, **djangos)


class Backend(BaseTaskBackend):
    """Runs tasks on a `Pool`, whose options are the backend's `OPTIONS`."""

    task_class = PoolTask
    supports_async_task = True
    supports_defer = True
    supports_priority = True

    def __init__(self, alias: str, params: Mapping[str, Any]) -> None:
        super().__init__(alias, params)
        self.supports_get_result = self.options.get("store") is not None
        self._keep = params.get("KEEP_RESULTS", KEEP_RESULTS)

    @property
    def pool(self) -> Pool:
        return self._runner.pool

    @property
    def _runner(self) -> Runner:
        if self.alias not in _runners:
            with _making:
                _runners[self.alias] = _runners.get(self.alias) or self._new_runner()
        return _runners[self.alias]

    def _new_runner(self, **overrides: Any) -> Runner:
        try:
            keep = check_period("KEEP_RESULTS", self._keep)
            return Runner(type(self), self.alias, {**self.options, **overrides}, keep)
        except (TypeError, ValueError) as error:
            raise ImproperlyConfigured(f"TASKS[{self.alias!r}]: {error}") from error

    def as_worker(self) -> Pool:
        """Replace the pool by one that runs stored jobs, and that lets them finish at its end."""
        old = self._runner
        _runners[self.alias] = new = self._new_runner(produce_only=False, shutdown_timeout=None)
        for task in list(old.tasks.values()):
            new.declare(task)
        old.pool.stop()
        autodiscover_modules("tasks")
        return new.pool

    def validate_task(self, task: Task) -> None:
        """Django calls this as a task is defined, so the pool knows of it from then on."""
        super().validate_task(task)
        try:
            self._runner.declare(task)
        except (TypeError, ValueError) as error:
            raise InvalidTask(f"{task.module_path}: {error}") from error

    def enqueue(self, task: Task, args: Any, kwargs: Any) -> TaskResult:
        self.validate_task(task)
        return self._runner.enqueue(task, args, kwargs)

    def get_result(self, result_id: str) -> TaskResult:
        if not self.supports_get_result:
            raise NotImplementedError(
                f"Results are kept in a store: give TASKS[{self.alias!r}]['OPTIONS'] a 'store'."
            )
        runner = self._runner
        found = re.fullmatch("[0-9a-f]{32}", str(result_id)) and runner.results.load(result_id)
        if not found:
            raise TaskResultDoesNotExist(result_id)
        state, args, kwargs = found
        return to_result(runner.find(state["task"]), state, args, kwargs)

    def check(self, **kwargs: Any) -> list[Any]:
        try:
            self.pool.stats()
        except ImproperlyConfigured as error:
            return [checks.Error(str(error), id="glasspool.E001")]
        return []


def start() -> None:
    """Take up stored jobs now, and not only from this process's first request or `enqueue`."""
    _started_in.add(os.getpid())
    for alias in settings.TASKS:
        backend = task_backends[alias]
        if isinstance(backend, Backend) and backend.supports_get_result:
            autodiscover_modules("tasks")
            # Unlike `Pool.start`, this neither waits nor raises if the store is down.
            backend.pool.wait_idle(0)


def _start_once(**_: Any) -> None:
    if os.getpid() not in _started_in:
        start()


def _forget_pools(*, setting: str, **_: Any) -> None:
    """A test has overridden the settings. Jobs in memory finish, and stored ones stay stored."""
    while setting == "TASKS" and _runners:
        pool = _runners.popitem()[1].pool
        (pool.drain if pool.store is None else pool.stop)(wait=False)


request_started.connect(_start_once)
setting_changed.connect(_forget_pools)
