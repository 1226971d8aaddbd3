"""Where sockets live, and the checks that both ends make before they trust that place."""

import os
import re
import socket
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from glasspool.attach.errors import ControlError, UnsafeFolder
from glasspool.attach.flight import retention
from glasspool.observe.fleet import is_alive

T = TypeVar("T")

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


def record_files() -> list[retention.RecordFile]:
    """List the flight records, newest first, after removing the surplus ones."""
    return search(sweep)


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


def sweep(folder: str) -> list[retention.RecordFile]:
    """Remove the sockets of killed processes and the surplus records. Returns the other records."""
    sockets(folder)
    recently = time.time() - 30  # a live process touches its records every few seconds
    return retention.sweep(
        folder, lambda one: (one.last_seen > recently and is_alive(one.pid)) or is_listening(one)
    )


def is_listening(record: retention.RecordFile) -> bool:
    """Whether the process that writes the record lives, even if it is frozen."""
    home = os.path.dirname(record.path)
    return not remove_if_dead(os.path.join(home, f"{record.pid}-{record.instance}.sock"))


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
