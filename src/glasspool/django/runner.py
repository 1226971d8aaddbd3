"""One backend's pool: its tasks, and what happens around each of their attempts."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from threading import Lock
from typing import Any

from django import tasks
from django.db import connections
from django.tasks import TaskContext, TaskResult, TaskResultStatus
from django.tasks.signals import task_enqueued, task_finished, task_started
from django.utils import timezone
from django.utils.module_loading import import_string

from glasspool import DeadLetter, JobCancelled, JobCrashed, Pool, RateLimit, Task, current_job
from glasspool.django import results
from glasspool.django.results import Results, State
from glasspool.model.lazy import check_not_async
from glasspool.model.options import check_functions, check_rate_limits

#: A job has its task's own arguments, and its `State` under this keyword.
STATE = "django.tasks"

#: What `_attempt` unwinds once the user's own `around` has ended.
_outermost: ContextVar[ExitStack] = ContextVar("outermost")


class Runner:
    def __init__(self, sender: type, alias: str, options: Mapping[str, Any], keep: float) -> None:
        self._sender = sender
        self._alias = alias
        self._handler = options.get("on_dead_letter")
        self._declaring = Lock()
        #: By module path, each Django task, and the pool's task that runs it.
        self.tasks: dict[str, tasks.Task] = {}
        self._declared: dict[str, Task[..., None]] = {}
        name = "django" if alias == tasks.DEFAULT_TASK_BACKEND_ALIAS else f"django-{alias}"
        given = {"name": name, "finalizer": connections.close_all, **_adapted(options)}
        given["around"] = (_attempt, *check_functions("around", options.get("around")))
        self.pool = Pool(**given)
        self.results = Results(self.pool.store, keep)
        if self.pool.store is not None:
            self.pool.store.on_undeclared(self.find)

    def declare(self, task: tasks.Task) -> Task[..., None]:
        path = task.module_path
        self.tasks[path] = task  # This is first, since a stored job may start once it is declared.
        if path not in self._declared:
            options = _adapted(getattr(task, "options", {}))
            handler = options.get("on_dead_letter", self._handler)
            options["on_dead_letter"] = _DeathNotice(self._died, handler)
            with self._declaring:
                if path not in self._declared:
                    self._declared[path] = self.pool.task(self._run, name=path, **options)
        return self._declared[path]

    def find(self, path: str) -> tasks.Task:
        """The task of a stored job or result, which this process may not have imported yet."""
        if path not in self.tasks and isinstance(found := import_string(path), tasks.Task):
            self.declare(replace(found, backend=self._alias))
        if path not in self.tasks:
            raise ImportError(f"{path} is not a task")
        return self.tasks[path]

    def enqueue(self, task: tasks.Task, args: Any, kwargs: Any) -> TaskResult:
        args, kwargs = results.as_json([args, kwargs])
        state, delay = results.new_state(task), 0.0
        if task.run_after is not None:
            delay = max(task.run_after.timestamp() - timezone.now().timestamp(), 0)
        view = self.declare(task).options(priority=state["priority"], delay=delay)
        # Both come before the push, since a worker may finish the job before the push returns.
        self.results.save(state, args, kwargs, delay)
        try:
            task_enqueued.send(self._sender, task_result=self._result(state, args, kwargs))
            view.push(*args, **kwargs, **{STATE: state})
        except Exception as error:
            self._fail(state, args, kwargs, error)
            raise
        if self.pool.host.inline:  # The job has run, and a test wants to see how it went.
            self.results.refresh(state)
        return self._result(state, args, kwargs)

    def _result(self, state: State, args: Any, kwargs: Any) -> TaskResult:
        return results.to_result(self.tasks[state["task"]], state, args, kwargs)

    def _run(self, /, *args: Any, **kwargs: Any) -> None:
        state: State = kwargs.pop(STATE)
        self.results.refresh(state)
        if state["status"] == TaskResultStatus.SUCCESSFUL:
            return  # Its process died between saving the result and removing the job.
        with ExitStack() as own:
            # The outcome is noted outside the user's `around`, whose commit may yet fail.
            tracking = self._tracked(state, args, kwargs)
            result, outcome = _outermost.get(own).enter_context(tracking)
            context = [TaskContext(task_result=result)] if result.task.takes_context else []
            value = result.task.call(*context, *result.args, **result.kwargs)
            try:
                outcome.append(results.as_json(value))
            except (TypeError, ValueError) as error:  # A retry would only repeat finished work.
                raise JobCrashed(f"the task's return value is not JSON: {error}") from error

    @contextmanager
    def _tracked(
        self, state: State, args: Any, kwargs: Any
    ) -> Iterator[tuple[TaskResult, list[Any]]]:
        """Note an attempt's start and end. The attempt puts its value in the list that it gets.

        One that timed out may end after its job has, or while its retry runs.
        """
        results.note_start(state)
        number, outcome = len(state["worker_ids"]), list[Any]()
        self.results.update(state, args, kwargs)
        result = self._result(state, args, kwargs)
        task_started.send_robust(self._sender, task_result=result)
        try:
            yield result, outcome
        except BaseException as error:
            self.results.refresh(state)
            if state["status"] == TaskResultStatus.RUNNING and len(state["worker_ids"]) == number:
                if isinstance(error, JobCancelled) and self._cancelled_in_memory():
                    self._fail(state, args, kwargs, error)
                else:
                    results.note_error(state, error)
                    self.results.update(state, args, kwargs)
            raise
        self.results.refresh(state)
        if state["status"] != TaskResultStatus.SUCCESSFUL:
            state["value"] = outcome[0] if outcome else None
            self._finish(state, args, kwargs, TaskResultStatus.SUCCESSFUL)

    def _cancelled_in_memory(self) -> bool:
        """Without a store, an operator's cancel leads to no retry and to no `on_dead_letter`."""
        if self.pool.store is not None:
            return False
        job, stopping = current_job(), self.pool.host.state in ("stopping", "stopped")
        return job.cancelled and job.remaining != 0 and not stopping

    def _died(self, letter: DeadLetter) -> None:
        kwargs = dict(letter.kwargs or {})
        state: State = kwargs.pop(STATE)
        self.results.refresh(state)
        if state["status"] != TaskResultStatus.SUCCESSFUL and letter.error is not None:
            self._fail(state, letter.args, kwargs, letter.error)

    def _fail(self, state: State, args: Any, kwargs: Any, error: BaseException) -> None:
        """The last attempt has noted its own error, but not a timeout or a shutdown."""
        before = state["errors"] if state["status"] == TaskResultStatus.READY else []
        results.note_error(state, error)
        kinds = [each["exception_class_path"] for each in (*before[-1:], state["errors"][-1])]
        if len(kinds) > len(set(kinds)):  # It was noted already.
            state["errors"] = before
        trace = error.__traceback__
        try:
            raise error  # Django's receivers look for it in `sys.exc_info()`.
        except BaseException:
            error.__traceback__ = trace
            self._finish(state, args, kwargs, TaskResultStatus.FAILED)

    def _finish(self, state: State, args: Any, kwargs: Any, status: TaskResultStatus) -> None:
        results.note_end(state, status)
        self.results.update(state, args, kwargs)
        task_finished.send_robust(self._sender, task_result=self._result(state, args, kwargs))


class _DeathNotice:
    """An `on_dead_letter` that fails the job's result, and then calls the user's own handler."""

    def __init__(self, died: Callable[[DeadLetter], None], handler: Any) -> None:
        self._died = died
        self._handler = None if handler is None else check_not_async("on_dead_letter", handler)
        self.withdraw = getattr(handler, "withdraw", None)

    def __call__(self, letter: DeadLetter) -> object:
        with _attempt():
            self._died(letter)
            return None if self._handler is None else self._handler(letter)


@contextmanager
def _attempt() -> Iterator[None]:
    """The pool's outermost `around`. It looks after connections as Django does for a request."""
    _close_old_connections()
    with ExitStack() as stack:
        stack.callback(_close_old_connections)
        stack.callback(_outermost.reset, _outermost.set(stack))
        yield


def _close_old_connections() -> None:
    """Under `inline()` a job shares its caller's connection, whose transaction must survive."""
    for connection in connections.all(initialized_only=True):
        if not connection.in_atomic_block:
            connection.close_if_unusable_or_obsolete()


def _adapted(options: Mapping[str, Any]) -> dict[str, Any]:
    """The functions that are given a job's arguments must see only its task's own."""
    adapted = dict(options)
    for name in ("key", "label"):
        if options.get(name) is not None:
            adapted[name] = partial(_without_state, check_not_async(name, options[name]))
    adapted["rate_limit"] = [
        RateLimit(limit.n, limit.per, limit.cost and partial(_without_state, limit.cost))
        for limit in check_rate_limits(options.get("rate_limit"))
    ]
    return adapted


def _without_state(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    kwargs.pop(STATE)
    return fn(*args, **kwargs)
