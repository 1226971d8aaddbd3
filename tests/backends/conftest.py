"""Each kind of back end, on an empty store. A fixture `KIND_backend` makes back ends of a kind."""

from contextlib import ExitStack
from functools import partial

import pytest

from benchmarks.postgres_server import PostgresServer
from benchmarks.streams_redis import RedisServer
from glasspool.durable.backends.postgres import PostgresBackend
from glasspool.durable.backends.sqlite import SqliteBackend
from tests.support import needs

KINDS = ["sqlite", "postgres", pytest.param("redis", marks=needs("redis-server"))]


@pytest.fixture(scope="session")
def redis_server():
    with RedisServer() as server:
        yield server


@pytest.fixture
def redis_backend(redis_server):
    from glasspool.durable.backends.redis import RedisBackend

    redis_server.client.flushall()
    return partial(RedisBackend, redis_server.url)


@pytest.fixture
def sqlite_backend(tmp_path):
    return partial(SqliteBackend, str(tmp_path / "jobs.db"))


@pytest.fixture(scope="session")
def postgres_server():
    with PostgresServer(fsync="off") as server:
        yield server


@pytest.fixture
def postgres_url(postgres_server):
    return postgres_server.new_database()


@pytest.fixture
def postgres_backend(postgres_url):
    return partial(PostgresBackend, postgres_url)


@pytest.fixture(params=KINDS)
def connect(request):
    """Makes back ends on one store, each of which is an owner of its own."""
    make = request.getfixturevalue(f"{request.param}_backend")
    with ExitStack() as stack:

        def connect(pool="mail", **options):
            backend = make(pool, **options)
            stack.callback(backend.close)
            return backend

        yield connect


@pytest.fixture
def store(connect):
    return connect()
