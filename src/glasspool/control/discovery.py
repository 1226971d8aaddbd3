"""Finding this user's pools, and the ones that a target names."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from glasspool.control import folder
from glasspool.control.client import TIMEOUT, Process, RemotePool
from glasspool.control.errors import ControlError, Gone, NotAnswering
from glasspool.control.wire import Snapshot
from glasspool.records.text import clean

T = TypeVar("T")


class Listed(NamedTuple):
    pool: RemotePool
    snapshot: Snapshot  # without tasks


@dataclass(frozen=True, slots=True)
class Survey:
    pools: tuple[Listed, ...]
    silent: tuple[tuple[Process, ControlError], ...]  # could not be read, so may hold any pool


def processes() -> list[Process]:
    """Sockets left by killed processes are removed. Raises `UnsafeFolder`."""
    home = folder.runtime_folder()
    try:
        return [Process(*found) for found in folder.sockets(home)]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise ControlError(f"cannot read the runtime folder {home}: {error.strerror}") from None


def ask_each(
    among: Sequence[Process], ask: Callable[[Process], T], timeout: float
) -> dict[Process, T | ControlError]:
    """Ask all at once, so frozen ones cost one timeout in all. Ended ones are left out."""
    answers: dict[Process, T | ControlError] = {
        one: NotAnswering(f"process {one.pid} did not answer in {timeout:g} s") for one in among
    }

    def fetch(process: Process) -> None:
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


def survey(target: str | None = None, timeout: float = TIMEOUT) -> Survey:
    """The pools that `target` names: a name, a pid, `pid/name` or `pid/#id`. All for None."""
    among = processes()
    pid = (target or "").partition("/")[0]
    if owners := [process for process in among if str(process.pid) == pid]:
        among = owners  # so that no other process can hold this up
    pools, silent = [], []
    for process, answer in ask_each(among, lambda one: one.pools(timeout), timeout).items():
        if isinstance(answer, ControlError):
            silent.append((process, answer))
            continue
        for snapshot in answer:
            pool = RemotePool(process, snapshot.id, snapshot.stats.name)
            names = (pool.name, str(process.pid), str(pool), f"{process.pid}/#{pool.id}")
            if target is None or {clean(target), clean(target.strip())} & set(map(clean, names)):
                pools.append(Listed(pool, snapshot))
    pools.sort(key=lambda listed: (listed.pool.name, listed.pool.process.pid, listed.pool.id))
    return Survey(tuple(pools), tuple(silent))


def address(pool: RemotePool, among: Sequence[Listed]) -> str:
    """A target that names `pool` alone."""
    twins = sum(str(other.pool) == str(pool) for other in among) > 1
    return f"{pool.process.pid}/#{pool.id}" if twins else str(pool)
