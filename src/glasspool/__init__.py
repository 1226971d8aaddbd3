"""A thread pool for Python that you can see into and steer while it runs."""

from glasspool.engine.context import JobContext, current_job
from glasspool.engine.future import Job
from glasspool.events import Event
from glasspool.letterfile import DeadLetterFile, ReplayReport
from glasspool.observe.serve import serve_metrics
from glasspool.pool import Pool
from glasspool.records.errors import (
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
from glasspool.records.stats import (
    DeadLetter,
    JobRecord,
    RunningJob,
    ShutdownReport,
    Stats,
    TaskStats,
)
from glasspool.task import Task

__all__ = [
    "Backoff",
    "Breaker",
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
    "Task",
    "TaskStats",
    "current_job",
    "serve_metrics",
]
