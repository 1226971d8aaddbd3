"""The runtime folder, and the checks that make it safe."""

import os
import stat
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from glasspool.attach.errors import ControlError, UnsafeFolder

T = TypeVar("T")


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
