"""Jobs that outlive their process. See docs/store.md.

`attachment` takes a pool's pushes, and `feeder` hands stored jobs to the pool. Both reach SQLite or
Redis only through `protocol.Backend`.
"""

import os

from glasspool.protocols import Host
from glasspool.store.address import Store
from glasspool.store.attachment import Attachment
from glasspool.store.protocol import StoreError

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
