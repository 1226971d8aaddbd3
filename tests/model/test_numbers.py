"""Option values and durations."""

import math
import random
from bisect import bisect_left

import pytest

from glasspool import RetryAfter
from glasspool.model import checks
from glasspool.model.histogram import BOUNDS, Histogram


@pytest.mark.parametrize("seconds", [-0.3, -86_400, -math.inf])
def test_a_retry_after_a_date_that_has_passed_is_due_now(seconds):
    assert RetryAfter(seconds).seconds == 0


def test_retry_after_still_refuses_nan():
    with pytest.raises(ValueError, match="seconds must be"):
        RetryAfter(math.nan)


def test_numpy_values_pass_and_come_back_plain():
    np = pytest.importorskip("numpy")
    values = [
        checks.check_count("n", np.uint8(3)),
        checks.check_seconds("s", np.int64(2)),
        checks.check_period("s", np.float32(0.5)),
        checks.check_flag("f", np.True_),
        RetryAfter(np.float64(1.5)).seconds,
    ]
    assert repr(values) == "[3, 2, 0.5, True, 1.5]"
    for wrong in (np.True_, np.timedelta64(5, "ms"), np.array([1, 2]), np.complex64(1)):
        for check in (checks.check_count, checks.check_period):
            with pytest.raises(TypeError, match="n must be"):
                check("n", wrong)


@pytest.mark.parametrize("seed", range(20))
def test_no_quantile_is_above_the_slowest_run(seed):
    rng = random.Random(seed)
    low, high = sorted(rng.uniform(-5, 4.5) for _ in range(2))
    runs = [10 ** rng.uniform(low, high) for _ in range(300)] + rng.sample(BOUNDS, seed % 3)
    histogram = Histogram().plus(runs[:100]) + Histogram().plus([]) + Histogram().plus(runs[100:])
    buckets = [bisect_left(BOUNDS, run) for run in runs]
    assert histogram.counts == tuple(map(buckets.count, range(len(BOUNDS) + 1)))
    quantiles = [histogram.quantile(q) for q in (0.5, 0.95, 0.99, 1)]
    assert sorted([*quantiles, max(runs)]) == [*quantiles, max(runs)]


def test_an_earlier_slow_run_does_not_raise_a_windows_p99():
    earlier = Histogram().plus([40.0])
    window = earlier + Histogram().plus([0.11] * 90 + [1.05] * 10) - earlier
    assert 1 < window.quantile(0.99) <= 1.05
