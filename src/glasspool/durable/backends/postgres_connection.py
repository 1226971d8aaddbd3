"""Connections to PostgreSQL on which every wait has a deadline, and URLs that are safe to show.

A query is plain text with its values escaped by libpq. So several statements share one round trip,
nothing is prepared behind PgBouncer, and the server's idle timeout applies between any two trips.
"""

import json
import os
import re
import select
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import psycopg
from psycopg import pq
from psycopg.conninfo import conninfo_to_dict

from glasspool.threads.clock import clock

#: The longest wait to connect, or for the answer to one query.
TIMEOUT = 10

_DEFAULTS = {
    "connect_timeout": TIMEOUT // 2,
    "application_name": "glasspool",
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
}

_URL = re.compile(r"postgres(ql)?://([^@/?]*(:[^@/]*)?@)?[^@?]*(\?.*)?")

#: A forked child keeps its parent's connections here, since closing one would end it for both.
_inherited: list[object] = []


def parse_url(url: str) -> tuple[dict[str, Any], str]:
    """Return a URL's settings and its address with no password."""
    settings: dict[str, Any] = {}
    with suppress(psycopg.Error, UnicodeError):  # The message of libpq would quote the password.
        settings = conninfo_to_dict(url)
    user, host, port, name = (settings.get(key, "") for key in ("user", "host", "port", "dbname"))
    # A password with a bare "@" or "/" would be read as part of the host, port or database.
    well_formed = _URL.fullmatch(url) and re.fullmatch(r"[\d,]*", port) and "?" not in user
    if not well_formed or not (settings or url.endswith("//")):
        raise ValueError(
            "The store's URL is not of the form postgresql://user:password@host:port/database. "
            "Percent-encode any @, /, ? or % in its password."
        )
    address = f"postgresql://{user and f'{user}@'}{host}{port and f':{port}'}/{name}"
    return {**_DEFAULTS, **settings, "client_encoding": "utf8"}, address


@lru_cache(200)
def _split(sql: str) -> list[str]:
    return re.split(r"(?<!:):([a-z_]+)", sql)


class PostgresConnection:
    """One connection, for one thread at a time. After any error it must be closed."""

    _connection = None
    _prepared = _listening = False

    def __init__(self, settings: dict[str, Any]) -> None:
        self._pid = os.getpid()
        self._connection = psycopg.connect(**settings)
        self._pq = self._connection.pgconn
        self._escape = pq.Escaping(self._pq).escape_literal
        self.backend_pid = self._pq.backend_pid

    def bind(self, sql: str, values: dict[str, Any]) -> bytes:
        """Put each value in place of its `:name`. A list or tuple becomes JSON."""
        parts = enumerate(_split(sql))
        return b"".join([self._literal(values[p]) if n % 2 else p.encode() for n, p in parts])

    def _literal(self, value: Any) -> bytes:
        if isinstance(value, list | tuple):
            value = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        if isinstance(value, str):
            return self._escape(value.encode())
        return b"NULL" if value is None else f"({value!r})".encode()

    def query(self, sql: bytes) -> list[Any]:
        """Run statements, and return the first row of the last one as bytes or None."""
        self._pq.send_query(sql)
        return self._answer()

    def repeat(self, sql: bytes, values: Iterable[Any], prepare: bool) -> None:
        """Run a statement with values for `$1` and the rest. Only one may ever be prepared."""
        encoded = [str(value).encode() for value in values]
        if not prepare:
            self._pq.send_query_params(sql, encoded)
        else:
            if not self._prepared:
                self._pq.send_prepare(b"glasspool", sql)
                self._answer()
                self._prepared = True
            self._pq.send_query_prepared(b"glasspool", encoded)
        self._answer()

    def _answer(self) -> list[Any]:
        connection, end = self._pq, clock() + TIMEOUT
        while connection.flush():
            self._wait(select.POLLIN | select.POLLOUT, end)
        row: list[Any] = []
        while True:
            while connection.is_busy():
                self._wait(select.POLLIN, end)
            if (result := connection.get_result()) is None:
                return row
            if result.status == pq.ExecStatus.FATAL_ERROR:
                raise psycopg.errors.error_from_result(result)
            row = [result.get_value(0, n) for n in range(result.nfields if result.ntuples else 0)]

    def _wait(self, events: int, end: float) -> None:
        if not self._poll(end - clock(), events):
            raise psycopg.OperationalError(f"it has not answered for {TIMEOUT} s")
        self._pq.consume_input()

    def _poll(self, timeout: float, events: int = select.POLLIN) -> bool:
        poller = select.poll()
        poller.register(self._pq.socket, events)
        return bool(poller.poll(max(timeout, 0) * 1000))

    def has_ended(self) -> bool:
        """Unless it listens, an idle connection has something to read only once it has ended."""
        return not self._listening and self._poll(0)

    def listen(self, channel: str) -> None:
        self._listening = True
        self.query(f"LISTEN {channel}".encode())

    def notices(self, timeout: float) -> list[str]:
        """Wait for notifications, and return their payloads."""
        if self._poll(timeout):
            self._pq.consume_input()
        return [notice.extra.decode() for notice in iter(self._pq.notifies, None)]

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is None:
            return
        if self._pid == os.getpid():
            connection.close()
        else:
            _inherited.append(connection)

    __del__ = close
