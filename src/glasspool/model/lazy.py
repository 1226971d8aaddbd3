"""Functions whose body does not run when they are called. A pool runs only a task's coroutine."""

from collections.abc import Callable
from contextlib import suppress
from inspect import isasyncgenfunction, iscoroutinefunction
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from glasspool.model import checks

LAZY: dict[type, str] = {
    CoroutineType: "a coroutine",
    GeneratorType: "a generator",
    AsyncGeneratorType: "an async generator",
}


def is_async(fn: Any) -> bool:
    return iscoroutinefunction(fn) or iscoroutinefunction(type(fn).__call__)


def check_task_function(fn: Any) -> None:
    checks.check_callable("a task's function", fn)
    if isasyncgenfunction(fn) or isasyncgenfunction(type(fn).__call__):
        raise checks.refuse(TypeError, "a task's function", "one that returns, and not yields", fn)


def check_not_async(option: str, fn: Any) -> Callable[..., Any]:
    checks.check_callable(option, fn)
    if is_async(fn) or isasyncgenfunction(fn) or isasyncgenfunction(type(fn).__call__):
        raise checks.refuse(TypeError, option, "a plain def, not async", fn)
    return fn  # type: ignore[no-any-return]


def check_ran(who: str, result: object) -> None:
    """Refuse a coroutine or a generator as a result. A plain decorator can hide an `async def`."""
    if type(result) in LAZY:
        raise left_undone(who, result)


def left_undone(who: str, result: Any) -> TypeError:
    if type(result) is CoroutineType:
        with suppress(Exception):
            result.close()  # Otherwise Python warns as well.
    return TypeError(
        f"{who} returned {LAZY[type(result)]}, which nothing runs: "
        "it must do its work before it returns"
    )
