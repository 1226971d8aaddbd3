"""Carrying out a pause, size or rate, and keeping it for the pools of a name that start later.

The orders for a name are lines in a file in the runtime folder. Every pool that obeys them holds
a shared lock on that file, which the kernel drops when its process dies. A file that nobody locks
is left from an earlier run, and whoever finds it removes it.
"""

import fcntl
import json
import os
import zlib
from contextlib import suppress
from io import FileIO

from glasspool.control.codec import plain, typed
from glasspool.control.wire import Order, Outcome
from glasspool.protocols import Watched
from glasspool.records.errors import PoolClosed
from glasspool.records.stats import LimitStats, Stats
from glasspool.wording import outcomes

SUFFIX = ".v1.orders"


def carry_out(pool: Watched, order: Order) -> Outcome:
    if order.verb == "pause":
        pool.pause()
        return Outcome("paused")
    if order.verb == "resume":
        if pool.state not in ("running", "paused"):
            raise PoolClosed
        pool.resume()
        return Outcome("resumed")
    task = {} if order.task is None else {"task": order.task}
    if order.verb == "resize":
        if order.max_workers is None:
            raise ValueError("a resize needs max_workers")
        pool.resize(order.max_workers, **task)
        return Outcome(outcomes.resized(order.max_workers, order.task))
    pool.set_rate_limit(order.rate_limit, **task)
    binding = _binding(pool.stats(), order)
    return Outcome(outcomes.rate_set(order.rate_limit, order.task, binding), not binding)


def _binding(now: Stats, order: Order) -> list[LimitStats]:
    """The rate limits that keep queued jobs below the rate that was just set."""
    rate = order.rate_limit.n / order.rate_limit.per if order.rate_limit else float("inf")
    held = {(hold.task, hold.key) for hold in now.holds if hold.reason == "rate_limit"}

    def binds(limit: LimitStats) -> bool:
        if order.task is not None and limit.task not in (None, order.task):
            return False
        if limit.key is not None:  # many keys together may reach the rate
            return (limit.task, limit.key) in held
        task = order.task or limit.task
        counts = now if task is None else now.tasks.get(task, now)
        return counts.queued > 0

    slower = (one for one in now.limits if one.rule == "rate_limit" and one.value < rate * 0.999)
    return list(filter(binds, slower))


def path_of(home: str, name: str) -> str:
    return f"{home}/{zlib.crc32(ascii(name).encode()):08x}{SUFFIX}"


def hold(path: str, create: bool = False) -> FileIO | None:
    """The file, locked until it is released. None if no live pool holds it, unless `create`."""
    flags = os.O_RDWR | os.O_APPEND | os.O_NOFOLLOW
    while True:
        try:
            file, fresh = FileIO(os.open(path, flags), "r+"), False
        except FileNotFoundError:
            if not create:
                return None
            file, fresh = FileIO(os.open(path, flags | os.O_CREAT, 0o600), "r+"), True
        if not fresh:
            _remove_if_unheld(file, path)
        fcntl.flock(file, fcntl.LOCK_SH)  # waits only while somebody is removing it
        if os.fstat(file.fileno()).st_nlink:
            return file
        file.close()


def release(file: FileIO, path: str) -> None:
    with file:
        _remove_if_unheld(file, path)
        fcntl.flock(file, fcntl.LOCK_UN)  # a child that a C library forked shares the lock


def sweep(home: str) -> None:
    """Remove the files whose pools were all killed."""
    for path in [f"{home}/{name}" for name in os.listdir(home) if name.endswith(SUFFIX)]:
        if file := hold(path):
            release(file, path)


def _remove_if_unheld(file: FileIO, path: str) -> None:
    with suppress(BlockingIOError, FileNotFoundError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.fstat(file.fileno()).st_nlink:  # otherwise `path` is a newer file by now
            os.unlink(path)


def add(file: FileIO, name: str, order: Order) -> None:
    file.write(json.dumps([name, plain(order)]).encode() + b"\n")


def standing(file: FileIO, name: str) -> list[Order]:
    """The last order about each setting."""
    latest: dict[tuple[str, str | None], Order] = {}
    for line in file.readall().splitlines():
        with suppress(TypeError, ValueError):  # half-written: its writer will also send it here
            whose, fields = json.loads(line)
            order = typed(Order, fields)
            if whose == name:  # two names may share a file
                latest["pause" if order.verb == "resume" else order.verb, order.task] = order
    return [order for order in latest.values() if order.verb != "resume"]
