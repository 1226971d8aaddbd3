"""The batch guide's program with real clients, against services on the loopback address."""

import pytest
import requests

from benchmarks.llm_batch import with_glasspool
from benchmarks.llm_service import Day, llm_service, reviews
from glasspool import Pool, current_job
from tests.model.test_classify import http_handler, serving


def test_no_good_row_is_lost_and_each_bad_row_is_sent_once_in_each_run(tmp_path):
    day = Day(150, 10**5, latency=(0.005, 0.05), outage=(0.3, 0.8), hangs=0.03)
    rows = reviews(200)
    with llm_service(day) as service:
        for run in (1, 2):
            results = with_glasspool(service.url, rows, 200, 10**5, tmp_path / "run.db", timeout=2)
            for row, result in zip(rows, results, strict=True):
                assert result.status_code == 400 if "BAD" in row else result == row.upper()
            counts = service.counts()
            assert (counts["400"], counts["most_for_a_bad_row"]) == (12 * run, run)
            if run == 1:
                first = counts
        assert counts["200"] == first["200"]
        assert first["hung"]


@pytest.mark.parametrize("behaviour", ["hang", "stall"])
def test_a_call_that_is_given_remaining_comes_back_to_be_retried(behaviour):
    with serving(http_handler(behaviour)) as port, Pool(1, retry_on="transient") as pool:

        @pool.task(retries=1, backoff=0, attempt_timeout=0.2)
        def fetch():
            job = current_job()
            return job.attempt == 2 or requests.post(
                f"http://127.0.0.1:{port}", timeout=job.remaining
            )

        assert fetch.call() is True


def test_a_dead_jobs_event_has_the_kind_of_its_error():
    with Pool(1) as pool:
        events = []
        pool.subscribe(events.append)
        pool.task(int).push("x")
    assert [event.kind for event in events if event.name == "job.dead"] == ["unknown"]
