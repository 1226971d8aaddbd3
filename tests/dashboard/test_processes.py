"""Pools of one name in several processes, and the records that they leave."""

import os

from glasspool.attach.records import find, load
from glasspool.attach.wire import Order
from tests.attach.harness import GATED, found, glasspool, remote
from tests.dashboard.driver import dashboard, in_loop
from tests.support import until


def each(name="mail"):
    return {pool.last.pid: pool.last.stats for pool in found(name)}


def recorded(condition):
    return any(condition(track.last) for track in find("mail").tracks)


@in_loop
async def test_every_tab_adds_them_up_and_keys_steer_them_all(program):
    pids = [str(program(GATED).pid) for _ in range(2)]
    async with dashboard("mail", size=(100, 30)) as top:
        await top.sees("2 processes", "4 workers", "2 stored")
        assert top.tiles == ["36", "4", "0", "0", "2", "2"]
        for tab, words in {"2": ["send"], "4": pids, "6": pids, "8": pids}.items():
            await top.press(tab)
            await top.sees(*words)
        await top.press("p", "plus")
        await top.sees("PAUSED", "6 workers")
        assert [(one.state, one.max_workers) for one in each().values()] == [("paused", 3)] * 2
        await top.press("x")
        await top.sees("Stop mail in each of 2 processes?", "drop 36 waiting jobs")
        await top.press("y")
        await top.sees("STOPPED", "36 jobs dropped unstarted")


@in_loop
async def test_a_job_a_letter_and_an_opened_process_are_steered_alone(program):
    """Both processes give their jobs and letters the same ids."""
    first, second = sorted(program(GATED).pid for _ in range(2))
    async with dashboard("mail") as top:
        await top.sees("2 processes")
        await top.press("4", "slash", *str(second), "enter")
        await top.sees(str(second), without=[str(first)])
        await top.press("c", "y")
        await top.until(lambda: each()[second].dead == 2)
        await top.press("5")
        await top.sees("no such mailbox")
        await top.press("enter", "slash", *str(first), "enter")
        await top.sees(str(first), without=[str(second)])
        await top.press("u", "y")
        await top.until(lambda: not each()[first].dead_letters_stored)
        await top.press("8", "slash", *str(second), "enter")
        await top.sees(str(second), "running")
        await top.press("enter")
        await top.sees(f"pid {second}", "p pause")
        await top.press("p")
        await top.sees("PAUSED")
        await top.press("escape", "escape")
        await top.sees("2 processes", "‖ paused", "● running")
    states = {pid: (s.state, s.queued, s.dead_letters_stored) for pid, s in each().items()}
    assert states == {first: ("running", 18, 0), second: ("paused", 17, 2)}


@in_loop
async def test_a_frozen_process_is_named_and_its_record_opens_once_it_is_killed(program):
    frozen, other = program(GATED), program(GATED)
    async with dashboard("mail") as top:
        await top.sees("2 processes")
        await top.until(lambda: recorded(lambda shot: shot.pid == frozen.pid))
        frozen.freeze()
        other.go()
        await top.sees(f"No answer from pid {frozen.pid}")
        await top.until(lambda: top.tiles[:4] == ["18", "2", "0", "20"])
        frozen.kill()
        await top.press("8")
        await top.sees(
            "■ killed", f"Pid {frozen.pid} was killed with 2 running", without=["No answer"]
        )
        await top.press("end", "enter")
        await top.sees("KILLED", f"pid {frozen.pid}", "cannot be steered", without=["d drain"])
        await top.press("2")
        await top.sees("▸ send")


@in_loop
async def test_history_shows_an_earlier_moment_and_steers_nothing(program):
    child = program(GATED)
    async with dashboard("mail") as top:
        await top.until(lambda: recorded(lambda shot: shot.stats.queued == 18))
        child.go()
        await top.until(lambda: top.tiles[:4] == ["0", "0", "0", "20"])
        remote().steer(Order("resize", 5))
        await top.press("6")
        await top.sees("pool.steered")
        await top.press("left_curly_bracket", "left_curly_bracket", "p")
        await top.sees("HISTORY", "Not live", "job.dead", without=["pool.steered", "p pause"])
        await top.press("1", "p")
        await top.until(lambda: top.tiles[:4] == ["18", "2", "0", "0"])
        await top.press("escape", "6")
        await top.sees("RUNNING", "pool.steered", without=["Not live"])
    assert each()[child.pid].state == "running"


@in_loop
async def test_a_killed_process_opens_by_its_pid_and_from_a_file(program, home, tmp_path):
    child = program(GATED)
    async with dashboard(str(child.pid)) as top:
        await top.until(lambda: recorded(bool))
        child.kill()
        await top.sees("KILLED")
    async with dashboard(str(child.pid)) as top:
        await top.sees("KILLED", "18 waiting jobs lost")
    (path := tmp_path / "mail.json").write_text(glasspool("dump", child.pid).stdout)
    for name in os.listdir(home):
        os.remove(os.path.join(home, name))
    async with dashboard(reader=load(str(path)).last()) as top:
        await top.sees("KILLED", "18 waiting jobs lost", without=["Nothing looks wrong"])
        for tab, word in {"2": "▸ send", "4": "queued", "5": "no such mailbox"}.items():
            await top.press(tab)
            await top.sees(word)
        await top.press("x", "R", "question_mark")
        await top.sees("leave the pool running")


@in_loop
async def test_a_process_that_was_frozen_before_the_start_is_read_from_its_record(program):
    child = program(GATED)
    until(lambda: recorded(bool))
    child.freeze()
    async with dashboard("mail") as top:
        await top.sees("? not answering", "did not answer")
        await top.press("enter")
        await top.sees("RECORD", "Not live")
        assert top.tiles[:2] == ["18", "2"]
    program(GATED)
    async with dashboard("mail") as top:
        await top.sees(f"No answer from pid {child.pid}")
        await top.press("8")
        await top.sees(f"{child.pid}  ", "? not answering")
        await top.press("enter")
        await top.sees("RECORD", f"pid {child.pid}")
