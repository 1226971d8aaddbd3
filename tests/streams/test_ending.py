"""What closing, draining, stopping and exiting do to the entries in hand."""

import signal
import subprocess
import threading

import pytest

from glasspool import PoolClosed
from tests.streams.helpers import DEAD, Seen, fail
from tests.support import PATIENCE, interrupted, needs, python, run_python, until

pytestmark = needs("redis-server")

RETURNED = "glasspool:returned"


def test_a_drain_returns_only_once_its_acknowledgements_are_in(rig):
    rig.fill(5000)
    pool = rig.pool()
    runner = threading.Thread(target=rig.consumer(pool.task(seen := Seen())).run)
    runner.start()
    until(lambda: len(seen) > 500)
    pool.drain()
    assert {owner for owner, _ in rig.pending().values()} <= {RETURNED}
    (group,) = rig.redis.xinfo_groups("s")
    assert len(seen) + group["pending"] + group["lag"] == 5000
    runner.join(PATIENCE)
    assert not runner.is_alive()


def test_stop_gives_back_running_queued_and_retrying_entries(rig):
    ids, gate, handled = rig.fill(3), rig.gate(), []
    pool = rig.pool(3, retries=1, backoff=600, on_dead_letter=handled.append)
    task = pool.task(
        lambda m: fail(m) if m.id == ids[0] else gate(m), key=lambda _: 0, max_concurrency=1
    )
    rig.consume(task)
    until(lambda: ((now := pool.stats()).scheduled, now.in_flight, now.queued) == (1, 1, 1))
    pool.stop()
    assert list(rig.pending().values()) == [(RETURNED, 1), (RETURNED, 1), (RETURNED, 0)]
    assert (pool.dead_letters(), handled) == ([], [])
    rig.consume(rig.pool(1).task(seen := Seen()), claim_after=600)
    rig.emptied()
    assert [message.deliveries for message in seen] == [2, 2, 1]


@pytest.mark.parametrize("max_deliveries", [2, 5])
def test_no_number_of_stops_kills_an_entry(rig, max_deliveries):
    rig.fill(1)
    for _ in range(7):
        pool, gate = rig.pool(), rig.gate()
        rig.consume(pool.task(gate), max_deliveries=max_deliveries)
        until(lambda gate=gate: gate)
        pool.stop()
    assert (rig.redis.xlen(DEAD), rig.named("isolated")) == (0, [])


def test_cancel_futures_gives_back_the_queued_entries(rig):
    ids, gate, pool = rig.fill(1), rig.gate(), rig.pool(1)
    pool.submit(gate, None)
    until(lambda: gate)
    rig.consume(pool.task(Seen()))
    until(lambda: pool.stats().queued == 1)
    pool.shutdown(wait=False, cancel_futures=True)
    until(lambda: rig.pending() == {ids[0]: (RETURNED, 0)})


def test_a_broken_pool_gives_its_entries_back(rig):
    ids = rig.fill(1)
    rig.consumer(rig.pool(initializer=lambda: 1 / 0).task(Seen())).run()
    assert rig.pending() == {ids[0]: (RETURNED, 0)}


def test_leaving_the_block_finishes_the_entries_and_keeps_the_pool(rig):
    rig.fill(10)
    pool, gate = rig.pool(2), rig.gate()
    with rig.consumer(pool.task(gate)) as first:
        until(lambda: len(gate) == 2)
        first.close(wait=False)
        gate.open.set()
    assert (len(gate), rig.pending(), pool.state) == (2, {}, "running")
    with pytest.raises(RuntimeError, match="runs only once"):
        first.start()
    with rig.consumer(pool.task(gate)):
        with pytest.raises(ValueError, match="already consumes 's'"):
            rig.consume(pool.task(gate))
        rig.emptied()
    assert [stream.acknowledged for stream in pool.stats().streams] == [10]


def test_closing_on_a_paused_pool_gives_back_what_waits(rig):
    ids, pool = rig.fill(1), rig.pool()
    with rig.consumer(pool.task(Seen(), delay=600)):
        until(lambda: pool.stats().scheduled)
        pool.pause()
    assert rig.pending() == {ids[0]: (RETURNED, 0)}


def test_a_job_may_close_its_consumer(rig):
    rig.fill(10)
    consumer = rig.consumer(rig.pool(1).task(lambda _: consumer.close()))
    consumer.run()
    assert (consumer.stats().acknowledged, rig.pending()) == (1, {})


def test_a_closed_pool_takes_no_consumer(rig):
    task = (pool := rig.pool()).task(Seen())
    pool.drain()
    with pytest.raises(PoolClosed):
        rig.consume(task)


def test_a_drain_ends_and_warns_when_redis_stays_down(rig, monkeypatch):
    monkeypatch.setattr("glasspool.durable.feeder.FAILURE_TIMEOUT", 0.2)
    rig.fill(2)
    pool, gate = rig.pool(), rig.gate()
    rig.consume(pool.task(gate))
    until(lambda: len(gate) == 2)
    rig.server.kill()
    gate.open.set()
    assert not pool.drain().complete
    assert [event.jobs for event in rig.named("unacknowledged")] == [2]


PROGRAM = """
    import signal, sys, threading, time
    from glasspool import Pool, current_job
    from glasspool.streams import Consumer

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` has it ignored
    started = threading.Event()

    def job(message):
        started.set()
        print("started")
        {job}

    pool = Pool(1)
    consumer = Consumer(pool.task(job), sys.argv[1], stream="s", group="g")
    {ending}
"""


def test_exit_finishes_and_acknowledges_with_no_call_to_close(rig):
    rig.fill(1)
    source = PROGRAM.format(job="time.sleep(0.2)", ending="consumer.start(); started.wait()")
    done = run_python(source, rig.server.url)
    assert (done.returncode, done.stderr, rig.server.backlog("s", "g")) == (0, "", 0)


def test_a_job_that_outlasts_the_shutdown_is_given_back_at_exit(rig):
    ids = rig.fill(1)
    source = PROGRAM.format(job="pool.drain(0.05); time.sleep(600)", ending="consumer.run()")
    assert run_python(source, rig.server.url).returncode == 0
    assert rig.pending() == {ids[0]: (RETURNED, 1)}


@pytest.mark.parametrize("ending", ["consumer.run()", "with pool, consumer: time.sleep(600)"])
def test_ctrl_c_gives_the_entries_back(rig, ending):
    ids = rig.fill(1)
    job = "current_job().sleep(600)"
    with subprocess.Popen(
        python(PROGRAM.format(job=job, ending=ending), rig.server.url),
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as process:
        rig.stack.callback(process.kill)
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        process.wait(PATIENCE)
    assert rig.pending() == {ids[0]: (RETURNED, 1)}


@pytest.mark.parametrize("ending", ["drain", "stop"])
def test_an_entry_that_dies_just_before_the_pool_ends_is_dead_and_not_given_back(rig, ending):
    rig.fill(1)
    gate, handled, in_round, over = rig.gate(), [], threading.Event(), threading.Event()
    pool = rig.pool(on_dead_letter=handled.append)
    consumer = rig.consume(pool.task(lambda m: (gate(m), fail(m))))
    until(lambda: gate)
    feeder = consumer._feeder
    exchange = feeder.exchange
    feeder.exchange = lambda room: (in_round.set(), over.wait(PATIENCE), exchange(room))[-1]
    assert in_round.wait(PATIENCE)
    gate.open.set()
    assert pool.wait_idle(PATIENCE)
    getattr(pool, ending)(wait=False)
    until(lambda: pool.state == "stopped")
    over.set()
    pool.drain()
    assert (len(handled), rig.redis.xlen(DEAD), rig.pending()) == (1, 1, {})


@pytest.mark.parametrize("ending", ["", "os.kill(os.getpid(), signal.SIGTERM); time.sleep(600)"])
def test_exit_and_sigterm_give_back_an_entry_in_backoff(rig, ending):
    ids = rig.fill(1)
    source = f"""
        import os, signal, sys, time
        from glasspool import Pool
        from glasspool.streams import Consumer

        pool = Pool(1, handle_signals=True, retries=1, backoff=600, shutdown_timeout=600)
        Consumer(pool.task(lambda _: 1 / 0), sys.argv[1], stream="s", group="g").start()
        while not pool.stats().scheduled:
            time.sleep(0.01)
        {ending}
    """
    assert run_python(source, rig.server.url).returncode == (143 if ending else 0)
    assert (rig.pending(), rig.redis.xlen(DEAD)) == ({ids[0]: (RETURNED, 1)}, 0)


def test_a_ctrl_c_at_any_point_of_the_wait_lets_the_consumer_leave(rig):
    task = rig.pool().task(Seen())
    for step in range(20):
        consumer = rig.consume(task)
        assert interrupted(consumer.run, step)
        consumer.close(wait=False)
        until(lambda consumer=consumer: not consumer._feeder.thread.is_alive())


@pytest.mark.parametrize("started", [False, True])
def test_a_ctrl_c_as_its_thread_starts_leaves_room_for_another_consumer(rig, monkeypatch, started):
    task = rig.pool().task(seen := Seen())
    first = rig.consumer(task)
    thread = first._feeder.thread

    def start(real=thread.start):
        if started:
            real()
        raise KeyboardInterrupt

    monkeypatch.setattr(thread, "start", start)
    with pytest.raises(KeyboardInterrupt):
        first.start()
    until(lambda: not thread.is_alive())
    rig.consume(task)
    rig.fill(1)
    until(lambda: seen)
