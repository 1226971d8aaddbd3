"""The backend as Django sees it. Django makes one for each thread, and they share a runner."""

import os
import sys
from collections.abc import Mapping
from functools import cache
from threading import RLock
from typing import Any

from django.conf import settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import request_started, setting_changed
from django.db import connections
from django.tasks import Task, TaskResult, task_backends
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist

from glasspool import Pool
from glasspool.django import definitions, stores
from glasspool.django.runner import Runner
from glasspool.model.text import describe

#: By alias, each backend's runner, and the test process and database that it is for, if any.
_runners: dict[str, tuple[object, Runner]] = {}
_making = RLock()
_started_in: set[int] = set()


class Backend(BaseTaskBackend):
    """Runs tasks on a `Pool`, whose options are the backend's `OPTIONS`."""

    task_class = definitions.PoolTask
    supports_async_task = supports_defer = supports_priority = True

    def __init__(self, alias: str, params: Mapping[str, Any]) -> None:
        super().__init__(alias, params)
        self._params = params
        self.supports_get_result = bool(self.options.get("store") or params.get("DATABASE"))

    @property
    def pool(self) -> Pool:
        return self._runner().pool

    def _runner(self, **overrides: Any) -> Runner:
        """Find or make the runner. It is replaced when tests begin, or change the databases."""
        databases = (each["NAME"] for each in connections.settings.values())
        place = stores.under_test() and (os.getpid(), *databases)
        if overrides or (found := _runners.get(self.alias)) is None or found[0] != place:
            with _making:
                if overrides or (found := _runners.get(self.alias)) is None or found[0] != place:
                    _end(self.alias)
                    found = _runners[self.alias] = place, self._new_runner(overrides)
        return found[1]

    def _new_runner(self, overrides: Mapping[str, Any]) -> Runner:
        try:
            params = {**self._params, "OPTIONS": {**self.options, **overrides}}
            runner = Runner(type(self), self.alias, params)
        except (TypeError, ValueError) as error:
            raise ImproperlyConfigured(f"TASKS[{self.alias!r}]: {error}") from error
        if runner.database and stores.under_test():
            _end_pools_before_dropping(connections[runner.database].creation.__class__)
        return runner

    def prepare(self, **overrides: Any) -> Pool:
        """Declare the site's tasks on the pool, which is a new one if any option is overridden."""
        definitions.discover()
        runner = self._runner(**overrides)
        for path, task in list(definitions.defined.items()):
            # A module that broke half-way has defined tasks that cannot run, and is not listed.
            if task.backend == self.alias and task.func.__module__ in sys.modules:
                runner.declare(definitions.find(path))
        return runner.pool

    def validate_task(self, task: Task) -> None:
        """Django calls this as a task is defined, and for each variant that `using` makes."""
        super().validate_task(task)
        known = definitions.defined.get(task.module_path)
        if known is not None and known.func is task.func:
            return
        try:
            if options := definitions.options_of(task):
                # With no function, this only checks the options.
                self.pool.task(name=task.module_path, **options)
            if options.get("schedule") is not None:
                definitions.signature_of(task).bind()
        except (TypeError, ValueError) as error:
            raise InvalidTask(f"{task.module_path}: {error}") from error
        except ImproperlyConfigured:
            pass  # `check` and `enqueue` report the settings, which are not this module's fault.
        definitions.defined[task.module_path] = task

    def enqueue(self, task: Task, args: Any, kwargs: Any) -> TaskResult:
        self.validate_task(task)
        return self._runner().enqueue(task, args, kwargs)

    def get_result(self, result_id: str) -> TaskResult:
        if not self.supports_get_result:
            raise NotImplementedError(
                f"Results need a DATABASE or a store in TASKS[{self.alias!r}]."
            )
        runner = self._runner()
        if (job := runner.job(str(result_id))) is None or job.source is None:
            raise TaskResultDoesNotExist(result_id)
        return runner.show(job)

    def check(self, **kwargs: Any) -> list[Any]:
        try:
            self._runner()
        except ImproperlyConfigured as error:
            return [checks.Error(str(error), id="glasspool.E001")]
        # Another app's `tasks` may be for a queue that is not installed, which must stop nothing.
        return [
            checks.Error(str(error), id="glasspool.E002")
            if isinstance(error, InvalidTask)
            else checks.Warning(f"{name} is broken: {describe(error)}", id="glasspool.W001")
            for name, error in definitions.discover().items()
        ]


def start() -> None:
    """Run stored tasks in this process from now on, and not only from its first request."""
    _started_in.add(os.getpid())
    for alias in settings.TASKS:
        backend = task_backends[alias]
        if isinstance(backend, Backend) and backend.supports_get_result:
            store = backend.prepare().store
            assert store is not None
            store.start(check=False)


def _start_once(**_: Any) -> None:
    if os.getpid() not in _started_in and not stores.under_test():
        start()


def _end(*aliases: str, wait: bool = False) -> None:
    """Forget these backends' pools. Jobs in memory finish, and stored ones stay stored."""
    for alias in _runners.keys() & aliases:
        pool = _runners.pop(alias)[1].pool
        (pool.drain if pool.store is None else pool.stop)(wait=wait)


@cache
def _end_pools_before_dropping(creation: Any) -> None:
    """PostgreSQL cannot drop a database that a pool uses, and Django sends no signal first."""
    destroy = creation.destroy_test_db

    def destroy_test_db(*args: Any, **kwargs: Any) -> None:
        _end(*_runners, wait=True)
        destroy(*args, **kwargs)

    creation.destroy_test_db = destroy_test_db


def _on_setting_changed(*, setting: str, **_: Any) -> None:
    if setting == "TASKS":
        _end(*_runners)
        _started_in.clear()


request_started.connect(_start_once)
setting_changed.connect(_on_setting_changed)
