"""Carrying out a pause, a size or a rate."""

from glasspool.attach.wire import Order, Outcome
from glasspool.model.errors import PoolClosed
from glasspool.model.protocols import Watched
from glasspool.model.stats import LimitStats, Stats
from glasspool.observe.wording import outcomes


def carry_out(pool: Watched, order: Order) -> Outcome:
    if order.verb == "pause":
        pool.pause()
        return Outcome("paused")
    if order.verb == "resume":
        if pool.state not in ("running", "paused"):
            raise PoolClosed
        pool.resume()
        return Outcome("resumed")
    if order.verb == "resize":
        if order.max_workers is None:
            raise ValueError("a resize needs max_workers")
        pool.resize(order.max_workers, order.task)
        return Outcome(outcomes.resized(order.max_workers, order.task))
    pool.set_rate_limit(order.rate_limit, order.task)
    binding = _binding(pool.stats(), order)
    return Outcome(outcomes.rate_set(order.rate_limit, order.task, binding), not binding)


def _binding(now: Stats, order: Order) -> list[LimitStats]:
    """The rate limits that keep queued jobs below the rate that was just set."""
    rate = order.rate_limit.n / order.rate_limit.per if order.rate_limit else float("inf")
    held = {
        (hold.task, hold.key, hold.weighted) for hold in now.holds if hold.reason == "rate_limit"
    }

    def binds(limit: LimitStats) -> bool:
        if order.task is not None and limit.task not in (None, order.task):
            return False
        holding = (limit.task, limit.key, limit.weighted) in held
        if limit.weighted:
            return holding
        if limit.key is not None:  # many keys together may reach the rate
            return holding and limit.value < rate
        task = order.task or limit.task
        counts = now if task is None else now.tasks.get(task, now)
        return counts.queued > 0 and limit.value < rate

    return [limit for limit in now.limits if limit.rule == "rate_limit" and binds(limit)]
