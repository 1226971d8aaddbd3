"""Each tab and key, on a pool in this process, through its socket."""

import re

import pytest

from glasspool import RateLimit, current_job
from glasspool_dashboard.charts import ceiling, resample
from tests.attach.harness import NASTY, bury, harmless
from tests.dashboard.driver import dashboard, in_loop


def snooze(label):
    current_job().sleep(60)


@in_loop
async def test_pause_resize_limit_and_quit(make_pool):
    pool = make_pool()
    async with dashboard() as top:
        await top.sees("RUNNING", "Nothing looks wrong")
        await top.press("p", "plus", "plus", "plus", "minus")
        await top.sees("PAUSED", "p resume")
        await top.until(lambda: pool.stats().max_workers == 4)
        await top.press("p", "l", *"9", "enter")
        await top.sees("is not a rate")
        await top.press("slash", "s", "enter")
        await top.sees("RUNNING", "limit 9/s")
        await top.press("q")
        assert top.app.return_code == 0
    assert (pool.state, pool.stats().rate_limit) == ("running", RateLimit(9))


@in_loop
async def test_a_task_in_memory_is_paused_and_resumed(make_pool):
    task = make_pool().task(abs, name="send")
    task.call(1)
    async with dashboard() as top:
        await top.sees("RUNNING")
        await top.press("3")
        await top.sees("send")
        await top.press("P")
        await top.sees("send  paused")
        job = task.submit(-2)
        await top.press("P")
        await top.until(job.done)


@in_loop
async def test_read_only_hides_and_ignores_the_actions(make_pool):
    pool = make_pool()
    bury(pool, "get", "a")
    before = pool.stats()
    async with dashboard(read_only=True) as top:
        await top.sees("RUNNING", "read-only", without=["drain", "stop", "replay"])
        await top.press("p", "plus", "d", "y", "x", "y", "R", "y", "U", "y", "question_mark")
        await top.sees("leave the pool running", without=["drain", "purge"])
    assert pool.stats() == before


@in_loop
async def test_a_live_stack_and_cancelling_its_job(make_pool):
    pool = make_pool(label=str)
    jobs = {name: pool.submit(snooze, name) for name in ("apple", "banana", "cherry")}
    async with dashboard() as top:
        await top.sees("RUNNING")
        await top.press("4")
        await top.sees("cherry", "queued")
        await top.press("c", "y")
        await top.until(jobs["cherry"].cancelled)
        await top.press("2")
        await top.sees("apple", "banana", "current_job().sleep(60)")
        await top.press("slash", *"ban", "enter")
        await top.sees("banana", without=["apple"])
        await top.press("c", "y")
        await top.until(jobs["banana"].done)
        await top.press("escape")
        await top.sees("apple", without=["banana"])
    assert jobs["apple"].running()


@in_loop
async def test_dead_letters_one_a_group_and_all(make_pool):
    pool = make_pool(1)
    again = bury(pool, "get", "row 1", "row 2", "row 3", "row 4")
    bury(pool, "put", "disk 1", "disk 2")
    bury(pool, "zip", "odd")
    async with dashboard() as top:
        await top.sees("7 stored")
        await top.press("5")
        await top.sees("row 4", "disk 2", "raise ValueError(message)", without=["row 1"])
        await top.press("enter")
        await top.sees("row 1")
        await top.press("down", "r", "y")
        await top.until(lambda: again == ["row 3"])
        await top.press("escape", "down", "u")
        await top.sees("2 dead letters of the task put")
        await top.press("y")
        await top.until(lambda: len(pool.dead_letters()) == 4)
        await top.press("R", "y")
        await top.sees("No dead letters.")
        await top.until(lambda: len(again) == 4)


@in_loop
async def test_the_events_are_live_filtered_and_honest_about_gaps(make_pool):
    pool = make_pool()
    async with dashboard() as top:
        await top.press("6")
        await top.sees("pool.started")
        await top.press("1")
        for _ in range(1000):
            pool.pause()
            pool.resume()
        bury(pool, "get", "a")
        await top.press("6")
        await top.sees("skipped", "pool.paused", "job.dead")
        await top.press("slash", *"job.", "enter", "v")
        await top.sees("job.dead", "All events", without=["pool.paused"])
        await top.until(lambda: pool.submit(abs, 1).result() and "job.succeeded" in top.text)


@in_loop
async def test_limits_and_findings_are_shown(make_pool):
    pool = make_pool()
    pool.task(str, name="get", key=str, rate_limit=RateLimit(1, 60)).push_many(["a.test"] * 4)
    async with dashboard() as top:
        await top.sees("Held by a rate limit", "→ More workers will not help")
        await top.press("4")
        await top.sees("get for a.test  rate limit")
        assert re.search(r"get for a.test  rate limit .* 3  ", top.text)


@pytest.mark.parametrize(
    ("size", "light"), [((80, 24), False), ((200, 50), True), ((20, 6), False)]
)
@in_loop
async def test_hostile_text_is_only_text_on_every_screen(make_pool, size, light):
    text = NASTY + "漢字" * 500_000
    pool = make_pool(1, name=text, label=lambda *_: text)
    bury(pool, text, text)
    pool.task(snooze, name=text, key=str, max_concurrency=1).push_many([text] * 2)
    async with dashboard(size=size, light=light) as top:
        await top.sees("RUNNING")
        for key in [*"d", "n", *"2cn34cn5rn", "enter", "6", "7", "8", "1", "escape"]:
            await top.press(key)
            await top.sees(*["[/oops]"] * (size[0] > 20))
            assert harmless(top.text)
    assert pool.state == "running"


def test_a_charts_scale_and_columns():
    assert [ceiling(value) for value in (2, 2.1, 8, 85, 1234, 0.031)] == [2, 3, 8, 100, 2000, 0.04]
    series = [(1.0, 1.0), (2.0, None), (3.0, 3.0), (4.0, 5.0)]
    assert str(resample(series, span=5, width=5)) == "[nan, 1.0, nan, 3.0, 5.0]"
    assert resample(series, span=4, width=2) == [1.0, 4.0]
