"""Lending connections to a server among threads, in a way that survives a fork and a Ctrl-C."""

import os
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from glasspool.threads.clock import clock
from glasspool.threads.waker import Waker

#: A thread that waits for a place looks this often, in case a Ctrl-C broke off the call to wake it.
_LOOK_AGAIN = 0.1


class Connection(Protocol):
    def has_ended(self) -> bool:
        """Whether the server has ended this idle connection, as in a restart."""

    def close(self) -> None:
        """Close the connection, or in a forked child leave it to the parent."""


C = TypeVar("C", bound=Connection)
T = TypeVar("T")


class NoPlace(Exception):
    """As many connections as are allowed stayed in use for the whole wait."""


class Connections(Generic[C]):
    """One process's connections to a server.

    The methods take the work as a function. With a context manager or a semaphore, a Ctrl-C could
    land after something was taken and before the `try` that gives it back.
    """

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._idle: list[C] = []
        #: The callers of `lend_in_turn`, in order. The first few have a place, and the rest wait.
        self._line: dict[Waker, None] = {}

    def lend(self, connect: Callable[[], C], work: Callable[[C], T]) -> T:
        """Call `work` with an idle or a new connection, which is kept unless `work` raises."""
        self._forget_inherited()
        idle = self._idle
        while (connection := _pop(idle)) and connection.has_ended():
            connection.close()
        connection = connection or connect()
        try:
            result = work(connection)
        except BaseException:  # A reply may be unread, or a transaction open.
            connection.close()
            raise
        if idle is self._idle:  # Otherwise `close` was called meanwhile.
            idle.append(connection)
        else:
            connection.close()
        return result

    def lend_in_turn(
        self, connect: Callable[[], C], work: Callable[[C], T], places: int, timeout: float
    ) -> T:
        """Do as `lend`, for at most `places` callers at once. Raises `NoPlace` at the timeout."""
        self._forget_inherited()
        line, me, end = self._line, Waker(), clock() + timeout
        try:
            line[me] = None
            while me not in list(line)[:places]:
                if clock() >= end:
                    raise NoPlace
                me.get(_LOOK_AGAIN)
            return self.lend(connect, work)
        finally:
            line.pop(me, None)
            for caller in list(line)[:places]:
                caller.put()

    def close(self) -> None:
        """Close each connection as soon as it is idle. A later call opens a new one."""
        idle, self._idle = self._idle, []
        while connection := _pop(idle):
            connection.close()

    def _forget_inherited(self) -> None:
        if self._pid != os.getpid():
            self._idle, self._line, self._pid = [], {}, os.getpid()


def _pop(idle: list[C]) -> C | None:
    try:
        return idle.pop()
    except IndexError:
        return None
