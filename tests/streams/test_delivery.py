"""At least once, in batches, and no further ahead than the pool can use."""

import threading

import pytest
import redis
from prometheus_client import CollectorRegistry

from glasspool import RateLimit
from glasspool.model.naming import MAX_TASK_NAMES
from glasspool.streams import Message, scripts
from tests.streams.helpers import Seen, fail
from tests.support import PATIENCE, needs, until

pytestmark = needs("redis-server")


def test_a_new_group_gets_the_backlog_and_then_what_arrives(rig):
    ids, seen = rig.fill(50), Seen()
    with rig.consumer(rig.pool().task(seen), claim_after=60) as consumer:
        rig.emptied()
        ids += rig.fill(50, start=50)
        rig.emptied()
    assert sorted((m.id, m.raw, m.fields, m.deliveries) for m in seen) == sorted(
        (entry_id, {b"n": b"%d" % n}, {"n": str(n)}, 1) for n, entry_id in enumerate(ids)
    )
    stats = consumer.stats()
    assert (stats.read, stats.acknowledged, stats.claimed, stats.dead) == (100, 100, 0, 0)
    assert (stats.lag, stats.pending, stats.closed, stats.connected) == (0, 0, True, False)
    assert rig.redis.xinfo_consumers("s", "g") == []


def test_an_entry_is_acknowledged_only_after_its_job_succeeds(rig):
    (entry_id,), gate = rig.fill(1), rig.gate()
    rig.consume(rig.pool().task(gate), name="me")
    until(lambda: gate)
    rig.beats(2)
    assert rig.pending() == {entry_id: ("me", 1)}
    gate.open.set()
    rig.emptied()


@pytest.mark.parametrize(("size", "shape"), [(10, bytes), (100_000, list)])
def test_redis_joins_only_small_entries(rig, size, shape):
    sent = [{b"n": b"%d" % n, b"empty": b"", b"body": b"\xff" * size} for n in range(3)]
    ids, seen = [rig.redis.xadd("s", fields).decode() for fields in sent], Seen()
    task = rig.pool(1).task(seen)
    with rig.consumer(task):
        rig.emptied()
    assert [(each.id, each.raw) for each in seen] == list(zip(ids, sent, strict=True))
    rig.redis.xgroup_setid("s", "g", "0")
    group = rig.consumer(task)._group
    rig.stack.callback(group.connection.disconnect)
    assert type(group.run(scripts.READ, 3, b",", b";")[0]) is shape


def test_reads_and_acknowledgements_are_batched(rig):
    rig.fill(10_000)
    with rig.consumer(rig.pool(8).task(seen := Seen()), claim_after=60):
        until(lambda: len(seen) == 10_000)
    assert seen.numbers == list(range(10_000))
    assert rig.calls("xreadgroup") < 1000
    assert rig.calls("xack") < 1000


NEW_REPLIES = [{"legacy_responses": False}] if int(redis.__version__.split(".")[0]) >= 8 else []


@pytest.mark.parametrize("decode_responses", [False, True])
@pytest.mark.parametrize("options", [{}, {"protocol": 2}, {"protocol": 3}, *NEW_REPLIES], ids=str)
def test_any_ready_client_carries_bytes_that_are_not_utf8(rig, options, decode_responses):
    raw, seen = {b"\xff": b"caf\xe9", "é".encode(): b"", b"n": b"\x00"}, Seen()

    def fail_once(message):
        seen(message)
        assert len(seen) > 1

    client = redis.Redis("127.0.0.1", rig.server.port, decode_responses=decode_responses, **options)
    rig.stack.enter_context(client)
    pool = rig.pool()
    rig.consume(pool.task(fail_once), client)
    rig.redis.xadd("s", raw)
    until(pool.dead_letters)
    assert pool.replay() == 1
    rig.emptied()
    assert [message.raw for message in seen] == [raw, raw]
    assert seen[0].fields == {"\ufffd": "caf\ufffd", "é": "", "n": "\x00"}
    assert not rig.named("disconnected")


def test_an_idle_consumer_blocks_within_a_short_socket_timeout(rig):
    rig.consume(rig.pool().task(Seen()), f"{rig.server.url}?socket_timeout=0.4")
    rig.beats(8)
    assert rig.redis.info()["total_connections_received"] <= 4  # ours, its two, and a spare
    assert rig.calls("xreadgroup") < 30
    assert not rig.named("disconnected")


def test_an_arrival_does_not_wait_for_a_heartbeat(rig):
    arrived = threading.Semaphore(0)
    rig.consume(rig.pool().task(lambda _: arrived.release()), claim_after=60)
    for _ in range(30):
        rig.fill(1)
        assert arrived.acquire(timeout=PATIENCE)
    assert rig.calls("xlen") < 2 * 15


@pytest.mark.parametrize("max_queue", [None, 0, 1, 10_000])
def test_it_reads_only_what_the_pool_can_start(rig, max_queue):
    rig.fill(200)
    pool, gate = rig.pool(4, max_queue=max_queue), rig.gate()
    consumer = rig.consume(pool.task(gate))
    until(lambda: len(gate) == 4)
    rig.beats(3)
    stats = consumer.stats()
    assert (stats.read, stats.pending, stats.lag) == (4, 4, 196)
    pool.resize(6)
    until(lambda: len(gate) == 6)
    gate.open.set()
    rig.emptied()
    assert gate.numbers == list(range(200))
    assert pool.stats().rejected == 0


@pytest.mark.parametrize(
    ("of_pool", "of_task", "most"),
    [
        ({}, {"max_concurrency": 2}, 2),
        ({}, {"rate_limit": RateLimit(1, per=600)}, 2),
        ({"rate_limit": RateLimit(1, per=600)}, {}, 2),
    ],
)
def test_a_limit_holds_back_reading_too(rig, of_pool, of_task, most):
    rig.fill(100)
    rig.consume(rig.pool(32, **of_pool).task(gate := rig.gate(), **of_task))
    until(lambda: gate)
    rig.beats(3)
    assert len(rig.pending()) == most


def test_it_waits_its_turn_in_a_queue_that_others_fill(rig):
    pool, gate = rig.pool(1, max_queue=0, submit_timeout=0), rig.gate()
    pool.submit(gate, None)
    rig.fill(5)
    rig.consume(pool.task(seen := Seen()))
    until(lambda: pool.stats().queued)
    rig.beats(6)
    gate.open.set()
    rig.emptied()
    assert [message.deliveries for message in seen] == [1] * 5


def test_it_reads_nothing_while_paused(rig):
    rig.fill(10)
    pool = rig.pool(paused=True)
    consumer = rig.consume(pool.task(seen := Seen()))
    rig.beats(3)
    assert (consumer.stats().lag, rig.pending()) == (10, {})
    pool.resume()
    rig.emptied()
    pool.pause()
    rig.beats(2)
    rig.fill(10, start=10)
    rig.beats(3)
    assert (consumer.stats().lag, rig.pending(), len(seen)) == (10, {}, 10)


def test_a_paused_task_reads_nothing_and_is_not_stalled(rig):
    rig.fill(10)
    task = rig.pool().task(seen := Seen())
    task.pause()
    consumer = rig.consume(task)
    rig.beats(12)  # longer than the shortest stall
    assert (consumer.stats().stalled_for, rig.pending()) == (0, {})
    task.resume()
    until(lambda: len(seen) == 10)


def test_slow_jobs_spread_over_consumers(rig):
    rig.fill(6)
    gates = [rig.gate() for _ in range(3)]
    for gate in gates:
        rig.consume(rig.pool(2).task(gate))
        until(lambda gate=gate: len(gate) == 2)


def test_what_was_read_ahead_goes_back_when_jobs_turn_slow(rig):
    rig.fill(4000)
    gate, seen = rig.gate(), Seen()
    task = rig.pool(2).task(lambda m: gate(m) if int(m.fields["n"]) >= 3000 else None)
    rig.consume(task, name="first", claim_after=2)
    until(lambda: len(gate) == 2)
    rig.consume(rig.pool(2).task(seen), claim_after=60)
    until(lambda: len(seen) >= 996)
    gate.open.set()
    rig.emptied()
    assert sorted(seen.numbers + gate.numbers) == list(range(3000, 4000))
    assert {message.deliveries for message in seen} == {1}


@pytest.mark.parametrize("earlier_tasks", [0, MAX_TASK_NAMES])
def test_entries_in_backoff_leave_room_but_do_not_draw_in_the_stream(rig, earlier_tasks):
    rig.fill(500)
    pool = rig.pool(2)
    for number in range(earlier_tasks):
        pool.task(abs, name=f"task {number}")
    rig.consume(pool.task(fail, retries=1, backoff=600))
    until(lambda: pool.stats().scheduled == 102)
    rig.beats(3)
    assert len(rig.pending()) == 102


def test_a_busy_key_does_not_hold_up_the_next(rig):
    for host in "aaaaaaab":
        rig.redis.xadd("s", {"host": host})
    gate = rig.gate()
    rig.consume(rig.pool(2).task(gate, key=lambda m: m.fields["host"], max_concurrency=1))
    until(lambda: [message.fields["host"] for message in gate] == ["a", "b"])


@pytest.mark.parametrize(("keys", "held"), [(60, 60), (200, 102)])
def test_entries_behind_many_keys_leave_room_but_do_not_draw_in_the_stream(rig, keys, held):
    pool = rig.pool(2)
    task = pool.task(Seen(), key=lambda m: m.fields["n"], rate_limit=RateLimit(1, per=600))
    rig.consume(task)
    rig.fill(keys)
    rig.emptied()  # every key has now spent its allowance
    rig.beats(3)  # and those quick jobs no longer make it read ahead
    rig.fill(keys)
    until(lambda: pool.stats().queued == held, what=lambda: f"{pool.stats().queued} to be {held}")
    rig.beats(3)
    assert len(rig.pending()) == held


def test_another_tasks_held_keys_make_no_room(rig):
    gate, pool = rig.gate(), rig.pool(2)
    other = pool.task(abs, key=abs, rate_limit=RateLimit(1, per=600))
    other.push_many([*range(60)] * 2)
    until(lambda: pool.stats().succeeded == 60)
    rig.fill(200)
    rig.consume(pool.task(gate, key=lambda m: m.id, max_concurrency=1))
    until(lambda: len(gate) == 2)
    rig.beats(3)
    assert len(rig.pending()) == 2


def test_a_live_consumer_keeps_running_queued_and_retrying_entries(rig):
    ids, gate = rig.fill(3), rig.gate()
    pool = rig.pool(3)
    task = pool.task(
        lambda m: fail(m) if m.id == ids[0] else gate(m),
        retries=1,
        backoff=600,
        key=lambda _: 0,
        max_concurrency=1,
    )
    rig.consume(task, name="keeper", claim_after=1)
    until(lambda: ((now := pool.stats()).scheduled, now.in_flight, now.queued) == (1, 1, 1))
    rig.consume(rig.pool().task(rival := Seen()), claim_after=1)
    rig.beats(16)
    assert (rival, rig.pending()) == ([], dict.fromkeys(ids, ("keeper", 1)))


def test_a_dead_consumers_entries_are_claimed_after_claim_after(rig):
    ids = rig.fill(30)
    rig.redis.xgroup_create("s", "g", 0)
    rig.redis.xreadgroup("g", "ghost", {"s": ">"})
    consumer = rig.consume(rig.pool(2).task(seen := Seen()), claim_after=60)
    rig.beats(2)
    assert not seen
    rig.redis.xclaim("s", "g", "ghost", 0, ids, idle=60_000, justid=True)
    rig.emptied()
    assert (seen.numbers, {message.deliveries for message in seen}) == (list(range(30)), {2})
    assert consumer.stats().claimed == 30


def test_renewing_never_steals_an_entry_back(rig):
    ids, gate = rig.fill(1), rig.gate()
    rig.consume(rig.pool(1).task(lambda m: (gate(m), fail(m))), claim_after=60)
    until(lambda: gate)
    rig.redis.xclaim("s", "g", "rival", 0, ids)
    until(lambda: rig.named("lost"))
    gate.open.set()
    rig.beats(2)
    assert (rig.pending(), rig.named("dead")) == ({ids[0]: ("rival", 2)}, [])


def test_the_counts_reach_the_metrics_and_outlive_the_pool(rig):
    rig.fill(20)
    registry, gate = CollectorRegistry(), rig.gate()
    pool = rig.pool(2, name="p", registry=registry)

    def sample(name):
        labels = {"pool": "p", "stream": "s", "group": "g"}
        return registry.get_sample_value(f"glasspool_stream_{name}", labels)

    rig.consume(pool.task(gate))
    until(lambda: (sample("lag"), sample("pending"), sample("connected")) == (18, 2, 1))
    pool.drain(wait=False)
    gate.open.set()
    pool.drain()
    assert (sample("acknowledged_total"), sample("claimed_total")) == (2, 0)


def test_a_message_is_easy_to_make_and_keeps_its_fields_out_of_logs():
    message = Message("1-0", {b"token": b"secret"})
    assert message.fields == {"token": "secret"}
    assert repr(message) == "Message(id='1-0', deliveries=1)"
