"""Answering a request. Its path names a pool and a verb, and its body is a JSON object."""

import re
from collections.abc import Callable, Mapping

from glasspool.attach import jobs, messages, orders, verbs
from glasspool.attach.codec import typed
from glasspool.attach.errors import Refused
from glasspool.attach.exchange import Exchange
from glasspool.attach.session import MAX_FOLLOWERS, Session
from glasspool.attach.wire import VERSION, Order, Query, ShutdownRequest
from glasspool.model.errors import PoolClosed, PoolError
from glasspool.model.text import describe
from glasspool.observe import totals

LOG_TIMEOUT = 1.0
_PATH = re.compile(r"/v(\d{1,9})(?:/pools/(\d{1,18}))?(?:/([a-z_]+))?")

#: The paths that are about the whole process, and not one pool.
_PROCESS: dict[str, Callable[[list[Session], Query], object]] = {
    "pools": lambda every, query: [
        one.snapshot(query, brief=query.name is None)
        for one in every
        if query.name in (None, one.name)
    ],
    "stats": lambda every, query: [one.pool.stats() for one in every],
    "totals": lambda every, query: totals.attached.read(),
}


def handle(exchange: Exchange, pools: Mapping[int, Session]) -> None:
    """Read a request and answer it, or leave it with the pool that it follows. Never raises."""
    try:
        exchange.receive()
        _route(exchange, pools)
    except Refused as refusal:
        exchange.refuse(refusal)
    except PoolClosed:
        exchange.refuse(Refused(messages.SHUTTING_DOWN, 409))
    except PoolError as error:  # such as a stream whose server is down
        exchange.refuse(Refused(str(error), 503))
    except (TypeError, ValueError) as error:
        exchange.refuse(Refused(str(error)))
    except Exception as error:
        exchange.refuse(Refused(describe(error), 500))


def _route(exchange: Exchange, pools: Mapping[int, Session]) -> None:
    unknown = Refused(f"there is no {exchange.method} {exchange.path}", 404)
    if not (path := _PATH.fullmatch(exchange.path)):
        raise unknown
    if int(path[1]) != VERSION:
        raise Refused(f"version mismatch: this process speaks v{VERSION}, not v{path[1]}")
    if not exchange.wanted():  # The client timed out while this process was frozen, and said so.
        raise Refused("the client has left")
    if path[2] is None:
        if exchange.method != "GET" or path[3] not in _PROCESS:
            raise unknown
        query = typed(Query, exchange.body(), strict=True)
        return exchange.answer(_PROCESS[path[3]](list(dict(pools).values()), query))
    if (session := pools.get(int(path[2]))) is None:
        raise Refused("the pool has ended", 410)
    verb, body = verbs.BY_NAME.get(path[3] or "snapshot"), exchange.body()
    if verb is None or verb.method != exchange.method:
        raise unknown
    if verb.request is Order and isinstance(body, dict):
        body["verb"] = verb.name
    request = typed(verb.request, body, strict=True)
    if verb is verbs.END:
        _follow(session, exchange, MAX_FOLLOWERS)
        exchange.begin()
    elif verb.method == "GET":
        exchange.answer(getattr(session, verb.name)(request))
    elif isinstance(request, ShutdownRequest):
        _shut_down(session, exchange, verb.name, request.timeout)
    else:
        by = exchange.asker()
        if isinstance(request, Order) and request.hold and (store := session.pool.store):
            # No event is emitted here: each process logs the order when it reads it from the store.
            return exchange.answer(orders.keep(store.backlog, request, by))
        if isinstance(request, Order):
            reply = session.obey(request)
        else:
            reply = jobs.act(verb.name, session.pool.jobs, request, by, exchange.wanted)
        if reply.jobs or isinstance(request, Order):
            session.log(verb.name, reply.message, by, LOG_TIMEOUT)
        exchange.answer(reply)


def _follow(session: Session, exchange: Exchange, most: int) -> None:
    if len(session.followers) >= most:
        raise Refused("too many clients are following this pool", 503)
    session.follow(exchange)


def _shut_down(session: Session, exchange: Exchange, how: str, timeout: float | None) -> None:
    by = exchange.asker()
    _follow(session, exchange, 2 * MAX_FOLLOWERS)  # First, as the program may exit with its pool.
    session.log(how, messages.asked(how, timeout), by, LOG_TIMEOUT)
    getattr(session.pool, how)(timeout, wait=False)
    exchange.begin()  # Only now, so that the pool is closed when the client hears yes.
    history = session.monitor.history
    history.progress(history.now())
