"""Teaches `ThreadPoolExecutor` to hand its jobs to a pool of ours.

The class is changed in place, so it keeps its identity, its subclasses and its public names.
Nothing is imported ahead of need, not even `typing`: a program must get to set its environment,
patch the standard library or fork before glasspool and its threads arrive with the first job.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import FrameType, ModuleType
    from typing import Any

_TARGET = "concurrent.futures.thread"


def install() -> None:
    if _TARGET in sys.modules:
        _patch(sys.modules[_TARGET])
    else:
        sys.meta_path.insert(0, _OnImport())
    if address := os.environ.pop("GLASSPOOL_RUN_METRICS", None):  # children leave the port alone
        _serve(address)


def _serve(address: str) -> None:
    from glasspool import serve_metrics

    host, _, port = address.rpartition(":")
    try:
        serve_metrics(int(port), host)
    except OSError as error:
        print(f"Error: {error.strerror or error}", file=sys.stderr, flush=True)
        os._exit(1)  # Python would report an exception here, and run the program anyway


class _OnImport:
    """A finder that finds nothing of its own, and patches the module once that has loaded."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _TARGET:
            return None
        finders = (each for each in sys.meta_path if each is not self)
        spec = next(filter(None, (each.find_spec(name, path, target) for each in finders)), None)
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            load = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                del loader.exec_module
                load(module)
                _patch(module)

            loader.exec_module = exec_module
        return spec


def _patch(module: Any) -> None:
    from functools import wraps

    executor = module.ThreadPoolExecutor
    init, submit, shutdown = executor.__init__, executor.submit, executor.shutdown
    warned: list[Exception] = []

    @wraps(init)
    def patched_init(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        self._glasspool = None
        self._glasspool_maker = _maker(self, sys._getframe(1))

    def stand_in(self: Any) -> Any:
        """The executor's stand-in, or False if it must do its own work."""
        try:
            from glasspool.compat.standin import StandIn

            return StandIn.of(self)
        except Exception as error:
            # Another Python, without glasspool, is none of our business.
            if not warned and getattr(error, "name", None) != "glasspool":
                warned.append(error)
                print(f"glasspool run: cannot see a thread pool: {error!r}", file=sys.stderr)
            self._glasspool = False
            return False

    @wraps(submit)
    def patched_submit(self: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Once it or the interpreter has shut down, the standard method raises the standard error.
        if not (self._shutdown or module._shutdown):
            pool: Any = getattr(self, "_glasspool", False)
            if pool is None:
                pool = stand_in(self)
            if pool:
                return pool.submit_for(self, fn, args, kwargs)
        return submit(self, fn, *args, **kwargs)

    @wraps(shutdown)
    def patched_shutdown(self: Any, wait: bool = True, *, cancel_futures: bool = False) -> None:
        shutdown(
            self, wait and not getattr(self, "_glasspool", None), cancel_futures=cancel_futures
        )
        if pool := getattr(self, "_glasspool", None):
            pool.shutdown(wait, cancel_futures=cancel_futures)

    executor.__init__ = patched_init
    executor.submit = patched_submit
    executor.shutdown = patched_shutdown


def _maker(executor: object, frame: FrameType) -> str:
    """The module that made the executor, past the `__init__` of any subclass."""
    while frame.f_back and any(
        frame.f_code is getattr(vars(kind).get("__init__"), "__code__", None)
        for kind in type(executor).__mro__
    ):
        frame = frame.f_back
    name = str(frame.f_globals.get("__name__", "pool"))
    if name not in ("__main__", "__mp_main__"):
        return name
    if spec := frame.f_globals.get("__spec__"):
        return str(spec.name).removesuffix(".__main__")
    return os.path.basename(str(frame.f_globals.get("__file__", name))).removesuffix(".py")
