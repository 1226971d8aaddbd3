"""The totals of this process's pools by name, those that have ended included.

A pool may be made, and may end, inside a finalizer or a signal handler that interrupted a reading,
so neither ever waits for the lock. An end only leaves its last figures in an inbox, which the next
reading adds up. That also keeps a short-lived pool cheap.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from glasspool.model.protocols import Watched
from glasspool.model.stats import Stats
from glasspool.observe.ledger import Account, Ledger, Total
from glasspool.threads.hooks import after_fork, no_fork

#: Once this many ended pools wait in `_inbox`, they go into the ledger even if nobody reads it.
MAX_UNSETTLED = 32


class EndedPool(NamedTuple):
    """A pool that has ended. While it exists it can still refuse jobs and be purged."""

    pool: "weakref.ref[Watched]"
    account: Account
    stats: Stats  # at its end


class Totals:
    """Adds up some pools by name. Every method is safe from any thread."""

    def __init__(self) -> None:
        self._reset()
        _everyone.add(self)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._busy = False  # This tells a re-entrant call that its own thread is mid-update.
        self._ledger = Ledger()
        self._live: dict[Watched, Account] = {}
        self._lingering: deque[Watched] = deque()  # stopped, with a thread or consumer left
        self._inbox: deque[EndedPool] = deque()  # not yet in the ledger
        self._ended: dict[str, EndedPool] = {}  # the last of each name

    def watch(self, pool: Watched) -> None:
        self._live.setdefault(pool, Account(pool.name))
        first = [self]
        if (followers := _followers.setdefault(pool, first)) is first:
            pool.on_end(partial(_on_end, pool))
        else:
            followers.append(self)

    def read(self) -> list[Total]:
        """Return a total for each pool name."""
        with self._lock:
            self._update(self._record_all)
            return self._ledger.totals()

    def ended(self, name: str) -> EndedPool | None:
        """Return the last pool of that name to end, as of the last reading."""
        return self._ended.get(name)

    def _update(self, step: Callable[[], None]) -> None:
        """Run `step`, unless this thread is already in one. The caller holds the lock."""
        if not self._busy:
            try:
                self._busy = True
                step()
            finally:
                self._busy = False

    def _record_all(self) -> None:
        with no_fork():  # Only a program that is read needs this module.
            from glasspool.observe.monitor import findings_of

        self._look_again(len(self._lingering))
        for pool, account in self._live.copy().items():
            kinds = [finding.kind for finding in findings_of(pool)]
            self._ledger.record(account, pool.stats(), kinds)
        self._settle()
        for name, ended in list(self._ended.items()):
            if (survivor := ended.pool()) is None:
                self._ledger.close(self._ended.pop(name).account)
            else:
                self._ledger.record(ended.account, survivor.stats())

    def _on_end(self, pool: Watched, stats: Stats) -> None:
        if self._lingering:
            # Each pool that ends adds at most one to `_lingering`, so checking two keeps it short.
            self._look_again(2)
        self._retire(pool, stats)
        if len(self._inbox) >= MAX_UNSETTLED and (lock := self._lock).acquire(blocking=False):
            try:
                self._update(self._settle)
            finally:
                lock.release()

    def _look_again(self, stragglers: int) -> None:
        for _ in range(min(stragglers, len(self._lingering))):
            try:
                pool = self._lingering.popleft()
            except IndexError:  # Another thread has taken the last one.
                return
            self._retire(pool, pool.stats())

    def _retire(self, pool: Watched, stats: Stats) -> None:
        """Let go of a stopped pool, unless its counts may still change. This needs no lock."""
        if stats.in_flight or stats.overdue or not all(each.closed for each in stats.streams):
            self._lingering.append(pool)
        elif account := self._live.pop(pool, None):
            self._inbox.append(EndedPool(weakref.ref(pool), account, stats))

    def _settle(self) -> None:
        ledger = self._ledger
        while self._inbox:
            _, account, stats = ended = self._inbox.popleft()
            ledger.record(account, stats)
            if not ledger.keep(account.name):
                ledger.close(account)
                continue
            if previous := self._ended.get(account.name):
                ledger.close(previous.account)
            self._ended[account.name] = ended


#: The totals that follow each live pool, which share one last reading of it.
_followers: dict[Watched, list[Totals]] = {}


def _on_end(pool: Watched) -> None:
    if followers := _followers.pop(pool, None):  # A forked child has none for its parent's pools.
        stats = pool.stats()
        for totals in followers:
            totals._on_end(pool, stats)


_everyone: "weakref.WeakSet[Totals]" = weakref.WeakSet()


@after_fork
def _forget_the_parent() -> None:
    _followers.clear()
    for totals in list(_everyone):
        totals._reset()


#: Every attached pool of this process, whichever registry it is in. The exporter reads these.
attached = Totals()
