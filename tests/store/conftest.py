import threading
from contextlib import ExitStack

import pytest

from benchmarks.streams_redis import RedisServer
from glasspool import Pool
from glasspool.durable.store import Store
from tests.support import PATIENCE, needs, until


@pytest.fixture(scope="session")
def redis_server():
    with RedisServer() as server:
        yield server


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "jobs.db")


@pytest.fixture(params=["sqlite", pytest.param("redis", marks=needs("redis-server"))])
def address(request, path):
    """An empty store of each kind."""
    if request.param == "sqlite":
        return path
    server = request.getfixturevalue("redis_server")
    server.client.flushall()
    return server.url


@pytest.fixture
def connect(address):
    """Makes backends, each of which is an owner of its own."""
    with ExitStack() as stack:

        def connect(pool="mail"):
            backend = Store(address).open(pool)
            stack.callback(backend.close)
            return backend

        yield connect


@pytest.fixture
def pools():
    """Makes pools named "mail", and stops them at the end."""
    with ExitStack() as stack:

        def make(store, workers=2, **options):
            pool = Pool(workers, name="mail", store=store, registry=None, attach=False, **options)
            stack.callback(pool.stop, PATIENCE)
            return pool

        yield make
    until(
        lambda: not any(each.name == "glasspool-store" for each in threading.enumerate()),
        what="the feeders to end",
    )
