"""The records in a runtime folder: their names, and how many stay for how long."""

import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

MAX_ENDED = 50
EXPIRES = 7 * 86_400.0  # seconds after its process was last seen

_NAME = re.compile(r"(\d{1,9})-([0-9a-f]+)-(\d{1,18})\.(record|ended)(\.new)?")


class RecordFile(NamedTuple):
    path: str
    pid: int
    instance: str
    pool_id: int
    closed: bool  # its pool ended and said so
    last_seen: float  # seconds since the epoch


def path_of(home: str, instance: str, pool_id: int, closed: bool = False) -> str:
    return f"{home}/{os.getpid()}-{instance}-{pool_id}.{'ended' if closed else 'record'}"


def sweep(home: str, is_live: Callable[[RecordFile], bool]) -> list[RecordFile]:
    """Remove the records that are too old or too many, and return the rest, newest first.

    A record of a killed process outlasts those of pools that ended, so that a server which
    recycles its workers does not push out its one crash.
    """
    found, doomed = [], []
    for name in os.listdir(home):
        if named := _NAME.fullmatch(name):
            path = os.path.join(home, name)
            with suppress(FileNotFoundError):
                facts = int(named[1]), named[2], int(named[3]), named[4] == "ended"
                one = RecordFile(path, *facts, os.lstat(path).st_mtime)
                if not named[5]:
                    found.append(one)
                elif not is_live(one):  # killed while it replaced its record
                    doomed.append(one)
    found.sort(key=lambda one: -one.last_seen)
    over = [one for one in found if one.closed or not is_live(one)]
    doomed += [one for one in over if time.time() - one.last_seen > EXPIRES]
    killed = [one for one in over if not one.closed and one not in doomed]
    closed = [one for one in over if one.closed and one not in doomed]
    room = max(MAX_ENDED // 5, MAX_ENDED - len(killed))
    doomed += closed[room:] + killed[MAX_ENDED - len(closed[:room]) :]
    for one in doomed:
        with suppress(FileNotFoundError):
            os.unlink(one.path)
    return [one for one in found if one not in doomed]
