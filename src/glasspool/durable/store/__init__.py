"""Jobs that outlive their process. See docs/store.md.

`attachment` takes a pool's pushes, and `feeder` hands stored jobs to the pool. Both reach SQLite or
Redis only through `protocol.Backend`.
"""

import os

from glasspool.durable.store.address import Store
from glasspool.durable.store.attachment import Attachment
from glasspool.durable.store.protocol import StoreError
from glasspool.model.protocols import Host

__all__ = ["Attachment", "Store", "StoreError", "attach"]


def attach(
    host: Host,
    store: Store | str | os.PathLike[str],
    *,
    produce_only: bool = False,
    max_queue: int | None = None,
) -> Attachment:
    """Give a pool its store. This opens nothing and starts no thread."""
    store = store if isinstance(store, Store) else Store(store)
    return Attachment(host, store, produce_only, max_queue)
