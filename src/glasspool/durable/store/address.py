"""`Store`: where a pool keeps its jobs, and how."""

import os
import re

from glasspool.durable.store.protocol import Backend
from glasspool.model import checks
from glasspool.model.text import redact

_REDIS = ("redis", "rediss", "unix")


class Store:
    """A path for SQLite, or a Redis URL. With `flush`, each push waits for the disk."""

    def __init__(self, address: str | os.PathLike[str], *, flush: bool = False) -> None:
        if not isinstance(address, str | os.PathLike):
            raise checks.refuse(TypeError, "store", "a path, a Redis URL or a Store", address)
        self._address = address = os.fspath(address)
        self._flush = checks.check_flag("flush", flush)
        url = re.match("([A-Za-z][A-Za-z0-9+.-]*)://", address)
        if address in ("", ":memory:") or (url and url[1] not in _REDIS):
            bound = "the path of a file, or a URL that starts with redis://, rediss:// or unix://"
            raise checks.refuse(ValueError, "store", bound, url[0] if url else address)
        if url and flush:
            raise ValueError("flush=True is for SQLite. Give Redis `appendfsync always` instead.")
        #: The file, fixed now so that a later change of folder does not move it. None for Redis.
        self.path = None if url else os.path.abspath(os.path.expanduser(address))

    def __repr__(self) -> str:
        return f"Store({redact(self._address)!r}, flush={self._flush})"

    def open(self, pool: str) -> Backend:
        """A backend for the jobs of this pool name. It connects when it is first used."""
        if self.path is None:
            from glasspool.durable.store.redis import RedisBackend

            return RedisBackend(self._address, pool)
        from glasspool.durable.store.sqlite import SqliteBackend

        return SqliteBackend(self.path, pool, self._flush)
