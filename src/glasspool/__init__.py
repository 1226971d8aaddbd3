"""A thread pool for Python that you can see into and steer while it runs."""

from importlib import import_module
from typing import TYPE_CHECKING

from glasspool.engine.context import JobContext, current_job
from glasspool.engine.future import Job
from glasspool.events import Event
from glasspool.pool import Pool
from glasspool.records.errors import (
    CheckpointError,
    JobCancelled,
    JobCrashed,
    JobTimeout,
    PoolClosed,
    PoolDeadlock,
    PoolDraining,
    PoolError,
    QueueFull,
    RetryAfter,
)
from glasspool.records.options import Backoff, Breaker, RateLimit
from glasspool.records.outcomes import DeadLetter, JobRecord, ShutdownReport
from glasspool.task import Task

# A program imports these only if it uses them.
_ON_DEMAND = {
    "DeadLetterFile": "glasspool.letterfile",
    "ReplayReport": "glasspool.letterfile",
    "RunningJob": "glasspool.records.stats",
    "Stats": "glasspool.records.stats",
    "TaskStats": "glasspool.records.stats",
    "Store": "glasspool.store",
    "StoreError": "glasspool.store",
    "serve_metrics": "glasspool.observe.serve",
}

if TYPE_CHECKING:
    from glasspool.letterfile import DeadLetterFile, ReplayReport
    from glasspool.observe.serve import serve_metrics
    from glasspool.records.stats import RunningJob, Stats, TaskStats
    from glasspool.store import Store, StoreError
else:

    def __getattr__(name):
        if name not in _ON_DEMAND:
            raise AttributeError(f"module 'glasspool' has no attribute {name!r}")
        return getattr(import_module(_ON_DEMAND[name]), name)


__all__ = [
    "Backoff",
    "Breaker",
    "CheckpointError",
    "DeadLetter",
    "DeadLetterFile",
    "Event",
    "Job",
    "JobCancelled",
    "JobContext",
    "JobCrashed",
    "JobRecord",
    "JobTimeout",
    "Pool",
    "PoolClosed",
    "PoolDeadlock",
    "PoolDraining",
    "PoolError",
    "QueueFull",
    "RateLimit",
    "ReplayReport",
    "RetryAfter",
    "RunningJob",
    "ShutdownReport",
    "Stats",
    "Store",
    "StoreError",
    "Task",
    "TaskStats",
    "current_job",
    "serve_metrics",
]
