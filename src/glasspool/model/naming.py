"""What to call a function that was submitted without a name."""

import functools
from contextvars import Context
from types import BuiltinMethodType, MethodType
from typing import Any

#: The name under which tasks past the first `MAX_TASK_NAMES` of a pool are counted.
OTHER = "other"
MAX_TASK_NAMES = 100

_WRAPPERS = (("args",), ("self",))


def innermost(fn: Any, args: tuple[Any, ...]) -> Any:
    """See through `partial` and `Context.run`, as `asyncio.to_thread` stacks them."""
    while True:
        if isinstance(fn, functools.partial):
            fn, args = fn.func, fn.args + args
        elif args and type(fn) is BuiltinMethodType and isinstance(fn.__self__, Context):
            fn, args = args[0], args[1:]
        else:
            return fn


def name_of(fn: Any) -> str:
    """Name a function as `send`, a method as `Mailer.send` and a callable object as `Mailer`."""
    try:
        name, qualified = getattr(fn, "__name__", None), getattr(fn, "__qualname__", None)
    except Exception:  # A proxy's `__getattr__` may raise anything.
        name = qualified = None
    if not isinstance(name, str) or not name:
        return type(fn).__name__
    if isinstance(qualified, str) and qualified.endswith(f".{name}"):
        return qualified.rpartition(">.")[2]
    return name


def is_method(fn: Any, owner: type) -> bool:
    """Whether `fn` was written as a method of `owner`, and not merely stored on that class."""
    if isinstance(fn, staticmethod | MethodType | functools.partial | type):
        return False
    home = str(getattr(fn, "__qualname__", "")).rpartition(".")[0]
    if any(kind.__qualname__ == home for kind in owner.__mro__):
        return True
    # A decorator that does not use `functools.wraps` leaves only its own wrapper to go by.
    code = getattr(fn, "__code__", None)
    return home.endswith("<locals>") and code is not None and code.co_varnames[:1] in _WRAPPERS
