"""Asking many processes at once, so that a frozen one holds up nobody."""

import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from glasspool.attach.errors import ControlError, Gone

K = TypeVar("K")  # who is asked
T = TypeVar("T")  # the answer


@dataclass(slots=True)
class Peer(Generic[T]):
    """What one process last said, and how long it has been silent."""

    answer: T | None = None
    error: ControlError | None = None  # of the last request that has ended
    asked_at: float | None = None  # when the oldest request with no answer was made
    took: float = 0.0  # seconds for the last answer
    thread: threading.Thread | None = None

    @property
    def silent_for(self) -> float:
        since = self.asked_at
        return 0.0 if since is None else time.monotonic() - since


class Poller(Generic[K, T]):
    """Keeps each peer's last answer from one poll to the next. Any thread may poll."""

    def __init__(self) -> None:
        self._peers: dict[K, Peer[T]] = {}
        self._lock = threading.Lock()

    def poll(self, among: Iterable[K], ask: Callable[[K], T], timeout: float) -> dict[K, Peer[T]]:
        """Ask each on a thread of its own, and wait for them. Those that have ended are left out.

        A peer that was slower than `timeout` is not waited for, and is asked one thing at a time.
        Its answer counts in a later poll.
        """
        began, awaited = time.monotonic(), []
        with self._lock:
            peers = self._peers = {key: self._peers.get(key) or Peer() for key in among}
            for key, peer in peers.items():
                slow = max(peer.silent_for, peer.took) >= timeout
                if not (slow and peer.thread and peer.thread.is_alive()):
                    peer.asked_at = peer.asked_at or began
                    peer.thread = threading.Thread(
                        target=_fetch, args=[peer, ask, key], daemon=True
                    )
                    peer.thread.start()
                    awaited += [peer.thread] * (not slow)
        for thread in awaited:
            thread.join(max(0, began + timeout - time.monotonic()))
        return {key: peer for key, peer in peers.items() if not isinstance(peer.error, Gone)}


def _fetch(peer: Peer[T], ask: Callable[[K], T], key: K) -> None:
    began = time.monotonic()
    try:
        peer.answer = ask(key)
    except ControlError as error:
        peer.error = error
    else:
        peer.error, peer.asked_at, peer.took = None, None, time.monotonic() - began
