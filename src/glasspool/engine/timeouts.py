"""What time does to jobs: delays, backoff and both timeouts. Used only under the lock."""

import math
from itertools import takewhile
from typing import TYPE_CHECKING

from glasspool.engine.agenda import Agenda
from glasspool.engine.work import Work
from glasspool.records.errors import JobTimeout
from glasspool.records.failure import Failure

if TYPE_CHECKING:
    from glasspool.engine.scheduler import Scheduler
    from glasspool.engine.worker import Worker

#: How long an attempt that has timed out gets to end, so that it can be retried.
GRACE = 1.0


def attempt_timed_out(work: Work) -> JobTimeout:
    limit = work.route.policy.attempt_timeout
    return JobTimeout(f"attempt {work.failed + 1} ran past attempt_timeout={limit}")


def _total_timed_out(work: Work) -> JobTimeout:
    return JobTimeout(f"no result within total_timeout={work.route.policy.total_timeout}")


def _failure(error: JobTimeout, earlier: Failure | None) -> Failure:
    summary = f"JobTimeout: {error}"
    if earlier is None:
        return Failure(error, summary, summary + "\n")
    error.__cause__ = earlier.error
    return Failure(error, summary, f"{earlier.traceback}\nAfter that attempt:\n\n{summary}\n")


class Timeouts:
    def __init__(self, scheduler: "Scheduler") -> None:
        self._scheduler = scheduler
        self.scheduled = 0
        self.due: Agenda[Work] = Agenda(
            lambda work, when: work.extras().due == when, scheduler.ticker.alarm
        )
        # Jobs with the same `total_timeout` fall due in the order they came, so one entry in the
        # agenda serves them all, and a job leaves at the cost of one `del`.
        self._deadlines: dict[float, dict[Work, None]] = {}
        self._looks: Agenda[tuple[float, dict[Work, None]]] = Agenda(
            lambda look, _: bool(look[1]), scheduler.ticker.alarm
        )
        # No attempt expires before this. Looking at the workers only then costs a job one
        # comparison, where an agenda entry would cost it a heap operation.
        self._watch_at = math.inf

    def enter(self, work: Work) -> None:
        """Queue or schedule a newly accepted job that has options."""
        policy = work.route.policy
        if policy.total_timeout:
            if (peers := self._deadlines.get(policy.total_timeout)) is None:
                peers = self._deadlines[policy.total_timeout] = {}
                self._looks.add(work.extras().deadline, (policy.total_timeout, peers))
            peers[work] = None
        if policy.delay:
            assert work.since is not None
            self.schedule(work, work.since + policy.delay)
        else:
            self._scheduler.backlog.put(work)

    def drop_deadline(self, work: Work) -> None:
        limit = work.route.policy.total_timeout or 0
        peers = self._deadlines[limit]
        del peers[work]
        if not peers:
            del self._deadlines[limit]

    def schedule(self, work: Work, due: float) -> None:
        work.extras().due = due
        work.route.tally.scheduled += 1
        self.scheduled += 1
        self.due.add(due, work)

    def unschedule(self, work: Work) -> None:
        work.extras().due = None
        work.route.tally.scheduled -= 1
        self.scheduled -= 1

    def watch(self, expires: float) -> None:
        if expires < self._watch_at:
            self._watch_at = expires
            self._scheduler.ticker.alarm(expires)

    def tick(self, now: float) -> None:
        scheduler = self._scheduler
        for limit, peers in list(self._looks.pop_due(now)):
            for work in list(takewhile(lambda work: work.extras().deadline <= now, peers)):
                if work.since is not None:
                    self.expire_waiting(work, now)
                else:
                    self._watch_at = now
            if later := next((work for work in peers if work.extras().deadline > now), None):
                self._looks.add(later.extras().deadline, (limit, peers))
        for work in self.due.pop_due(now):
            self.unschedule(work)
            work.since = now
            scheduler.backlog.put(work)
        if self._watch_at <= now:
            self._watch_at = math.inf
            for worker in scheduler.crew.workers:
                self._check_attempt(worker, now)
        scheduler.ticker.alarm(self._watch_at)

    def expire_waiting(self, work: Work, now: float) -> None:
        settler = self._scheduler.settler
        if settler.take_out(work, now):
            work.route.tally.timeouts += 1
            failure = _failure(_total_timed_out(work), work.extras().failure)
            settler.later(settler.bury(work, failure, work.failed))

    def _check_attempt(self, worker: "Worker", now: float) -> None:
        work, settler = worker.work, self._scheduler.settler
        if work is None or (extra := work.extra) is None or extra.ended:
            return
        if min(extra.deadline, extra.expires) > now:
            self.watch(extra.expires)
            return
        first = not extra.timed_out
        extra.timed_out = True
        work.route.tally.timeouts += first
        may_retry = extra.asked is None and extra.failed < work.route.policy.retries
        if first and may_retry and extra.deadline > now:
            extra.expires = now + GRACE
            self.watch(extra.expires)
        else:
            error = _total_timed_out(work) if extra.deadline <= now else attempt_timed_out(work)
            extra.expires, worker.overdue_since = math.inf, now
            failure = _failure(error, extra.failure)
            settler.later(settler.bury(work, failure, work.failed + 1, running=True))
        settler.interrupt(worker, "timeout")
