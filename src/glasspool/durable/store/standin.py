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
        folder = tempfile.mkdtemp(prefix="glasspool-inline-")
        self.backlog = Backlog(Store(os.path.join(folder, "jobs.db")).open("inline"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)

    def push(self, task: DeclaredTask, row: NewJob) -> str:
        backend = self.backlog.backend
        (id,) = backend.push([row])
        (job,) = backend.get([id])
        # The job leaves its line first, or it would be the twin of any job that it pushes.
        backend.edit([Change(job, None)])
        delivery = task.delivery(self, job, clock())
        task.port.host.run_inline(delivery)
        backend.push([row._replace(id=id, unique="" if delivery.outcome else row.unique)])
        if delivery.outcome is not None:
            (job,) = backend.get([id])
            backend.edit([task.change(job, delivery.outcome, delivery.started)])
        return id

    def collect(self, delivery: Delivery) -> None:
        """`push` reads the outcome itself."""
