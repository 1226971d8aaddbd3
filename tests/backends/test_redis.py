"""What only the Redis back end must do, mostly on a bad day."""

import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from benchmarks.streams_redis import DURABLE, RedisServer
from glasspool.durable.backends import redis_upgrade
from glasspool.durable.backends.protocol import (
    Change,
    Decision,
    Gate,
    StoredJob,
    StoreError,
    Turn,
)
from glasspool.durable.backends.redis import RedisBackend
from tests.backends.helpers import HOUR, decide, job, listed, payloads, set_gates, take, want
from tests.streams.helpers import Proxy
from tests.support import PATIENCE, needs, until

pytestmark = needs("redis-server")

HERE = Path(__file__).parent
META = "glasspool:{mail}:meta"


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def server(stack):
    return stack.enter_context(RedisServer(*DURABLE[:2]))


@pytest.fixture
def durable(stack):
    return stack.enter_context(RedisServer(*DURABLE))


@pytest.fixture
def backend(stack):
    return lambda url, **options: stack.enter_context(closing(RedisBackend(url, "mail", **options)))


def grant(offer):
    return Decision(offer.jobs, {}, False)


def user_with_documented_rights(server, start):
    page = (HERE.parents[1] / "docs" / "store-redis.md").read_text()
    rights = re.search(f"^{start}glasspool:.*", page, re.MULTILINE)[0].split()
    server.client.execute_command("ACL", "SETUSER", "u", "reset", "on", ">pw", *rights)
    return server.url.replace("//", "//u:pw@")


def test_no_key_expires_and_an_empty_pool_keeps_few(server, backend):
    store = backend(server.url)
    store.push([job(key="a", unique="u"), job(key="b"), job(delay=0.001), job()])
    set_gates(store, {("t", "a"): Gate("state", 0, 0)})
    assert {server.client.ttl(key) for key in server.client.scan_iter()} == {-1}
    until(lambda: take(store) and store.survey().counts["t"].taken == 4)
    first, *rest = listed(store, "taken")
    store.turn(Turn(done=rest, changes=[Change(first, "succeeded", delay=0.001)]))
    store.forget(store.me)
    until(lambda: store.tidy() or server.client.dbsize() == 4)
    names = sorted(key.rpartition(b":")[2] for key in server.client.scan_iter())
    assert names == [b"changes", b"meta", b"pools", b"tasks"]


def test_a_task_with_no_limit_costs_one_round_trip(server, backend):
    store = backend(server.url)
    store.push([job(), job()])
    done = take(store, 1)
    server.client.config_resetstat()
    assert len(take(store, done=done)) == 1
    assert server.client.info("commandstats")["cmdstat_evalsha"]["calls"] == 1


def test_an_unreachable_redis_is_a_clear_error_and_a_later_push_works(durable, backend):
    store = backend(durable.url.replace("//", "//default:hunter2@"))
    store.push([job("before")])
    durable.kill()
    with pytest.raises(StoreError, match=r"cannot store jobs on 127.*Redis is running") as caught:
        store.push([job("during")])
    assert "hunter2" not in f"{caught.value} {store.address}"
    durable.start()
    store.push([job("after")])
    assert payloads(take(store)) == ["before", "after"]


def test_a_full_redis_refuses_a_push_whole_and_can_still_be_emptied(server, backend):
    store = backend(server.url)
    store.push([job(), job(), job(delay=0.001)])
    server.client.config_set("maxmemory", 1)
    with pytest.raises(StoreError, match="Redis is full"):
        store.push([job(), job()])
    store.renew("", "")
    assert store.put({"paused": ""})
    until(lambda: decide(store, grant).jobs and store.survey().counts["t"].taken == 3)
    one, *rest = listed(store, "taken")
    store.turn(Turn(done=[one], changes=[Change(each, "dead", "why") for each in rest]))
    two, three = listed(store, "dead")
    assert store.edit([Change(two, None), Change(three, "ready")]) == 2
    store.reopen("t")
    store.tidy()
    store.turn(Turn(done=take(store)))
    assert store.survey().counts == {}


def test_a_redis_that_may_evict_jobs_is_refused_on_each_new_connection(server, backend):
    store = backend(server.url)
    server.client.config_set("maxmemory-policy", "allkeys-lru")
    store.push([job("no maxmemory")])
    server.client.config_set("maxmemory", "1gb")
    store.close()
    for _ in range(2):
        with pytest.raises(StoreError, match=r"allkeys-lru.*Store\(url, allow_eviction=True\)"):
            store.push([job("refused")])
    backend(server.url, allow_eviction=True).push([job("allowed")])
    assert backend(server.url, create=False).survey().counts["t"].ready == 2
    server.client.config_set("maxmemory-policy", "volatile-lru")
    assert payloads(take(store)) == ["no maxmemory", "allowed"]


def test_it_cautions_when_redis_keeps_no_log_or_will_not_say(server, backend):
    def caution():
        (store := backend(server.url)).push([job()])
        return store.caution

    assert caution() is None
    server.client.config_set("appendonly", "no")
    assert "appendonly yes" in caution()
    server.client.execute_command("ACL", "SETUSER", "default", "-info")
    assert "+info" in caution()


@pytest.mark.parametrize(
    ("command", "words"),
    [("HSET {} version 3", "version 3.*upgrade glasspool"), ("SET {} x", "WRONGTYPE")],
)
def test_a_newer_or_foreign_layout_is_refused_untouched(server, backend, command, words):
    server.client.execute_command(*command.format(META).split())
    store = backend(server.url)
    for step in (lambda: store.push([job()]), lambda: take(store), store.survey, store.tidy):
        with pytest.raises(StoreError, match=words):
            step()
    assert server.client.dbsize() == 1


def test_an_outage_is_no_silence_but_it_excuses_an_owner_only_once(durable, backend):
    owner, rival = backend(durable.url), backend(durable.url)
    owner.lease = rival.lease = 0.4

    def status():
        return rival.survey().owners[owner.me].status

    owner.renew("", "")
    rival.renew("", "")
    durable.kill()
    time.sleep(0.5)  # The outage must outlast the lease.
    durable.start()
    assert status() == "live"
    rival.forget(owner.me)
    assert status() == "live"
    until(lambda: status() == "silent")
    rival.forget(owner.me)
    assert set(rival.survey().owners) == {rival.me}


@pytest.mark.parametrize("later", [lambda store: listed(store, "taken"), lambda s: take(s, 0)])
def test_a_turn_that_arrives_after_a_later_call_takes_nothing(server, backend, stack, later):
    proxy, late = stack.enter_context(closing(Proxy(server.port))), []
    store = backend(proxy.url)
    take(store)
    store.push([job()])
    proxy.up = lambda chunk: bool(late) or bool(late.append(chunk))
    with pytest.raises(StoreError):
        take(store)
    assert later(store) == []
    connection = server.client.connection_pool.get_connection()
    connection.send_packed_command(late)
    with pytest.raises(Exception, match="overtaken"):
        connection.read_response()
    assert store.survey().counts["t"].ready == 1


def test_a_frozen_decision_holds_up_only_limited_jobs_and_then_is_void(
    server, backend, monkeypatch
):
    frozen, other = backend(server.url), backend(server.url)
    frozen.push([job("limited"), job("free", task="u")])

    def freeze(offer):
        both = other.turn(Turn(wants=[want(limited=True), want("u")], limit=9, decide=grant))
        assert (payloads(both.jobs), both.decided, both.due_in < 0.01) == (["free"], False, True)
        server.client.hset(META, "locked_until", offer.now)  # The lock runs out.
        assert payloads(decide(other, grant).jobs) == ["limited"]
        return Decision(offer.jobs, {("t", ""): Gate("stale", 0, offer.now + HOUR)}, False)

    monkeypatch.setattr("glasspool.durable.backends.redis.DECISION_TIMEOUT", 60)
    late = decide(frozen, freeze)
    assert (late.jobs, late.decided) == ([], False)
    assert not server.client.exists("glasspool:{mail}:gates:t")


def test_what_changes_during_a_decision_is_not_lost(server, backend):
    store, other = backend(server.url), backend(server.url)
    store.push([job("old", unique="u"), job("cancelled")])

    def interfere(offer):
        other.push([job("new", unique="u")])
        other.edit([Change(offer.jobs[1], None)])
        return grant(offer)

    assert payloads(decide(store, interfere).jobs) == ["new"]


def test_many_lines_open_in_short_steps(server, backend):
    store, keys = backend(server.url), [str(n) for n in range(2500)]
    store.push([job(key=key) for key in keys])
    later = store.survey().now + HOUR
    set_gates(store, {("t", key): Gate("", later, later) for key in keys})
    assert take(store) == []
    server.client.config_resetstat()
    store.reopen("t")
    assert server.client.info("commandstats")["cmdstat_hscan"]["calls"] >= 3
    assert [each.key for each in take(store)] == keys


def test_a_row_that_was_deleted_by_hand_holds_up_no_other(server, backend):
    store = backend(server.url)
    ids = store.push([job(), job(delay=0.001), job("whole", delay=0.001)])
    server.client.hdel("glasspool:{mail}:rows", *ids[:2])
    assert payloads(until(lambda: take(store))) == ["whole"]
    assert store.survey().counts["t"][:3] == (0, 0, 1)


def test_a_push_follows_a_failover_behind_one_address(server, durable, backend, stack):
    proxy = stack.enter_context(closing(Proxy(server.port)))
    store = backend(proxy.url)
    store.push([job("first")])
    proxy.target = durable.port
    server.client.replicaof("127.0.0.1", durable.port)
    store.push([job("second")])
    assert payloads(take(backend(durable.url))) == ["second"]


@pytest.mark.parametrize("protocol", [2, 3])
def test_either_protocol_hears_a_push_once_and_takes_it(server, backend, protocol):
    store = backend(f"{server.url}?protocol={protocol}")
    assert not store.listen(0.01)
    backend(server.url).push([job()])
    assert (store.listen(5), store.listen(0.01)) == (True, False)
    assert len(decide(store, grant).jobs) == 1


def test_a_push_cannot_join_a_transaction(server, backend):
    with pytest.raises(TypeError, match="PostgreSQL"):
        backend(server.url).push([job()], connection=object())


def test_the_documented_rights_are_enough(server, backend):
    load_layout_1(server)
    store = backend(user_with_documented_rights(server, "~"))
    store.push([job(), job(delay=60)], limit=50)
    store.renew("", "")
    store.turn(Turn(changes=[Change(each, "dead") for each in decide(store, grant).jobs]))
    store.put({"k": "v"})
    store.reopen("t")
    store.tidy()
    store.forget(store.me)
    assert (store.listen(5), store.caution) == (True, None)

    reader = backend(user_with_documented_rights(server, "%R~"), create=False)
    dead = listed(reader, "dead")
    assert len(reader.get([each.id for each in dead])) == reader.survey().counts["t"].dead == 7
    assert (reader.pools(), reader.members(), reader.listen(5)) == (["mail"], {}, True)
    with pytest.raises(StoreError, match="rights"):
        reader.edit([Change(dead[0], None)])


# The upgrade from layout 1.


def load_layout_1(server, more=0):
    """Write the keys of a pool of 0.1.0 that had a job in each state, and `more` ready jobs."""
    with server.client.pipeline(transaction=False) as pipeline:
        for line in (HERE / "redis-layout-1.jsonl").read_text().splitlines():
            pipeline.execute_command(*(part.encode("latin-1") for part in json.loads(line)))
        for number in range(1, more + 1):
            pipeline.hset("glasspool:{mail}:jobs", f"{number:016}", b"u\xff\xff-0.0\xff1\xff")
            pipeline.hset("glasspool:{mail}:payloads", f"{number:016}", number)
            pipeline.zadd("glasspool:{mail}:line:1:u:", {f"{number:016}": 0})
        # The old process's lease is long over, whatever this machine's clock says.
        (owner,) = pipeline.zrange("glasspool:{mail}:owners", 0, -1).execute()[-1]
    server.client.zadd("glasspool:{mail}:owners", {owner: 1})
    server.client.hdel(META, "heard")


def names(jobs):
    return [json.loads(each.payload)[0][0] for each in jobs]


def test_layout_1_opens_whole(server, backend, monkeypatch):
    def record(key, value, expires):
        return StoredJob(key, "t", "", 0, "", "", value, "", expires, "succeeded", 0, "")

    monkeypatch.setattr(redis_upgrade, "upgrade_value", record)
    load_layout_1(server)
    with pytest.raises(StoreError, match="an earlier glasspool"):
        backend(server.url, create=False).survey()
    assert server.client.hget(META, "version") == b"1"

    store = backend(server.url)
    survey, (held,), dead = store.survey(), listed(store, "taken"), listed(store, "dead")
    assert survey.counts["t"][:5] == (4, 1, 1, 2, 1)
    assert (names([held]), survey.owners[held.owner].status) == (["run-1"], "silent")
    assert [(each.id, each.label) for each in dead] == [
        ("s1799040279479001", "label dead-2"),
        ("s1799040279478001", "label dead-1"),
    ]
    assert json.loads(dead[0].notes)["error"] == "ValueError: no good é"
    assert [each.at for each in listed(store, "scheduled")] == [2799040279499]
    assert [each.notes for each in store.get(["result:1"])] == ["kept"]
    store.push([job('[["new"],{}]')])
    store.edit([Change(held, "ready", in_place=True)])
    assert names(take(store)) == ["b-2", "run-1", "a-1", "b-1", "a-2", "new"]
    store.forget(held.owner)
    assert held.owner not in store.survey().owners
    old = "jobs", "payloads", "letters", "dead", "counts", "line:*", "heads:*", "sch*", "taken:*"
    assert [key for name in old for key in server.client.keys(f"glasspool:{{mail}}:{name}")] == []


def test_an_upgrade_that_was_cut_short_is_finished_by_several_at_once(server, backend, monkeypatch):
    load_layout_1(server, more=3000)
    convert, seen = redis_upgrade.upgrade_job, []

    def die_half_way(*args):
        seen.append(args)
        if len(seen) == 1500:
            raise SystemExit
        return convert(*args)

    monkeypatch.setattr(redis_upgrade, "upgrade_job", die_half_way)
    with pytest.raises(SystemExit):
        backend(server.url).survey()
    assert 0 < server.client.hlen("glasspool:{mail}:jobs") < 3000
    start = threading.Barrier(4)

    def work(store):
        start.wait(PATIENCE)
        taken = store.turn(Turn(wants=[want("u")], limit=750)).jobs
        store.turn(Turn(done=taken))
        return [int(each.payload) for each in taken]

    with ThreadPoolExecutor(4) as threads:
        shares = sorted(threads.map(work, [backend(server.url) for _ in range(4)]))
    assert [number for share in shares for number in share] == list(range(1, 3001))
    assert set(backend(server.url).survey().counts) == {"t"}


def test_an_upgrade_without_its_rights_changes_nothing(server, backend):
    load_layout_1(server)
    url = user_with_documented_rights(server, "~")
    server.client.execute_command("ACL", "SETUSER", "u", "-scan")
    with pytest.raises(StoreError, match=r"cannot upgrade.*rights"):
        backend(url).survey()
    assert server.client.hget(META, "version") == b"1"
