"""Nothing stops a consumer for long, and a consumer that has stopped says so."""

import signal
import threading
import time

import pytest
import redis

from glasspool import Breaker, RateLimit
from tests.streams.helpers import DEAD, Seen, fail
from tests.support import needs, until

pytestmark = needs("redis-server")


def add(rig, host, numbers):
    with rig.redis.pipeline(transaction=False) as pipeline:
        for number in numbers:
            pipeline.xadd("s", {"host": host, "n": number})
        pipeline.execute()


def host(message):
    return message.fields["host"]


def test_a_failing_key_holds_up_no_other_and_its_entries_outlive_the_consumer(rig):
    add(rig, "down", range(1000))
    add(rig, "up", range(1000, 1200))
    pool, seen = rig.pool(2), Seen()
    task = pool.task(
        lambda m: fail(m) if host(m) == "down" else seen(m), retries=1, backoff=600, key=host
    )
    consumer = rig.consume(task)
    until(lambda: len(seen) == 200 and consumer.stats().set_aside == 898)
    rig.beats(6)  # longer than `claim_after`
    stats = consumer.stats()
    assert (stats.lag, stats.pending, stats.stalled_for, stats.claimed) == (898, 102, 0, 0)
    assert (pool.stats().scheduled, len(rig.named("set_aside"))) == (102, 1)
    pool.stop()
    rig.consume(rig.pool().task(seen))
    rig.emptied()
    assert seen.numbers == list(range(1200))
    assert {message.deliveries for message in seen} == {1, 2}


@pytest.mark.parametrize(("max_queue", "read_ahead"), [(None, 0), (20, 0), (20, 500)])
def test_a_key_at_its_limit_holds_up_no_other_and_keeps_its_order(rig, max_queue, read_ahead):
    add(rig, "quick", range(read_ahead))
    add(rig, "slow", range(600))
    add(rig, "quick", range(600, 650))
    gate, seen = rig.gate(), Seen()
    task = rig.pool(2, max_queue=max_queue).task(
        lambda m: gate(m) if host(m) == "slow" else seen(m), key=host, max_concurrency=1
    )
    rig.consume(task, claim_after=2)
    until(lambda: len(seen) == read_ahead + 50)
    gate.open.set()
    add(rig, "slow", range(650, 700))
    rig.emptied()
    assert [int(m.fields["n"]) for m in gate] == [*range(600), *range(650, 700)]
    assert {message.deliveries for message in gate} == {1}


def test_a_line_that_has_emptied_is_still_there_for_its_key(rig):
    add(rig, "slow", range(150))
    steps, seen = threading.Semaphore(0), Seen()
    task = rig.pool(2).task(
        lambda m: steps.acquire() if host(m) == "slow" else seen(m), key=host, max_concurrency=1
    )
    consumer = rig.consume(task)
    rig.stack.callback(steps.release, 1000)
    until(lambda: consumer.stats().set_aside > 40)
    steps.release(110)
    until(lambda: (consumer.stats().acknowledged, consumer.stats().lag) == (110, 0))
    rig.beats(3)
    add(rig, "slow", range(150, 500))
    add(rig, "quick", [500])
    until(lambda: seen)


def test_a_key_whose_breaker_is_open_holds_up_no_other(rig):
    add(rig, "down", range(500))
    add(rig, "up", range(500, 550))
    seen = Seen()
    task = rig.pool(2).task(
        lambda m: fail(m) if host(m) == "down" else seen(m),
        retries=5,
        breaker=Breaker(on=ValueError),
        key=host,
    )
    consumer = rig.consume(task)
    until(lambda: len(seen) == 50 and consumer.stats().set_aside > 300)


def test_scattered_failures_do_not_stop_reading_while_other_jobs_succeed(rig):
    rig.fill(3000)
    pool = rig.pool(2)
    task = pool.task(lambda m: int(m.fields["n"]) % 10 or fail(m), retries=1, backoff=600)
    consumer = rig.consume(task, claim_after=2)
    until(lambda: (consumer.stats().acknowledged, pool.stats().scheduled) == (2700, 300))


@pytest.mark.parametrize("trimmed", [False, True])
def test_a_consumer_with_lag_that_takes_nothing_is_stalled(rig, trimmed):
    ids, gate, pool = rig.fill(5), rig.gate(), rig.pool(1)
    if trimmed:
        rig.redis.xdel("s", ids[3])  # Redis can no longer tell the lag
    consumer = rig.consume(pool.task(gate))
    until(lambda: consumer.stats().stalled_for)
    pool.pause()
    until(lambda: not consumer.stats().stalled_for)
    pool.resume()
    until(lambda: consumer.stats().stalled_for)
    rig.server.kill()
    until(lambda: not consumer.stats().connected)
    assert consumer.stats().stalled_for == 0
    gate.open.set()
    rig.server.start()


def test_a_consumer_that_is_idle_busy_or_rate_limited_is_not_stalled(rig):
    rig.fill(50)
    limited = rig.consume(rig.pool(2).task(Seen(), rate_limit=RateLimit(1, per=600)))
    idle = rig.consume(rig.pool().task(Seen()), group="idle")
    busy = rig.consume(rig.pool(50).task(rig.gate()), group="busy")
    rig.beats(45)
    assert limited.stats().lag
    assert [each.stats().stalled_for for each in (limited, idle, busy)] == [0, 0, 0]


def test_a_full_redis_is_emptied_past_a_hung_job_and_many_failures(rig):
    rig.fill(1)
    gate, pool = rig.gate(), rig.pool(3)

    def job(message):
        number = int(message.fields["n"])
        return number % 2 or fail(message) if number else gate.open.wait()

    consumer = rig.consume(pool.task(job, attempt_timeout=0.3))
    until(lambda: pool.stats().dead)
    pool.pause()
    rig.beats(2)
    rig.fill(400, start=1)
    rig.redis.config_set("maxmemory", 1)
    pool.resume()
    until(lambda: consumer.stats().acknowledged == 200)
    rig.beats(6)
    assert not rig.named("disconnected")
    gate.open.set()
    rig.redis.config_set("maxmemory", 0)
    rig.emptied()


def test_a_failover_behind_one_address_is_followed_with_a_ready_client(rig_on):
    rig = rig_on("--repl-diskless-sync-delay", 0)
    standby = rig_on("--replicaof", "127.0.0.1", rig.server.port)
    proxy, gate = rig.proxy(), rig.gate()
    client = rig.stack.enter_context(redis.Redis("127.0.0.1", proxy.port))
    client.ping()
    rig.fill(10)
    rig.consume(rig.pool(2).task(gate), client)
    until(lambda: standby.redis.exists("s") and len(standby.pending()) == 2)
    standby.redis.replicaof("no", "one")
    proxy.target = standby.server.port
    rig.redis.replicaof("127.0.0.1", standby.server.port)
    gate.open.set()
    standby.emptied()
    assert gate.numbers == list(range(10))


def test_entries_whose_reply_was_lost_run_at_once_as_a_first_delivery(rig):
    proxy, cuts = rig.proxy(), iter([False])
    ids = rig.fill(20)
    proxy.down = lambda chunk: ids[6].encode() not in chunk or next(cuts, True)
    rig.consume(rig.pool(2).task(seen := Seen()), proxy.url, claim_after=600)
    rig.emptied()
    assert (seen.numbers, {message.deliveries for message in seen}) == (list(range(20)), {1})
    assert rig.named("disconnected")


def test_a_silent_server_is_noticed_whatever_the_client_would_do(rig, monkeypatch):
    monkeypatch.setattr("glasspool.durable.redis_connection._TIMEOUT", 0.5)
    client = redis.Redis("127.0.0.1", rig.server.port, socket_timeout=None)
    consumer = rig.consume(rig.pool().task(Seen()), client)
    rig.server.process.send_signal(signal.SIGSTOP)
    until(lambda: not consumer.stats().connected)
    rig.server.process.send_signal(signal.SIGCONT)
    until(lambda: consumer.stats().connected)


@pytest.mark.parametrize("trimmed", [False, True])
def test_a_huge_entry_is_buried_over_a_slow_link(rig, trimmed):
    proxy, gate, body, sent = rig.proxy(), rig.gate(), b"x" * 20_000_000, []
    proxy.up = lambda chunk: (sent.append(len(chunk)), time.sleep(len(chunk) / 1e7))
    rig.redis.xadd("s", {"n": body})
    task = rig.pool().task(lambda m: (gate(m), fail(m)))
    rig.consume(task, f"{proxy.url}?socket_timeout=1.5", claim_after=60)
    until(lambda: gate)
    if trimmed:
        rig.redis.xtrim("s", 0, approximate=False)
    gate.open.set()
    until(lambda: rig.named("dead"))
    assert [fields[b"n"] == body for _, fields in rig.redis.xrange(DEAD)] == [True]
    assert (sum(sent) > len(body), rig.named("disconnected")) == (trimmed, [])


def test_reading_ahead_has_a_budget_in_bytes(rig, monkeypatch):
    monkeypatch.setattr("glasspool.durable.feeder.MAX_BYTES", 2 << 20)
    rig.fill(3000)
    add(rig, "x" * 200_000, range(3000, 3150))
    gate = rig.gate()
    task = rig.pool(2).task(lambda m: b"host" in m.raw and gate(m))
    consumer = rig.consume(task, claim_after=2)
    until(lambda: len(gate) == 2)
    rig.beats(2)
    assert consumer.stats().read < 3050
    gate.open.set()
    rig.emptied()


def test_large_dead_entries_are_listed_and_replayed_in_several_steps(rig):
    add(rig, "x" * 1_000_000, range(12))
    with rig.consumer(rig.pool().task(fail), claim_after=60) as consumer:
        rig.emptied()
    before = rig.calls("evalsha")
    assert (len(consumer.dead_letters()), consumer.replay()) == (12, 12)
    assert rig.calls("evalsha") - before > 10
