"""Finding this user's pools, and the ones that a target names."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from glasspool.attach import folder
from glasspool.attach.client import Process, RemotePool
from glasspool.attach.errors import ControlError, Gone, NotAnswering
from glasspool.attach.flight.shelf import Shelved
from glasspool.attach.reader import TIMEOUT
from glasspool.attach.wire import Snapshot, origin_of
from glasspool.model.text import clean

T = TypeVar("T")
P = TypeVar("P", Process, RemotePool)


class Listed(NamedTuple):
    pool: RemotePool
    snapshot: Snapshot  # without tasks


@dataclass(frozen=True, slots=True)
class Survey:
    pools: tuple[Listed, ...]
    silent: tuple[tuple[Process, ControlError], ...]  # could not be read, so may hold any pool


def processes() -> list[Process]:
    """Sockets left by killed processes are removed. Raises `UnsafeFolder`."""
    return [Process(*found) for found in _in_folder(folder.sockets)]


def records() -> list[Shelved]:
    """Newest first. Those that are too old or too many are removed. Raises `UnsafeFolder`."""
    return _in_folder(folder.sweep)


def _in_folder(find: Callable[[str], list[T]]) -> list[T]:
    home = folder.runtime_folder()
    try:
        return find(home)
    except FileNotFoundError:
        return []
    except OSError as error:
        raise ControlError(f"cannot read the runtime folder {home}: {error.strerror}") from None


def ask_each(
    among: Sequence[P], ask: Callable[[P], T], timeout: float
) -> dict[P, T | ControlError]:
    """Ask all at once, so frozen ones cost one timeout in all. Ended ones are left out."""
    answers: dict[P, T | ControlError] = {
        one: NotAnswering(f"process {one.pid} did not answer in {timeout:g} s") for one in among
    }

    def fetch(process: P) -> None:
        try:
            answers[process] = ask(process)
        except ControlError as error:
            answers[process] = error

    threads = [threading.Thread(target=fetch, args=[one], daemon=True) for one in among]
    deadline = time.monotonic() + timeout
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return {one: answers[one] for one in list(answers) if not isinstance(answers[one], Gone)}


def matches(target: str | None, name: str, pid: int, pool_id: int) -> bool:
    names = map(clean, (name, str(pid), f"{pid}/{name}", origin_of(pid, pool_id)))
    return target is None or not {clean(target), clean(target.strip())}.isdisjoint(names)


def survey(
    target: str | None = None, timeout: float = TIMEOUT, among: Sequence[Process] | None = None
) -> Survey:
    """The pools that `target` names: a name, a pid, `pid/name` or `pid/#id`. All for None."""
    among = processes() if among is None else among
    pid = (target or "").partition("/")[0]
    owners = [process for process in among if str(process.pid) == pid]
    if owners or (pid.isdecimal() and any(str(one.pid) == pid for one in records())):
        among = owners  # so that no other process can hold this up
    pools, silent = [], []
    for process, answer in ask_each(among, lambda one: one.pools(timeout), timeout).items():
        if isinstance(answer, ControlError):
            silent.append((process, answer))
            continue
        for snapshot in answer:
            pool = RemotePool(process, snapshot.id, snapshot.stats.name)
            if matches(target, pool.name, process.pid, pool.id):
                pools.append(Listed(pool, snapshot))
    pools.sort(key=lambda listed: (listed.pool.name, listed.pool.process.pid, listed.pool.id))
    return Survey(tuple(pools), tuple(silent))


def address(pool: RemotePool, among: Sequence[Listed]) -> str:
    """A target that names `pool` alone."""
    twins = sum(str(other.pool) == str(pool) for other in among) > 1
    return pool.origin if twins else str(pool)
