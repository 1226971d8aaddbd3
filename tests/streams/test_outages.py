"""Redis goes away, forgets things and comes back."""

import time

import pytest

from benchmarks import streams_crash
from glasspool.streams import StreamError
from glasspool.threads.clock import clock
from tests.streams.helpers import DEAD, Seen, fail
from tests.support import needs, until

pytestmark = needs("redis-server")


def test_no_entry_is_lost_to_sigkill_or_a_redis_restart():
    outcome = streams_crash.run(entries=4000, kills=2, restarts=1)
    assert outcome.lost == outcome.dead == outcome.left_in_the_group == outcome.unclean_exits == 0
    assert outcome.duplicates < 2000


def test_outcomes_wait_out_a_restart_and_nobody_takes_live_entries(durable):
    rig, done, slow = durable, durable.gate(), durable.gate()
    ids, pool = rig.fill(2), rig.pool(2)
    consumer = rig.consume(
        pool.task(lambda m: done(m) if m.id == ids[0] else slow(m)), claim_after=1
    )
    until(lambda: done and slow)
    rig.consume(rig.pool().task(rival := Seen()), claim_after=1)
    rig.server.kill()
    until(lambda: len(rig.named("disconnected")) == 2)
    done.open.set()
    assert not consumer.stats().connected
    with pytest.raises(StreamError, match=r"cannot read \{s\}:dead:g on 127.0.0.1"):
        pool.dead_letters()
    time.sleep(1.1)  # the outage must outlast `claim_after`
    rig.server.start()
    until(lambda: len(rig.named("reconnected")) == 2)
    rig.beats(12)
    assert (rival, list(rig.pending()), len(rig.named("disconnected"))) == ([], ids[1:], 2)


def test_a_consumer_whose_lease_has_run_out_starts_no_waiting_entry(durable):
    rig, gate, pool = durable, durable.gate(), durable.pool(1)
    rig.fill(1)
    pool.submit(gate, None)
    until(lambda: gate)
    consumer = rig.consume(pool.task(seen := Seen()))
    until(lambda: pool.stats().queued)
    rig.server.kill()
    until(lambda: clock() > consumer._feeder.lease_ends)
    gate.open.set()
    until(lambda: not pool.stats().queued)
    assert seen == []
    rig.server.start()
    rig.emptied()
    assert [message.deliveries for message in seen] == [1]


def test_dropped_connections_lose_nothing(rig):
    rig.fill(3000)
    rig.consume(rig.pool().task(seen := Seen()))
    for goal in range(1, 3000, 500):
        until(lambda goal=goal: len(seen) >= goal)
        rig.redis.client_kill_filter(_type="normal", skipme=True)
    rig.emptied()
    assert set(seen.numbers) == set(range(3000))


def test_a_lasting_refusal_is_one_event_and_no_spin(rig):
    rig.consume(rig.pool().task(seen := Seen()), claim_after=2)
    rig.redis.set("s", "in the way")
    (event,) = until(lambda: rig.named("disconnected"))
    before, began = rig.calls("evalsha"), time.monotonic()
    until(lambda: rig.calls("evalsha") >= before + 5)
    assert time.monotonic() - began > 0.4
    rig.redis.delete("s")
    rig.fill(1)
    until(lambda: seen)
    assert rig.named("disconnected") == [event]


@pytest.mark.parametrize("loss", ["XGROUP DESTROY s g", "DEL s", "FLUSHALL"])
def test_a_lost_group_is_made_again(rig, loss):
    rig.fill(1)
    rig.consume(rig.pool().task(gate := rig.gate()))
    until(lambda: gate)
    rig.redis.execute_command(*loss.split())
    rig.fill(1, start=1)
    until(lambda: len(gate) == 2)
    gate.open.set()
    rig.emptied()
    assert (gate.numbers, len(rig.named("group_recreated"))) == ([0, 1], 1)
    assert not rig.named("disconnected")


def test_trimmed_pending_entries_are_reported_and_cleared(rig):
    ids = rig.fill(30)
    rig.redis.xgroup_create("s", "g", 0)
    rig.redis.xreadgroup("g", "ghost", {"s": ">"})
    rig.redis.xtrim("s", minid=ids[25], approximate=False)
    rig.consume(rig.pool(2).task(seen := Seen()))
    rig.emptied()
    assert seen.numbers == list(range(25, 30))
    assert sum(event.jobs for event in rig.named("trimmed")) == 25


def test_an_entry_trimmed_while_it_runs_still_reaches_the_dead_letters(rig):
    rig.fill(1)
    gate = rig.gate()
    rig.consume(rig.pool().task(lambda m: (gate(m), fail(m))))
    until(lambda: gate)
    rig.redis.xtrim("s", 0, approximate=False)
    rig.beats(2)
    gate.open.set()
    assert [fields[b"n"] for _, fields in until(lambda: rig.redis.xrange(DEAD))] == [b"0"]


def test_a_redis_out_of_memory_is_still_emptied(rig):
    rig.fill(20)
    pool = rig.pool(paused=True)
    consumer = rig.consume(pool.task(lambda m: m.fields["n"] != "0" or fail(m)))
    rig.redis.config_set("maxmemory", 1)
    pool.resume()
    until(lambda: consumer.stats().acknowledged == 19 and rig.named("dead_refused"))
    rig.redis.config_set("maxmemory", 0)
    until(pool.dead_letters)
