"""The runtime folder: the checks that make it safe, its sockets, and how long records stay."""

import os
import re
import socket
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, TypeVar

from glasspool.attach.errors import ControlError, UnsafeFolder
from glasspool.observe.fleet import is_alive

T = TypeVar("T")

MAX_ENDED = 50
EXPIRES = 7 * 86_400.0  # seconds after its process was last seen

_RECORD = re.compile(r"(\d{1,9})-([0-9a-f]+)-(\d{1,18})\.(record|ended)(\.new)?")
_SOCKET = re.compile(r"(\d{1,9})-([0-9a-f]+)\.sock")


def runtime_folder() -> str:
    """Choose the folder for this user's sockets and records.

    The default depends on no variable, so a service and a login shell agree on it. `/dev/shm` is
    shared with a service that has a private `/tmp`, and is writable in a read-only container.
    """
    if chosen := os.environ.get("GLASSPOOL_RUNTIME_DIR"):
        return os.path.abspath(os.path.expanduser(chosen))
    parent = "/dev/shm" if os.access("/dev/shm", os.W_OK) else "/tmp"
    return f"{parent}/glasspool-{os.geteuid()}"


def check(folder: str) -> None:
    """Raise `UnsafeFolder` unless the folder is this user's alone. May raise `OSError`."""
    found = os.lstat(folder)
    if stat.S_ISLNK(found.st_mode):
        fault = "it is a symbolic link"
    elif not stat.S_ISDIR(found.st_mode):
        fault = "it is not a folder"
    elif found.st_uid != os.geteuid():
        fault = f"it belongs to user {found.st_uid}, and you are user {os.geteuid()}"
    elif (mode := found.st_mode & 0o777) != 0o700:
        fault = f"its mode is {mode:04o}, not 0700"
    else:
        return
    raise UnsafeFolder(
        f"the runtime folder {folder} is unsafe: {fault}. "
        "Fix that, or set GLASSPOOL_RUNTIME_DIR to a private folder"
    )


def prepare(folder: str) -> None:
    """Make the folder unless it is there, and check it."""
    with suppress(FileExistsError):
        os.makedirs(folder, 0o700)
    check(folder)


def search(find: Callable[[str], list[T]]) -> list[T]:
    """Run `find` on the runtime folder for a client, which finds nothing if there is none."""
    home = runtime_folder()
    try:
        return find(home)
    except FileNotFoundError:
        return []
    except OSError as error:
        raise ControlError(f"cannot read the runtime folder {home}: {error.strerror}") from None


def socket_path(folder: str, instance: str) -> str:
    return os.path.join(folder, f"{os.getpid()}-{instance}.sock")


def sockets(folder: str) -> list[tuple[int, str, str]]:
    """The pid, instance and path of each socket, after removing those of killed processes."""
    check(folder)
    found = []
    for name in os.listdir(folder):
        if named := _SOCKET.fullmatch(name):
            pid, path = int(named[1]), os.path.join(folder, name)
            if is_alive(pid) or not remove_if_dead(path):
                found.append((pid, named[2], path))
    return sorted(found)


def remove_if_dead(path: str) -> bool:
    """Remove a socket that refuses connections. Its pid proves nothing, as pids are reused."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(path)
        except (ConnectionRefusedError, FileNotFoundError):
            with suppress(OSError):
                if stat.S_ISSOCK(os.lstat(path).st_mode):
                    os.unlink(path)
            return True
        except OSError:
            pass
    return False


class RecordFile(NamedTuple):
    path: str
    pid: int
    instance: str
    pool_id: int
    closed: bool  # its pool ended and said so
    last_seen: float  # seconds since the epoch


def record_path(home: str, instance: str, pool_id: int, closed: bool = False) -> str:
    return f"{home}/{os.getpid()}-{instance}-{pool_id}.{'ended' if closed else 'record'}"


def is_listening(record: RecordFile) -> bool:
    """Whether the process that writes the record lives, even if it is frozen."""
    home = os.path.dirname(record.path)
    return not remove_if_dead(os.path.join(home, f"{record.pid}-{record.instance}.sock"))


def _is_live(record: RecordFile) -> bool:
    recent = record.last_seen > time.time() - 30  # A live process touches it every few seconds.
    return (recent and is_alive(record.pid)) or is_listening(record)


def sweep(home: str) -> list[RecordFile]:
    """Remove dead sockets and surplus records, and return the other records, newest first.

    A record of a killed process outlasts those of pools that ended, so that a server which
    recycles its workers does not push out its one crash.
    """
    sockets(home)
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
