"""The sockets in the runtime folder: listening on one, finding them, and removing dead ones."""

import os
import re
import select
import socket
import stat
import time
import weakref
from contextlib import suppress

from glasspool.attach import folder
from glasspool.attach.errors import ControlError
from glasspool.observe.fleet import is_alive
from glasspool.threads.hooks import after_fork

_LONGEST_POLL = 86_400.0  # seconds; `poll` overflows at 25 days
_SOCKET = re.compile(r"(\d{1,9})-([0-9a-f]+)\.sock")

#: The listening sockets of this process, and the connections that they have accepted.
_serving: weakref.WeakSet[socket.socket] = weakref.WeakSet()


@after_fork
def _close_inherited() -> None:
    """Close a forked child's copies, which would make a dead parent seem to listen still."""
    for inherited in list(_serving):
        inherited.close()


class Listener:
    """Listens at a path in the runtime folder. Making one raises `UnsafeFolder` or `OSError`."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._socket = self._listen()

    def wait(self, timeout: float) -> bool:
        """Wait for a client, and return whether one has come."""
        return readable(self._socket, timeout)

    def accept(self) -> socket.socket | None:
        """Take a connection, if one is waiting."""
        try:
            connection, _ = self._socket.accept()
        except BlockingIOError:
            return None
        except OSError:
            time.sleep(0.05)  # The process is most likely out of descriptors: do not spin.
            return None
        _serving.add(connection)
        return connection

    def restore(self) -> None:
        """Listen again, if something that tidies temporary files has removed the socket."""
        if not os.path.exists(self._path):
            with suppress(OSError, ControlError):
                lost, self._socket = self._socket, self._listen()
                lost.close()

    def unlink(self) -> None:
        """Remove the socket's name, so that no more clients come."""
        with suppress(OSError):
            os.unlink(self._path)

    def close(self) -> None:
        self._socket.close()

    def _listen(self) -> socket.socket:
        folder.prepare(os.path.dirname(self._path))
        listener = socket.socket(socket.AF_UNIX)
        _serving.add(listener)
        # Under its real name it always listens, or a client would take it for a dead one.
        unborn = os.path.splitext(self._path)[0] + ".new"
        try:
            listener.bind(unborn)
            listener.listen(128)
            os.rename(unborn, self._path)
        except BaseException:
            listener.close()
            with suppress(OSError):
                os.unlink(unborn)
            raise
        listener.setblocking(False)
        return listener


def readable(connection: socket.socket, timeout: float) -> bool:
    """Wait for data or for a client, and return whether any has come."""
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(min(max(0, timeout), _LONGEST_POLL) * 1000))


def path_of(home: str, pid: int, instance: str) -> str:
    return os.path.join(home, f"{pid}-{instance}.sock")


def find(home: str) -> list[tuple[int, str, str]]:
    """The pid, instance and path of each socket, after removing those of killed processes."""
    folder.check(home)
    found = []
    for name in os.listdir(home):
        if named := _SOCKET.fullmatch(name):
            pid, path = int(named[1]), os.path.join(home, name)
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
