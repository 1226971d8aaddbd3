"""The files of flight records in the runtime folder: their names, and how long they stay."""

import os
import re
import time
from contextlib import suppress
from typing import NamedTuple

from glasspool.attach import sockets
from glasspool.observe.fleet import is_alive

MAX_ENDED = 50
EXPIRES = 7 * 86_400.0  # seconds after its process was last seen

_RECORD = re.compile(r"(\d{1,9})-([0-9a-f]+)-(\d{1,18})\.(record|ended)(\.new)?")


class RecordFile(NamedTuple):
    path: str
    pid: int
    instance: str
    pool_id: int
    closed: bool  # its pool ended and said so
    last_seen: float  # seconds since the epoch


def path_of(home: str, instance: str, pool_id: int, closed: bool = False) -> str:
    return f"{home}/{os.getpid()}-{instance}-{pool_id}.{'ended' if closed else 'record'}"


def is_listening(record: RecordFile) -> bool:
    """Whether the process that writes the record lives, even if it is frozen."""
    home = os.path.dirname(record.path)
    return not sockets.remove_if_dead(sockets.path_of(home, record.pid, record.instance))


def _is_live(record: RecordFile) -> bool:
    recent = record.last_seen > time.time() - 30  # A live process touches it every few seconds.
    return (recent and is_alive(record.pid)) or is_listening(record)


def sweep(home: str) -> list[RecordFile]:
    """Remove dead sockets and surplus records, and return the other records, newest first.

    A record of a killed process outlasts those of pools that ended, so that a server which
    recycles its workers does not push out its one crash.
    """
    sockets.find(home)
    found, doomed = [], []
    for name in os.listdir(home):
        if named := _RECORD.fullmatch(name):
            path = os.path.join(home, name)
            with suppress(FileNotFoundError):
                facts = int(named[1]), named[2], int(named[3]), named[4] == "ended"
                one = RecordFile(path, *facts, os.lstat(path).st_mtime)
                if not named[5]:
                    found.append(one)
                elif not _is_live(one):  # killed while it replaced its record
                    doomed.append(one)
    found.sort(key=lambda one: -one.last_seen)
    over = [one for one in found if one.closed or not _is_live(one)]
    doomed += [one for one in over if time.time() - one.last_seen > EXPIRES]
    killed = [one for one in over if not one.closed and one not in doomed]
    closed = [one for one in over if one.closed and one not in doomed]
    room = max(MAX_ENDED // 5, MAX_ENDED - len(killed))
    doomed += closed[room:] + killed[MAX_ENDED - len(closed[:room]) :]
    for one in doomed:
        with suppress(FileNotFoundError):
            os.unlink(one.path)
    return [one for one in found if one not in doomed]
