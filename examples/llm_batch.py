"""Classify reviews with an LLM-style API, within its quotas, in a batch that resumes.

Run `pip install tqdm`, then `python examples/llm_batch.py [REVIEWS]`. Kill it and run it again: it
pays only for the answers that are not yet in reviews.db. Delete that file to start afresh.
"""

import json
import sys
from collections import Counter
from dataclasses import dataclass
from urllib.request import urlopen

from local_llm import llm
from tqdm import tqdm

from glasspool import Pool, RateLimit, current_job


@dataclass(frozen=True)
class Review:
    id: int
    text: str


@dataclass(frozen=True)
class Verdict:
    mood: str
    tokens: int


def tokens(review: Review) -> int:
    """An estimate for the prompt and the answer."""
    return len(review.text) // 4 + 10


def load_reviews(count: int) -> list[Review]:
    openings = ("It broke in a day. ", "I love it. ", "It works well. ")
    return [Review(n, openings[n % 3] + "There is more to say. " * (n % 20)) for n in range(count)]


def main(count: int = 2000) -> None:
    moods: Counter[str] = Counter()
    with llm(outage_at=100) as api, Pool(16, name="reviews") as pool:

        @pool.task(
            name="classify",  # The saved results belong to this name.
            rate_limit=[RateLimit(20, per=0.1), RateLimit(1200, per=0.1, cost=tokens)],
            breaker=True,  # During an outage the batch waits, and no row dies.
            attempt_timeout=30,
            retries=3,
            retry_on="transient",  # A retry also waits as long as Retry-After says.
        )
        def classify(review: Review) -> Verdict:
            request = json.dumps({"prompt": review.text}).encode()
            with urlopen(api.url, request, timeout=current_job().remaining) as response:
                answer = json.load(response)
            return Verdict(answer["text"], answer["tokens"])

        verdicts = classify.imap(
            load_reviews(count),
            checkpoint="reviews.db",
            version="1",  # Without this, the service's new address would count as a change.
            ordered=False,
            return_exceptions=True,
        )
        for verdict in tqdm(verdicts, unit="review"):
            moods["failed" if isinstance(verdict, Exception) else verdict.mood] += 1

    print(", ".join(f"{moods[mood]:,} {mood}" for mood in ("positive", "negative", "failed")))
    print(f"{api.answers:,} answers paid for in this run")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
