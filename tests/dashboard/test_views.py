"""What the tabs make of stacks, limits, stores and batches."""

import re
from dataclasses import replace

from glasspool import current_job
from glasspool.attach.reader import Reader
from glasspool.model.stats import Hold, LimitStats
from tests.attach.harness import remote
from tests.dashboard.driver import dashboard, in_loop


def hang(label):
    current_job().sleep(60)


@in_loop
async def test_identical_stacks_share_a_row_and_the_profile_names_their_line(make_pool):
    pool = make_pool(16, label=str)
    jobs = [pool.submit(hang, f"row{n}") for n in range(16)]
    async with dashboard() as top:
        await top.sees("RUNNING")
        await top.press("2")
        await top.sees("Stack of 16 hang jobs", "current_job().sleep(60)", without=["row3"])
        await top.press("c")
        await top.sees("row3", "Choose one of these jobs")
        await top.press("escape")
        await top.sees("16 jobs", without=["row3"])
        await top.press("7")
        await top.sees(
            "100%", "waits", f"test_views.py:{hang.__code__.co_firstlineno + 1}", "▸ hang"
        )
        await top.press("2", "slash", *"row12", "enter", "c", "y")
        await top.until(jobs[12].done)
    assert sum(job.done() for job in jobs) == 1


@in_loop
async def test_a_rule_that_it_has_never_heard_of_is_shown_in_its_own_words(make_pool):
    make_pool()
    snapshot = remote().snapshot()
    limits = [LimitStats("get", f"host{n}", "tide", 7, "the tide is in") for n in range(30)]
    limits.append(LimitStats("put", None, "moon", 1, "the moon is full", alarming=True))
    holds = Hold("get", "host9", "tide", 12, None), Hold("zip", None, "sun", 3, 2.0, detail="dusk")

    class Staged(Reader):
        def snapshot(self, *_):
            stats = replace(snapshot.stats, limits=tuple(limits), holds=holds, stuck=True)
            return replace(snapshot, stats=stats)

    async with dashboard(reader=Staged(remote().members)) as top:
        await top.sees("▲ moon", "the moon is full", "30 more")
        assert re.search(r"get for host9 +tide +(7 +)?12 .*the tide is in", top.text)
        await top.press("4", "enter")
        await top.sees("dusk", without=["host29"])
        await top.press("end")
        await top.sees("host29")


@in_loop
async def test_auto_and_a_tasks_own_limits_are_set_and_shown(make_pool):
    pool = make_pool()
    pool.task(hang, name="get").push("row")
    async with dashboard() as top:
        await top.sees("RUNNING")
        await top.press("w", *"many", "enter")
        await top.sees("'many' is not a size")
        await top.press("ctrl+u", *"auto", "enter")
        await top.sees("up to 256")
        await top.press("plus", "6", "enter")
        await top.sees("6 workers")
        await top.press("3", "w", "4", "enter", "l", *"9/s", "enter", "4")
        await top.until(lambda: re.search(r"get +concurrency .* 1 of 4 running", top.text))
        await top.until(lambda: re.search(r"get +rate limit .* of 9 starts", top.text))
    assert (pool.stats().max_workers, pool.stats().rate_limit) == (6, None)


@in_loop
async def test_an_open_breaker_and_its_jobs_in_backoff_show_at_80_by_24(make_pool):
    def call(number):
        raise ConnectionError("refused")

    pool = make_pool(1)
    pool.task(call, name="call", retries=3, backoff=600, breaker=True).push_many(range(10))
    async with dashboard() as top:
        await top.sees("▲ breaker", "open for")
        await top.until(lambda: int(top.tiles[0]) + int(top.tiles[2]) == 10 and int(top.tiles[2]))


@in_loop
async def test_a_stuck_pool_and_a_worker_in_a_handler(make_pool, gate):
    stuck = make_pool(1, name="stuck")
    stuck.task(gate.wait, name="hang", attempt_timeout=0.01).push_many([60, 60])
    handling = make_pool(name="handling", on_dead_letter=lambda letter: gate.wait(60))
    handling.task(int).push("x")
    async with dashboard("stuck") as top:
        await top.sees("▲ STUCK", "1 overdue")
    async with dashboard("handling") as top:
        await top.sees("1 in handler")
        await top.press("2")
        await top.sees("in handler", "gate.wait(60)", without=["1 in handler"])


@in_loop
async def test_a_batch_shows_its_progress_and_time_left(make_pool, gate):
    pool = make_pool()
    pool.task(lambda n: n < 25 or gate.wait(60), name="load").push_many(range(100))
    async with dashboard() as top:
        await top.sees("25%  load: 25 done, 75 to go, about")


def send(number: int) -> None:
    pass


@in_loop
async def test_a_stored_backlog_that_two_pools_share_counts_once(make_pool, tmp_path):
    for _ in range(2):
        pool = make_pool(store=tmp_path / "jobs.db", produce_only=True)
        pool.task(send).push_many(range(30))
    async with dashboard("mail") as top:
        await top.sees("Stores", "not consuming", "4 workers")
        await top.until(lambda: top.tiles[0] == "60")
