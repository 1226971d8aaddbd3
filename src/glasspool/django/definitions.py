"""The site's tasks, and the options of `Pool.task` that they were defined with."""

import inspect
import logging
from dataclasses import fields
from functools import partial
from importlib import import_module
from typing import Any

from django import tasks
from django.apps import apps
from django.utils.module_loading import module_has_submodule

#: By its dotted path, each task as its decorator made it.
defined: dict[str, tasks.Task] = {}


def task(function: Any = None, **given: Any) -> Any:
    """Django's `task`, which also takes the options of `Pool.task`. Other backends ignore those."""
    if function is None:
        return partial(task, **given)
    return tasks.task(function, **_keep_options(function, given))


class PoolTask(tasks.Task):
    """Takes the options that Django's own decorator does not know, which it passes on from 6.1."""

    def __init__(self, **given: Any) -> None:
        super().__init__(**_keep_options(given["func"], given))


def _keep_options(function: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Leave the pool's options on the function, and return Django's."""
    djangos = {each.name: given.pop(each.name) for each in fields(tasks.Task) if each.name in given}
    if given:
        function.glasspool_options = given
    return djangos


def options_of(task: tasks.Task) -> dict[str, Any]:
    return getattr(task.func, "glasspool_options", {})


def signature_of(task: tasks.Task) -> inspect.Signature:
    """The parameters that `enqueue` must fill."""
    whole = inspect.signature(task.func, follow_wrapped=False)
    supplied = "context" if task.takes_context else None
    return whole.replace(parameters=[p for p in whole.parameters.values() if p.name != supplied])


def find(path: str) -> tasks.Task:
    """Import a task. This waits for the end of its module, and raises if that is broken."""
    import_module(path.rpartition(".")[0])
    if path not in defined:
        raise ImportError(f"{path} is not a task")
    return defined[path]


def discover() -> dict[str, Exception]:
    """Import each app's `tasks` module. Log the errors of broken ones, and return them by name."""
    broken = {}
    for app in apps.get_app_configs():
        if module_has_submodule(app.module, "tasks"):
            try:
                import_module(name := f"{app.name}.tasks")
            except Exception as error:
                logging.getLogger("glasspool").exception("%s is broken: its tasks wait", name)
                broken[name] = error
    return broken
