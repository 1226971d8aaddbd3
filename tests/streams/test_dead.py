"""The dead-letter stream, replay, and entries that kill their process."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from glasspool.model.jobs import Selection
from tests.streams.helpers import DEAD, Seen, fail
from tests.support import needs, until

pytestmark = needs("redis-server")


def buried(rig, count, **options):
    """A pool whose consumer has closed, leaving this many dead entries."""
    ids, pool = rig.fill(count), rig.pool()
    with rig.consumer(pool.task(fail), **options):
        rig.emptied()
    return pool, ids


def test_an_exhausted_entry_moves_with_its_error_and_shows_once(rig):
    (entry_id,), handled, pool = rig.fill(1), [], rig.pool()
    task = pool.task(fail, retries=2, backoff=0, on_dead_letter=handled.append)
    with rig.consumer(task, name="me") as consumer:
        rig.emptied()
    ((_, fields),) = rig.redis.xrange(consumer.dead_stream)
    assert b"in fail\n" in fields.pop(b"glasspool:traceback")
    assert {name.decode(): value.decode() for name, value in fields.items()} == {
        "glasspool:id": entry_id,
        "glasspool:task": "fail",
        "glasspool:label": f"s {entry_id}",
        "glasspool:consumer": "me",
        "glasspool:attempts": "3",
        "glasspool:deliveries": "1",
        "glasspool:error": f"ValueError: no good: {entry_id}",
        "n": "0",
    }
    (letter,), (event,) = pool.dead_letters(), rig.named("dead")
    assert (letter.id, letter.attempts, letter.replayable) == (event.job_id, 3, True)
    assert letter.summary == event.error == f"ValueError: no good: {entry_id}"
    assert (consumer.stats().dead_lettered, consumer.stats().dead) == (1, 1)
    pool.drain()
    assert [letter.args[0].id for letter in handled] == [entry_id]
    assert not [event for event in rig.events if event.name == "job.unread"]


@pytest.mark.parametrize("slow", ["subscriber", "key"])
def test_the_lease_does_not_wait_for_user_code(rig, slow):
    (entry_id,), pool = rig.fill(1), rig.pool()
    stuck, release = threading.Event(), threading.Event()
    rig.stack.callback(release.set)

    def block(_):
        stuck.set()
        release.wait()

    if slow == "subscriber":
        pool.subscribe(lambda event: event.name == "stream.dead" and block(event))
        rig.fill(1, start=1)
    gate = rig.gate()
    task = pool.task(
        lambda m: gate(m) if m.id == entry_id else fail(m), key=block if slow == "key" else id
    )
    rig.consume(task, name="me")
    until(stuck.is_set)
    goal = rig.calls("xclaim") + 5
    until(lambda: rig.calls("xclaim") >= goal)
    assert rig.pending() == {entry_id: ("me", 1)}


def generator(message):
    yield


async def async_generator(message):
    yield


@pytest.mark.parametrize("lazy", [generator, async_generator])
def test_a_job_that_only_returns_its_work_undone_is_dead(rig, lazy):
    rig.fill(1)
    with rig.consumer(rig.pool().task(lambda message: lazy(message))) as consumer:
        rig.emptied()
    (letter,) = consumer.dead_letters()
    assert f" {lazy.__name__.replace('_', ' ')}, which nothing runs" in letter.summary
    assert consumer.stats().acknowledged == 0


def test_a_refused_burial_loses_nothing_and_holds_up_no_other_entry(rig):
    consumer = rig.consume(rig.pool().task(lambda m: m.fields["n"] != "0" or fail(m)))
    rig.redis.set(DEAD, "in the way")
    ids = rig.fill(20)
    until(lambda: consumer.stats().acknowledged == 19)
    rig.beats(6)
    assert (list(rig.pending()), len(rig.named("dead_refused"))) == (ids[:1], 1)
    rig.redis.delete(DEAD)
    rig.emptied()
    assert rig.redis.xlen(DEAD) == 1


@pytest.mark.parametrize("trimmed", [False, True])
def test_racing_replays_run_each_entry_once_and_only_in_its_group(rig, trimmed):
    other = Seen()
    rig.consume(rig.pool().task(other), group="other")
    pool, ids = buried(rig, 250)
    rig.emptied("other")
    if trimmed:
        rig.redis.xtrim("s", 0, approximate=False)
    with ThreadPoolExecutor(4) as racers:
        assert sum(racers.map(lambda _: pool.replay(), range(4))) == 250
    rig.consume(rig.pool().task(seen := Seen()), claim_after=600)
    rig.emptied()
    rig.emptied("other")
    assert sorted((m.id, m.fields, m.deliveries) for m in seen) == sorted(
        (entry_id, {"n": str(n)}, 1) for n, entry_id in enumerate(ids)
    )
    assert (len(other), pool.dead_letters()) == (250, [])


def test_an_entry_keeps_its_id_and_fields_through_deaths_and_trims(rig):
    (entry_id,), seen, pool = rig.fill(1), Seen(), rig.pool()
    rig.consume(pool.task(lambda m: (seen(m), m.raw.update(x=b""), fail(m))))
    for trim in (True, False, True):
        until(pool.dead_letters)
        if trim:
            rig.redis.xtrim("s", 0, approximate=False)
        assert pool.replay() == 1
    until(pool.dead_letters)
    assert [(m.id, list(m.raw)) for m in seen] == [(entry_id, [b"n", "x"])] * 4


def test_replay_and_purge_by_id_touch_only_that_stream(rig):
    pool = rig.pool()
    for stream in "st":
        rig.redis.xadd(f"{{{stream}}}:dead:g", {"glasspool:id": "1-1"}, id="5-0")
        rig.redis.xadd(stream, {"n": 0}, id="1-1")
        rig.redis.xgroup_create(stream, "g")
        rig.consume(pool.task(Seen()), stream=stream)
    first, second = pool.dead_letters()
    assert pool.replay(["nonsense", "5-0", "9" * 30 + first.id, 7]) == 0
    assert (pool.replay([first.id, first.id]), pool.replay([first.id])) == (1, 0)
    assert pool.dead_letters() == [second]
    assert (pool.purge([second.id]), pool.dead_letters()) == (1, [])


def test_every_dead_entry_is_listed_and_purged(rig):
    pool, _ = buried(rig, 1100)
    assert [letter.id.split(".")[0] for letter in pool.dead_letters()] == [
        dead_id.decode() for dead_id, _ in rig.redis.xrange(DEAD)
    ]
    ids = [letter.id for letter in pool.dead_letters()]
    assert (pool.purge(ids[50:]), pool.purge(), rig.redis.xlen(DEAD)) == (1050, 50, 0)


def test_dead_entries_are_selected_like_any_other_jobs(rig):
    pool, ids = buried(rig, 3)
    assert {job.label for job in pool.jobs(state="dead")} == {f"s {id}" for id in ids}
    (one,) = pool.jobs(task="fail", label=f"s {ids[1]}")
    assert (pool.job(one.id), one.state, one.attempts) == (one, "dead", 1)
    assert [*pool.jobs(task="other"), *pool.jobs(state="ready")] == []


def test_a_strangers_dead_entry_is_harmless(rig):
    pool = rig.pool()
    rig.consume(pool.task(Seen()))
    rig.redis.xadd(DEAD, {"glasspool:error": b"\x1b[2J\xff", "glasspool:attempts": "many"})
    (letter,) = pool.dead_letters()
    assert (letter.summary, letter.replayable, pool.replay()) == ("\\x1b[2J\ufffd", False, 0)


def test_an_entry_with_thousands_of_fields_dies_and_is_replayed(rig):
    rig.redis.xadd("s", dict.fromkeys(range(5000), "x"))
    pool, _ = buried(rig, 0)
    assert pool.replay() == 1
    rig.consume(pool.task(seen := Seen()))
    assert len(until(lambda: seen)[0].raw) == 5000


def test_a_key_function_that_raises_kills_only_its_entry(rig):
    rig.fill(3)
    pool = rig.pool()
    rig.consume(pool.task(seen := Seen(), key=lambda m: 1 // int(m.fields["n"])))
    rig.emptied()
    assert seen.numbers == [1, 2]
    assert pool.dead_letters()[0].summary.startswith("ZeroDivisionError")


def test_a_job_that_an_operator_cancels_is_kept_as_dead(rig):
    rig.fill(1)
    pool, told = rig.pool(), []
    rig.consume(pool.task(rig.gate(), on_dead_letter=told.append))
    assert pool.cancel(until(pool.running)[0].id) == 1
    assert until(pool.dead_letters)[0].summary.startswith("JobCancelled")
    assert len(until(lambda: told)) == 1


@pytest.mark.parametrize("succeeds", [False, True])
def test_a_timed_out_jobs_entry_is_pending_until_its_thread_returns(rig, succeeds):
    (entry_id,) = rig.fill(1)
    pool, release = rig.pool(), threading.Event()
    rig.stack.callback(release.set)
    task = pool.task(lambda m: release.wait() and (succeeds or fail(m)), attempt_timeout=0.05)
    consumer = rig.consume(task, name="me", claim_after=1)
    until(lambda: pool.stats().dead)
    consumer.close()  # It does not wait for that thread.
    goal = rig.calls("xclaim") + 3
    until(lambda: rig.calls("xclaim") >= goal)
    assert (pool.dead_letters(), rig.pending()) == ([], {entry_id: ("me", 1)})
    release.set()
    rig.emptied()
    errors = [letter.summary.partition(":")[0] for letter in pool.dead_letters()]
    assert errors == ([] if succeeds else ["JobTimeout"])


POISON = """
    import os, signal, time

    def job(message):
        with open("runs", "a") as runs:
            print(message.fields["n"], message.deliveries, file=runs)
        time.sleep(0.02 if message.fields["n"] == "2" else 0.1)
        if message.fields["n"] == "2":
            os.kill(os.getpid(), signal.SIGKILL)
        with open("done", "a") as done:
            print(message.fields["n"], file=done)
"""


@pytest.mark.parametrize("most", [2, 5])
def test_a_poison_entry_dies_alone(rig, tmp_path, most):
    ids, crashes = rig.fill(6), -1
    rig.redis.xgroup_create("s", "g", 0)
    while rig.server.backlog("s", "g"):
        crashes += 1
        options = "--workers=6", "--claim-after=0.3", f"--max-deliveries={most}"
        process = rig.command(tmp_path, POISON, "jobs:job", *options)
        until(lambda p=process: p.poll() is not None or not rig.server.backlog("s", "g"))
    runs = [line.split() for line in (tmp_path / "runs").read_text().splitlines()]
    assert [int(delivery) for n, delivery in runs if n == "2"] == list(range(1, most + 1))
    assert (crashes, set((tmp_path / "done").read_text().split())) == (most, set("01345"))
    ((_, fields),) = rig.redis.xrange(DEAD)
    assert fields[b"glasspool:id"].decode() == ids[2]
    assert f"each of {most} deliveries" in fields[b"glasspool:error"].decode()


def test_suspects_of_two_streams_in_one_process_take_turns(rig):
    gate = rig.gate()
    for stream in "st":
        entry_id = rig.redis.xadd(stream, {"n": 0})
        rig.redis.xgroup_create(stream, "g", 0)
        rig.redis.xreadgroup("g", "ghost", {stream: ">"})
        rig.redis.xclaim(stream, "g", "ghost", 0, [entry_id], time=1, retrycount=4)
        rig.consume(rig.pool().task(gate), stream=stream)
    until(lambda: gate)
    rig.beats(6)
    assert len(gate) == 1
    gate.open.set()
    until(lambda: [message.deliveries for message in gate] == [5, 5])


def test_dead_entries_are_found_by_id_in_batches(rig):
    pool, _ = buried(rig, 450)
    ids = [letter.id for letter in pool.dead_letters()]
    pool.purge(ids[100:400])
    before = rig.calls("evalsha")
    assert pool.purge(ids[1:]) == 149
    assert rig.calls("evalsha") - before == 3
    assert [letter.id for letter in pool.dead_letters()] == ids[:1]


def test_a_search_looks_past_the_dead_entries_that_do_not_match(rig, monkeypatch):
    pool, _ = buried(rig, 450)
    home, oldest = rig.consumer(pool.task(fail))._feeder.home, pool.dead_letters()[0]
    jobs, cursor = home.page(Selection(task="fail", label=oldest.label), limit=1)
    assert ([job.id for job in jobs], cursor) == ([oldest.id], None)
    assert home.page(Selection(task="another"), limit=1) == ([], None)
    monkeypatch.setattr("glasspool.streams.dead._MAX_PASSED", 1)
    assert home.page(Selection(label=oldest.label))[0] == []
    assert [job.id for job in Selection(label=oldest.label).every_job(home)] == [oldest.id]
