"""`imap(batch=)`: calls of many items, with an outcome for each item."""

import itertools
import math
import random
from contextlib import contextmanager

import numpy as np
import pytest

from glasspool import Breaker, DeadLetterFile, PoolClosed, RateLimit, current_job, testing
from tests.batch.helpers import Hold
from tests.support import PATIENCE, until


class Status(Exception):
    def __init__(self, status_code):
        self.status_code = status_code


def negating(bad=(), calls=None):
    def negate(items):
        if calls is not None:
            calls.append(items.copy())
        if set(items) & set(bad):
            raise Status(400)
        return [-items.pop(0) for _ in range(len(items))]  # A function may use up its list.

    return negate


@pytest.mark.parametrize("seed", range(20))
def test_only_the_bad_items_fail_whatever_the_options(seed, make_pool, tmp_path):
    dice = random.Random(seed)
    count, size = dice.randrange(400), dice.choice([1, 2, 7, 50])
    bad, calls, letters = dice.sample(range(count), min(count, 3)), [], []
    pool = make_pool(dice.choice([1, 4]), max_queue=dice.choice([None, 0, 3]))
    task = pool.task(negating(bad, calls), on_dead_letter=letters.append)
    options = {"ordered": seed % 2 == 0, "buffersize": dice.choice([None, size, 3 * size])}
    if seed % 3:
        options |= {"checkpoint": tmp_path / "run.db", "version": "1"}
        list(
            task.imap(
                sorted(set(range(0, count, 3)) - set(bad)),
                batch=9,
                **options | {"buffersize": None},
            )
        )
    pairs = list(
        task.imap(range(count), batch=size, with_inputs=True, return_exceptions=True, **options)
    )
    items = [item for item, _ in pairs]
    assert (items if options["ordered"] else sorted(items)) == list(range(count))
    assert all(type(each) is Status if n in bad else each == -n for n, each in pairs)
    pool.drain()
    assert sorted(letter.args[0] for letter in letters) == sorted([n] for n in bad)


def test_a_rejected_call_is_halved_and_not_retried(make_pool):
    calls = []
    task = make_pool(4).task(negating([700], calls), retries=2, backoff=0)
    list(task.imap(range(5000), batch=64, return_exceptions=True))
    assert len(calls) == math.ceil(5000 / 64) + 2 * 6 + 2
    assert calls.count([700]) == 3


@pytest.mark.parametrize(
    ("error", "policy"),
    [
        (Status(503), {}),
        (Status(429), {}),
        (Status(500), {}),
        (ConnectionRefusedError(), {}),
        (KeyError(), {"classify": lambda error: "failed"}),
        (KeyError(), {"breaker": Breaker(on=KeyError)}),
    ],
    ids=repr,
)
def test_an_outage_splits_nothing(error, policy, make_pool):
    def down(items):
        sizes.append(len(items))
        raise error

    sizes = []
    task = make_pool(2).task(down, retries=1, backoff=0, **policy)
    assert list(task.imap(range(8), batch=8, return_exceptions=True)) == [error] * 8
    assert set(sizes) == {8}


def test_an_unknown_error_is_retried_before_it_is_split(make_pool):
    def invert(items):
        calls.append(items)
        assert current_job().attempt == 2
        return [1 / n for n in items]

    calls = []
    results = make_pool(1).task(invert, retries=1, backoff=0).imap([1, 2, 4, 0], batch=2)
    assert list(itertools.islice(results, 3)) == [1, 0.5, 0.25]
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert [1] not in calls


@pytest.mark.parametrize(
    ("value", "said"),
    [([1], "1 for 2"), (None, "a NoneType"), ("ab", "a str"), ({1: 1, 2: 2}, "a dict")],
)
def test_a_wrong_list_is_a_clear_error_that_is_not_retried(value, said, make_pool):
    task = make_pool(1).task(lambda items: value, retries=3)
    with pytest.raises((TypeError, ValueError), match=f"each item, but it returned {said}"):
        list(task.imap([1, 2], batch=2))
    assert (task.pool.stats().submitted, task.pool.stats().retries) == (1, 0)


def test_a_rate_limit_counts_calls_and_progress_counts_items(make_pool):
    pool = make_pool(2)
    limits = [RateLimit(3, 3600), RateLimit(1000, 3600, cost=len)]
    results = pool.task(np.negative, rate_limit=limits).imap(range(100), batch=10)
    assert list(itertools.islice(results, 30)) == [-n for n in range(30)]
    [progress] = pool.stats().progress
    assert (progress.done, progress.total, pool.stats().succeeded) == (30, 100, 3)
    results.close()
    assert pool.wait_idle(PATIENCE)


def test_a_transaction_sees_the_rejection_that_splits_its_call(make_pool):
    @contextmanager
    def transaction():
        yield
        commits.append(1)

    commits = []
    task = make_pool(1).task(negating([2]), around=transaction)
    list(task.imap([1, 2], batch=2, return_exceptions=True))
    assert commits == [1]


def test_one_result_that_cannot_be_saved_costs_no_other(make_pool, tmp_path):
    task = make_pool(1).task(lambda items: [n or object() for n in items])
    options = {"batch": 3, "checkpoint": tmp_path / "run.db", "return_exceptions": True}
    assert [type(each) for each in task.imap([1, 0, 2], **options)] == [int, TypeError, int]
    assert (list(task.imap([2, 1], **options)), task.pool.stats().submitted) == ([2, 1], 1)


@pytest.mark.parametrize("bad", [[5, 150], range(200)], ids=["some", "all"])
def test_items_that_failed_before_share_calls_with_no_others(bad, make_pool, tmp_path):
    options = {"checkpoint": tmp_path / "run.db", "version": "1", "return_exceptions": True}
    pool, calls = make_pool(2), []
    list(pool.task(negating(bad)).imap(bad, batch=50, **options))
    again = pool.task(negating((), calls)).imap(range(200), batch=50, **options)
    assert list(again) == [-n for n in range(200)]
    assert all(len({n in bad for n in call}) == 1 for call in calls)
    assert len(calls) <= 5


def test_a_bad_items_letter_can_be_replayed(make_pool, tmp_path):
    bad, path = {3}, tmp_path / "dead.jsonl"
    task = make_pool(2).task(negating(bad), on_dead_letter=DeadLetterFile(path))
    list(task.imap(range(8), batch=8, return_exceptions=True))
    task.pool.wait_idle()
    bad.clear()
    assert task.replay_file(path).succeeded == 1


@pytest.mark.parametrize("ordered", [True, False])
def test_a_shutdown_never_passes_for_the_end_of_the_input(ordered, make_pool):
    task = make_pool(2).task(negating())
    results, got = task.imap(itertools.count(), batch=7, ordered=ordered), []
    got.append(next(results))
    task.pool.drain()
    with pytest.raises(PoolClosed):
        got.extend(results)
    assert len(got) == 7 * task.pool.stats().submitted


def test_an_input_error_comes_after_the_last_short_call(make_pool):
    got = []
    with pytest.raises(ValueError, match="invalid literal"):
        got.extend(make_pool(2).task(negating()).imap(map(int, "12345x"), batch=3))
    assert got == [-1, -2, -3, -4, -5]


def test_every_worker_gets_a_call(make_pool):
    hold = Hold()
    task = make_pool(40).task(lambda items: hold() or items)
    call = make_pool(1).submit(lambda: len(list(task.imap(range(4000), batch=100))))
    until(lambda: task.pool.stats().in_flight == 40)
    hold.release()
    assert call.result(PATIENCE) == 4000


def test_inline_splits_as_a_pool_does(make_pool):
    with testing.inline():
        outcomes = make_pool(1).task(negating([2])).imap([1, 2, 3], batch=3, return_exceptions=True)
        assert [type(each) for each in outcomes] == [int, Status, int]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"batch": 0}, "batch"),
        ({"batch": 9, "buffersize": 8}, "buffersize"),
        ({"version": "2"}, "give checkpoint="),
        ({"version": 2, "checkpoint": "unused.db"}, "version"),
    ],
)
def test_a_bad_option_is_refused_at_once(options, said, make_pool):
    with pytest.raises((TypeError, ValueError), match=said):
        make_pool(1).task(abs).imap([], **options)
