"""Reaching Redis, for stream consumers and for the store, and naming it without its password."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from glasspool.durable.connections import Connections
from glasspool.model.errors import PoolError
from glasspool.model.text import clean, describe

try:
    import redis
    from redis.client import NEVER_DECODE
    from redis.exceptions import (
        AskError,
        ClusterCrossSlotError,
        NoPermissionError,
        NoScriptError,
        OutOfMemoryError,
        RedisClusterException,
    )
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "using Redis needs redis-py: install glasspool with its extra `redis`, "
        "or run: pip install 'redis>=5.3'",
        name=error.name,
    ) from None

Client = redis.Redis | redis.RedisCluster
Argument = bytes | str | int | float
ResponseError = redis.ResponseError
Check = Callable[[Mapping[str, str] | None], None]

#: A server that is silent for this many seconds is lost, unless the URL or the client says longer.
_TIMEOUT = 5.0
#: The longest that one read blocks, in seconds. It also keeps within the socket's timeout.
_BLOCK = 0.5
#: A timeout covers one whole `sendall`, so a large command is sent in slices of this many bytes.
_SLICE = 1 << 18

#: A script stops once it has handled this many bytes, since Redis serves nobody else while it runs.
SCRIPT_BYTES = 4 << 20


class Script:
    """Lua that Redis runs atomically. It can write `call` for `redis.call`.

    An error ends a script without undoing it. A Redis that is out of memory refuses a script only
    if its first write is one that needs memory, so a script that must work then deletes first.
    """

    def __init__(self, source: str, *, read_only: bool = False) -> None:
        self.read_only = read_only
        self.source = "local call = redis.call\n" + source
        self.sha = hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()


class RedisConnection:
    """Sends commands to Redis from any thread, and repeats none that may have run.

    A caller's client lends only its settings. Its connections may still lead to a primary that has
    been demoted, and its retries would hide a silent server. A cluster's client is used as it is,
    since it alone knows where each key lives.

    `check` sees the server's INFO on each new connection, or None if Redis refuses to give it. It
    may raise `ResponseError`, and no command is then sent.
    """

    def __init__(self, url: str | Client, check: Check | None = None) -> None:
        if isinstance(url, str):
            url = _client_for(url.strip())
        elif not isinstance(url, Client):  # The object's repr may hold a password.
            kind = f"{type(url).__module__}.{type(url).__name__}"
            raise TypeError(f"url must be a string, a redis.Redis or a RedisCluster, got a {kind}")
        self._client: Any = url
        self._cluster = isinstance(url, redis.RedisCluster)
        self.address = clean(_address(url))
        timeout = self._client.get_connection_kwargs().get("socket_timeout") or _TIMEOUT
        self.block_ms = max(int(min(_BLOCK, timeout / 2) * 1000), 1)
        self._connect = partial(_Socket, url, timeout, check)
        self._connections = Connections[_Socket]()

    def call(self, *command: Argument) -> Any:
        """Send a command. The reply is bytes, whatever the client's `decode_responses`."""
        if self._cluster:
            return self._client.execute_command(*command, **{NEVER_DECODE: True})
        try:
            return self._send(command)
        except redis.ReadOnlyError:
            # Nothing was written. After a failover, a new connection reaches the new primary.
            self.disconnect()
            return self._send(command)

    def run(self, script: Script, keys: list[bytes], *args: Argument) -> Any:
        suffix = "_RO" if script.read_only else ""
        try:
            return self.call(f"EVALSHA{suffix}", script.sha, len(keys), *keys, *args)
        except NoScriptError:
            return self.call(f"EVAL{suffix}", script.source, len(keys), *keys, *args)

    def disconnect(self) -> None:
        """Close each connection as soon as it is idle. A later call opens a new one."""
        self._connections.close()

    @contextmanager
    def explained(self, doing: str, kind: type[PoolError]) -> Iterator[None]:
        """Turn redis-py's errors into one of `kind` that says what to check."""
        try:
            yield
        except (redis.RedisError, RedisClusterException, OSError) as error:
            message = f"cannot {doing} on {self.address}: {describe(error).rstrip('.')}."
            raise kind(f"{message} {_advice(error)}".rstrip()) from error

    def _send(self, command: tuple[Argument, ...]) -> Any:
        try:
            reply = self._connections.lend(self._connect, lambda socket: socket.ask(*command))
        except BaseException:
            self.disconnect()  # The other connections probably lead to a lost server too.
            raise
        if isinstance(reply, ResponseError):
            raise reply
        return reply


class _Socket:
    """One of redis-py's connections, with a client's settings and no retries."""

    def __init__(self, client: Any, timeout: float, check: Check | None) -> None:
        pool = client.connection_pool
        options: dict[str, Any] = {
            **pool.connection_kwargs,
            "socket_timeout": timeout,
            "encoding": "utf-8",
            "retry": None,
            "retry_on_error": [],
            "retry_on_timeout": False,
        }
        self._connection = pool.connection_class(**options)
        try:
            self._connection.connect()
            if check is not None:
                check(self._info())
        except BaseException:
            self.close()
            raise

    def _info(self) -> dict[str, str] | None:
        if isinstance(reply := self.ask("INFO", "memory", "persistence"), ResponseError):
            return None
        return dict(line.split(":", 1) for line in reply.decode().splitlines() if ":" in line)

    def ask(self, *command: Argument) -> Any:
        """Send a command. A refusal is returned and not raised, as the connection is still good."""
        connection = self._connection
        connection.send_packed_command(
            memoryview(part)[start : start + _SLICE]
            for part in connection.pack_command(*command)
            for start in range(0, len(part), _SLICE)
        )
        try:
            return connection.read_response(disable_decoding=True)
        except ResponseError as error:
            return error

    def has_ended(self) -> bool:
        try:
            return bool(self._connection.can_read())
        except (redis.RedisError, OSError):
            return True

    def close(self) -> None:
        self._connection.disconnect()

    def __del__(self) -> None:
        """Close a socket that a Ctrl-C has dropped. redis-py's own would wait for the collector."""
        with suppress(Exception):
            self.close()


def _client_for(url: str) -> redis.Redis:
    """Make a client. Errors quote nothing, as any part of a bad URL may be the password's."""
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
            pool.connection_class(**pool.connection_kwargs)  # This only checks the options.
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
    # Before version 6, redis-py gives these replies no class of their own.
    moved = str(error).startswith(("MOVED ", "ASK ", "CROSSSLOT "))
    if moved or isinstance(error, AskError | ClusterCrossSlotError):
        return "This is a node of a cluster: give Consumer a redis.RedisCluster, or use one server."
    if isinstance(error, NoPermissionError) or "can't run this command" in str(error):
        return "Give this Redis user the rights that the manual lists."
    if isinstance(error, OutOfMemoryError):
        return "Redis is full: raise its maxmemory, or let the backlog drain."
    if isinstance(error, redis.ConnectionError | redis.TimeoutError | redis.InvalidResponse):
        return "Check the address, that Redis is running, and whether it needs TLS (rediss://)."
    return ""
