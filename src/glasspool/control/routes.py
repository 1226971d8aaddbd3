"""What each path answers. The options of a request are a JSON object in its body."""

import re
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from glasspool.control import letters, stacks
from glasspool.control.codec import typed
from glasspool.control.errors import Refused
from glasspool.control.exchange import Exchange
from glasspool.control.served import MAX_FOLLOWERS, Served
from glasspool.control.wire import VERSION, Cursor, Outcome, Selection
from glasspool.events import RECENT, WARNING
from glasspool.observe import totals
from glasspool.observe.words import plural, seconds
from glasspool.records import checks
from glasspool.records.errors import PoolClosed, PoolError
from glasspool.records.options import RateLimit
from glasspool.records.text import describe

MAX_WAITING = 1000
LOG_PATIENCE = 1.0
_PATH = re.compile(r"/v(\d{1,9})(?:/pools/(\d{1,18}))?(/[a-z_]+)?")


@dataclass(frozen=True, slots=True)
class _Reading:
    """The options of every path that only reads. Each takes those that it needs."""

    points_after: float | None = None
    stacks: int = 0
    job: int | None = None
    limit: int = RECENT
    cursor: Cursor = Cursor()  # noqa: RUF009
    everything: bool = False
    letters: Selection = Selection()  # noqa: RUF009


@dataclass(frozen=True, slots=True)
class _Resize:
    max_workers: int


@dataclass(frozen=True, slots=True)
class _Rate:
    rate_limit: RateLimit | None


@dataclass(frozen=True, slots=True)
class _Cancel:
    job: int


@dataclass(frozen=True, slots=True)
class _Shutdown:
    timeout: float | None = None

    def __post_init__(self) -> None:
        if self.timeout is not None:
            checks.check_seconds("timeout", self.timeout)


_PROCESS: dict[str, Callable[[list[Served]], object]] = {
    "/pools": lambda every: [one.snapshot(brief=True) for one in every],
    "/stats": lambda every: [one.pool.stats() for one in every],
    "/totals": lambda every: totals.process_totals(),
}

_READ: dict[str, Callable[[Served, _Reading], object]] = {
    "": lambda one, ask: one.snapshot(ask.points_after),
    "/running": lambda one, ask: stacks.working(one.pool, ask.stacks, ask.job),
    "/waiting": lambda one, ask: one.pool.waiting(max(0, min(ask.limit, MAX_WAITING))),
    "/events": lambda one, ask: one.tail.read(ask.cursor, ask.limit, ask.everything),
    "/dead": lambda one, ask: [
        letters.as_text(letter) for letter in letters.select(one.pool.dead_letters(), ask.letters)
    ],
    "/dead_groups": lambda one, ask: letters.groups(one.pool),
    "/report": lambda one, ask: one.ending(),
}


def handle(exchange: Exchange, pools: Mapping[int, Served]) -> None:
    """Answer, or leave the exchange with the pool that it follows. Never raises."""
    try:
        _route(exchange, pools)
    except Refused as refusal:
        exchange.refuse(refusal)
    except PoolClosed:
        exchange.refuse(Refused("the pool is shutting down", 409))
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
        return exchange.answer(_PROCESS[verb](list(dict(pools).values())))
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
        _log(served, outcome.message, by)
        exchange.answer(outcome)
    else:
        raise unknown


def _log(served: Served, detail: str, by: str) -> None:
    """Waits a moment for the log, no more: a blocked one must not keep a pool from stopping."""
    events = served.pool.events
    event = events.record("pool.steered", WARNING, detail=detail, by=by)
    writer = threading.Thread(
        target=events.deliver, args=[event], name="glasspool-log", daemon=True
    )
    try:
        writer.start()
    except RuntimeError:
        events.deliver(event)
    else:
        writer.join(LOG_PATIENCE)


def _follow(served: Served, exchange: Exchange) -> None:
    if len(served.followers) >= MAX_FOLLOWERS * (1 if exchange.method == "GET" else 2):
        raise Refused("too many clients are following this pool", 503)
    served.follow(exchange)


def _shut_down(served: Served, exchange: Exchange, verb: str) -> None:
    timeout, by = typed(_Shutdown, exchange.body()).timeout, exchange.asker()
    _follow(served, exchange)  # first: the program may exit as soon as the pool has ended
    within = "" if timeout is None else f" within {seconds(timeout)}"
    _log(served, f"asked to {verb}{within}", by)
    getattr(served.pool, verb)(timeout, wait=False)
    exchange.begin()  # only now, so that the door is closed when the client hears yes
    served.history.progress(served.history.now())


def _pause(served: Served, exchange: Exchange) -> Outcome:
    served.pool.pause()
    return Outcome("paused")


def _resume(served: Served, exchange: Exchange) -> Outcome:
    if served.pool.state not in ("running", "paused"):
        raise PoolClosed
    served.pool.resume()
    return Outcome("resumed")


def _resize(served: Served, exchange: Exchange) -> Outcome:
    workers = typed(_Resize, exchange.body()).max_workers
    served.pool.resize(workers)
    return Outcome(f"resized to {plural(workers, 'worker')}")


def _rate(served: Served, exchange: Exchange) -> Outcome:
    limit = typed(_Rate, exchange.body()).rate_limit
    served.pool.set_rate_limit(limit)
    return Outcome(f"rate limit set to {limit}" if limit else "rate limit removed")


def _cancel(served: Served, exchange: Exchange) -> Outcome:
    job = typed(_Cancel, exchange.body()).job
    was_running = any(running.id == job for running in served.pool.running())
    if not served.pool.cancel(job):
        raise Refused(f"no unfinished job has the id {job}", 409)
    return Outcome(f"asked running job {job} to cancel" if was_running else f"cancelled job {job}")


def _replay(served: Served, exchange: Exchange) -> Outcome:
    return letters.replay(served.pool, typed(Selection, exchange.body()), exchange.wanted)


def _purge(served: Served, exchange: Exchange) -> Outcome:
    return letters.purge(served.pool, typed(Selection, exchange.body()))


_STEER: dict[str, Callable[[Served, Exchange], Any]] = {
    "/pause": _pause,
    "/resume": _resume,
    "/resize": _resize,
    "/rate": _rate,
    "/cancel": _cancel,
    "/replay": _replay,
    "/purge": _purge,
}
