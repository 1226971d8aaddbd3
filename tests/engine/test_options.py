"""A bad option raises at once, naming the option, its bound and the value."""

import math

import pytest

from glasspool import Backoff, Pool, RateLimit, RetryAfter
from tests.engine.jobs import same

BAD = [
    ("max_workers", 0, "at least 1"),
    ("max_workers", "8", "whole number"),
    ("max_queue", -1, "at least 0"),
    ("max_dead_letters", None, "whole number"),
    ("name", "", "at least 1 character"),
    ("rate_limit", 10, "RateLimit"),
    ("paused", "no", "True or False"),
    ("shutdown_mode", "now", "'drain' or 'immediate'"),
    ("shutdown_timeout", -1, "from 0"),
    ("finalizer", 3, "callable"),
    ("registry", False, "CollectorRegistry"),
    ("retries", -1, "at least 0"),
    ("retries", True, "whole number"),
    ("retries", "3", "whole number"),
    ("backoff", -0.5, "from 0"),
    ("retry_on", int, "exception type"),
    ("retry_on", (OSError, 3), "exception type"),
    ("on_dead_letter", "dead.jsonl", "callable"),
    ("attempt_timeout", 0, "greater than 0"),
    ("total_timeout", math.nan, "seconds"),
    ("submit_timeout", "5s", "seconds"),
    ("priority", "high", "number"),
    ("delay", math.inf, "seconds"),
    ("copy_context", 1, "True or False"),
    ("label", "text", "callable"),
]


@pytest.mark.parametrize(("option", "value", "bound"), BAD, ids=lambda value: str(value)[:20])
def test_a_bad_pool_option(option, value, bound):
    with pytest.raises((TypeError, ValueError)) as caught:
        Pool(**{option: value})
    message = str(caught.value)
    assert message.startswith(f"{option} must be")
    assert bound in message
    assert message.endswith(f"got {value!r}")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda pool: pool.task(same, max_concurrency=0), "max_concurrency must be"),
        (lambda pool: pool.task(key="host"), "key must be a callable"),
        (lambda pool: pool.task("send"), "function must be a callable"),
        (lambda pool: pool.task(same, retrys=1), "did you mean 'retries'"),
        (lambda pool: pool.task(same).options(max_concurrency=1), "give it to pool.task"),
        (lambda pool: pool.task(same, key=list).push(), "key must return a hashable"),
        (lambda pool: pool.resize(0), "max_workers must be"),
        (lambda pool: pool.set_rate_limit(10), "rate_limit must be"),
        (lambda pool: pool.drain(-1), "timeout must be"),
        (lambda pool: pool.replay([None]), "ids must be"),
        (lambda pool: RateLimit(0), "RateLimit n must be"),
        (lambda pool: RateLimit(1, per=0), "RateLimit per must be"),
        (lambda pool: Backoff(factor=0.5), "Backoff factor must be"),
        (lambda pool: Backoff(jitter=2), "Backoff jitter must be"),
        (lambda pool: RetryAfter("120"), "seconds must be"),
    ],
)
def test_a_bad_argument_leaves_the_pool_as_it_was(make_pool, make, message):
    pool = make_pool(1)
    with pytest.raises((TypeError, ValueError), match=message):
        make(pool)
    assert (pool.state, pool.stats().submitted) == ("running", 0)


def test_the_default_name_is_the_module_that_made_the_pool():
    with Pool(1) as pool:
        assert pool.name == __name__


def test_backoff_grows_to_its_cap_and_keeps_its_jitter_there():
    assert [Backoff(1, 2, 5, jitter=0)(retry) for retry in (1, 2, 3, 4, 5000)] == [1, 2, 4, 5, 5]
    waits = {Backoff()(5000) for _ in range(20)}
    assert len(waits) > 1
    assert all(15 <= wait <= 30 for wait in waits)
