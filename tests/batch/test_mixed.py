"""Keys, holds, priorities, delays, cancels and live controls at once, against an own tally."""

import itertools
import random
import threading
from collections import Counter, defaultdict

import pytest

from glasspool import RateLimit, RetryAfter, current_job
from tests.batch.helpers import assert_within, handed_over
from tests.support import PATIENCE, until

LIMIT = RateLimit(8, 0.004)


@pytest.mark.parametrize("seed", range(8))
def test_limits_hold_and_no_job_is_lost_or_doubled(seed, make_pool):
    pool = make_pool(4, max_queue=[None, None, 0, 20][seed % 4], retries=1, backoff=0.001)
    lock, numbers = threading.Lock(), itertools.count()
    running, done, starts = Counter(), Counter(), defaultdict(list)

    def plain(n):
        if n % 9 == 0 and current_job().attempt == 1:
            raise RetryAfter(0.001, hold=n % 270 == 0) if n % 2 == 0 else ValueError
        with lock:
            done[n] += 1
        return n

    def limited(n):
        with lock:
            running[n % 5] += 1
            starts[n % 5].append((handed_over(), running[n % 5]))
        try:
            current_job().sleep(1e-5)
            return plain(n)
        finally:
            with lock:
                running[n % 5] -= 1

    keyed = pool.task(limited, key=lambda n: n % 5, max_concurrency=2, rate_limit=LIMIT)
    tasks = [keyed, pool.task(plain)]

    def produce(dice):
        owed, withdrawn = [], []
        for _ in range(40):
            task = dice.choice(tasks).options(
                priority=dice.choice([0, 0, 0, 1, -1]), delay=dice.choice([0, 0, 0, 0.002])
            )
            items = [next(numbers) for _ in range(dice.choice([1, 5, 40]))]
            match dice.randrange(6):
                case 0:
                    task.push_many(items)
                    owed += items
                case 1:
                    assert list(task.imap(items)) == items
                    owed += items
                case 2:
                    owed.append(next(task.imap(items, ordered=False)))
                case 3:
                    jobs = {n: task.submit(n) for n in items}
                    withdrawn += [n for n in items[::2] if jobs[n].cancel()]
                    owed += [jobs[n].result(PATIENCE) for n in items[1::2]]
                case 4:
                    pool.resize(dice.randint(1, 6))
                case 5:
                    pool.pause()
                    pool.resume()
        return owed, withdrawn

    dice = [random.Random(3 * seed + n) for n in range(3)]
    outcomes = list(make_pool(3).map(produce, dice, timeout=PATIENCE))
    assert pool.wait_idle(PATIENCE)
    for owed, withdrawn in outcomes:
        assert all(done[n] for n in owed)
        assert not any(done[n] for n in withdrawn)
    stats = pool.stats()
    assert stats.succeeded == len(done) == done.total()
    assert stats.submitted == stats.succeeded + stats.cancelled + stats.dead
    for each in starts.values():
        assert_within([start for start, _ in each], LIMIT)
        assert max(at_once for _, at_once in each) <= 2
    until(lambda: not pool._engine.runtime.scheduler.ready.gates)
