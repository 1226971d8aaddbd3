"""The real app on a pool in another process."""

from glasspool.attach.records import find
from glasspool_dashboard import reading
from glasspool_dashboard.charts import Tile
from tests.attach.harness import GATED, remote
from tests.dashboard.driver import dashboard, in_loop
from tests.support import PATIENCE


@in_loop
async def test_it_reads_the_counts_and_drains(program):
    child = program(GATED)
    async with dashboard() as top:
        await top.sees("RUNNING", "mail", f"pid {child.pid}", "1 stored")
        assert top.tiles == ["18", "2", "0", "0", "1"]
        await top.press("d")
        await top.sees("Drain mail?", "finish 20 accepted jobs")
        await top.press("y")
        await top.sees("DRAINING", "0 done, 20 to go")
        child.go()
        await top.sees("STOPPED", "Drained: every accepted job has ended", without=["x stop"])
        assert top.tiles == ["0", "0", "0", "20", "1"]
        assert "/s " not in top.text.split("Findings")[0]
    assert child.line() == "succeeded 20 discarded 0"


@in_loop
async def test_a_pool_that_answers_at_once_is_never_drawn_empty(program, monkeypatch):
    monkeypatch.setattr(reading, "GLANCE", PATIENCE)
    drawn, render = [], Tile.render
    monkeypatch.setattr(Tile, "render", lambda tile: drawn.append(tile.value) or render(tile))
    program(GATED)
    async with dashboard() as top:
        await top.sees("RUNNING")
    assert sorted(drawn[:5]) == [0, 0, 1, 2, 18]


@in_loop
async def test_a_pool_that_is_slow_to_answer_does_not_hold_up_the_screen(program):
    child = program(GATED)
    pool = remote()
    child.freeze()
    async with dashboard(reader=pool) as top:
        await top.sees("CONNECTING", "q quit")


@in_loop
async def test_it_stops_only_after_a_yes(program):
    child = program(GATED)
    async with dashboard(f"{child.pid}/mail") as top:
        await top.sees("RUNNING")
        await top.press("x", "enter", "n", "x", "escape", "p")
        await top.sees("PAUSED")
        await top.press("x")
        await top.sees("Stop mail?", "drop 18 waiting jobs")
        await top.press("y")
        await top.sees("STOPPED", "18 jobs dropped unstarted")
        for tab in "12345786":
            await top.press(tab)
        await top.sees("pool.stopped")
    assert child.line() == "succeeded 0 discarded 18"


@in_loop
async def test_it_waits_for_a_pool_then_outlives_its_freeze_and_its_death(program, monkeypatch):
    monkeypatch.setattr(reading, "ANSWER_TIMEOUT", 0.5)
    async with dashboard("mail") as top:
        await top.sees("Waiting for the pool 'mail'")
        child = program(GATED)
        await top.sees("RUNNING")
        await top.until(lambda: find("mail").tracks)
        child.freeze()
        await top.sees("NOT ANSWERING", "last figures", "x stop")
        await top.press("3")
        await top.sees("bounce")
        await top.press("2", "left_square_bracket")
        await top.sees("HISTORY", "▸ send")
        await top.press("escape")
        await top.sees("NOT ANSWERING", "Not known")
        child.thaw()
        await top.sees("RUNNING")
        child.kill()
        await top.sees("KILLED", "Not live", "2 running and 18 waiting jobs lost")
        successor = program(GATED)
        await top.sees("RUNNING", f"pid {successor.pid}", without=["Not live"])


@in_loop
async def test_the_list_of_several_pools_is_live(program, make_pool, monkeypatch):
    monkeypatch.setattr(reading, "ANSWER_TIMEOUT", 0.5)
    child, web, _ = program(GATED), make_pool(name="web"), make_pool(name="zip")
    async with dashboard() as top:
        await top.sees("3 pools", "mail", "web", "zip")
        await top.press("down", "enter")
        await top.sees("RUNNING  web")
        await top.press("escape")
        await top.sees("3 pools")
        web.drain()
        child.freeze()
        await top.sees("■ ended", "? not answering")
        await top.press("slash", *"zi", "enter")
        await top.sees("zip", without=["web"])
        await top.press("enter")
        await top.sees("RUNNING  zip")


@in_loop
async def test_a_killed_pool_with_no_record_is_not_called_healthy_or_empty(program, monkeypatch):
    monkeypatch.setenv("GLASSPOOL_RECORD", "0")
    child = program(GATED)
    async with dashboard() as top:
        await top.sees("Nothing looks wrong")
        child.kill()
        await top.sees("ENDED", "Not known", without=["Nothing looks wrong"])
        for tab, title in {"2": "Running", "4": "Next of", "5": "By error"}.items():
            await top.press(tab)
            await top.sees(title, "Not known")
        await top.press("left_square_bracket")
        await top.sees("There is no history")
