"""A pool, its load and the service behind it in simulated time, under a real `Monitor`."""

import heapq
import itertools
import math
import random
from collections import deque
from dataclasses import replace
from types import SimpleNamespace

from glasspool.model.events import Events
from glasspool.model.histogram import Histogram
from glasspool.model.profile import Frame, Profile, Stack
from glasspool.model.stats import RunningJob, Stats, TaskStats
from glasspool.observe import history, monitor
from glasspool.observe.logs import EventLog

CALL = (Frame("/srv/app.py", 12, "send", "return session.post(url)", library=False),)


class Simulation:
    """Set its attributes between calls of `run` to change the world."""

    name = "mail"
    state = "running"
    workers = 4
    arrivals = 0.0  # a second, at random
    takes = 0.1  # seconds, or a function that gives them
    failing = 0.0  # the share of attempts
    retries = False
    stack = CALL

    def __init__(self, monkeypatch, seed):
        self.random = random.Random(seed)
        self.at = 0.0
        self.queued = 0
        self.more = {}  # further fields of `Stats`
        self.events = Events(self.name, EventLog())
        self._task = TaskStats()
        self._running = []  # a heap of ends, ids and starts
        self._ids = itertools.count(1)
        self.places(10_000)
        monkeypatch.setattr(history, "clock", lambda: self.at)
        monkeypatch.setattr(monitor, "stacks_of", self._stacks)
        self.monitor = monitor.Monitor(self)
        self.monitor.profiler = SimpleNamespace(tick=lambda running: None, read=self._profile)

    def places(self, count):
        """How many calls the service serves at once. The rest wait their turn there."""
        self._free_at = [0.0] * count

    def set(self, **world):
        vars(self).update(world)
        return self

    def run(self, seconds):
        """The kinds that stand after each second."""
        kinds = []
        for _ in range(seconds):
            self._second()
            self.monitor.tick()
            assert not [event for event in self.events.recent.copy() if event.traceback]
            kinds.append([finding.kind for finding in self.monitor.findings])
        return kinds

    def kinds(self, seconds):
        return set(itertools.chain(*self.run(seconds)))

    def first(self, within=15):
        """The next finding to be raised."""
        old = {finding.kind for finding in self.monitor.findings}
        for _ in range(within):
            self.run(1)
            if new := [one for one in self.monitor.findings if one.kind not in old]:
                return new[0]
        raise AssertionError(f"nothing but {old} within {within} s")

    def stats(self):
        task, busy = self._task, len(self._running)
        counts = {"succeeded": task.succeeded, "retries": task.retries, "dead": task.dead}
        stats = Stats(
            submitted=task.succeeded + task.dead + self.queued + busy,
            queued=self.queued,
            in_flight=busy,
            name=self.name,
            state=self.state,
            max_workers=self.workers,
            tasks={"send": replace(task, queued=self.queued)},
            **counts,
        )
        return replace(stats, **self.more)

    def running(self):
        return [
            RunningJob(job, "send", None, 1, self.at - began, False, False, "worker", job)
            for _, job, began in self._running
        ]

    def _second(self):
        until, runs, outcomes = self.at + 1, [], deque()
        arrives = self._next_arrival()
        while True:
            while self.queued and len(self._running) < self.workers and self.state == "running":
                self._start()
            ends = self._running[0][0] if self._running else math.inf
            self.at = min(arrives, ends, until)
            if self.at == until:
                break
            if self.at == arrives:
                self.queued += 1
                arrives = self._next_arrival()
            else:
                runs.append(self.at - heapq.heappop(self._running)[2])
                outcomes.append(self._outcome())
        if runs:
            task = self._task
            counts = {name: getattr(task, name) + outcomes.count(name) for name in set(outcomes)}
            self._task = replace(task, run=task.run + Histogram().plus(runs), **counts)

    def _next_arrival(self):
        return self.at + self.random.expovariate(self.arrivals) if self.arrivals else math.inf

    def _start(self):
        takes = self.takes() if callable(self.takes) else self.takes
        ends = max(self.at, self._free_at[0]) + takes
        heapq.heapreplace(self._free_at, ends)
        heapq.heappush(self._running, (ends, next(self._ids), self.at))
        self.queued -= 1

    def _outcome(self):
        if self.random.random() >= self.failing:
            return "succeeded"
        event = "job.retrying" if self.retries else "job.dead"
        self.events.record(event, 0, task="send", error="ConnectionError: upstream is down")
        self.queued += self.retries
        return "retries" if self.retries else "dead"

    def _stacks(self, jobs):
        return {job.thread_id: self.stack for job in jobs}

    def _profile(self, seconds):
        return Profile(seconds, 1, (Stack("send", self.stack, seconds * self.workers, 0.0),))
