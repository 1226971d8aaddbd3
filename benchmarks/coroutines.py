"""Coroutines as tasks, beside plain asyncio programs.

`waits` runs 1,000 coroutines at once, each waiting half a second. `rows` is the job of
`benchmarks.llm_batch` with one shared `AsyncOpenAI`, and takes a little over a minute a side.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from functools import partial

from openai import AsyncOpenAI

from benchmarks import llm_peer
from benchmarks.llm_batch import MARGIN, QUIET, TIMEOUT, measure
from benchmarks.llm_service import Day, llm_service, reviews, tokens
from glasspool import Pool, RateLimit

AT_ONCE, WAIT = 1000, 0.5


async def wait(item):
    await asyncio.sleep(WAIT)
    return item


async def with_a_semaphore(items):
    places = asyncio.Semaphore(AT_ONCE)

    async def limited(item):
        async with places:
            return await wait(item)

    return await asyncio.gather(*map(limited, items))


async def with_acall(items):
    async with Pool(AT_ONCE) as pool:
        return await asyncio.gather(*map(pool.task(wait).acall, items))


def with_imap(items):
    with Pool(AT_ONCE) as pool:
        return list(pool.task(wait).imap(items))


def timed(program, jobs):
    """The seconds that a whole program takes, with the start and the end of its pool."""
    began = time.perf_counter()
    results = program(range(jobs))
    assert (asyncio.run(results) if asyncio.iscoroutine(results) else results) == list(range(jobs))
    return time.perf_counter() - began


def waits(rounds=3):
    for jobs in (AT_ONCE, 10 * AT_ONCE):
        programs = with_a_semaphore, with_acall, with_imap
        times = [[timed(program, jobs) for program in programs] for _ in range(rounds)]
        peer, acall, imap = map(statistics.median, zip(*times, strict=True))
        print(
            f"{jobs:6,} waits, {AT_ONCE:,} at once: the peer takes {peer:.2f} s; of its speed, "
            f"acall has {peer / acall:.2f}x and imap {peer / imap:.2f}x (target 0.9x)",
            flush=True,
        )


def with_glasspool(url, rows, requests_a_second, tokens_a_second, checkpoint, workers):
    client = AsyncOpenAI(base_url=url, api_key="none", max_retries=0)
    with Pool(workers, name="reviews", logger=QUIET) as pool:

        @pool.task(
            rate_limit=[
                f"{requests_a_second}/s",
                f"{requests_a_second // 10 + 1}/100ms",  # This spreads each second's calls out.
                RateLimit(tokens_a_second, cost=tokens),
            ],
            retries=3,
            retry_on="transient",
            attempt_timeout=TIMEOUT,
            breaker=True,
        )
        async def summarise(text):
            messages = [{"role": "user", "content": text}]
            reply = await client.chat.completions.create(model="m", messages=messages)
            return reply.choices[0].message.content

        # Like the peer, it may run any distance ahead of a slow row.
        options = {"checkpoint": checkpoint, "buffersize": len(rows), "return_exceptions": True}
        results = list(summarise.imap(rows, **options))
        pool.task(client.close).call()
        return results


def compare_rows(count, workers):
    rows, down_at = reviews(count), count / 250
    day = Day(outage=(down_at, down_at + 10))
    quotas = int(day.requests_a_second * MARGIN), int(day.tokens_a_second * MARGIN)
    print(f"{'':22} seconds   lost    paid   429   503  hung   400  most for a row")
    with llm_service(day) as service, tempfile.TemporaryDirectory() as folder:
        run = partial(with_glasspool, service.url, rows, *quotas, f"{folder}/run.db", workers)
        ours = measure("glasspool", service, rows, run)
    with llm_service(day) as service:
        batch = llm_peer.run_batch(service.url, rows, *quotas, tokens, TIMEOUT)
        peer = measure("asyncio with tenacity", service, rows, partial(asyncio.run, batch))
    print(f"Time: {ours[0] / peer[0]:.2f}x the peer's (target 1x at most, with no row lost)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["waits", "rows"])
    parser.add_argument("--rows", type=int, default=5000)
    parser.add_argument("--workers", type=int, help="a fixed size for rows, in place of auto")
    options = parser.parse_args()
    if options.only != "rows":
        waits()
    if options.only != "waits":
        compare_rows(options.rows, options.workers or "auto")


if __name__ == "__main__":
    main()
