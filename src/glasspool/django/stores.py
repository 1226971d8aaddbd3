"""Chooses a backend's store: the one in its options, its database, or one for tests."""

import os
import re
import sys
import tempfile
from collections.abc import Mapping
from importlib.util import find_spec
from multiprocessing.util import get_temp_dir
from typing import Any
from urllib.parse import quote, urlencode

from django.conf import settings
from django.db import connections, transaction

from glasspool.threads.hooks import no_fork

#: By alias, each database's name from before any test runner has changed it.
_real_names: dict[str, str] = {}


def note_real_databases() -> None:
    _real_names.update({alias: connections.settings[alias]["NAME"] for alias in connections})


def under_test() -> bool:
    """Whether Django's `setup_test_environment` is in force, as every test runner makes it."""
    return hasattr(getattr(sys.modules.get("django.test.utils"), "_TestState", None), "saved_data")


def choose(params: Mapping[str, Any]) -> tuple[Any, str | None]:
    """Return a backend's store, and the alias of the database whose transactions it joins."""
    store, alias = params.get("OPTIONS", {}).get("store"), params.get("DATABASE")
    if alias is not None:
        _check_database(alias, store)
        if not under_test() or _is_for_tests(alias):
            return _url(connections[alias]), alias
    if (store or alias) and under_test():
        return os.path.join(tempfile.mkdtemp(dir=get_temp_dir()), "jobs.db"), None
    return store, None


def _check_database(alias: str, store: object) -> None:
    if store is not None:
        raise ValueError("give either DATABASE or a 'store' in OPTIONS, and not both")
    if not _real_names:
        raise ValueError("DATABASE needs 'glasspool.django' in INSTALLED_APPS")
    if alias not in list(connections):
        raise ValueError(f"DATABASE must be a key of DATABASES, such as 'default', not {alias!r}")
    if connections[alias].vendor != "postgresql":
        raise ValueError(
            f"DATABASE needs PostgreSQL, and {alias!r} is {connections[alias].display_name}. "
            "Leave it out, and give OPTIONS a 'store': the path of a file, or a Redis URL."
        )
    if find_spec("psycopg") is None:
        raise ValueError("DATABASE needs psycopg 3: install glasspool[postgres]")


def _is_for_tests(alias: str) -> bool:
    return under_test() and connections[alias].settings_dict["NAME"] != _real_names.get(alias)


def _url(connection: Any) -> str:
    """Build a store's URL from the settings of Django's connection that libpq understands."""
    given = connection.get_connection_params()
    given.pop("prepare_threshold", None)
    if role := connection.settings_dict["OPTIONS"].get("assume_role"):
        given["options"] = f"{given.get('options', '')} -c role={role}"
    plain = {name: v for name, v in given.items() if isinstance(v, str | int | os.PathLike)}
    return f"postgresql:///?{urlencode(plain, quote_via=quote)}"


def make_tables(*, using: str, **_: Any) -> None:
    """Make the store's tables after `migrate`. When a test flushes its database, empty them."""
    connection = connections[using]
    wanted = any(params.get("DATABASE") == using for params in settings.TASKS.values())
    if not wanted or connection.vendor != "postgresql":
        return
    with no_fork():
        from glasspool.durable.backends.postgres import SCHEMA

    with transaction.atomic(using), connection.cursor() as cursor:
        if "glasspool_format" not in connection.introspection.table_names():
            cursor.execute(SCHEMA)
        elif _is_for_tests(using):
            tables = re.findall(r"CREATE TABLE IF NOT EXISTS (\w+)", SCHEMA)
            for table in set(tables) - {"glasspool_format"}:
                cursor.execute(f"DELETE FROM {table}")
