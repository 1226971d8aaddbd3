"""A thread pool for Python that you can see into and steer while it runs."""

from importlib import import_module
from typing import TYPE_CHECKING

from glasspool.engine.context import JobContext, current_job
from glasspool.engine.job import Job
from glasspool.model.classify import classify
from glasspool.model.errors import (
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
from glasspool.model.events import Event
from glasspool.model.options import Backoff, Breaker, RateLimit
from glasspool.model.outcomes import DeadLetter, JobRecord, ShutdownReport
from glasspool.pool import Pool
from glasspool.task import Task
from glasspool.threads.hooks import no_fork

# A program imports these only if it uses them.
_ON_DEMAND = {
    "Cron": "glasspool.model.schedules",
    "JobInfo": "glasspool.model.jobs",
    "DeadLetterFile": "glasspool.durable.letterfile.writer",
    "ReplayReport": "glasspool.durable.letterfile.report",
    "RunningJob": "glasspool.model.stats",
    "Stats": "glasspool.model.stats",
    "TaskStats": "glasspool.model.stats",
    "Store": "glasspool.durable.store",
    "StoreError": "glasspool.durable.store",
    "serve_metrics": "glasspool.observe.endpoint",
}

if TYPE_CHECKING:
    from glasspool.durable.letterfile.report import ReplayReport
    from glasspool.durable.letterfile.writer import DeadLetterFile
    from glasspool.durable.store import Store, StoreError
    from glasspool.model.jobs import JobInfo
    from glasspool.model.schedules import Cron
    from glasspool.model.stats import RunningJob, Stats, TaskStats
    from glasspool.observe.endpoint import serve_metrics
else:

    def __getattr__(name):
        if name not in _ON_DEMAND:
            raise AttributeError(f"module 'glasspool' has no attribute {name!r}")
        with no_fork():
            return getattr(import_module(_ON_DEMAND[name]), name)


__all__ = [
    "Backoff",
    "Breaker",
    "CheckpointError",
    "Cron",
    "DeadLetter",
    "DeadLetterFile",
    "Event",
    "Job",
    "JobCancelled",
    "JobContext",
    "JobCrashed",
    "JobInfo",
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
    "classify",
    "current_job",
    "serve_metrics",
]
