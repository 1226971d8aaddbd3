import threading
from contextlib import ExitStack

import psycopg
import pytest

from benchmarks.postgres_server import PostgresServer
from benchmarks.streams_redis import RedisServer
from glasspool import Pool
from glasspool.durable.store import Backlog, Store
from tests.support import PATIENCE, needs, until

KINDS = ["sqlite", pytest.param("redis", marks=needs("redis-server")), "postgres"]


@pytest.fixture(scope="session")
def redis_server():
    with RedisServer("--appendonly", "yes") as server:
        yield server


@pytest.fixture(scope="session")
def postgres_server():
    with PostgresServer(fsync="off") as server:
        yield server


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "jobs.db")


@pytest.fixture(params=KINDS)
def address(request, path):
    """An empty store of each kind."""
    if request.param == "sqlite":
        return path
    server = request.getfixturevalue(f"{request.param}_server")
    if request.param == "postgres":
        with psycopg.connect(server.url) as connection:
            connection.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        return server.url
    server.client.flushall()
    return server.url


@pytest.fixture
def backlog(address):
    """The jobs of the pools named "mail", as a command sees them."""
    backlog = Backlog(Store(address).open("mail"))
    yield backlog
    backlog.close()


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
        lambda: not any("glasspool-store" in each.name for each in threading.enumerate()),
        what="the feeders to end",
    )
