"""A pool and a service in simulated time, so that a rule meets hours of work in a second."""

import heapq
import itertools
import math
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from glasspool.model.classify import TRANSIENT
from glasspool.rules.rule import Fault, Rule


@dataclass
class Service:
    """How a service treats its calls. Times are in seconds, and sizes have a mean of 1."""

    capacity: int
    length: float = 1.0  # of the average call on an idle service
    size: Callable[[random.Random], float] = lambda rng: 1.0
    #: The work done, as a share of its capacity, at a load. With none, calls queue for a place.
    curve: Callable[[float], float] | None = None
    fair: bool = True  # Otherwise the newest call goes first, as with Python's `Semaphore`.
    refuses: Callable[[float], float] = lambda load: 0  # the chance, at a load
    refusal: float = 0.02  # how long a refusal takes, in call lengths
    kind: str = "overloaded"  # of its refusals when it is full
    outage: str = "unreachable"  # of its errors when it is down
    bad_kind: str = "failed"  # of its errors for a bad row
    timeout: float = math.inf  # in call lengths. The service goes on with a call that timed out.
    hangs: float = 0  # the chance that a call never answers
    quota: float = math.inf  # the calls a second that it takes
    changes: tuple[tuple[float, int], ...] = ()  # when the capacity changes, and to what
    down: Callable[[float], bool] = lambda now: False
    bad: Callable[[int], bool] = lambda row: False


class Job:
    __slots__ = ("failed", "id", "retries_left", "size")

    def __init__(self, id, size, retries):
        self.id, self.size, self.retries_left, self.failed = id, size, retries, 0


class Fixed(Rule):
    def __init__(self, limit):
        self.limit = limit

    def opens_at(self, job, load, now):
        return -math.inf if load.running < self.limit(now) else math.inf


class Paced(Rule):
    """At most `n` starts in any `per` seconds."""

    def __init__(self, n, per):
        self.starts, self.per = deque([-math.inf] * n, maxlen=n), per

    def opens_at(self, job, load, now):
        return self.starts[0] + self.per

    def started(self, job, load, now):
        self.starts.append(now)


class Simulation:
    """One task's jobs, under its rules. It is also the `Load` that the rules read."""

    ceiling = 256
    read_ahead = 64  # as `imap` does
    overdue = blocked = 0

    def __init__(self, service, rules, seed=0, retries=3):
        self.service, self.rules, self.retries = service, rules, retries
        self.sizes, self.luck = random.Random(seed), random.Random(-seed - 1)
        self.now = self.busy = self.finished_at = 0.0
        self.running = self.peak = self.succeeded = self.attempts = self.unread = 0
        self.queue, self.dead, self.events = deque(), [], []
        self._agenda, self._order, self._rows = [], itertools.count(), itertools.count(1)
        self._asks_at = math.inf
        self._capacity = service.capacity
        self._calls = 0  # in the service, whether or not their clients still wait
        self._line = deque()
        self._shared, self._progress, self._shared_at, self._due = [], 0.0, 0.0, None
        self._tokens, self._filled_at = 1.0, 0.0
        for when, capacity in service.changes:
            self.at(when, self._resize, capacity)

    @property
    def waiting(self):
        return len(self.queue)

    @property
    def pool(self):
        return self

    def announce(self, event, level, detail):
        self.events.append((self.now, event, detail))

    def at(self, when, action, *args):
        heapq.heappush(self._agenda, (when, next(self._order), action, args))

    def submit(self, jobs):
        self.unread += jobs

    def run(self, jobs=0, until=math.inf):
        self.submit(jobs)
        self._dispatch()
        while self._agenda and self._agenda[0][0] <= until:
            when, _, action, args = heapq.heappop(self._agenda)
            self.busy += self.running * (when - self.now)
            self.now = when
            action(*args)
            self._dispatch()
        return self

    def _dispatch(self):
        while self.running < self.ceiling:
            while self.unread and len(self.queue) < self.read_ahead:
                self.unread -= 1
                self.queue.append(
                    Job(next(self._rows), self.service.size(self.sizes), self.retries)
                )
            if not self.queue:
                return
            opens = max([rule.opens_at(self.queue[0], self, self.now) for rule in self.rules])
            if opens > self.now:
                if opens < self._asks_at or self._asks_at <= self.now:
                    self._asks_at = opens
                    if opens < math.inf:
                        self.at(opens, int)
                return
            job = self.queue.popleft()
            self.running += 1
            self.attempts += 1
            self.peak = max(self.peak, self.running)
            for rule in self.rules:
                rule.started(job, self, self.now)
            self.call([job, self.now])

    def end(self, attempt, kind=None):
        if not attempt:
            return  # It has timed out, or had answered before its timeout.
        job, began = attempt
        attempt.clear()
        self.running -= 1
        self.finished_at = self.now
        outage = kind in ("unreachable", "failed")
        fault = kind and Fault(kind, f"it was {kind}", True, outage, self.retries, job.retries_left)
        excuses = [rule.ended(job, self, self.now, self.now - began, fault) for rule in self.rules]
        excused = any(excuses) and kind in TRANSIENT
        if not fault:
            self.succeeded += 1
        elif excused or job.retries_left:
            job.retries_left -= not excused
            wait = min(0.1 * 2 ** min(job.failed, 4), 1) * self.luck.uniform(0.5, 1)
            job.failed += 1
            self.at(self.now + wait, self.queue.append, job)
        else:
            self.dead.append(job.id)

    def call(self, attempt):
        service, job = self.service, attempt[0]
        if service.timeout < math.inf:
            self.at(self.now + service.timeout * service.length, self.end, attempt, "failed")
        if service.hangs and self.luck.random() < service.hangs:
            return
        chance = service.refuses((self._calls + 1) / self._capacity)
        refused_at = self.now + service.refusal * service.length
        if service.down(self.now):
            self.at(refused_at, self.end, attempt, service.outage)
        elif service.bad(job.id):
            self.at(refused_at, self.end, attempt, service.bad_kind)
        elif (chance and self.luck.random() < chance) or self._over_quota():
            self.at(refused_at, self.end, attempt, service.kind)
        elif service.curve:
            self._advance()
            self._calls += 1
            done = self._progress + job.size * service.length
            heapq.heappush(self._shared, (done, next(self._order), attempt))
            self._plan()
        else:
            self._calls += 1
            self._line.append((attempt, job.size * service.length))
            self._serve()

    def _over_quota(self):
        quota = self.service.quota
        if quota == math.inf:
            return False
        self._tokens = min(self._tokens + (self.now - self._filled_at) * quota, self._capacity)
        self._filled_at = self.now
        if self._tokens < 1:
            return True
        self._tokens -= 1
        return False

    def _serve(self):
        while self._line and self._calls - len(self._line) < self._capacity:
            attempt, seconds = self._line.popleft() if self.service.fair else self._line.pop()
            self.at(self.now + seconds, self._served, attempt)

    def _served(self, attempt):
        self.end(attempt)
        if not self.service.fair:
            self._dispatch()
        self._calls -= 1
        self._serve()

    def _speed(self):
        load = self._calls / self._capacity
        return self.service.curve(load) / load

    def _advance(self):
        """Calls that share the service all progress at one speed."""
        if self._shared:
            self._progress += (self.now - self._shared_at) * self._speed()
        self._shared_at = self.now

    def _plan(self):
        self._due = object()
        if self._shared:
            left = max(0, self._shared[0][0] - self._progress)
            self.at(self.now + left / self._speed(), self._share_ends, self._due)

    def _share_ends(self, due):
        if due is self._due:
            self._advance()
            self._calls -= 1
            attempt = heapq.heappop(self._shared)[2]
            self._plan()
            self.end(attempt)

    def _resize(self, capacity):
        self._advance()
        self._capacity = capacity
        self._plan()
        self._serve()
