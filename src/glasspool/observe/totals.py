"""The totals of this process's pools by name, those that have ended included.

A pool may be made, and may end, inside a finalizer or a signal handler that interrupted a reading,
so neither ever waits for the lock: an end that finds it taken is left for its holder.
"""

import threading
import weakref
from collections import deque
from functools import partial
from typing import NamedTuple

from glasspool.observe.ledger import Account, Ledger, Total
from glasspool.protocols import Watched
from glasspool.threads.hooks import after_fork


class Ended(NamedTuple):
    """The last pool of a name to end. While it exists it can still refuse jobs and be purged."""

    pool: "weakref.ref[Watched]"
    account: Account
    rejected: int  # at its end


class Totals:
    """Follows some pools. Every method is safe from any thread."""

    def __init__(self) -> None:
        self._reset()
        _everyone.add(self)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._busy = False  # tells a re-entrant call that its own thread is mid-update
        self._ledger = Ledger()
        self._live: dict[Watched, Account] = {}
        self._inbox: deque[Watched] = deque()  # stopped, and not yet settled
        self._lingering: deque[Watched] = deque()  # stopped, with a thread or consumer left
        self._ended: dict[str, Ended] = {}

    def watch(self, pool: Watched) -> None:
        account = Account(pool.name)
        if self._live.setdefault(pool, account) is account:
            pool.on_end(partial(self._on_end, pool))

    def read(self) -> list[Total]:
        """One for each name."""
        with self._lock:
            if not self._busy:
                try:
                    self._busy = True
                    self._record_all()
                    self._settle(len(self._lingering))
                finally:
                    self._busy = False
            return self._ledger.totals()

    def ended(self, name: str) -> Ended | None:
        return self._ended.get(name)

    def _record_all(self) -> None:
        from glasspool.observe.monitor import findings_of  # Only a program that is read needs it.

        for pool in list(self._live):
            kinds = [finding.kind for finding in findings_of(pool)]
            self._ledger.record(self._live[pool], pool.stats(), kinds)
        for name in list(self._ended):
            ended = self._ended[name]
            if (survivor := ended.pool()) is None:
                self._ledger.close(self._ended.pop(name).account)
            else:
                self._ledger.record(ended.account, survivor.stats())

    def _on_end(self, pool: Watched) -> None:
        self._inbox.append(pool)
        lock = self._lock
        if not lock.acquire(blocking=False):
            return
        try:
            if not self._busy:
                try:
                    self._busy = True
                    self._settle(2)  # more than an end can add, so stragglers cannot pile up
                finally:
                    self._busy = False
        finally:
            lock.release()

    def _settle(self, stragglers: int) -> None:
        """Let go of the pools that have just stopped, and look again at some earlier ones."""
        for _ in range(min(stragglers, len(self._lingering))):
            self._retire(self._lingering.popleft())
        while self._inbox:
            self._retire(self._inbox.popleft())

    def _retire(self, pool: Watched) -> None:
        account = self._live.get(pool)
        if account is None:  # a parent's pool, seen from its forked child
            return
        ledger, stats = self._ledger, pool.stats()
        ledger.record(account, stats)
        if stats.in_flight or stats.overdue or not all(each.closed for each in stats.streams):
            self._lingering.append(pool)
            return
        del self._live[pool]
        if not ledger.keep(account.name):
            ledger.close(account)
            return
        if previous := self._ended.get(account.name):
            ledger.close(previous.account)
        self._ended[account.name] = Ended(weakref.ref(pool), account, stats.rejected)


_everyone: "weakref.WeakSet[Totals]" = weakref.WeakSet()


@after_fork
def _forget_the_parent() -> None:
    for totals in list(_everyone):
        totals._reset()


_process = Totals()


def watch(pool: Watched) -> None:
    """Count `pool` in `process_totals()`."""
    _process.watch(pool)


def process_totals() -> list[Total]:
    """One for each pool name in this process, ended pools included."""
    return _process.read()
