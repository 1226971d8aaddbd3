"""The totals of many processes by pool name, for the exporter. Nothing here is thread-safe."""

import os
from dataclasses import dataclass, field
from typing import Any, Self

from glasspool.model.naming import OTHER
from glasspool.observe.ledger import Account, Ledger, Total

#: A process with no pool left may make another, and then reports its old counts again. So its last
#: counts are kept while it lives, and in any case for this many of the latest absent processes.
REMEMBERED = 200


@dataclass
class _ProcessAccounts:
    pid: int
    accounts: dict[str, Account] = field(default_factory=dict)


class Fleet:
    def __init__(self) -> None:
        self._ledger = Ledger()
        #: By instance id, the longest unheard first.
        self._processes: dict[str, _ProcessAccounts] = {}
        self.present: set[str] = set()

    def record(self, instance: str, pid: int, totals: list[Total]) -> None:
        """Take in a process's totals, one for each pool name."""
        process = self._processes.pop(instance, None) or _ProcessAccounts(pid)
        self._processes[instance] = process
        self.present.add(instance)
        accounts = process.accounts
        for name in accounts.keys() - {OTHER, *(stats.name for stats in totals)}:
            moved = accounts.pop(name)  # The process now reports this name under `other`.
            self._ledger.close(moved)
            accounts.setdefault(OTHER, Account(OTHER)).absorb(moved)
        for stats in totals:
            account = accounts.setdefault(stats.name, Account(stats.name))
            self._ledger.record(account, stats, stats.findings)

    def release(self, instance: str) -> None:
        """Drop the gauges of a process that has ended or has no pool left. Its counts stay."""
        if instance in self.present:
            self.present.remove(instance)
            for account in self._processes[instance].accounts.values():
                self._ledger.close(account)

    def prune(self) -> None:
        absent = [instance for instance in self._processes if instance not in self.present]
        for instance in absent[:-REMEMBERED]:
            if not is_alive(self._processes[instance].pid):
                del self._processes[instance]

    def totals(self) -> list[Total]:
        return self._ledger.totals()

    def dump(self) -> dict[str, Any]:
        """Return the counters and marks, ready for JSON."""
        processes = {
            instance: [process.pid, [account.dump() for account in process.accounts.values()]]
            for instance, process in self._processes.items()
        }
        return {"totals": self._ledger.dump(), "processes": processes}

    @classmethod
    def load(cls, saved: dict[str, Any]) -> Self:
        fleet = cls()
        fleet._ledger = Ledger.load(saved["totals"])
        for instance, (pid, dumps) in saved["processes"].items():
            accounts = {account.name: account for account in map(Account.load, dumps)}
            fleet._processes[instance] = _ProcessAccounts(pid, accounts)
        return fleet


def is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:  # A process whose pid is now another user's is gone too.
        return False
    return True
