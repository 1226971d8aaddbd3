"""A stored backlog in the dashboard, from a machine with no pool."""

from glasspool.attach.stored import StoreReader
from tests.dashboard.driver import dashboard, in_loop


@in_loop
async def test_a_backlog_is_paged_searched_cancelled_and_purged_with_no_process(
    make_pool, tmp_path
):
    path = str(tmp_path / "jobs.db")
    pool = make_pool(store=path, produce_only=True)
    pool.task(abs, name="send", label=lambda n: f"order {n};").push_many(range(1500))
    pool.task(abs, name="bill").push(1)
    pool.stop()
    with StoreReader(path) as reader:
        async with dashboard(reader=reader) as top:
            await top.sees("NO PROCESS", "mail")
            assert top.tiles[0] == "1,501"
            await top.press("4")
            await top.sees("Next of 1,501 queued", "order 0;", "n for more")
            await top.press("n")
            await top.sees("page 2", "order 50;", without=["order 0;"])
            await top.press("f", *"order 1234", "enter")
            await top.sees("order 1234;", without=["order 50;", "page 2"])
            await top.press("C")
            await top.sees("Cancel 1 unfinished job with 'order 1234'")
            await top.press("n", "3", "down", "P")
            await top.sees("Kept in the store: paused send")
            await top.press("C")
            await top.sees("Cancel 1,500 unfinished jobs of the task send")
            await top.press("y", "5")
            await top.sees("1,000 of the 1,500 stored", "JobCancelled")
            await top.press("1")
            await top.until(lambda: top.tiles[-1] == "1,500")
            await top.press("5", "f", *"order 12", "enter")
            await top.sees("111 of the 1,500 stored")
            await top.press("escape", "f", *'"order 12"', "enter")
            await top.sees("0 of the 1,500 stored", without=["1,000", "111"])
            await top.press("escape", "f", *'"order 12;" task:send', "enter")
            await top.sees("· 1 of the 1,500 stored")
            await top.press("escape", "f", *"task:send order 77;", "enter")
            await top.sees("1 of the 1,500 stored")
            await top.press("R", "y")
            await top.sees("Replayed 1 dead letter")
            await top.press("escape", "U")
            await top.sees("Purge 1,499 dead letters")
            await top.press("y", "1")
            await top.until(lambda: top.tiles[0] == "2")
            for tab, words in {"2": "No job is running", "8": "No process runs"}.items():
                await top.press(tab)
                await top.sees(words)


@in_loop
async def test_the_processes_of_a_store_show_with_their_hosts_and_jobs(make_pool, tmp_path, gate):
    path = str(tmp_path / "jobs.db")
    for _ in range(2):
        make_pool(1, store=path).task(lambda _: gate.wait(), name="send").push(1)
    with StoreReader(path, "mail") as reader:
        async with dashboard(reader=reader) as top:
            await top.until(lambda: top.tiles[:2] == ["0", "2"])
            await top.press("2")
            await top.sees("send", "gate.wait()")
            await top.press("7")
            await top.sees("its own host")
            await top.press("p", "8")
            await top.sees("PAUSED", "‖ paused")
    async with dashboard("mail") as top:
        await top.sees("on this host", "Kept in the store: paused")
