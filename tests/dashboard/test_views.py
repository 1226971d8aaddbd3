"""What the tabs make of stacks, limits, stores and batches."""

import re
from dataclasses import replace

from glasspool import current_job
from glasspool.control.together import Together
from glasspool.records.stats import Hold, LimitStats
from tests.control.harness import remote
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

    class Staged(Together):
        def snapshot(self, *_):
            stats = replace(snapshot.stats, limits=tuple(limits), holds=holds, stuck=True)
            return replace(snapshot, stats=stats)

    async with dashboard(reader=Staged("mail", {})) as top:
        await top.sees("▲ moon", "the moon is full", "30 more")
        assert re.search(r"get for host9 +tide +7 +12 .*the tide is in", top.text)
        await top.press("4", "enter")
        await top.sees("dusk", without=["host29"])
        await top.press("end")
        await top.sees("host29")
