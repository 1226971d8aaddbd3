"""Jobs that outlive their process. See docs/store.md.

`pushing` is what a pool holds: it takes the pushes. `feeder` hands stored jobs to the pool, under
the limits that `gates` shares between processes. `backlog` finds and steers jobs, with or without
a pool. All three reach the database only through `backends.protocol.Backend`.
"""

from glasspool.durable.backends.protocol import StoreError
from glasspool.durable.store.address import Store
from glasspool.durable.store.backlog import Backlog
from glasspool.durable.store.pushing import PoolStore

__all__ = ["Backlog", "PoolStore", "Store", "StoreError"]
