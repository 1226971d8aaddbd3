"""Lanes and gates, against a model that looks at every job each time."""

import random

import pytest

from glasspool import RateLimit
from glasspool.engine.entry import CANCELLED, QUEUED, RUNNING, Entry, TaskSpec
from glasspool.engine.event_loop import SharedLoop
from glasspool.engine.ready_queue import ReadyQueue
from glasspool.engine.tally import Tally
from glasspool.model.options import Policy
from glasspool.rules.limits import Limits
from glasspool.rules.rule import Fault

HOLD = Fault("overloaded", "RetryAfter", False, False, 0, 0, hold=10)


@pytest.mark.parametrize("seed", range(20))
def test_the_next_job_is_the_most_urgent_that_its_limits_allow(seed):
    rng, ready = random.Random(seed), ReadyQueue(Limits(), lambda when: None, print)
    tasks = [
        Limits(),
        Limits(concurrency=1),
        Limits(concurrency=2, key=str),
        Limits(rates=(RateLimit(2, 20.5),), concurrency=3, key=str),
    ]
    specs = [
        TaskSpec("task", Tally("task"), Policy(priority=priority), limits, SharedLoop())
        for limits in tasks
        for priority in (-1, 0, 0, 2)
    ]
    queued, running, starts, holds = [], [], {}, {}

    def allowed(job):
        limits = job.spec.limits
        recent = [when for when in starts.get(job.scope, ()) if when > now - 20.5]
        return (
            sum(other.scope == job.scope for other, _ in running) < (limits.concurrency or 1e9)
            and (not limits.rates or len(recent) < 2)
            and holds.get(job.scope, 0) <= now
        )

    for now in range(1, 1500):
        ready.tick(now)
        dice = rng.random()
        if dice < 0.2:
            burst = []
            for spec in rng.choices(rng.sample(specs, 2), k=rng.choice([1, 1, 1, 4])):
                burst.append(job := Entry())
                job.spec, job.queued_at, job.state = spec, now + len(burst) / 10, QUEUED
                job.scope = (spec.limits, rng.randrange(2)) if spec.limits.key else spec.limits
            queued += burst
            ready.put(burst)
        elif dice < 0.25 and queued:
            job = queued.pop(rng.randrange(len(queued)))
            job.state = CANCELLED
            ready.remove(job, now)
        elif dice < 0.6 and running:
            job, gate = running.pop(rng.randrange(len(running)))
            if held := rng.random() < 0.1:
                holds[job.scope] = now + 10
            ready.end(gate, job, now, 1.0, HOLD if held else None)
        else:
            job = min(filter(allowed, queued), key=lambda job: job.spec.rank, default=None)
            gate = ready.peek(now, False)
            assert (gate and gate.front[0]) is job
            if job is not None:
                queued.remove(job)
                job.state = RUNNING
                ready.take(gate, now)
                starts.setdefault(job.scope, []).append(now)
                running.append((job, gate))
        assert ready.pool.waiting == len(queued)
        assert ready.held_jobs == sum(gate.waiting for gate in ready.held)
