"""A pool's tasks by name, and the specs of the bare functions that are submitted to it."""

from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any
from weakref import ref

from glasspool.engine.entry import TaskSpec
from glasspool.engine.event_loop import SharedLoop
from glasspool.engine.tally import Tally
from glasspool.model.lazy import is_async
from glasspool.model.naming import MAX_TASK_NAMES, OTHER, innermost, name_of
from glasspool.model.options import Policy
from glasspool.model.text import clean
from glasspool.rules.limits import Limits

MAX_NAME = 200
_MAX_BARE_SPECS = 1000


class Tasks:
    """A pool's tasks. Any thread may use them without a lock, as each change is one atomic step."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.loop = SharedLoop()
        self.tallies: dict[str, Tally] = {}
        self.listeners: list[Callable[[str], object]] = []
        self._limits: set[ref[Limits]] = set()
        self._bare: dict[str, dict[str, TaskSpec]] = {}  # by `__qualname__` and then `__name__`

    def declare(
        self, name: str, policy: Policy, limits: Limits, fn: Callable[..., Any] | None = None
    ) -> TaskSpec:
        limits.task = name = clean(name, MAX_NAME)
        if policy.breaker is not None:
            limits.change({"breaker": policy.breaker})
        tallies = self.tallies
        counted = name if name in tallies or len(tallies) < MAX_TASK_NAMES else OTHER
        tally = tallies.get(counted) or tallies.setdefault(counted, Tally(counted))
        self._limits.add(ref(limits, self._limits.discard))
        for listener in list(self.listeners):
            listener(name)
        spec = TaskSpec(name, tally, policy, limits, self.loop, fn)
        if fn is not None and is_async(fn):
            spec.is_async = self.loop.needed = True
        return spec

    def spec_for(self, fn: Any, args: tuple[Any, ...]) -> TaskSpec:
        """The spec of a bare function, under the pool's policy. It keeps no hold on `fn`."""
        if type(fn) is FunctionType:
            qualified, name = fn.__qualname__, fn.__name__
        elif type(fn) is MethodType:
            return self.spec_for(fn.__func__, ())
        elif (inner := innermost(fn, args)) is not fn:
            return self.spec_for(inner, ())
        else:
            qualified, name = "", name_of(fn)
        try:
            return self._bare[qualified][name]
        except KeyError:
            if sum(map(len, list(self._bare.values()))) > _MAX_BARE_SPECS:
                self._bare.clear()
        spec = self.declare(name_of(fn), self.policy, Limits())
        return self._bare.setdefault(qualified, {}).setdefault(name, spec)

    def limits_of(self, task: str) -> list[Limits]:
        """The limits of each task of that name that is still in use."""
        known = [limits for held in list(self._limits) if (limits := held()) is not None]
        if found := [limits for limits in known if limits.task == task]:
            return found
        names = ", ".join(sorted({limits.task or "" for limits in known})[:20]) or "none yet"
        raise ValueError(f"there is no task {clean(task, MAX_NAME)!r}; its tasks are: {names}")
