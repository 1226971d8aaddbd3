"""What stands in for a pool's store during one `testing.inline` block."""

import os
import shutil
import tempfile
import weakref
from math import inf

from glasspool.durable.backends.protocol import Change, NewJob
from glasspool.durable.store.address import Store
from glasspool.durable.store.backlog import Backlog
from glasspool.durable.store.tasks import DeclaredTask
from glasspool.model.sourcing import Delivery
from glasspool.threads.clock import clock


class StandIn:
    """A scratch SQLite store, so that ids, results, `unique` and `cancel` work as in a real one."""

    is_store = False  # Retries happen on the spot, and so never reach the store.
    lease_ends = inf

    def __init__(self, block: object) -> None:
        self.block = block
        self.held: dict[str, Delivery] = {}
        self._tasks: dict[str, DeclaredTask] = {}
        folder = tempfile.mkdtemp(prefix="glasspool-inline-")
        self.backlog = Backlog(Store(os.path.join(folder, "jobs.db")).open("inline"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)

    def push(self, task: DeclaredTask, row: NewJob) -> str:
        backend = self.backlog.backend
        (id,) = backend.push([row])
        (job,) = backend.get([id])
        # The job leaves its line first, or it would be the twin of any job that it pushes.
        backend.edit([Change(job, None)])
        self._tasks[task.name] = task
        delivery = self.held[id] = task.delivery(self, job._replace(state="taken"), clock())
        try:
            task.port.host.run_inline(delivery)
        finally:
            del self.held[id]
        backend.push([row._replace(id=id, unique="" if delivery.outcome else row.unique)])
        if delivery.outcome is not None:
            job = backend.get([id])[0]._replace(notes=delivery.record.notes)
            backend.edit([task.change(job, delivery.outcome, delivery.started)])
        return id

    def collect(self, delivery: Delivery) -> None:
        """Note an attempt that is about to be retried. `push` reads the last outcome itself."""
        if (outcome := delivery.outcome) is not None and outcome.kind == "retry":
            job = delivery.record
            change = self._tasks[job.task].change(job, outcome, delivery.started)
            delivery.record = job._replace(notes=change.notes)
