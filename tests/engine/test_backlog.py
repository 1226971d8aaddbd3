"""Lanes and gates, against a model that looks at every job each time."""

import random

import pytest

from glasspool import RateLimit
from glasspool.engine.backlog import Backlog
from glasspool.engine.limits import Limits
from glasspool.engine.tally import Tally
from glasspool.engine.work import Route
from glasspool.records.options import Policy


def gate_of(work):
    return work.route.limits, work.key


@pytest.mark.parametrize("seed", range(20))
def test_the_next_job_is_the_most_urgent_that_its_limits_allow(seed):
    rng, backlog = random.Random(seed), Backlog(lambda when: None)
    tasks = [Limits(), Limits(None, 1), Limits(None, 2, str), Limits(RateLimit(2, 20.5), 3, str)]
    routes = [
        Route("task", Tally("task"), Policy(priority=priority), limits)
        for limits in tasks
        for priority in (-1, 0, 0, 2)
    ]
    queued, running, starts, holds = [], [], {}, {}

    def allowed(work):
        limits, gate = work.route.limits, gate_of(work)
        recent = [when for when in starts.get(gate, ()) if when > now - 20.5]
        return (
            sum(gate_of(other) == gate for other, _ in running) < limits.max_concurrency
            and (limits.rate_limit is None or len(recent) < 2)
            and holds.get(gate, 0) <= now
        )

    for now in range(1, 1500):
        backlog.gates.tick(now)
        dice = rng.random()
        if dice < 0.3:
            route = rng.choice(routes)
            work = route.kind()
            work.route, work.since = route, now
            if route.limits.key:
                work.key = rng.randrange(2)
            queued.append(work)
            backlog.put(work)
        elif dice < 0.35 and queued:
            work = queued.pop(rng.randrange(len(queued)))
            work.since = None
            backlog.forget(work, now, -250)  # so that it sweeps often
        elif dice < 0.65 and running:
            work, gate = running.pop(rng.randrange(len(running)))
            if rng.random() < 0.1:
                holds[gate_of(work)] = now + 10
                backlog.gates.hold(work, now + 10, now)
            if gate is not None:
                backlog.gates.leave(gate, now)
        else:
            expected = max(filter(allowed, queued), key=lambda w: w.route.priority, default=None)
            assert backlog.has_startable(now) == (expected is not None)
            assert backlog.take(now) is expected
            if work := expected:
                queued.remove(work)
                work.since = None
                starts.setdefault(gate_of(work), []).append(now)
                gated = work.route.limits.gated
                running.append((work, backlog.start_through_gate(work, now) if gated else None))
