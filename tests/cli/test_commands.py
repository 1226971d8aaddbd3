"""The commands, against real pools through their sockets."""

import json
import os
import pwd
import re

import pytest
from click.testing import CliRunner

from glasspool import RateLimit, current_job
from glasspool.attach.wire import DEAD, Filter
from glasspool.cli.main import main
from tests.attach.harness import GATED, NASTY, bury, harmless, remote
from tests.support import until


def run(*args, code=0):
    result = CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False, color=False)
    assert result.exit_code == code, result.output
    return result.output


def records(*args):
    return json.loads(run(*args, "--json"))


def test_every_command_has_help():
    listing = run("--help")
    for name in main.list_commands(None):
        assert f"  {name} " in listing
        assert "Usage:" in run(name, "--help")


def test_with_no_pool():
    assert "No pools" in run("ls")
    assert records("ls") == []
    assert "no pools are running" in run("stats", code=1)
    assert "needs a terminal" in run("top", code=1)


def test_ls_and_stats_of_another_process(program):
    child = program(GATED)
    assert run("ls").split("\n")[1].split()[:5] == [
        *(f"{child.pid}/mail", "python", "running", "2/2", "18")
    ]
    for command in ("ls", "stats"):
        (found,) = records(command)
        counts = [found[name] for name in ("pid", "name", "queued", "in_flight", "retries", "dead")]
        assert counts == [child.pid, "mail", 18, 2, 1, 1]
    assert found["tasks"]["send"]["submitted"] == 20
    assert "queued     18" in run("stats")


def test_stats_shows_what_a_limit_holds_and_the_finding(make_pool):
    task = make_pool().task(str, name="get", key=str, rate_limit=RateLimit(1, 60))
    task.push_many(["a.test"] * 4)
    until(lambda: records("stats")[0]["findings"])
    assert re.search(r"get for a.test +rate limit +\S+ +3 +in ", run("stats"))
    assert "! Held by a rate limit" in run("stats")


def test_targets(make_pool):
    mail, web, pid = make_pool(name="mail"), make_pool(name="web/api"), os.getpid()
    for target, count in [("mail", 1), (pid, 2), (f"{pid}/web/api", 1), ("web/api", 1)]:
        assert len(records("stats", target)) == count
    unknown = run("stats", "mial", code=1)
    assert f"{pid}/mail" in unknown
    assert f"{pid}/web/api" in unknown
    for ambiguous in (["pause"], ["pause", pid], ["stop", "--yes"], ["resize", 3]):
        assert "--all" in run(*ambiguous, code=1)
    assert (mail.state, web.state) == ("running", "running")
    run("pause", "--all")
    run("resume", "mail")
    assert (mail.state, web.state) == ("running", "paused")


def test_pools_of_one_name_in_one_process_can_be_told_apart(make_pool):
    first, second = make_pool(), make_pool()
    run("pause", run("ls").split("\n")[2].split()[0])
    assert (first.state, second.state) == ("running", "paused")


def test_steering_is_done_and_logged_with_who_asked(make_pool, caplog):
    pool = make_pool()
    assert "resized to 5 workers" in run("resize", "mail", 5)
    run("rate", "600/min")
    assert (pool.stats().max_workers, pool.stats().rate_limit) == (5, RateLimit(600, 60))
    run("rate", "mail", "off")
    assert pool.stats().rate_limit is None
    steered = [event for event in records("events") if event["name"] == "pool.steered"]
    assert [event["detail"] for event in steered] == [
        *("resized to 5 workers", "rate limit set to 600/60s", "rate limit removed")
    ]
    assert steered[0]["by"].startswith(pwd.getpwuid(os.geteuid()).pw_name)
    assert f"pid {os.getpid()}" in steered[0]["by"]
    assert steered[0]["by"] in caplog.text


@pytest.mark.parametrize(
    "args",
    ["resize", "resize mail", "resize 0", "resize 2.5", "rate 10", "cancel", "purge --id ,"],
)
def test_bad_values_are_refused(make_pool, args):
    pool = make_pool()
    before = pool.stats()
    assert "Error" in run(*args.split(), code=2)
    assert pool.stats() == before


def test_a_pid_is_not_taken_for_a_number_of_workers(program):
    pid = until(lambda: (pid := program(GATED).pid) > 64 and pid)
    assert "is the pool's pid" in run("resize", pid, "--all", code=2)


def test_jobs_and_cancel(make_pool):
    def snooze():
        current_job().sleep(60)

    pool = make_pool(1, label=lambda: "zzz")
    running, waiting = pool.submit(snooze), pool.submit(snooze)
    until(lambda: "current_job().sleep(60)" in run("jobs", "--stacks"))
    assert [(job["id"], job["label"], job["attempt"]) for job in records("jobs")] == [
        (running.id, "zzz", 1)
    ]
    assert [job["id"] for job in records("jobs", "--waiting")] == [waiting.id]
    assert "cancelled 1 job" in run("cancel", waiting.id)
    until(waiting.cancelled)
    assert "had started" in run("cancel", "mail", f"#{running.id}")
    assert pool.wait_idle(10)
    assert "no unfinished job" in run("cancel", running.id, code=1)


def test_dead_replay_and_purge(make_pool):
    pool = make_pool(1)
    again, _ = bury(pool, "get", *"abc"), bury(pool, "put", *"de")
    a, b, _ = records("dead", "--task", "get")
    assert (a["error"], a["attempts"], a["task"]) == ("ValueError: a", 1, "get")
    assert "raise ValueError(message)" in run("dead", "--id", a["id"])
    assert "replayed 1 dead letter" in run("replay", "--id", a["id"])
    assert "no dead letter with the id" in run("replay", "--id", a["id"], code=1)
    assert "no dead letter of the task" in run("purge", "--task", "got", "--yes", code=1)
    assert "purged 1" in run("purge", "--id", b["id"], "--yes")
    assert "purged 2" in run("purge", "--task", "put", "-y")
    assert "replayed 1" in run("replay")
    pool.wait_idle()
    assert (again, pool.dead_letters()) == (["a", "c"], [])


def test_a_letter_that_cannot_be_replayed_is_a_refusal(make_pool):
    pool = make_pool()
    pool.submit(int, "x").exception()
    assert "only a pushed job" in run("replay", code=1)
    assert len(pool.dead_letters()) == 1


@pytest.mark.parametrize("command", ["drain", "stop", "purge"])
def test_without_a_terminal_it_will_not_guess_a_yes(make_pool, command):
    pool = make_pool()
    bury(pool, "get", "a")
    result = CliRunner().invoke(main, [command], input="y\n")
    assert (result.exit_code, "--yes" in result.output) == (1, True)
    assert (pool.state, len(pool.dead_letters())) == ("running", 1)


def test_hostile_text_is_harmless_and_bounded(make_pool, gate):
    text = NASTY + "x" * 1_000_000
    pool = make_pool(1, name=text, label=lambda *_: text)
    bury(pool, text, text)
    pool.task(lambda _: gate.wait(), name=text, key=str, max_concurrency=1).push_many([text] * 2)
    until(pool.running)
    for command in (
        "ls",
        "stats",
        "jobs --stacks",
        "jobs --waiting",
        "dead --tracebacks",
        "events",
    ):
        for more in ([], ["--json"]):
            result = CliRunner().invoke(main, command.split() + more, color=True)
            assert result.exit_code == 0
            assert "[/oops]" in result.output
            assert "\x1b[2J" not in result.output
            assert harmless(result.output.replace("\x1b[", ""))
            assert len(result.output) < 50_000


def test_jobs_in_one_place_share_a_stack_and_a_profile_line(make_pool, gate, tmp_path):
    def fetch(_):
        gate.wait()

    make_pool(8).task(fetch, name="fetch").push_many(range(8))
    stacks = until(lambda: "8 jobs of fetch" in (text := run("jobs", "--stacks")) and text)
    assert (stacks.count("gate.wait()"), "and 5 more" in stacks) == (1, True)
    saved = tmp_path / "profile.json"
    (found,) = records("profile", "--seconds", 1, "--speedscope", saved)
    assert found["tasks"][0]["lines"][0]["frame"]["source"] == "gate.wait()"
    assert found["samples"] > 2
    assert [one["name"] for one in json.loads(saved.read_text())["profiles"]] == ["fetch"]
    assert "waits  test_commands.py" in run("profile", "--seconds", 0)


def test_ls_counts_the_jobs_in_backoff(make_pool):
    pool = make_pool(retries=1, backoff=60)
    pool.task(int).push_many("abc")
    until(lambda: pool.stats().scheduled == 3)
    headings, row = (line.split() for line in run("ls").splitlines())
    assert row[headings.index("SCHEDULED")] == "3"


def test_rate_does_not_report_success_while_another_limit_binds(make_pool):
    pool = make_pool()
    pool.task(abs, rate_limit=RateLimit(1, 60)).push_many(range(5))
    pool.task(str, rate_limit=RateLimit(1, 3600))
    until(lambda: pool.stats().holds)
    for faster in ("100/s", "off"):
        assert "change that with --task abs" in run("rate", faster, code=1)
    run("rate", "1/h")
    assert "change that without --task" in run("rate", "100/s", "--task", "abs", code=1)
    assert "nope" in run("rate", "1/s", "--task", "nope", code=1)
    run("rate", "off", code=1)
    run("rate", "off", "--task", "abs")
    assert pool.wait_idle(10)


def test_rate_names_a_quota_that_binds(make_pool):
    pool = make_pool()
    pool.task(abs, rate_limit=RateLimit(10**6, 60, cost=abs)).push_many([10**6] * 3)
    until(lambda: pool.stats().holds)
    assert "only the program can change" in run("rate", "100/s", code=1)


def test_resize_takes_auto_and_a_task(make_pool, gate):
    pool = make_pool(4)
    pool.task(lambda _: gate.wait(), name="get", max_concurrency=1).push_many(range(9))
    assert "concurrency of get set to 3" in run("resize", 3, "--task", "get")
    until(lambda: pool.stats().in_flight == 3)
    assert "resized to auto" in run("resize", "mail", "auto")
    assert "found automatically" in run("stats")


def test_stats_shows_a_batch_and_an_open_breaker(make_pool):
    def down(_):
        raise ConnectionError("refused")

    make_pool().task(down, name="get", retries=3, breaker=True).push_many(range(50))
    shown = until(lambda: re.search("get +▲ breaker +.+", text := run("stats")) and text)
    assert "batch      get: 0 done, 50 to go" in shown
    (limit,) = (one for one in records("stats")[0]["limits"] if one["alarming"])
    assert limit["rule"] == "breaker"


def test_a_store_counts_once_and_is_read_with_no_process(make_pool, tmp_path):
    path = str(tmp_path / "jobs.db")
    pools = [make_pool(store=path, produce_only=True) for _ in range(2)]
    pools[0].task(abs).push_many(range(7))
    until(lambda: len(re.findall(r"mail .* store +\d +7 ", run("ls"))) == 1)
    assert re.search(r"jobs\.db +7 ", run("stats"))
    assert [store.ready for store in remote().snapshot().stats.stores] == [7]
    for pool in pools:
        pool.stop()
    for command in ("ls", "stats"):
        assert records(command, "--store", path)[0]["ready"] == 7
    assert "No dead letters" in run("dead", "--store", path)
    assert "replayed 0" in run("replay", "--store", path)
    assert "purged 0" in run("purge", "--store", path, "--yes")


def test_the_letters_of_a_shared_store_are_listed_and_replayed_once(make_pool, tmp_path):
    calls = []

    def fail(item):
        calls.append(item)
        raise ValueError(item)

    pools = [make_pool(store=str(tmp_path / "jobs.db")) for _ in range(2)]
    tasks = [pool.task(fail) for pool in pools]
    tasks[0].push_many("abc")

    def buried(attempts):
        return len(calls) == attempts and len(found := records("dead")) == 3 and found

    until(lambda: buried(3))
    assert remote().count(Filter(states=DEAD))[0] == 3
    run("replay", "--all")
    first = until(lambda: buried(6))[0]
    assert run("replay", "--all", "--id", first["id"]).count("replayed") == 1
    until(lambda: buried(7))


def test_stats_adds_up_a_name_and_gives_a_remedy_that_reaches_all_of_it(make_pool):
    pools = [make_pool(paused=True), make_pool(paused=True)]
    for pool in pools:
        pool.task(abs).push_many(range(3))
    until(lambda: "Paused with work waiting" in run("stats", "mail"))
    shown = run("stats", "mail")
    assert "mail (2 pools added up)" in shown
    assert "queued     6" in shown
    assert len(records("stats", "mail")) == 2
    run(*re.search("`glasspool (.*?)`", shown)[1].split())
    assert [pool.state for pool in pools] == ["running", "running"]


def test_a_draining_pool_refuses_a_pause_and_takes_a_rate(make_pool, gate):
    pool = make_pool()
    pool.submit(gate.wait)
    pool.drain(wait=False)
    assert "a rate limit slows a drain" in run("pause", "mail", code=1)
    assert "rate limit set" in run("rate", "mail", "1/min")
