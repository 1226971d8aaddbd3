"""Reaching Redis, from a URL or a ready client, and naming it without its password."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import redis
from redis.client import NEVER_DECODE
from redis.exceptions import AskError, RedisClusterException

from glasspool.records.errors import PoolError
from glasspool.records.text import clean, describe

Client = redis.Redis | redis.RedisCluster

#: The longest that one read blocks, in seconds. It also keeps within the socket's timeout.
_BLOCK = 0.5


class StreamError(PoolError):
    """Redis could not be reached, or refused. The message never holds a password."""


class Server:
    def __init__(self, url: str | Client) -> None:
        self._owned = isinstance(url, str)
        if isinstance(url, str):
            url = _client_for(url.strip())
        elif not isinstance(url, Client):  # its repr may hold a password
            kind = f"{type(url).__module__}.{type(url).__name__}"
            raise TypeError(f"url must be a string, a redis.Redis or a RedisCluster, got a {kind}")
        self._client: Any = url
        self.address = clean(_address(url))
        timeout = self._client.get_connection_kwargs().get("socket_timeout")
        self.block_ms = max(int(min(_BLOCK, (timeout or 1) / 2) * 1000), 1)

    def call(self, *command: bytes | str | int) -> Any:
        """The reply is bytes, whatever the client's `decode_responses`."""
        return self._client.execute_command(*command, **{NEVER_DECODE: True})

    def hang_up(self) -> None:
        """Close the idle connections, unless the client is the caller's. A call opens new ones."""
        if self._owned:
            self._client.connection_pool.disconnect(inuse_connections=False)

    @contextmanager
    def explained(self, doing: str) -> Iterator[None]:
        """Turn redis-py's errors into a `StreamError` that says what to check."""
        try:
            yield
        except (redis.RedisError, RedisClusterException, OSError) as error:
            message = f"cannot {doing} on {self.address}: {describe(error).rstrip('.')}."
            raise StreamError(f"{message} {_advice(error)}".rstrip()) from error


def _client_for(url: str) -> redis.Redis:
    """Errors here quote nothing: in a malformed URL, any part may be a piece of the password."""
    problem = "must look like redis://:PASSWORD@HOST:PORT/DB, rediss://... or unix:///PATH"
    try:
        parts = urlsplit(url)
        tcp, database = parts.scheme in ("redis", "rediss"), parts.path.strip("/")
        if parts.fragment or (tcp and "@" in parts.path + parts.query):
            problem = "is ambiguous: in its password, write / ? # @ as %2F %3F %23 %40"
        elif tcp and database and not database.isdecimal():
            problem = "has a path that is not a database number"
        elif parts.hostname if tcp else parts.path:
            client = redis.Redis.from_url(url)
            pool = client.connection_pool
            problem = "has an option after its ? that redis-py does not accept"
            pool.connection_class(**pool.connection_kwargs)  # checks them, and does not connect
            return client
    except (ValueError, TypeError, redis.RedisError):
        pass
    raise ValueError(f"the Redis URL {problem}")


def _address(client: Client) -> str:
    if isinstance(client, redis.RedisCluster):
        return "the Redis cluster"
    options = client.get_connection_kwargs()
    if service := getattr(client.connection_pool, "service_name", None):
        place = f"Sentinel's {service}"
    else:
        place = options.get("path") or f"{options.get('host')}:{options.get('port', 6379)}"
    return f"{place}/{options['db']}" if options.get("db") else str(place)


def _advice(error: BaseException) -> str:
    if isinstance(error, redis.AuthenticationError):
        return "Check the user name and the password."
    if isinstance(error, AskError):
        return "This is a node of a cluster: give Consumer a redis.RedisCluster client."
    if isinstance(error, redis.ConnectionError | redis.TimeoutError | redis.InvalidResponse):
        return "Check the address, that Redis is running, and whether it needs TLS (rediss://)."
    return ""
