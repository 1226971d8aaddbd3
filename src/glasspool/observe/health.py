"""What `/healthz` checks."""

from collections.abc import Collection, Iterable, Iterator

from prometheus_client import CollectorRegistry

from glasspool.model.stats import Stats
from glasspool.model.text import clean
from glasspool.observe.metrics import totals_of
from glasspool.observe.totals import EndedPool

#: How long a pool may have startable work and start none. Busy workers take a while to come free.
STALLED_AFTER = 30.0


def problems(
    registry: CollectorRegistry | None = None,
    *,
    stalled_after: float = STALLED_AFTER,
    require: Collection[str] | None = None,
) -> list[str]:
    """Return a line for each stalled or stopped pool in `registry`, and none if all is well.

    `require` names the pools that must be live. Without it a stopped pool is a problem, unless it
    was drained by its own program, has been offered no job since, and another pool is live.
    """
    totals = totals_of(registry)
    pools = totals.read()
    # A hung job keeps a pool `stopping` for good, and it is of no more use than a stopped one.
    dead = {pool.name: pool.state for pool in pools if pool.state in ("stopping", "stopped")}
    live = {pool.name for pool in pools} - dead.keys()
    if require is not None:
        down = [name for name in map(clean, require) if name not in live]
    else:
        down = [
            name
            for name, state in dead.items()
            if not live or state == "stopping" or _is_missed(totals.ended(name))
        ]
    return stalls(pools, stalled_after) + [
        f"pool {name} is {dead.get(name, 'not started')}" for name in down
    ]


def stalls(pools: Iterable[Stats], stalled_after: float) -> list[str]:
    """Describe each stall. A source that is out of reach is none, as a restart would not help."""
    return [
        f"pool {pool.name} {trouble} for {seconds:.1f} s"
        for pool in pools
        for trouble, seconds in _waits(pool)
        if seconds >= stalled_after
    ]


def _waits(pool: Stats) -> Iterator[tuple[str, float]]:
    cause = "is stuck in jobs that timed out," if pool.stuck else "has work queued"
    yield f"{cause} and has started none", pool.stalled_for
    for source in pool.sources:
        waiting = "entries waiting" if source.kind == "stream" else "jobs ready"
        yield f"has {waiting} in {source.address} and has taken none", source.stalled_for


def _is_missed(ended: EndedPool | None) -> bool:
    """Whether a pool that its program still holds was cut short, or is still being used."""
    if ended is None or (pool := ended.pool()) is None:
        return False
    stats = pool.stats()
    if stats.discarded or stats.rejected > ended.stats.rejected:
        return True
    return any(
        event.name == "pool.stopping" or (event.name, event.kind) == ("pool.steered", "drain")
        for event in pool.events.recent.copy()
    )
