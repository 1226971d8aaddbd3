"""One collector for each registry. It reads `Stats` when scraped, so jobs never touch it."""

import weakref
from collections.abc import Iterator

from prometheus_client import REGISTRY, CollectorRegistry, Metric

from glasspool.model.checks import refuse
from glasspool.model.protocols import Watched
from glasspool.observe.families import families
from glasspool.observe.totals import Totals
from glasspool.threads.hooks import no_fork


class PoolCollector:
    def __init__(self) -> None:
        self.totals = Totals()

    def describe(self) -> Iterator[Metric]:
        return families([])

    def collect(self) -> Iterator[Metric]:
        return families(self.totals.read())


_collectors: "weakref.WeakKeyDictionary[CollectorRegistry, PoolCollector]"
_collectors = weakref.WeakKeyDictionary()


def watch(pool: Watched, registry: CollectorRegistry | None = None) -> None:
    """Show `pool` in `registry`, or in prometheus-client's default one."""
    totals_of(registry).watch(pool)


def totals_of(registry: CollectorRegistry | None = None) -> Totals:
    """Return the pools that `registry` shows. The first call registers its collector."""
    if registry is None:
        registry = REGISTRY
    elif not isinstance(registry, CollectorRegistry):
        raise refuse(TypeError, "registry", "a prometheus_client.CollectorRegistry", registry)
    collector = _collectors.get(registry)
    if collector is None:
        with no_fork():  # `register` holds the registry's lock, which a child would inherit.
            fresh = PoolCollector()
            collector = _collectors.setdefault(registry, fresh)
            if collector is fresh:
                try:
                    registry.register(fresh)
                except BaseException:
                    del _collectors[registry]
                    raise
    return collector.totals
