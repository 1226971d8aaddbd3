"""Jobs whose processes keep dying. Any of them may be the poison that kills those processes.

A process runs one suspect at a time, among all its sources, since two would each be blamed for what
the other does. A suspect on its last chance also runs with no other job of its source.
"""

import os
from collections.abc import Mapping
from math import inf

from glasspool.model.sourcing import Collector, Delivery, Outcome
from glasspool.threads.clock import clock

#: A suspect waits this long at most to be alone, and is alone for this long at most. So a long job
#: that deploys have cut short stops the others only for a moment.
PROBATION = 2.0

#: A suspect that finds another in the process goes back to its source for this long.
_COME_BACK_AFTER = 0.5

#: The `Suspects` that has this process's suspect, by pid, so that a forked child starts with none.
_holders: dict[int, "Suspects"] = {}


class Suspects:
    """Admits one feeder's suspects, one at a time. Only that feeder's thread uses it."""

    def __init__(self, collector: Collector) -> None:
        self._collector = collector
        self.current: Delivery | None = None
        self._delivered = False
        #: When the present suspect's wait to be alone, or its time alone, runs out.
        self.due_at = inf

    @property
    def isolating(self) -> bool:
        """Whether a suspect runs alone or waits to, so that no other job may be taken."""
        return self.due_at < inf

    def clear_to_start(
        self, taken: list[Delivery], held: Mapping[str, Delivery], unsettled: bool
    ) -> list[Delivery]:
        """Return the jobs that may go to the pool now, of those taken and the waiting suspect."""
        cleared = self._review(held, unsettled)
        for delivery in taken:
            if not delivery.suspicion:
                cleared.append(delivery)
            elif self.current is None and _holders.setdefault(os.getpid(), self) is self:
                # The suspect starts a turn later, once the source has the other jobs back.
                self.current, self._delivered = delivery, False
                self.due_at = clock() + PROBATION if delivery.suspicion > 1 else inf
            else:
                delivery.outcome = Outcome("unrun", delay=_COME_BACK_AFTER)
                self._collector.collect(delivery)
        return cleared

    def _review(self, held: Mapping[str, Delivery], unsettled: bool) -> list[Delivery]:
        """Release a suspect that has ended, or return the waiting one if it may start now."""
        suspect, overdue = self.current, clock() >= self.due_at
        if suspect is None:
            return []
        if held.get(suspect.id) is not suspect:
            self.release()
        elif self._delivered:
            self.due_at = inf if overdue else self.due_at
        elif not unsettled and (not self.isolating or len(held) == 1 or overdue):
            self._delivered = True
            self.due_at = clock() + PROBATION if self.isolating else inf
            return [suspect]
        return []

    def release(self) -> None:
        self.current, self.due_at = None, inf
        if _holders.get(os.getpid()) is self:
            del _holders[os.getpid()]
