"""Carrying out a pause, a size or a rate in one pool, or keeping it in a store for all."""

from typing import TYPE_CHECKING, Any

from glasspool.attach import messages
from glasspool.attach.errors import Refused
from glasspool.attach.wire import Order, Reply
from glasspool.model.errors import PoolClosed
from glasspool.model.options import RateLimit
from glasspool.model.protocols import Watched
from glasspool.model.stats import LimitStats, Stats
from glasspool.observe.wording import words

if TYPE_CHECKING:
    from glasspool.durable.store import Backlog


def _setting(order: Order) -> tuple[str, Any]:
    """The name and the value under which a store keeps an order."""
    if order.verb == "resize" and order.max_workers is None:
        raise ValueError("a resize needs max_workers")
    others = {"resize": ("size", order.max_workers), "rate": ("rate", order.rate_limit)}
    return others.get(order.verb, ("paused", order.verb == "pause"))


def carry_out(pool: Watched, order: Order) -> Reply:
    setting, value = _setting(order)
    told = words.setting(setting, value, order.task)
    if order.verb == "pause":
        if pool.state == "draining":
            raise Refused(messages.CANNOT_PAUSE, 409)
        pool.pause(order.task)
    elif order.verb == "resume":
        if pool.state not in ("running", "paused"):
            raise PoolClosed
        pool.resume(order.task)
    elif order.verb == "resize":
        pool.resize(value, order.task)
    else:
        pool.set_rate_limit(value, order.task)
        if value != "default" and (binding := _binding(pool.stats(), value, order.task)):
            return Reply(f"{told}, but {messages.still_limited(binding[0])}", complete=False)
    return Reply(told)


def keep(backlog: "Backlog", order: Order, by: str) -> Reply:
    """Put an order in a store, where every process of the name finds it, now and later."""
    setting, value = _setting(order)
    known = backlog.stats().tasks
    if order.task is not None and order.task not in known and value not in (False, "default"):
        tasks = ", ".join(map(words.name, sorted(known)[:20])) or "none"
        raise Refused(f"the store knows no task '{words.name(order.task)}'. It has: {tasks}")
    backlog.order(order.task, by=by, **{setting: value})
    return Reply(f"{words.setting(setting, value, order.task)}, in every process of this name")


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
