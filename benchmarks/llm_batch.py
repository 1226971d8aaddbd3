"""The batch guide's program on a bad day, beside a careful asyncio program.

Both use the real openai SDK against a loopback service with a request quota, a token quota,
latencies from 0.1 to 5 s, an outage, hung calls and twelve rows that get a 400. Each side takes a
little over a minute.
"""

import argparse
import asyncio
import logging
import tempfile
import time

from openai import OpenAI

from benchmarks import llm_peer
from benchmarks.llm_service import Day, llm_service, reviews, tokens
from glasspool import Pool, RateLimit, current_job

QUIET = logging.Logger("quiet", logging.CRITICAL)
TIMEOUT = 10
MARGIN = 0.95  # Both sides keep this far under the quotas, as calls reach the service unevenly.


def with_glasspool(url, rows, requests_a_second, tokens_a_second, checkpoint, timeout=TIMEOUT):
    """The program of docs/api-batch.md, with this service's quotas."""
    with (
        OpenAI(base_url=url, api_key="none", max_retries=0) as client,
        Pool("auto", name="reviews", logger=QUIET) as pool,
    ):

        @pool.task(
            rate_limit=[RateLimit(requests_a_second), RateLimit(tokens_a_second, cost=tokens)],
            retries=3,
            retry_on="transient",
            attempt_timeout=timeout,
            idempotent=True,
            breaker=True,
        )
        def summarise(text):
            reply = client.chat.completions.create(
                model="m",
                messages=[{"role": "user", "content": text}],
                timeout=current_job().remaining,
            )
            return reply.choices[0].message.content

        return list(summarise.imap(rows, checkpoint=checkpoint, return_exceptions=True))


def measure(name, service, rows, run):
    """Run one program, check each of its answers, and print a line."""
    before, began = service.counts(), time.monotonic()
    results = run()
    seconds, counts = time.monotonic() - began, service.counts() - before
    pairs = zip(rows, results, strict=True)
    lost = sum(result != row.upper() for row, result in pairs if "BAD" not in row)
    failed = counts["429"] + counts["503"]
    print(
        f"{name:22}{seconds:8.1f}{lost:7}{counts['200']:8}{counts['429']:6}{counts['503']:6}"
        f"{counts['hung']:6}{counts['400']:6}{counts['most_for_a_bad_row']:16}",
        flush=True,
    )
    return seconds, failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5000)
    parser.add_argument("--outage", type=float, default=10, help="its length in seconds")
    options = parser.parse_args()
    rows, down_at = reviews(options.rows), options.rows / 250
    day = Day(outage=(down_at, down_at + options.outage))
    quotas = int(day.requests_a_second * MARGIN), int(day.tokens_a_second * MARGIN)
    print(f"{'':22} seconds   lost    paid   429   503  hung   400  most for a row")
    with llm_service(day) as service, tempfile.TemporaryDirectory() as folder:

        def run_ours():
            return with_glasspool(service.url, rows, *quotas, f"{folder}/run.db")

        ours = measure("glasspool", service, rows, run_ours)
        measure("glasspool, run again", service, rows, run_ours)
    with llm_service(day) as service:
        batch = llm_peer.run_batch(service.url, rows, *quotas, tokens, TIMEOUT)
        peer = measure("asyncio with tenacity", service, rows, lambda: asyncio.run(batch))
    print(f"Time: {ours[0] / peer[0]:.2f}x the peer's (target 1x at most)")
    print(f"429s and 503s: {ours[1] / max(peer[1], 1):.2f}x the peer's (target under 0.2x)")


if __name__ == "__main__":
    main()
