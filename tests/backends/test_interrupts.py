"""A Ctrl-C at each point of a call to a server, in a program that survives it."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pytest

from glasspool.durable.backends import postgres
from glasspool.durable.backends.redis import RedisBackend
from tests.backends.helpers import job, payloads, take
from tests.support import PATIENCE, interrupted, needs, until

PUSHES = {"alone": lambda: [job()], "in a transaction": lambda: [job(), job()]}


@pytest.mark.parametrize("push", PUSHES)
def test_postgres_keeps_every_place_and_spoils_no_connection(postgres_backend, monkeypatch, push):
    monkeypatch.setattr(postgres, "CONNECTIONS", 1)
    monkeypatch.setattr(postgres, "NOTIFY_GAP", 0)
    with closing(postgres_backend("mail")) as store, ThreadPoolExecutor(1) as other:
        store.push([job()])
        for step in itertools.count():
            if not interrupted(partial(store.push, PUSHES[push]()), step):
                break
            other.submit(store.push, [job("after")]).result(PATIENCE)
        assert payloads(take(store)).count("after") == step > 20


@needs("redis-server")
@pytest.mark.parametrize("connected", [True, False])
def test_redis_leaves_no_connection_open_or_half_made(redis_server, connected):
    redis_server.client.flushall()
    before = len(redis_server.client.client_list())
    # A connection whose greeting was cut short would write to database 0.
    with closing(RedisBackend(f"{redis_server.url}/3", "mail")) as store:
        store.push([job()])
        for step in itertools.count():
            if not connected:
                store.close()
            if not interrupted(partial(store.push, [job()]), step):
                break
            assert store.push([after := job("after")]) == [after.id]
        assert payloads(take(store)).count("after") == step > 20
        assert redis_server.client.dbsize() == 0
        until(lambda: len(redis_server.client.client_list()) <= before + 1)
