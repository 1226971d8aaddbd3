"""`serve_metrics`, which imports the server only when it is called."""

from collections.abc import Collection
from functools import partial
from typing import TYPE_CHECKING

from glasspool.model import checks
from glasspool.observe.health import STALLED_AFTER, problems
from glasspool.threads.hooks import no_fork

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

    from glasspool.observe.endpoint import MetricsServer


def serve_metrics(
    port: int,
    host: str = "127.0.0.1",
    *,
    registry: "CollectorRegistry | None" = None,
    stalled_after: float = STALLED_AFTER,
    require: Collection[str] | None = None,
) -> "MetricsServer":
    """Serve `/metrics` and `/healthz` in the background, until `close()` or the program's end.

    Port 0 picks a free port, which the result's `port` gives. `registry` defaults to
    prometheus-client's own. `/healthz` fails when a pool has had work that it may start and has
    started none for `stalled_after` seconds, or when a pool is stopped. `require` names the only
    pools that must be live.
    """
    with no_fork():
        from prometheus_client import REGISTRY

        from glasspool.observe.endpoint import MetricsServer
        from glasspool.observe.metrics import totals_of

    stalled_after = checks.check_period("stalled_after", stalled_after)
    if require is not None:
        if isinstance(require, str) or not isinstance(require, Collection):
            raise checks.refuse(TypeError, "require", "a list of pool names", require)
        require = tuple(require)
        for name in require:
            checks.check_name("each name in require", name)
    totals_of(registry)
    check = partial(problems, registry, stalled_after=stalled_after, require=require)
    return MetricsServer(port, host, REGISTRY if registry is None else registry, check)
