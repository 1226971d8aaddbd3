"""Automatic concurrency, the breaker and quotas, beside the executor. It takes about 3 minutes.

`python -m tests.rules.services` makes the first comparison in simulated time, on many more.
"""

import argparse
import logging
import random
import time
from bisect import bisect_left
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from statistics import geometric_mean, mean, median

import pyrate_limiter
import tenacity

from benchmarks.adaptive_services import LENGTH, Api, Queues, Refuses, Slows, in_process, over_http
from benchmarks.harness import rate
from glasspool import Pool, RateLimit

QUIET = logging.Logger("quiet", logging.CRITICAL)
BATCH = 200 * LENGTH
WARM_UP, STEADY = 0.3, 1.2  # A fixed size has nothing to learn, so a short steady spell tells all.
DEFAULT = ThreadPoolExecutor()._max_workers
SINGLE_SIZES = (16, 40, 100)


def varied(rng):
    return rng.lognormvariate(-0.045, 0.3)


def tenfold(rng):
    return 10 ** rng.random() / 3.909


# Each has its kind, its capacities, its jobs' sizes, and how it is reached.
SERVICES = {
    "queues at 5, HTTP": (Queues, (5,), varied, over_http),
    "slows past 12, HTTP": (Slows, (12,), varied, over_http),
    "refuses past 24, HTTP": (Refuses, (24,), varied, over_http),
    "slows past 40, tenfold jobs": (Slows, (40,), tenfold, in_process),
    "slows past 60, then 20": (Slows, (60, 20), varied, in_process),
    "refuses past 90": (Refuses, (90,), tenfold, in_process),
    "queues at 150": (Queues, (150,), varied, in_process),
}


def retrying(call, stop, longest_wait):
    wait = tenacity.wait_random_exponential(0.1, longest_wait)
    return tenacity.retry(stop=stop, wait=wait, reraise=True)(call)


def timed_work(name, begins, ends, run):
    """The work a second that ends between two times, and the mean number of jobs under way."""
    kind, capacities, size, reach = SERVICES[name]
    rng, done = random.Random(0), []
    sizes = [size(rng) for _ in range(int(max(capacities) * (ends / LENGTH + 10) * 1.2))]
    with reach(kind(*capacities, shifts_at=(begins + ends) / 2)) as call:

        def job(size):
            start = time.monotonic()
            call(size)
            done.append((size, start, time.monotonic()))

        began = time.monotonic()
        lost = run(job, sizes, lambda: time.sleep(max(0, began + ends - time.monotonic())))
    counted = [each for each in done if begins <= each[2] - began <= ends]
    busy = sum(min(end, began + ends) - min(start, began + ends) for _, start, end in done)
    return sum(each[0] for each in counted) / (ends - begins), busy / ends, lost


def with_auto(name):
    def run(job, sizes, wait):
        pool = Pool("auto", logger=QUIET, max_queue=None)
        task = pool.task(job, retries=3)
        for size in sizes:
            task.push(size)
        wait()
        lost = pool.stats().dead
        pool.stop(timeout=10)
        return lost

    return timed_work(name, 0, BATCH, run)


def with_executor(name, workers):
    def run(job, sizes, wait):
        with ThreadPoolExecutor(workers) as executor:
            careful = retrying(job, tenacity.stop_after_attempt(4), 0.4)
            futures = [executor.submit(careful, size) for size in sizes]
            wait()
            executor.shutdown(cancel_futures=True)
        return sum(not future.cancelled() and bool(future.exception()) for future in futures)

    speed, _, lost = timed_work(name, WARM_UP, WARM_UP + STEADY, run)
    return speed, lost


def services():
    """A fixed size is credited with its steady rate, and is not charged for the jobs it loses."""
    print(
        f"{'Service':30}{'auto':>7}{'best fixed':>18}{'ratio':>8}{'at once':>9}{'needs':>7}  lost"
    )
    ours, fixed, losing = [], [], set()
    for name, (_, capacities, *_) in SERVICES.items():
        sizes = {DEFAULT, *SINGLE_SIZES, *capacities, round(1.2 * capacities[0])}
        rates = {}
        for size in sorted(sizes):
            rates[size], lost = with_executor(name, size)
            losing |= {size} if lost else set()
        speed, at_once, lost = with_auto(name)
        best = max(rates, key=rates.get)
        print(
            f"{name:30}{speed:7,.0f}{rates[best]:11,.0f} at {best:3}{speed / rates[best]:7.2f}x"
            f"{at_once:9.0f}{mean(capacities):7.0f}{lost:6}",
            flush=True,
        )
        ours.append(speed)
        fixed.append(rates)
    print("The target is 0.9x, at no more than twice what the service needs.\n")
    means = {n: geometric_mean(rates[n] for rates in fixed) for n in (DEFAULT, *SINGLE_SIZES)}
    single, speed = max(means, key=means.get), geometric_mean(ours)
    print(f"Geometric mean: {speed / means[DEFAULT]:.2f}x ThreadPoolExecutor() (target 4x)")
    print(f"Geometric mean: {speed / means[single]:.2f}x the best single size, {single} (1.5x)")
    if single in losing and (safe := max(means.keys() - losing, key=means.get, default=None)):
        print(f"That size lost jobs. The best that lost none is {safe}: {speed / means[safe]:.2f}x")


def _nested(pool, call, sizes, workers):
    """A fixed size would deadlock unless it kept half its workers for the inner jobs."""
    inner, limit = pool.task(call, name="inner"), None if workers == "auto" else workers // 2
    pool.task(inner.call, name="outer", max_concurrency=limit).push_many(sizes)


def _shared(pool, call, sizes, _):
    tasks = [pool.task(call, name=name) for name in "abcd"]
    for number, size in enumerate(sizes):
        tasks[number % 4].push(size)


def _cached(pool, call, sizes, _):
    """Nine jobs in ten are answered at once."""
    rows = [*sizes, *[0] * 9 * len(sizes)]
    random.Random(0).shuffle(rows)
    pool.task(lambda size: size and call(size)).push_many(rows)


def shapes():
    """Whole batches of other shapes, each beside the fixed sizes that suit it."""
    rng = random.Random(0)
    for name, fill, kind, capacity, fixed in (
        ("jobs that call an inner job", _nested, Queues, 32, (64, 256)),
        ("four tasks that share 5 places", _shared, Refuses, 5, (5,)),
        ("nine jobs in ten cached", _cached, Slows, 16, (16, 20)),
    ):
        sizes, runs = [varied(rng) for _ in range(100 * capacity)], {}
        for workers in ("auto", *fixed):
            began = time.monotonic()
            with in_process(kind(capacity)) as call, Pool(workers, logger=QUIET, retries=3) as pool:
                fill(pool, call, sizes, workers)
            runs[workers] = time.monotonic() - began, pool.stats().dead
        seconds, lost = runs.pop("auto")
        best = min(took for took, _ in runs.values())
        print(f"{name:34}{seconds:5.1f} s{best / seconds:6.2f}x the best fixed size{lost:5} lost")
    print("The target is 0.8x.")


def bad_day():
    rng = random.Random(0)
    rows = [rng.randint(10, 70) for _ in range(1500)]

    def ours(send):
        limits = [
            RateLimit(Api.REQUESTS, Api.WINDOW),
            RateLimit(Api.TOKENS, Api.WINDOW, cost=lambda tokens: tokens),
        ]
        with Pool("auto", logger=QUIET) as pool:
            task = pool.task(send, retries=3, breaker=True, rate_limit=limits)
            return [job.exception() for job in [task.submit(row) for row in rows]]

    def peer(stop):
        def run(send):
            window = int(Api.WINDOW * 1000)
            requests, tokens = (
                pyrate_limiter.Limiter(pyrate_limiter.Rate(n, window), buffer_ms=1)
                for n in (Api.REQUESTS, Api.TOKENS)
            )

            def limited(row):
                tokens.try_acquire(weight=row)
                requests.try_acquire()
                send(row)

            with requests, tokens, ThreadPoolExecutor(32) as executor:
                careful = retrying(limited, stop, 0.5)
                return [job.exception() for job in [executor.submit(careful, row) for row in rows]]

        return run

    # The first window's tokens need no wait.
    ideal = (sum(rows) / Api.TOKENS - 1) * Api.WINDOW + Api.OUTAGE[1] - Api.OUTAGE[0]
    print(f"{len(rows):,} rows, two quotas, an outage and 1% hung calls. Ideal: {ideal:.1f} s")
    for name, run in {
        "glasspool, retries=3": ours,
        "executor, tenacity with no end, pyrate-limiter": peer(tenacity.stop_never),
        "the same with 3 retries": peer(tenacity.stop_after_attempt(4)),
    }.items():
        seconds, calls, lost = _batch(run)
        print(
            f"{name:48}{seconds:5.1f} s {seconds / ideal:5.2f}x ideal{lost:6,} lost"
            f"{calls - len(rows) + lost:6,} failed calls",
            flush=True,
        )
    print("The target is 1.15x the ideal, with none lost.")


def _batch(run):
    calls = []
    with over_http(Api(0), timeout=10 * LENGTH) as call:

        def send(tokens):
            calls.append(tokens)
            call(tokens)

        began = time.monotonic()
        errors = run(send)
        return time.monotonic() - began, len(calls), sum(error is not None for error in errors)


def quota():
    allowance, window, windows = 100_000, 0.5, 10
    rng, starts = random.Random(0), []

    def prompt(tokens):
        starts.append((time.monotonic(), tokens))
        time.sleep(LENGTH / 4)

    pool = Pool("auto", logger=QUIET)
    task = pool.task(prompt, rate_limit=RateLimit(allowance, window, cost=lambda tokens: tokens))
    for _ in range(150 * windows):
        task.push(rng.randint(100, 2000))
    time.sleep(window * (windows + 0.5))
    pool.stop(timeout=10)
    times, costs = zip(*sorted(starts), strict=True)
    spent = [0, *accumulate(costs)]
    used = spent[bisect_left(times, times[0] + window * windows)] / allowance / windows
    # A job reads the clock a moment after its start, so the window is checked less 5 ms.
    most = max(
        spent[bisect_left(times, at + window - 0.005)] - spent[i] for i, at in enumerate(times)
    )
    print(
        f"A token quota: {used:.1%} used (target 98%), {most / allowance:.1%} in the fullest window"
    )


def empty():
    def ours(job, count):
        with Pool("auto") as pool:
            task = pool.task(job, breaker=True)
            for future in [task.submit(item) for item in range(count)]:
                future.result()

    def peer(job, count):
        with ThreadPoolExecutor() as executor:
            for future in [executor.submit(job, item) for item in range(count)]:
                future.result()

    rounds = [(rate(100_000, ours), rate(100_000, peer)) for _ in range(5)]
    speed, other = map(median, zip(*rounds, strict=True))
    print(
        f'An empty job under "auto" and a breaker: {speed:,.0f} jobs/s, the executor {other:,.0f}, '
        f"{speed / other:.2f}x (target 2x)"
    )


if __name__ == "__main__":
    sections = {section.__name__: section for section in (services, shapes, bad_day, quota, empty)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help=f"run only these of: {', '.join(sections)}")
    only = parser.parse_args().only
    if unknown := set(only) - set(sections):
        parser.error(f"no section is called {unknown.pop()}")
    for name in only or sections:
        sections[name]()
        print()
