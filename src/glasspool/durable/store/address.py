"""`Store`: where a pool keeps its jobs, and how."""

import os
import re
from importlib import import_module
from typing import Any

from glasspool.durable.backends.protocol import Backend
from glasspool.model import checks
from glasspool.model.text import redact
from glasspool.threads.hooks import no_fork

#: By a URL's scheme, the module of its back end. A path has no scheme.
_MODULES = {
    "": "sqlite",
    **dict.fromkeys(["redis", "rediss", "unix"], "redis"),
    **dict.fromkeys(["postgresql", "postgres"], "postgres"),
}

#: The module of the one back end that takes each option, and what to do with the others.
_OPTIONS = {
    "flush": ("sqlite", "is for SQLite. A server flushes as its own settings say."),
    "allow_eviction": ("redis", "is for Redis. No other store evicts."),
}

#: These mistakes would otherwise make an SQLite file, where no other host would find the jobs.
_NOT_PATHS = {
    "has something in front of its URL": r"://",
    "has quotes or spaces around it": r"""^[\s'"\ufeff]|[\s'"]$""",
    "is a variable that was not filled in": r"^\$",
    "is a list of connection settings": r"(^|\s)(dbname|host|password)\s*=",
    "names a server but no scheme": r"^([^/]*:[^/]*@|[\w.-]+:\d+(/\w*)?$)",
}


class Store:
    """A path for SQLite, or the URL of Redis or PostgreSQL. docs/store.md has the options."""

    def __init__(
        self, address: str | os.PathLike[str], *, flush: bool = False, allow_eviction: bool = False
    ) -> None:
        if not isinstance(address, str | os.PathLike):
            raise checks.refuse(TypeError, "store", "a path, a URL or a Store", address)
        address = os.fspath(address)
        # A driver's name, as in SQLAlchemy's postgresql+psycopg://, is passed over.
        url = re.match(r"\s*([a-z][a-z0-9.-]*)(?:\+\w+)?://", address, re.IGNORECASE)
        scheme = url[1].lower() if url else ""
        if address.strip() in ("", ":memory:") or scheme not in _MODULES:
            bound = "the path of a file, or a URL that starts with postgresql:// or redis://"
            raise checks.refuse(ValueError, "store", bound, url[0] if url else address)
        for mistake, pattern in () if url else _NOT_PATHS.items():
            if re.search(pattern, address):  # The message leaves out what may hold a password.
                raise ValueError(
                    f"store {mistake}. Give a path such as ./jobs.db, or a URL such as "
                    "postgresql://USER@HOST/DATABASE or redis://HOST."
                )
        self._module = _MODULES[scheme]
        # A path is fixed now, so that a later change of folder does not move the store.
        self._address = (
            f"{scheme}://{address[url.end() :].strip()}"
            if url
            else os.path.abspath(os.path.expanduser(address))
        )
        given = {"flush": flush, "allow_eviction": allow_eviction}
        self._options = {name: True for name, on in given.items() if checks.check_flag(name, on)}
        for name in self._options:
            if _OPTIONS[name][0] != self._module:
                raise ValueError(f"{name}=True {_OPTIONS[name][1]}")

    def __repr__(self) -> str:
        return f"Store({redact(self._address)!r}{''.join(f', {n}=True' for n in self._options)})"

    def open(self, pool: str, *, create: bool = True) -> Backend:
        """Make a back end for the jobs of this pool name. It connects when it is first used."""
        with no_fork():
            module = import_module(f"glasspool.durable.backends.{self._module}")
        kind: Any = getattr(module, f"{self._module.title()}Backend")
        backend: Backend = kind(self._address, pool, create=create, **self._options)
        return backend
