"""A rule runs under the lock, so no order of events may make it raise or shut for good."""

import math
import random
from functools import partial
from types import SimpleNamespace

import pytest

from glasspool import Breaker
from glasspool.model.classify import KINDS
from glasspool.rules.auto import AutoConcurrency
from glasspool.rules.breaker import CircuitBreaker
from glasspool.rules.rule import Fault


def any_load(rng):
    """An attempt that timed out while it waited for another job is blocked, but not running."""
    running, overdue = rng.choice([0, 0, 1, 3, 40]), rng.choice([0, 2, 64])
    blocked = rng.choice([0, overdue, running + overdue])
    load = SimpleNamespace(
        running=running,
        overdue=overdue,
        blocked=blocked,
        waiting=rng.choice([0, 1, 1000]),
        ceiling=rng.choice([1, 2, 8, 256, 5000]),
        announce=lambda *_: None,
    )
    load.pool = load
    return load


def any_fault(rng):
    kind, retries = rng.choice(KINDS), rng.choice([0, 3])
    retryable, outage = rng.random() < 0.7, rng.random() < 0.7
    return Fault(kind, "boom", retryable, outage, retries, rng.randint(0, retries))


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("make", [AutoConcurrency, partial(CircuitBreaker, Breaker(2, None, 5))])
def test_a_rule_copes_with_any_load(make, seed):
    rng, rule, now = random.Random(seed), make(), 1000.0
    for _ in range(100):
        load, failing = any_load(rng), rng.choice([0, 0, 0.1, 1])
        length = rng.choice([0, 1e-7, 0.01, 30])
        for _ in range(rng.choice([1, 30])):
            now += rng.choice([0, length])
            job = SimpleNamespace(id=rng.randint(1, 20), failed=rng.choice([0, 0, 3]), costs={})
            fault = any_fault(rng) if rng.random() < failing else None
            rule.started(job, load, now)
            rule.ended(job, load, now, length * rng.random(), fault)
            assert rule.opens_at(job, load, now) < math.inf
            assert rule.holding(load, now)
            assert rule.status(load, now).value >= (rule.name == "auto")
