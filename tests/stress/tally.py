"""What became of each job, from what the job and its caller saw, never from the pool's counts."""

import asyncio
import time
from collections import Counter

from glasspool import JobCancelled, PoolClosed, RetryAfter, current_job

ENDS = ("succeeded", "dead", "cancelled", "discarded")


class Planned(Exception):
    """A failure that a ticket asked for."""


class Ticket:
    """A job's argument: its plan, and a record of all that happened to it."""

    __slots__ = (
        *("abandoned", "accepted", "answers", "attempts", "awaits", "child", "failures", "future"),
        *("idempotent", "key", "letters", "nap", "odd", "running", "successes", "withdrawn"),
    )

    def __init__(self, rng, calm=False):
        dice = 0.5 if calm else rng.random()
        self.failures = int(dice * 100) % 3 + 1 if dice < 0.12 else 0
        self.odd = SystemExit if dice < 0.005 else RetryAfter if dice < 0.02 else None
        self.nap = rng.random() * 0.003 if dice > 0.995 else 0
        self.key = int(dice * 1000) % 3
        self.awaits = rng.random() < 0.5  # it is a coroutine, in a round that has them
        self.idempotent = False  # its attempts may overlap, and a late value may go unused
        self.child = None  # a call that the job makes into its own pool
        self.accepted = None  # stays None when the producer could not tell
        self.future = None
        self.withdrawn = False  # `cancel` returned True, or `pop` gave it
        self.abandoned = False  # its `imap` was left early
        self.attempts, self.running, self.successes = [], [], []
        self.letters, self.answers = [], []

    def __repr__(self):
        return f"Ticket({', '.join(f'{name}={getattr(self, name)!r}' for name in self.__slots__)})"

    def run(self):
        job = current_job()
        self.running.append(job.attempt)
        self.attempts.append(
            job.attempt if len(self.running) == 1 or self.idempotent else "overlapped"
        )
        try:
            if self.nap:
                (job.sleep if self.key else time.sleep)(self.nap)
            if self.child is not None:
                self.child()
            return self._conclude(job)
        finally:
            self.running.pop()

    def run_on_the_loop(self):
        """The attempt is noted here, since a coroutine may be cancelled before its first step."""
        self.attempts.append(current_job().attempt)
        return self._coroutine()

    async def _coroutine(self):
        job = current_job()
        if self.running and not self.idempotent:
            self.attempts.append("overlapped")
        self.running.append(job.attempt)
        try:
            await asyncio.sleep(self.nap)
            if self.child is not None:
                self.child(on_the_loop=True)
            return self._conclude(job)
        finally:
            self.running.pop()

    def _conclude(self, job):
        if job.attempt <= self.failures:
            if self.odd is RetryAfter:
                raise RetryAfter(0.0005, hold=not self.key)
            raise (self.odd or Planned)()
        self.successes.append(job.attempt)
        return id(self)

    def end(self, dropped):
        """One of `ENDS`, or None if the job never got in. Fails if the records disagree."""
        if self.idempotent:
            self.attempts.sort()
            unused = self.withdrawn or self.answers in (["cancelled"], [JobCancelled])
            del self.successes[0 if unused else 1 :]
        assert self.attempts == list(range(1, len(self.attempts) + 1)), "an attempt was doubled"
        assert len(self.successes) <= 1, "it succeeded twice"
        assert len(self.letters) <= 1, "it died twice"
        assert len(self.answers) <= 1, "its caller was answered twice"
        if self.accepted is False:
            assert not any((self.attempts, self.letters, dropped)), "a refused job got in"
            return None
        end = self._end(dropped)
        if self.future is not None:
            assert self.future.done(), "its future is unresolved"
            assert self.future.attempts == len(self.attempts), "its future miscounted attempts"
            assert self.answers, "its done callback never ran"
        if self.answers:
            self._check_answer(end)
        elif end is None and self.abandoned and self.accepted:
            end = "cancelled"
        if end is None and self.answers:
            end = "cancelled"
        assert end or not self.accepted, "it was lost"
        return end

    def _end(self, dropped):
        if self.withdrawn:
            assert not any((self.successes, self.letters, dropped)), "a withdrawn job went on"
            return "cancelled"
        if dropped:
            assert not self.attempts, "a job that ran is reported as unrun"
            assert self.letters or self.answers or not self.accepted or self.abandoned, "untold"
            return "discarded"
        if self.letters:
            assert self.letters == [len(self.attempts)], "its letter miscounted attempts"
            return "dead"
        return "succeeded" if self.successes else None

    def _check_answer(self, end):
        [answer] = self.answers
        if end == "succeeded":
            assert answer == id(self), "its caller got another job's outcome"
        elif end == "discarded":
            assert answer is PoolClosed, "a dropped job's caller was not told so"
        elif end == "dead":
            assert isinstance(answer, type), "a dead job's caller got no error"
        else:
            assert answer in ("cancelled", JobCancelled), "its caller got an outcome from nowhere"


def check(tickets, report, stats):
    """Compare the tickets with the pool's own account. Returns how many ended in each way."""
    dropped = Counter(id(job.args[0]) for job in report.unrun)
    assert max(dropped.values(), default=1) == 1, "a job is twice in the report"
    ends, unsure = Counter(), 0
    for ticket in tickets:
        try:
            end = ticket.end(id(ticket) in dropped)
        except AssertionError as error:
            raise AssertionError(f"{error}: {ticket}") from None
        unsure += end is None and ticket.accepted is None
        ends[end] += 1
    del ends[None]
    theirs = Counter({end: getattr(stats, end) for end in ENDS})
    # A job that nobody was told about can have been cancelled without a trace.
    unseen = theirs["cancelled"] - ends["cancelled"]
    assert 0 <= unseen <= unsure, f"counted {ends}, but the pool says {theirs}"
    ends["cancelled"] += unseen
    assert ends == theirs, f"counted {ends}, but the pool says {theirs}"
    assert stats.submitted == ends.total(), f"counted {ends}, but the pool says {stats}"
    return ends
