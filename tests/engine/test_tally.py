import random
from bisect import bisect_left
from collections import Counter

import pytest

from glasspool.engine.tally import Tally
from glasspool.model.histogram import BOUNDS, Histogram


@pytest.mark.parametrize("seed", range(20))
def test_folding_puts_every_timing_in_its_own_bucket(seed):
    rng, tally = random.Random(seed), Tally("task")
    low, high = sorted(rng.uniform(-6, 5) for _ in range(2))
    samples = [10 ** rng.uniform(low, high) for _ in range(500)] + rng.sample(BOUNDS, seed % 3)
    for sample in samples:
        tally.runs.append(sample)
        if rng.random() < 0.02:
            tally.fold()
    tally.fold()
    run = tally.run
    expected = Counter(bisect_left(BOUNDS, sample) for sample in samples)
    assert run.counts == tuple(expected[bucket] for bucket in range(len(BOUNDS) + 1))
    assert run.sum == pytest.approx(sum(samples))


def test_quantiles_are_linear_inside_a_bucket():
    counts = [0] * (len(BOUNDS) + 1)
    counts[BOUNDS.index(1.0)], counts[-1] = 90, 10
    assert Histogram(tuple(counts)).quantile(0.45) == pytest.approx(0.75)
    assert Histogram(tuple(counts)).quantile(0.99) == BOUNDS[-1]
    assert Histogram().quantile(0.5) is None
