"""What only the Redis backend of the store must do. tests/store has what every backend must."""

import random
import re
import time
from pathlib import Path

import pytest

from glasspool import Pool
from glasspool.durable.store.protocol import Change, NewJob, Retry, StoreError, Want
from glasspool.durable.store.redis import RedisBackend
from tests.support import needs, until

pytestmark = needs("redis-server")


def backend(rig, url=None, pool="mail", **options):
    made = RedisBackend(url or rig.server.url, pool, **options)
    rig.stack.callback(made.close)
    return made


def job(payload="x", key="", delay=0, priority=0, task="t"):
    return NewJob(task, key, priority, delay, payload, "")


def take(store, limit=1000):
    return store.take([Want("t", limit, limit, {})], 1 << 30)


def test_it_agrees_with_a_model_and_leaves_no_key_behind(rig):
    chance, store = random.Random(5), backend(rig)
    ready, taken, dead = {}, {}, {}  # by payload

    def order(payload):
        return -ready[payload].priority, int(payload)

    for step in range(400):
        new = [
            job(
                str(step * 10 + n), chance.choice(["", "a", ":é"]), priority=chance.choice([0, 1.5])
            )
            for n in range(chance.randrange(4))
        ]
        store.push(new)
        ready.update((each.payload, each) for each in new)
        rooms, limit = {"a": chance.randrange(3)}, chance.randrange(6)
        allowed = [
            payload
            for key in ("", "a", ":é")
            for payload in sorted((p for p in ready if ready[p].key == key), key=order)[
                : rooms.get(key, 2)
            ]
        ]
        best = sorted((ready[payload].priority for payload in allowed), reverse=True)[:limit]
        got = store.take([Want("t", limit, 2, rooms)], 1 << 20)
        assert [each.priority for each in got] == best
        assert {each.payload for each in got} <= set(allowed)
        for each in got:
            taken[ready.pop(each.payload).payload] = each
        for each in [taken.pop(p) for p in list(taken) if chance.random() < 0.5]:
            match chance.choice(["done", "done", "again", "dead"]):
                case "done":
                    store.settle([each.id], [])
                case "again":
                    store.settle([], [Change(each.id, "a", "")])
                    ready[each.payload] = each._replace(key="a")
                case "dead":
                    store.settle([], [Change(each.id, each.key, "", letter="why")])
                    dead[each.payload] = each
        count = store.count().get("t", (0,) * 4)
        assert count[:4] == (len(ready), 0, len(taken), len(dead))
    assert [each for each, _ in store.letters(1000)] == list(dead.values())
    ids = [each.id for each in dead.values()]
    assert store.purge(ids[::2]) + store.replay(ids) == len(ids)
    store.leave()
    store.settle([], [Retry(each.id, "", "", 0.001) for each in take(store, 5)])
    until(lambda: store.settle([each.id for each in take(store)], []) or not store.count())
    store.leave()
    assert sorted(rig.redis.keys()) == [
        b"glasspool:pools",
        b"glasspool:{mail}:changes",
        b"glasspool:{mail}:meta",
    ]
    assert rig.redis.xlen("glasspool:{mail}:changes") == 1


def test_an_unreachable_redis_is_a_clear_error_and_a_later_push_works(durable):
    store = backend(durable, durable.server.url.replace("//", "//default:hunter2@"))
    store.push([job("before")])
    durable.server.kill()
    with pytest.raises(StoreError, match=r"cannot store jobs on 127.*Redis is running") as caught:
        store.push([job("during")])
    assert "hunter2" not in f"{caught.value} {store.address}"
    durable.server.start()
    store.push([job("after")])
    assert [each.payload for each in take(store)] == ["before", "after"]


def test_a_drain_that_gives_up_on_redis_is_not_complete(durable, monkeypatch):
    monkeypatch.setattr("glasspool.durable.store.feeder.PATIENCE", 0.1)
    pool = Pool(1, name="mail", store=durable.server.url, registry=None, attach=False)
    pool.task(print)
    assert pool.wait_idle()
    durable.server.kill()
    assert not pool.drain().complete


def test_a_full_redis_refuses_a_push_whole_and_can_still_be_emptied(rig):
    store = backend(rig)
    store.push([job(), job(), job(delay=0.001)])
    rig.redis.config_set("maxmemory", 1)
    with pytest.raises(StoreError, match="Redis is full"):
        store.push([job(), job()])
    store.join(["t"])
    until(lambda: take(store) and len(store.owned()) == 3)
    one, two, three = (each.id for each in store.owned())
    store.settle([one], [Change(two, "", "", letter="why"), Change(three, "", "", letter="why")])
    assert (store.purge([two]), store.replay([three]), store.rescue()) == (1, 1, [])
    store.settle([each.id for each in take(store)], [])
    assert store.count() == {}


@pytest.mark.parametrize(
    ("command", "words"),
    [("HSET {} version 2", "version 2.*upgrade glasspool"), ("SET {} x", "WRONGTYPE")],
)
def test_a_newer_or_foreign_layout_is_refused_untouched(rig, command, words):
    rig.redis.execute_command(*command.format("glasspool:{mail}:meta").split())
    store = backend(rig)
    for step in (lambda: store.push([job()]), lambda: take(store), store.count):
        with pytest.raises(StoreError, match=words):
            step()
    assert rig.redis.dbsize() == 1


def test_an_outage_is_no_death_but_it_excuses_an_owner_only_once(durable):
    owner, rival = backend(durable, lease=0.4), backend(durable, lease=0.4)
    owner.push([job()])
    (held,) = take(owner)
    durable.server.kill()
    time.sleep(0.5)  # The outage must outlast the lease.
    durable.server.start()
    assert (rival.rescue(), owner.owned()) == ([], [held])
    time.sleep(0.5)
    assert rival.rescue() == []
    time.sleep(0.5)
    assert rival.rescue() == [held]


def test_a_take_that_arrives_after_its_timeout_takes_nothing(rig):
    proxy, late = rig.proxy(), []
    store = backend(rig, proxy.url)
    take(store)
    store.push([job()])
    proxy.up = lambda chunk: bool(late) or bool(late.append(chunk))
    with pytest.raises(StoreError):
        take(store)
    assert store.owned() == []
    connection = rig.redis.connection_pool.get_connection()
    connection.send_packed_command(late)
    with pytest.raises(Exception, match="overtaken"):
        connection.read_response()
    assert store.count()["t"].ready == 1


def test_no_id_comes_again_after_redis_loses_its_data(rig):
    store = backend(rig)
    store.push([job("lost")])
    (lost,) = take(store)
    rig.server.kill()
    rig.server.start()
    store.push([job("new")])
    assert take(store)[0].id > lost.id


def test_a_push_follows_a_failover_behind_one_address(rig_on):
    old, new = rig_on(), rig_on()
    proxy = old.proxy()
    store = backend(old, proxy.url)
    store.push([job("first")])
    proxy.target = new.server.port
    old.redis.replicaof("127.0.0.1", new.server.port)
    store.push([job("second")])
    assert [each.payload for each in take(backend(new))] == ["second"]


@pytest.mark.parametrize("protocol", [2, 3])
def test_listening_hears_a_push_once(rig, protocol):
    store = backend(rig, f"{rig.server.url}?protocol={protocol}")
    assert not store.listen(0.01)
    backend(rig).push([job()])
    assert (store.listen(5), store.listen(0.01)) == (True, False)


def test_the_documented_rights_are_enough(rig):
    page = (Path(__file__).parents[2] / "docs" / "store-redis.md").read_text()
    rights = re.search(r"^~glasspool:.*", page, re.MULTILINE)[0].split()
    rig.redis.execute_command("ACL", "SETUSER", "w", "on", ">pw", *rights)
    store = backend(rig, rig.server.url.replace("//", "//w:pw@"))
    store.push([job(), job(delay=60)], limit=5)
    store.join(["t"])
    store.settle([], [Change(each.id, "", "", letter="why") for each in take(store)])
    store.put("k", "v", 60)
    assert store.replay([each.id for each, _ in store.letters(5)]) == 1
    assert (store.listen(5), store.get("k"), store.pools()) == (True, "v", ["mail"])
    assert (store.rescue(), store.count()["t"][:2]) == ([], (1, 1))
    store.leave()


def test_large_dead_letters_come_in_pages(rig):
    store = backend(rig)
    store.push([job(str(n) * 1_000_000) for n in range(10)])
    store.settle([], [Change(each.id, "", "", letter="why") for each in take(store)])
    assert [each.payload[0] for each, _ in store.letters(9)] == list("123456789")
    assert [each.payload[0] for each, _ in store.letters(9, newest=False)] == list("012345678")
