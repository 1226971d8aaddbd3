"""What each path answers. The options of a request are a JSON object in its body."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from glasspool.attach import letters, orders
from glasspool.attach.codec import typed
from glasspool.attach.errors import Refused
from glasspool.attach.exchange import Exchange
from glasspool.attach.served import MAX_FOLLOWERS, Served
from glasspool.attach.wire import VERSION, Cursor, Order, Outcome, Selection, Snapshot
from glasspool.model import checks
from glasspool.model.errors import PoolClosed, PoolError
from glasspool.model.events import RECENT
from glasspool.model.profile import Profile
from glasspool.model.text import describe
from glasspool.observe import totals
from glasspool.observe.wording import outcomes
from glasspool.threads.clock import clock

MAX_WAITING = 1000
MAX_WATCH = 10.0  # seconds of fast sampling that one request buys
LOG_PATIENCE = 1.0
_PATH = re.compile(r"/v(\d{1,9})(?:/pools/(\d{1,18}))?(/[a-z_]+)?")


@dataclass(frozen=True, slots=True)
class _Reading:
    """The options of every path that only reads. Each takes those that it needs."""

    points_after: float | None = None
    name: str | None = None
    points_for: float | None = None
    seconds: float = 60
    watch: float = 0
    stacks: int = 0
    job: int | None = None
    limit: int = RECENT
    cursor: Cursor = Cursor()  # noqa: RUF009
    everything: bool = False
    letters: Selection = Selection()  # noqa: RUF009


@dataclass(frozen=True, slots=True)
class _Steering(Order):
    hold: bool = False


@dataclass(frozen=True, slots=True)
class _Cancel:
    job: int


@dataclass(frozen=True, slots=True)
class _Shutdown:
    timeout: float | None = None

    def __post_init__(self) -> None:
        if self.timeout is not None:
            checks.check_seconds("timeout", self.timeout)


def _pools(every: list[Served], ask: _Reading) -> list[Snapshot]:
    if ask.name is None:
        return [one.snapshot(brief=True) for one in every]
    since = None if ask.points_for is None else clock() - ask.points_for
    return [
        one.snapshot(None if since is None else since - one.started)
        for one in every
        if one.name == ask.name
    ]


def _profile(served: Served, ask: _Reading) -> Profile:
    if ask.watch > 0:
        served.monitor.profiler.watch(min(ask.watch, MAX_WATCH))
    return served.monitor.profiler.read(ask.seconds)


_PROCESS: dict[str, Callable[[list[Served], _Reading], object]] = {
    "/pools": _pools,
    "/stats": lambda every, ask: [one.pool.stats() for one in every],
    "/totals": lambda every, ask: totals.process_totals(),
}

_READ: dict[str, Callable[[Served, _Reading], object]] = {
    "": lambda one, ask: one.snapshot(ask.points_after),
    "/running": lambda one, ask: one.running(ask.stacks, ask.job),
    "/waiting": lambda one, ask: one.waiting(max(0, min(ask.limit, MAX_WAITING))),
    "/profile": _profile,
    "/events": lambda one, ask: one.tail.read(ask.cursor, ask.limit, ask.everything),
    "/dead": lambda one, ask: [
        letters.as_text(letter, one.origin)
        for letter in letters.select(one.pool.dead_letters(), ask.letters)
    ],
    "/dead_groups": lambda one, ask: letters.groups(one.pool.dead_letters(), one.origin),
    "/report": lambda one, ask: one.ending(),
}


def handle(exchange: Exchange, pools: Mapping[int, Served]) -> None:
    """Answer, or leave the exchange with the pool that it follows. Never raises."""
    try:
        _route(exchange, pools)
    except Refused as refusal:
        exchange.refuse(refusal)
    except PoolClosed:
        exchange.refuse(Refused(outcomes.SHUTTING_DOWN, 409))
    except PoolError as error:  # such as a stream whose server is down
        exchange.refuse(Refused(str(error), 503))
    except (TypeError, ValueError) as error:
        exchange.refuse(Refused(str(error)))
    except Exception as error:
        exchange.refuse(Refused(describe(error), 500))


def _route(exchange: Exchange, pools: Mapping[int, Served]) -> None:
    unknown = Refused(f"there is no {exchange.method} {exchange.path}", 404)
    if not (path := _PATH.fullmatch(exchange.path)):
        raise unknown
    if int(path[1]) != VERSION:
        raise Refused(f"version mismatch: this process speaks v{VERSION}, not v{path[1]}")
    if not exchange.wanted():  # it gave up while this process was frozen, and said it had failed
        raise Refused("the client has left")
    verb, reading = path[3] or "", exchange.method == "GET"
    if path[2] is None:
        if not reading or verb not in _PROCESS:
            raise unknown
        every = list(dict(pools).values())
        return exchange.answer(_PROCESS[verb](every, typed(_Reading, exchange.body())))
    if (served := pools.get(int(path[2]))) is None:
        raise Refused("the pool has ended", 410)
    if reading and verb in _READ:
        exchange.answer(_READ[verb](served, typed(_Reading, exchange.body())))
    elif reading and verb == "/end":
        _follow(served, exchange)
        exchange.begin()
    elif exchange.method == "POST" and verb in ("/drain", "/stop"):
        _shut_down(served, exchange, verb[1:])
    elif exchange.method == "POST" and verb in _STEER:
        by = exchange.asker()
        outcome = _STEER[verb](served, exchange)
        served.log(verb[1:], outcome.message, by, LOG_PATIENCE)
        exchange.answer(outcome)
    else:
        raise unknown


def _follow(served: Served, exchange: Exchange) -> None:
    if len(served.followers) >= MAX_FOLLOWERS * (1 if exchange.method == "GET" else 2):
        raise Refused("too many clients are following this pool", 503)
    served.follow(exchange)


def _shut_down(served: Served, exchange: Exchange, verb: str) -> None:
    timeout, by = typed(_Shutdown, exchange.body()).timeout, exchange.asker()
    _follow(served, exchange)  # first: the program may exit as soon as the pool has ended
    served.log(verb, outcomes.asked(verb, timeout), by, LOG_PATIENCE)
    getattr(served.pool, verb)(timeout, wait=False)
    exchange.begin()  # only now, so that the pool is closed when the client hears yes
    history = served.monitor.history
    history.progress(history.now())


def _order(served: Served, exchange: Exchange) -> Outcome:
    verb, body = exchange.path.rpartition("/")[2], exchange.body()
    order = typed(_Steering, {**body, "verb": verb} if isinstance(body, dict) else body)
    if verb == "rate" and "rate_limit" not in body:
        raise Refused("give a rate_limit, which is null for none")
    if verb == "pause" and served.pool.state == "draining":
        raise Refused(outcomes.CANNOT_PAUSE, 409)
    outcome = orders.carry_out(served.pool, order)
    served.forget(order)
    if order.hold:
        served.hold_orders()
    return outcome


def _cancel(served: Served, exchange: Exchange) -> Outcome:
    job = typed(_Cancel, exchange.body()).job
    was_running = any(running.id == job for running in served.pool.running())
    if not served.pool.cancel(job):
        raise Refused(f"no unfinished job has the id {job}", 409)
    return Outcome(outcomes.cancelled(job, was_running))


def _replay(served: Served, exchange: Exchange) -> Outcome:
    return letters.replay(served.pool, typed(Selection, exchange.body()), exchange.wanted)


def _purge(served: Served, exchange: Exchange) -> Outcome:
    return letters.purge(served.pool, typed(Selection, exchange.body()))


_STEER: dict[str, Callable[[Served, Exchange], Outcome]] = {
    **dict.fromkeys(("/pause", "/resume", "/resize", "/rate"), _order),
    "/cancel": _cancel,
    "/replay": _replay,
    "/purge": _purge,
}
