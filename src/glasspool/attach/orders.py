"""A pause, a size or a rate: as it is typed, carried out in one pool, or kept in a store."""

from typing import TYPE_CHECKING, Any, Literal

from glasspool.attach import messages
from glasspool.attach.errors import Refused
from glasspool.attach.wire import Order, Reply
from glasspool.model.errors import PoolClosed
from glasspool.model.options import RateLimit
from glasspool.model.protocols import Watched
from glasspool.model.rates import read_rate
from glasspool.model.stats import LimitStats, Stats
from glasspool.model.text import clean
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


def parse_size(text: str) -> int | Literal["auto", "default"]:
    """Read a number of workers, `auto`, or `default` for the program's. Raises `ValueError`."""
    if (typed := text.strip().lower()) in ("auto", "default"):
        return "auto" if typed == "auto" else "default"
    if not (typed.isdecimal() and len(typed) < 19 and int(typed)):
        raise ValueError(f"'{clean(text, 40)}' is not a size: try a number from 1, auto or default")
    return int(typed)


def parse_rate(text: str) -> RateLimit | Literal["default"] | None:
    """Read `10/s`, `600/min`, `5/30s`, `off`, or `default` for the program's own limit."""
    if (typed := text.strip().lower()) == "default":
        return "default"
    if typed in ("off", "none"):
        return None
    return RateLimit(*read_rate(text, "10/s, 5/30s, off or default"))
