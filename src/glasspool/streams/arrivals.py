"""A thread that blocks on an empty stream, so that the consumer's loop never has to."""

import time
from collections.abc import Callable
from queue import SimpleQueue

from glasspool.streams.group import ConsumerGroup
from glasspool.threads.identity import PoolThread

_AFTER_ERROR = 0.5


class Arrivals:
    def __init__(self, group: ConsumerGroup, on_arrival: Callable[[], object]) -> None:
        self._group = group
        self._on_arrival = on_arrival
        self._requests: SimpleQueue[bytes] = SimpleQueue()
        self._thread = PoolThread("glasspool-stream-arrivals", self._run)

    def start(self) -> None:
        self._thread.start()

    def watch(self, after: bytes) -> None:
        """Call `on_arrival` once, when the stream has an entry after this id or Redis fails."""
        self._requests.put(after)

    def close(self) -> None:
        """The thread ends within one blocking read."""
        self._requests.put(b"")

    def _run(self) -> None:
        requests = self._requests
        while after := requests.get():
            try:
                while requests.empty():
                    if self._group.wait_for_more(after):
                        self._on_arrival()
                        break
            except Exception:  # The loop meets the same error, and reports it.
                self._on_arrival()
                time.sleep(_AFTER_ERROR)
        self._group.connection.disconnect()
