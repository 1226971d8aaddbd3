"""What every backend promises. Each test runs on SQLite and on a real Redis."""

import random
import subprocess
import threading
from collections import Counter

import pytest

from glasspool.durable.store.protocol import Change, NewJob, Retry, Want
from tests.support import PATIENCE, python, until

PLENTY = 1 << 30


def job(payload, task="send", key="", priority=0, delay=0, notes=""):
    return NewJob(task, key, priority, delay, str(payload), notes)


def take(backend, limit=100, task="send", per_key=100, rooms=None, max_bytes=PLENTY):
    return backend.take([Want(task, limit, per_key, rooms or {})], max_bytes)


def payloads(jobs):
    return [each.payload for each in jobs]


def places(backend, task="send"):
    count = backend.count().get(task)
    return (count.ready, count.scheduled, count.taken, count.dead) if count else (0, 0, 0, 0)


@pytest.fixture
def backend(connect):
    backend = connect()
    backend.join(["send"])
    return backend


def test_a_job_comes_back_whole_and_is_gone_once_done(backend):
    text = 'é "quoted" \\ \n [1, 2] 😀'
    assert backend.push([job(text, "s'end:{1}", 'k"1', -2.5, notes='{"a":1}')]) == 1
    (taken,) = take(backend, task="s'end:{1}")
    assert taken[1:] == ("s'end:{1}", 'k"1', -2.5, text, '{"a":1}')
    assert places(backend, taken.task) == (0, 0, 1, 0)
    assert backend.owned() == [taken]
    backend.settle([taken.id], [])
    assert backend.count() == {}


def test_a_line_is_ordered_by_priority_and_then_by_age(backend):
    priorities = [0, 5, -1e300, 0, 1e300, 5, 0.5] * 3
    for number, priority in enumerate(priorities):
        backend.push([job(number, priority=priority)])
    expected = sorted(range(len(priorities)), key=lambda number: -priorities[number])
    assert payloads(take(backend, 4) + take(backend)) == list(map(str, expected))


def test_priority_holds_across_keys(backend):
    backend.push([job(n, key=f"k{n % 7}", priority=n % 5) for n in range(70)])
    assert [each.priority for each in take(backend, 20)] == [4] * 14 + [3] * 6


def test_a_key_with_no_room_holds_up_no_other(backend):
    backend.push([job(n, key="hot") for n in range(1500)])
    backend.push([job(key, key=key) for key in "aaabbbc"])
    taken = take(backend, 10, per_key=2, rooms={"hot": 0, "b": 1})
    assert sorted(payloads(taken)) == ["a", "a", "b", "c"]
    assert payloads(take(backend, 10, per_key=0, rooms={"hot": 2})) == ["0", "1"]


def test_ids_are_never_used_again(backend):
    ids = []
    for _ in range(3):
        backend.push([job("x")])
        ids += [each.id for each in take(backend)]
        backend.settle(ids[-1:], [])
    assert ids[0] < ids[1] < ids[2]


def test_a_delayed_job_waits_until_it_is_due(backend):
    backend.push([job("later", delay=3600), job("soon", delay=0.05)])
    assert payloads(until(lambda: take(backend))) == ["soon"]
    assert places(backend) == (0, 1, 1, 0)
    assert 3500 < backend.count()["send"].due_in <= 3600


def test_a_job_that_is_given_back_keeps_its_place(backend):
    backend.push([job(n) for n in range(4)])
    first, second = take(backend, 2)
    backend.settle([], [Change(first.id, "", "again"), Change(second.id, "", "", 3600)])
    assert places(backend) == (3, 1, 0, 0)
    assert take(backend, 1) == [first._replace(notes="again")]


def test_a_retry_goes_to_the_back(backend):
    backend.push([job("a"), job("b")])
    (first,) = take(backend, 1)
    backend.push([job("c")])
    backend.settle([], [Retry(first.id, "", "again")])
    b, c, a = take(backend)
    assert (b.payload, c.payload, a[1:]) == ("b", "c", first._replace(notes="again")[1:])
    backend.settle([a.id, b.id, c.id], [])
    backend.push([job("d")])
    assert take(backend)[0].id > a.id > c.id
    assert places(backend) == (0, 0, 1, 0)


def test_a_limit_counts_the_jobs_that_wait(backend, connect):
    assert backend.push([job("a"), job("b", "other", delay=60)], 3) == 2
    assert connect().push([job("c"), job("d")], 3) == 1
    assert backend.push([job("e")], 3) == 0
    take(backend, 1)
    assert backend.push([job("f"), job("g")], 3) == 1


def test_a_take_stops_at_its_bytes_but_always_gets_one(backend):
    backend.push([job("x" * 1000)] * 6)
    assert len(take(backend, max_bytes=2500)) == 3
    assert len(take(backend, max_bytes=1)) == 1
    assert places(backend) == (2, 0, 4, 0)


def test_pools_share_nothing(backend, connect):
    other = connect("mail:other")
    other.join(["send"])
    backend.push([job("mine")])
    backend.put("key", "mine", 60)
    assert (take(other), other.count(), other.get("key")) == ([], {}, None)
    (taken,) = take(backend)
    backend.settle([], [Change(taken.id, "", "", letter="dead")])
    assert (other.letters(5), other.replay([taken.id]), other.purge([taken.id])) == ([], 0, 0)
    other.push([job("theirs")])
    assert sorted(backend.pools()) == ["mail", "mail:other"]


def test_only_its_owner_settles_a_job(backend, connect):
    backend.push([job("a"), job("b")])
    (taken,) = take(backend, 1)
    other = connect()
    other.join(["send"])
    other.settle([taken.id, taken.id + 1], [Change(taken.id, "", "", letter="dead")])
    assert other.rescue() == []
    assert places(backend) == (1, 0, 1, 0)
    assert backend.count()["send"].consumers == 2


def test_leaving_makes_its_jobs_ready(backend):
    backend.push([job("a")])
    take(backend)
    backend.leave()
    assert places(backend) == (1, 0, 0, 0)
    assert backend.count()["send"].consumers == 0


def test_dead_jobs_are_listed_replayed_and_purged(backend):
    backend.push([job(n, priority=7) for n in range(4)])
    a, b, c, d = take(backend)
    for each in c, a, b:
        backend.settle([], [Change(each.id, "k", "fresh", letter=f"why {each.payload}")])
    assert [letter for _, letter in backend.letters(2)] == ["why 0", "why 1"]
    assert [letter for _, letter in backend.letters(2, newest=False)] == ["why 2", "why 0"]
    assert [letter for _, letter in backend.letters(5, newest=False, skip=2)] == ["why 1"]
    assert backend.replay([a.id, d.id, 999]) == 1
    assert backend.replay([a.id]) == 0
    assert backend.purge([a.id, b.id, d.id]) == 1
    assert places(backend) == (1, 0, 1, 1)
    assert take(backend) == [a._replace(key="k", notes="fresh")]


def test_a_value_is_kept_for_its_time(backend, connect):
    backend.put("long", "old", 0.01)
    backend.put("long", "é", 60)
    backend.put("short", "x", 0.01)
    until(lambda: backend.get("short") is None)
    backend.tidy()
    assert connect().get("long") == "é"


def test_a_listener_hears_of_another_producers_job(backend, connect):
    until(lambda: not backend.listen(0.05))
    connect().push([job("a")])
    assert backend.listen(PATIENCE)


OWNER = """
    import sys
    from glasspool.durable.store.protocol import Want

    if "://" in sys.argv[1]:
        from glasspool.durable.store.redis import RedisBackend
        backend = RedisBackend(sys.argv[1], "mail", lease=0.5)
    else:
        from glasspool.durable.store.sqlite import SqliteBackend
        backend = SqliteBackend(sys.argv[1], "mail")
    backend.join(["send"])
    print(len(backend.take([Want("send", 2, 2, {})], 1000)))
    sys.stdin.read()
"""


def test_the_jobs_of_a_killed_owner_are_rescued_once(backend, address):
    backend.push([job(n) for n in range(3)])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(python(OWNER, address), **pipes) as owner:
        assert owner.stdout.readline() == b"2\n"
        owner.kill()
    rescued = until(lambda: backend.join(["send"]) or backend.rescue(), timeout=40)
    assert sorted(payloads(rescued)) == ["0", "1"]
    assert sorted(backend.owned()) == sorted(rescued)
    assert backend.rescue() == []
    assert backend.count()["send"].consumers == 1


def test_rivals_never_get_the_same_job(backend, connect):
    backend.push([job(n, key=f"k{n % 3}") for n in range(900)])
    got = []

    def consume(rival):
        rival.join(["send"])
        while jobs := take(rival, 7):
            got.extend(payloads(jobs))
            rival.settle([each.id for each in jobs], [])

    threads = [threading.Thread(target=consume, args=(connect(),)) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(PATIENCE)
    assert sorted(map(int, got)) == list(range(900))


@pytest.mark.parametrize("seed", range(3))
def test_it_agrees_with_a_model(backend, seed):
    chance = random.Random(seed)
    where, about, ids = {}, {}, {}  # all by payload

    def among(place):
        return [payload for payload in where if where[payload] == place]

    for _ in range(150):
        for _ in range(chance.randrange(4)):
            new = job(len(about), key=chance.choice("abc"), priority=chance.randrange(3))
            backend.push([new])
            where[new.payload], about[new.payload] = "ready", new
        shut, limit = chance.choice("abcd"), chance.randrange(1, 5)
        free = [about[each].priority for each in among("ready") if about[each].key != shut]
        taken = take(backend, limit, rooms={shut: 0})
        assert [each.priority for each in taken] == sorted(free, reverse=True)[:limit]
        for each in taken:
            assert where[each.payload] == "ready"
            where[each.payload], ids[each.payload] = "taken", each.id
        for payload in among("taken")[: chance.randrange(4)]:
            place = where[payload] = chance.choice(["gone", "gone", "ready", "scheduled", "dead"])
            delay, letter = 3600 * (place == "scheduled"), "why" if place == "dead" else None
            change = Change(ids[payload], about[payload].key, "", delay, letter)
            backend.settle(*(([change.id], []) if place == "gone" else ([], [change])))
        for payload in among("dead")[: chance.random() < 0.2]:
            where[payload] = chance.choice(["ready", "gone"])
            act = backend.replay if where[payload] == "ready" else backend.purge
            assert act([ids[payload]]) == 1
        counts = Counter(where.values())
        assert places(backend) == tuple(counts[p] for p in ("ready", "scheduled", "taken", "dead"))
