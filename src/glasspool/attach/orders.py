"""Carrying out a pause, a size or a rate."""

from glasspool.attach import messages
from glasspool.attach.errors import Refused
from glasspool.attach.wire import Order, Reply
from glasspool.model.errors import PoolClosed
from glasspool.model.options import RateLimit
from glasspool.model.protocols import Watched
from glasspool.model.stats import LimitStats, Stats


def carry_out(pool: Watched, order: Order) -> Reply:
    if order.verb == "pause":
        if pool.state == "draining":
            raise Refused(messages.CANNOT_PAUSE, 409)
        pool.pause()
        return Reply("paused")
    if order.verb == "resume":
        if pool.state not in ("running", "paused"):
            raise PoolClosed
        pool.resume()
        return Reply("resumed")
    if order.verb == "resize":
        if order.max_workers is None or order.max_workers == "default":
            raise ValueError("a resize needs max_workers")
        pool.resize(order.max_workers, order.task)
        return Reply(messages.resized(order.max_workers, order.task))
    if order.rate_limit == "default":
        raise Refused("give a rate_limit, which is null for none")
    pool.set_rate_limit(order.rate_limit, order.task)
    binding = _binding(pool.stats(), order.rate_limit, order.task)
    return Reply(messages.rate_set(order.rate_limit, order.task, binding), not binding)


def _binding(now: Stats, new: RateLimit | None, task: str | None) -> list[LimitStats]:
    """The rate limits that keep queued jobs below the rate that was just set."""
    rate = new.n / new.per if new else float("inf")
    held = {
        (hold.task, hold.key, hold.weighted) for hold in now.holds if hold.reason == "rate_limit"
    }

    def binds(limit: LimitStats) -> bool:
        if task is not None and limit.task not in (None, task):
            return False
        holding = (limit.task, limit.key, limit.weighted) in held
        if limit.weighted:
            return holding
        if limit.key is not None:  # many keys together may reach the rate
            return holding and limit.value < rate
        counts = now.tasks.get(task or limit.task or "", now)
        return counts.queued > 0 and limit.value < rate

    return [limit for limit in now.limits if limit.rule == "rate_limit" and binds(limit)]
