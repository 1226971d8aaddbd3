"""Load rows into SQLite with a connection per worker, and re-run the failures the next day.

Run `python examples/nightly_load.py [ROWS]`. It works in a temporary folder.
"""

import sqlite3
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import closing
from datetime import date
from decimal import Decimal
from itertools import islice
from pathlib import Path

from glasspool import DeadLetterFile, Pool, Task

Order = tuple[int, int, Decimal, date]
SCHEMA = """
    pragma journal_mode = wal;
    create table customers (id integer primary key);
    create table orders (id integer primary key, customer references customers, cents, day);
    insert into customers values (1);
"""
worker = threading.local()


def connect(database: Path) -> None:
    worker.db = sqlite3.connect(database, timeout=30)
    worker.db.executescript("pragma foreign_keys = on; pragma synchronous = normal")


def disconnect() -> None:
    worker.db.close()


def load(orders: list[Order]) -> None:
    """One transaction. It is safe to repeat, as every job that is retried or replayed must be."""
    rows = [(id, who, int(price * 100), day.isoformat()) for id, who, price, day in orders]
    with worker.db:
        worker.db.executemany("insert or replace into orders values (?, ?, ?, ?)", rows)


def loader(folder: Path) -> Task[[list[Order]], None]:
    pool = Pool(
        4,
        name="nightly",
        max_queue=20,  # the reader waits for the workers, so memory stays flat
        initializer=connect,
        initargs=(folder / "shop.db",),
        finalizer=disconnect,
    )
    failed = DeadLetterFile(folder / "failed.jsonl")
    return pool.task(load, retries=3, retry_on="transient", on_dead_letter=failed)


def export(rows: int) -> Iterator[list[Order]]:
    """Tonight's orders, 500 at a time. A few come from customer 2, who is not known yet."""
    price, day = Decimal("19.90"), date(2026, 1, 31)
    orders = ((n, 2 if n % 400_000 == 7 else 1, price, day) for n in range(rows))
    while chunk := list(islice(orders, 500)):
        yield chunk


def main(rows: int = 2_000_000) -> None:
    with tempfile.TemporaryDirectory() as name, closing(sqlite3.connect(f"{name}/shop.db")) as db:
        db.executescript(SCHEMA)

        def count() -> int:
            return db.execute("select count(*) from orders").fetchone()[0]

        task = loader(Path(name))
        with task.pool:
            task.push_many(export(rows))
        print(f"night: {count():,} of {rows:,} rows loaded, {task.pool.stats().dead} jobs saved")

        db.executescript("insert into customers values (2)")

        task = loader(Path(name))  # as a new process would
        with task.pool:
            report = task.replay_file(Path(name, "failed.jsonl"))
        print(f"morning: {report.succeeded} jobs replayed, {count():,} of {rows:,} rows loaded")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
