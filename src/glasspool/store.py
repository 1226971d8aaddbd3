"""Where a pool keeps jobs that must outlive its process. See docs/store.md."""

from glasspool.durable.store import Store, StoreError

__all__ = ["Store", "StoreError"]
