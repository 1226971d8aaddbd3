"""One backend's pool: declares Django's tasks on it, and pushes their jobs."""

import inspect
from collections.abc import Callable, Mapping
from contextvars import copy_context
from dataclasses import replace
from functools import partial, wraps
from threading import Lock
from typing import Any

from asgiref.sync import async_to_sync
from django import tasks
from django.db import connections
from django.tasks import TaskContext
from django.tasks.signals import task_enqueued

from glasspool import DeadLetter, Pool, Task, current_job
from glasspool.django import attempts, definitions, results, stores
from glasspool.django.attempts import Tracker
from glasspool.durable.ids import new_id
from glasspool.model.checks import check_period
from glasspool.model.jobs import JobInfo
from glasspool.model.options import Policy
from glasspool.threads.wall import wall

#: How long a successful task's result is kept, unless the settings give `KEEP_RESULTS`.
KEEP_RESULTS = 86400


class Runner:
    def __init__(self, sender: type, alias: str, params: Mapping[str, Any]) -> None:
        self._sender, self._alias = sender, alias
        self._declaring = Lock()
        self._declared: dict[str, Task[..., Any]] = {}
        name = "django" if alias == tasks.DEFAULT_TASK_BACKEND_ALIAS else f"django-{alias}"
        options = {"name": name, "finalizer": connections.close_all, **params.get("OPTIONS", {})}
        options["store"], self.database = stores.choose(params)
        if options["store"] is not None:
            keep = check_period("KEEP_RESULTS", params.get("KEEP_RESULTS", KEEP_RESULTS))
            options.setdefault("keep", keep)
        self._policy = Policy().with_options(_of_attempts(options))
        options.pop("around", None)  # Each task gets it, inside what this backend puts around it.
        self.pool = Pool(**options)
        if self.pool.store is not None:
            self.pool.store.starts_on_push = False
            self.pool.store.on_undeclared(lambda path: self.declare(definitions.find(path)))

    def _policy_of(self, task: tasks.Task) -> Policy:
        return self._policy.with_options(_of_attempts(definitions.options_of(task)))

    def _around(self, task: tasks.Task, in_memory: Tracker | None) -> dict[str, Any]:
        """The options that surround the user's own. Only a job in memory brings its tracker."""
        policy = self._policy_of(task)
        tracker = partial(self._tracker, in_memory)
        locale = () if policy.copy_context else (attempts.default_locale,)
        # The outcome is noted outside the user's `around`, whose commit may yet fail.
        ours = attempts.checked_connections, *locale, lambda: tracker(current_job().id).attempt()
        return {
            "around": ours if inspect.iscoroutinefunction(task.func) else ours + policy.around,
            "on_dead_letter": _DeathNotice(tracker, policy.on_dead_letter),
        }

    def declare(self, task: tasks.Task) -> Task[..., Any]:
        if (path := task.module_path) in self._declared:
            return self._declared[path]
        with self._declaring:
            if path not in self._declared:
                options = {**definitions.options_of(task), "priority": int(task.priority)}
                if task.backend != self._alias:  # Only its own backend runs its schedule.
                    options.pop("schedule", None)
                options |= {"around": None} if self.pool.store is None else self._around(task, None)
                self._declared[path] = self.pool.task(self._function(task), name=path, **options)
        return self._declared[path]

    def _function(self, task: tasks.Task) -> Callable[..., Any]:
        """What the pool calls. For an async task it returns a coroutine, which the pool awaits."""
        around = self._policy_of(task).around

        @wraps(task.func)
        def run(*args: Any, **kwargs: Any) -> Any:
            tracker = attempts.running.get()
            context = [TaskContext(task_result=tracker.result())] if task.takes_context else []
            args, kwargs = results.as_json([args, kwargs])  # An attempt may change its arguments.
            call = partial(task.func, *context, *args, **kwargs)
            if not inspect.iscoroutinefunction(task.func):
                return tracker.returned(copy_context().run(call))

            async def awaited() -> Any:
                return tracker.returned(await attempts.run_coroutine(around, call))

            if not self.pool.host.inline:
                return awaited()
            # Only `async_to_sync` brings the ORM's calls to a test's thread, and its transaction.
            return copy_context().run(async_to_sync(awaited))

        # The store leaves a job to other processes if its arguments do not fit this signature.
        run.__signature__ = definitions.signature_of(task)  # type: ignore[attr-defined]
        return run

    def enqueue(self, task: tasks.Task, args: Any, kwargs: Any) -> tasks.TaskResult:
        args, kwargs = results.as_json([args, kwargs])
        id, path, store = new_id(), task.module_path, self.pool.store
        given: Any = {"args": tuple(args), "kwargs": kwargs, "meta": results.meta_of(task)}
        job = JobInfo(id=id, task=path, state="ready", priority=task.priority, **given)
        tracker = Tracker(self._sender, self.show, job)
        view = self.declare(definitions.defined[path]).options(priority=int(task.priority))
        if task.run_after is not None:
            view = view.options(delay=max(task.run_after.timestamp() - wall(), 0))
        # A worker may finish the job before the push returns, so the signal goes first if the id is
        # certain. A unique job may take the id of its twin.
        if not (unique := definitions.options_of(task).get("unique")):
            task_enqueued.send(self._sender, task_result=tracker.result())
        try:
            if store is None:
                view.options(**self._around(task, tracker)).push(*args, **kwargs)
            else:
                port = view.port(connection=self.database and connections[self.database])
                id = store.push(port, block=True, id=id, **given)
        except Exception as error:
            if not unique:
                tracker.died(error)
            raise
        if unique:
            job = replace(job, id=id)
            task_enqueued.send(self._sender, task_result=self.show(job))
        if self.pool.host.inline:  # The job has run, and a test wants to see how it went.
            job = self.pool.job(id) or tracker.job
        return self.show(job)

    def job(self, id: str) -> JobInfo | None:
        """A stored job, also if the caller's transaction has pushed it and not yet committed."""
        connection = self.database and not self.pool.host.inline and connections[self.database]
        if (job := self.pool.job(id)) or not (connection and connection.in_atomic_block):
            return job
        assert self.pool.store is not None
        backlog = self.pool.store.backlog
        row = id.isprintable() and backlog.backend.get_within(connection, id)
        return backlog.info(row, whole=True) if row else None

    def show(self, job: JobInfo) -> tasks.TaskResult:
        task = definitions.defined.get(job.task) or definitions.find(job.task)
        return results.to_result(task, self._alias, job)

    def _tracker(self, in_memory: Tracker | None, id: int | str) -> Tracker:
        if (store := self.pool.store) is None:
            assert in_memory is not None
            return in_memory
        if (job := store.in_hand(str(id)) or self.pool.job(id)) is None:
            raise LookupError(f"job {id} is no longer in the store")
        return Tracker(self._sender, self.show, job)


class _DeathNotice:
    """An `on_dead_letter` that sends `task_finished`, and then calls the user's own handler."""

    def __init__(self, tracker: Callable[[int | str], Tracker], handler: Any) -> None:
        self._tracker, self._handler = tracker, handler
        self.withdraw = getattr(handler, "withdraw", None)

    def __call__(self, letter: DeadLetter) -> object:
        with attempts.checked_connections():
            try:
                if letter.error is not None:
                    self._tracker(letter.id).died(letter.error)
            finally:
                answer = None if self._handler is None else self._handler(letter)
            return answer


def _of_attempts(options: Mapping[str, Any]) -> dict[str, Any]:
    """Pick out the options that this backend must wrap its own work around."""
    return {k: options[k] for k in ("around", "on_dead_letter", "copy_context") if k in options}
