"""All that is learnt about a pool by looking at it once a second."""

import weakref

from glasspool.observe.findings import diagnose
from glasspool.observe.history import History
from glasspool.observe.profile import Profiler
from glasspool.protocols import Watched
from glasspool.records.findings import Finding

#: By the id of its pool, which a monitor keeps alive.
_monitors: "weakref.WeakValueDictionary[int, Monitor]" = weakref.WeakValueDictionary()


class Monitor:
    """One thread calls `tick` each second. Any thread may read."""

    def __init__(self, pool: Watched) -> None:
        self.pool = pool
        self.history = History(pool)
        self.profiler = Profiler(pool)
        self._findings: tuple[Finding, ...] = ()
        _monitors[id(pool)] = self

    @property
    def findings(self) -> tuple[Finding, ...]:
        """The cause first. A healthy pool has none, and nor has a stopped one."""
        return () if self.pool.state == "stopped" else self._findings

    def tick(self, late: float = 0.0) -> None:
        """`late` is how long after its time the calling thread got to run."""
        self.history.sample(late)
        self.profiler.tick(self.pool.running())
        self._findings = diagnose(self.history, self.history.now())


def findings_of(pool: Watched) -> tuple[Finding, ...]:
    """A pool that nobody monitors has none."""
    monitor = _monitors.get(id(pool))
    return () if monitor is None else monitor.findings
