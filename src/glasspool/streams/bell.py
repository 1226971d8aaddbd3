"""A thread that blocks on an empty stream, so that the pump never has to."""

import time
from collections.abc import Callable
from queue import SimpleQueue

from glasspool.streams.group import Group
from glasspool.threads.identity import PoolThread

_AFTER_ERROR = 0.5


class Bell:
    def __init__(self, group: Group, ring: Callable[[], object]) -> None:
        self._group = group
        self._ring = ring
        self._orders: SimpleQueue[bytes] = SimpleQueue()
        self._thread = PoolThread("glasspool-stream-bell", self._run)

    def start(self) -> None:
        self._thread.start()

    def watch(self, after: bytes) -> None:
        """Ring once, when the stream has an entry after this id or the connection fails."""
        self._orders.put(after)

    def close(self) -> None:
        """The thread ends within one blocking read."""
        self._orders.put(b"")

    def _run(self) -> None:
        orders = self._orders
        while after := orders.get():
            try:
                while orders.empty():
                    if self._group.wait_for_more(after):
                        self._ring()
                        break
            except Exception:  # the pump meets the same error, and reports it
                self._ring()
                time.sleep(_AFTER_ERROR)
        self._group.server.hang_up()
