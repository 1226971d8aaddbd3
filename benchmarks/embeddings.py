"""Embed 20,000 texts in calls of 100 with the openai client, with a kill and a shuffled resume.

Five texts are bad. The service is on the loopback address. It prints the calls of both runs beside
the 200 that the texts need, and exits with an error if any vector is wrong or missing.
"""

import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.llm_service import Day, llm_service, reviews

TEXTS, BAD, BATCH, WORKERS = 20_000, 5, 100, 8
CALM = Day(10**6, 10**9, latency=(0.05, 0.3), outage=(0, 0), hangs=0)


def embed_all(url, path, seed):
    """Run the user's program, and print the texts that failed."""
    import numpy as np
    from openai import OpenAI

    from glasspool import Pool

    client = OpenAI(base_url=url, api_key="none", max_retries=0)
    texts = reviews(TEXTS, BAD)
    random.Random(seed).shuffle(texts)

    with Pool(WORKERS) as pool:

        @pool.task(retries=3, retry_on="transient")
        def embed(texts: list[str]) -> np.ndarray:
            reply = client.embeddings.create(model="m", input=texts)
            return np.array([each.embedding for each in reply.data], dtype="float32")

        vectors = list(embed.imap(texts, batch=BATCH, checkpoint=path, return_exceptions=True))

    failed = []
    for text, vector in zip(texts, vectors, strict=True):
        if isinstance(vector, Exception):
            failed.append(text)
        else:
            assert vector[0] == len(text)  # The service's vector starts with the text's length.
    print(json.dumps(failed))


def main():
    with tempfile.TemporaryDirectory() as folder, llm_service(CALM) as service:

        def start(seed):
            arguments = [service.url, str(Path(folder, "vectors.db")), str(seed)]
            command = [sys.executable, "-m", "benchmarks.embeddings", *arguments]
            return subprocess.Popen(command, stdout=subprocess.PIPE)

        def calls():
            counts = service.counts()
            return counts["200"] + counts["400"]

        def finish(seed):
            with start(seed) as run:
                output, _ = run.communicate()
            assert run.returncode == 0
            assert sorted(json.loads(output)) == sorted(
                t for t in reviews(TEXTS, BAD) if "BAD" in t
            )
            return calls()

        needed = TEXTS // BATCH
        with start(1) as first:
            while calls() < needed // 2 and first.poll() is None:
                time.sleep(0.02)
            first.kill()
        assert first.returncode == -signal.SIGKILL
        before, total, again = calls(), finish(2), finish(3)

    print(f"{TEXTS:,} texts, killed after {before} calls: only the {BAD} bad ones failed")
    print(f"{total} calls in all, {total / needed:.2f}x the {needed} needed (target: under 300)")
    print(f"a third run, with only the bad texts left: {again - total} calls")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        embed_all(sys.argv[1], sys.argv[2], int(sys.argv[3]))
    else:
        main()
