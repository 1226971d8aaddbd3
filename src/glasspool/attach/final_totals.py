"""A process's last totals, sent to each running exporter, which could not ask for them in time."""

import json
import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from glasspool.attach import folder, sockets
from glasspool.attach.codec import plain, typed
from glasspool.attach.errors import ControlError
from glasspool.attach.wire import VERSION
from glasspool.observe import totals
from glasspool.observe.ledger import Total
from glasspool.threads.clock import clock

_SUFFIX = f".v{VERSION}.exporter"
_TIMEOUT = 0.5  # the longest that a frozen peer holds up the other end
_PAUSE = 0.1
_tried = ("", 0.0)  # The last attempt was for this instance, at this time.


@dataclass(frozen=True, slots=True)
class FinalTotals:
    pid: int
    instance: str
    totals: list[Total]


def hand_over(home: str, instance: str, *, last: bool = True) -> None:
    """Send the totals of a process that has no pool left. Never raises, and awaits no answer.

    A call that is not the `last` is skipped if it closely follows another, so that a program of
    many short-lived pools does not pay for each.
    """
    global _tried
    now = clock()
    if not last and _tried[0] == instance and now - _tried[1] < _PAUSE:
        return
    _tried = instance, now
    with suppress(OSError, ControlError):
        for name in os.listdir(home):
            if name.endswith(_SUFFIX):
                folder.check(home)
                final = FinalTotals(os.getpid(), instance, totals.attached.read())
                _send(os.path.join(home, name), final)


def _send(path: str, final: FinalTotals) -> None:
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_TIMEOUT)
        try:
            connection.connect(path)
        except ConnectionRefusedError:
            sockets.remove_if_dead(path)
        else:
            connection.sendall(json.dumps(plain(final)).encode())
            connection.shutdown(socket.SHUT_WR)  # a fork meanwhile would keep it open


class TotalsListener:
    """Receives final totals for the exporter. Raises `UnsafeFolder` or `OSError`."""

    def __init__(self, home: str, deliver: Callable[[FinalTotals], object]) -> None:
        self._listener = sockets.Listener(os.path.join(home, f"{os.urandom(6).hex()}{_SUFFIX}"))
        self._deliver = deliver
        self._lock = threading.Lock()

    def wait(self, timeout: float) -> None:
        """Deliver what arrives within `timeout`. For one thread only."""
        with self._lock:
            self._listener.restore()
        deadline = clock() + timeout
        while (left := deadline - clock()) > 0:
            if self._listener.wait(left):
                self.empty()

    def empty(self) -> None:
        """Deliver everything that has been sent so far."""
        with self._lock:
            while connection := self._listener.accept():
                connection.settimeout(_TIMEOUT)
                with connection, connection.makefile("rb") as stream:
                    try:
                        final = typed(FinalTotals, json.load(stream))
                    except (OSError, TypeError, ValueError):
                        continue  # its sender was killed halfway
                self._deliver(final)

    def close(self) -> None:
        self._listener.unlink()
        self.empty()
        self._listener.close()
