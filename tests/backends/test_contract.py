"""What every back end must do, as `durable/backends/protocol.py` describes it."""

import itertools
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from glasspool.durable.backends.protocol import Change, Decision, Gate, StoredJob, Turn
from tests.backends.helpers import (
    HOUR,
    STATES,
    decide,
    job,
    listed,
    listing,
    payloads,
    set_gates,
    take,
    want,
)
from tests.support import PATIENCE, until

TASKS, KEYS, WAITING = ("t", "t:é"), ("", "a", "ab", "b"), ("ready", "scheduled")


def plain(stored):
    """A job without the two fields that the store chooses."""
    return stored._replace(at=0, seq=0)


def best(stored):
    return stored.rank, stored.seq


class Model:
    """The protocol in plain Python. No delay runs out, and no closed line opens by itself."""

    def __init__(self):
        self.jobs, self.gates, self.merged = {}, {}, Counter()
        self._seq = itertools.count()

    def having(self, *states, task=None):
        return [j for j in self.jobs.values() if j.state in states and task in (None, j.task)]

    def _twin(self, new):
        others = (j for j in self.having(*WAITING, task=new.task) if j.id != new.id)
        return next((j for j in others if new.unique and j.unique == new.unique), None)

    def push(self, jobs, limit):
        ids = []
        for new in jobs:
            if twin := self._twin(new):
                self.merged[new.task] += 1
                stored = twin._replace(label=new.label, notes=new.notes, payload=new.payload)
            elif limit is not None and len(self.having(*WAITING)) >= limit:
                break
            else:
                state = "scheduled" if new.delay else "ready"
                stored = StoredJob(*new[:8], 0, state, next(self._seq), "")
            self.jobs[stored.id] = stored
            ids.append(stored.id)
        return ids

    def change(self, change):
        old = self.jobs.get(change.job.id)
        if not old or (old.state, old.owner) != (change.job.state, change.job.owner):
            return False
        del self.jobs[old.id]
        if change.state in WAITING and self._twin(old):
            self.merged[old.task] += 1
        elif change.state:
            seq = next(self._seq) if change.state in WAITING and not change.in_place else old.seq
            self.jobs[old.id] = old._replace(
                state=change.state, notes=change.notes, owner="", seq=seq
            )
        return True

    def is_closed(self, line):
        return line in self.gates and self.gates[line].opens > 0

    def read(self, turn):
        wants, counted, found = {each.task: each for each in turn.wants}, Counter(), []
        for each in sorted(self.having("ready"), key=best):
            line, asked = (each.task, each.key), wants.get(each.task)
            if asked and (line in turn.lines or not self.is_closed(line)):
                counted[line] += 1
                if counted[line] <= asked.rooms.get(each.key, asked.per_key):
                    found.append(each)
        return found[: turn.limit]


class Scenario:
    """Makes the same random moves on a model and on two owners of one store."""

    def __init__(self, connect, seed):
        self.chance, self.model = random.Random(seed), Model()
        self.stores = connect(), connect()
        self.later = self.stores[0].survey().now + HOUR
        self.stale = []

    def some(self, items, most):
        return self.chance.sample(items, min(len(items), self.chance.randint(0, most)))

    def push(self, store):
        pick = self.chance.choice
        jobs = [
            job(
                f"payload {self.chance.random()}",
                task=pick(TASKS),
                key=pick(KEYS),
                rank=pick([0, 0, 0, -0.0, -10, -2, -1.5, 0.25, 3e12]),
                unique=pick(["", "", "u", "v"]),
                label=pick(["", "red", "dark red", "Red", "r%d_"]),
                notes=pick(["", "{}"]),
                delay=pick([0, 0, 0, 0, 3600]),
            )
            for _ in range(self.chance.randint(1, 6))
        ]
        limit = pick([None, None, len(self.model.having(*WAITING)) + pick([0, 2])])
        assert store.push(jobs, limit) == self.model.push(jobs, limit)

    def change_of(self, stored):
        state = self.chance.choice([None, "ready", "ready", "scheduled", "dead", "succeeded"])
        in_place = state == "ready" and stored.state == "taken" and self.chance.random() < 0.6
        delay = 3600 if state in ("scheduled", "succeeded") else 0
        return Change(stored, state, f"notes {self.chance.random()}", delay, in_place)

    def edit(self, store):
        jobs = store.get(self.some(list(self.model.jobs), 3))
        now = self.model.jobs
        # Only a copy whose state or owner is out of date is sure to be refused.
        stale = [
            old
            for old in self.some(self.stale, 1)
            if old.id not in now or (now[old.id].state, now[old.id].owner) != (old.state, old.owner)
        ]
        self.stale += jobs
        changes = [self.change_of(each) for each in {j.id: j for j in jobs + stale}.values()]
        assert store.edit(changes) == sum(map(self.model.change, changes))

    def reopen(self, store):
        keys = self.chance.choice([None, self.chance.sample(KEYS, 2)])
        store.reopen(task := self.chance.choice(TASKS), keys)
        for line, gate in self.model.gates.items():
            if line[0] == task and line[1] in (keys or KEYS):
                self.model.gates[line] = gate._replace(opens=0)

    def turn(self, store):
        chance, model = self.chance, self.model
        mine = [each.id for each in model.having("taken") if each.owner == store.me]
        ended = sorted(store.get(self.some(mine, 8)))
        done, changes = ended[::2], [self.change_of(each) for each in ended[1::2]]
        wants = [
            want(
                task,
                limited=chance.random() < 0.5,
                per_key=chance.choice([1, 2, 100]),
                rooms={key: chance.randrange(4) for key in self.some(KEYS, 2)},
            )
            for task in chance.sample(TASKS, chance.choice([0, 1, 2, 2]))
        ]
        lines = self.some(list(itertools.product(TASKS, KEYS)), chance.choice([0, 2]))
        turn = Turn(done, changes, wants, chance.choice([0, 1, 3, 8, 50]), lines=lines)
        for change in [Change(each, None) for each in done] + changes:
            assert model.change(change)
        read, limited = model.read(turn), {each.task for each in wants if each.limited}
        offered = [each for each in read if each.task in limited]
        granted = {each.id for each in offered if chance.random() < 0.6}
        seen = sorted({*lines, *((each.task, each.key) for each in offered)})
        states = {line: model.gates[line].state for line in seen if line in model.gates}
        gates = {
            line: Gate(f"gate {chance.random()}", chance.choice([0, 0, self.later]), self.later)
            for line in self.some(seen, 3)
        }
        offers = []

        def grant(offer):
            offers.append(offer)
            return Decision([each for each in offer.jobs if each.id in granted], gates, False)

        taken = store.turn(turn._replace(decide=grant))
        assert taken.decided == bool(seen) == len(offers)
        for offer in offers:
            assert list(map(plain, offer.jobs)) == list(map(plain, offered))
            assert dict(offer.gates) == states
        model.gates.update(gates)
        expected = [
            each._replace(state="taken", owner=store.me)
            for each in read
            if each.task not in limited or each.id in granted
        ]
        model.jobs.update((each.id, each) for each in expected)
        assert list(map(plain, taken.jobs)) == list(map(plain, expected))

    def compare(self, store):
        model, survey = self.model, store.survey()
        assert {each.id: plain(each) for each in store.get([*model.jobs, "none"])} == {
            id: plain(each) for id, each in model.jobs.items()
        }
        assert self.stores[0].merged + self.stores[1].merged == model.merged
        assert set(survey.counts) == {each.task for each in model.jobs.values()}
        for task, count in survey.counts.items():
            assert count[:5] == tuple(len(model.having(state, task=task)) for state in STATES)
            found = {state: self.compare_listing(store, task, state) for state in STATES}
            assert count.due == min((each.at for each in found["scheduled"]), default=None)
            closed = [model.is_closed((task, each.key)) for each in found["ready"]]
            if not closed:
                assert (count.ready_since, count.opens) == (None, None)
                continue
            assert count.opens == self.later if all(closed) else count.opens <= survey.now
            assert count.ready_since in [each.at for each in found["ready"]]
            assert any(closed) or count.ready_since == min(found["ready"], key=best).at

    def compare_listing(self, store, task, state):
        rows = listing(store, state, task, page=self.chance.choice([2, 100]))
        found, expected = [each for _, each in rows], self.model.having(state, task=task)
        assert sorted(map(plain, found)) == sorted(map(plain, expected))
        assert all(a[0] < b[0] for a, b in itertools.pairwise(rows))
        if state == "ready":
            for key, line in itertools.groupby(found, lambda each: each.key):
                in_order = sorted((each for each in expected if each.key == key), key=best)
                assert list(map(plain, line)) == list(map(plain, in_order))
        else:
            times = [each.at for each in found]
            assert times == sorted(times, reverse=state == "dead")
        label = self.chance.choice(["red", "%", "d_"])
        assert listed(store, state, task=task, label=label, page=3) == [
            each for each in found if label in each.label
        ]
        return found


@pytest.mark.parametrize("seed", range(3))
def test_it_agrees_with_a_model(connect, seed):
    scenario = Scenario(connect, seed)
    moves = [scenario.push, scenario.turn, scenario.edit, scenario.reopen]
    for step in range(1, 301):
        (move,) = scenario.chance.choices(moves, [6, 10, 4, 1])
        move(store := scenario.chance.choice(scenario.stores))
        if step % 20 == 0:
            store.tidy()
            scenario.compare(store)


def test_a_job_comes_back_as_it_was_pushed(store):
    text = "é 😀 \\ \" ' %s {1} \n\t\x01\xff"
    new = job(text, task=text, key="k", rank=-123456.789012345, unique="u", label=text, notes=text)
    before = store.survey().now
    assert store.push([new]) == [new.id]
    (stored,) = store.get([new.id])
    assert (stored[:8], stored.state, stored.owner) == (new[:8], "ready", "")
    assert before <= stored.at <= store.survey().now + 1
    taken = store.turn(Turn(wants=[want(text)], limit=1)).jobs
    assert taken == store.get([new.id]) == [stored._replace(state="taken", owner=store.me)]


def test_empty_calls_do_nothing(store):
    assert (store.push([]), store.edit([]), store.get([]), take(store)) == ([], 0, [], [])
    assert (store.survey().counts, store.find("t", "dead", None, None, 5)) == ({}, [])
    assert store.turn(Turn(wants=[want()], limit=1)).due_in > 1


def test_pool_names_share_nothing(connect):
    one, other = connect("mail"), connect("mail}:é")
    one.push([new := job("one", unique="u")])
    other.push([job("other", unique="u")])
    one.put({"k": "v"})
    assert (other.get([new.id]), other.survey().values) == ([], {})
    assert (payloads(take(other)), payloads(take(one))) == (["other"], ["one"])
    assert sorted(connect("unused", create=False).pools()) == ["mail", "mail}:é"]


def test_a_large_batch_keeps_its_order(store):
    jobs = [job(str(n)) for n in range(9000)]
    assert store.push(jobs) == [each.id for each in jobs]
    taken = take(store)
    assert payloads(taken) == payloads(jobs)
    store.turn(Turn(done=taken))
    assert store.survey().counts == {}


def test_a_scheduled_job_is_taken_when_it_is_due_and_no_sooner(store):
    before = store.survey().now
    store.push([job("soon", delay=0.05), job("late", delay=3600)])
    store.push([job(task="unwanted", delay=0.001)])
    (soon,) = until(lambda: take(store))
    assert soon.payload == "soon"
    assert before + 50 <= soon.at <= store.survey().now
    assert 3500 < store.turn(Turn(wants=[want()], limit=1)).due_in <= 3600.01


def test_jobs_that_fall_due_go_to_the_back_in_that_order(store):
    delays = {"t": [0.3, 0.1, 0], "u": [0.2]}
    store.push([job(str(each), task=task, delay=each) for task in "tu" for each in delays[task]])
    last = listed(store, "scheduled")[-1].at
    until(lambda: store.survey().now > last)
    taken = store.turn(Turn(wants=[want("u"), want("t")], limit=9)).jobs
    assert payloads(taken) == ["0", "0.1", "0.2", "0.3"]


def test_a_turn_stops_reading_at_its_bytes_but_reads_one_job(store):
    store.push([job("x" * 1000) for _ in range(10)])
    assert [len(take(store, max_bytes=most)) for most in (1, 2500, 10**6)] == [1, 3, 6]


def test_a_change_in_place_keeps_the_place_and_the_time(store):
    store.push([job("a"), job("b"), job("c"), job("d")])
    a, b, c = take(store, 3)
    changes = [Change(c, "ready", "", 3600, True), Change(b, "ready", in_place=True)]
    store.turn(Turn(changes=[Change(a, "ready"), *changes]))
    again = take(store)
    assert payloads(again) == ["b", "c", "d", "a"]
    assert again[0] == b
    assert again[1].at >= c.at + HOUR


def test_an_owner_cannot_settle_a_job_that_it_has_lost(connect):
    one, other = connect(), connect()
    one.push([job(), job()])
    first, second = take(one)
    assert other.edit([Change(each, "ready", in_place=True) for each in (first, second)]) == 2
    theirs = take(other)
    one.turn(Turn(done=[first], changes=[Change(second, "dead")]))
    assert sorted(one.get([first.id, second.id])) == sorted(theirs)


def test_settling_twice_is_settling_once(store):
    store.push([job(), job()])
    first, second = take(store)
    for _ in range(2):
        store.turn(Turn(done=[first], changes=[Change(second, "dead")]))
    assert store.survey().counts["t"][:5] == (0, 0, 0, 1, 0)


def test_a_success_is_forgotten_at_its_time(store):
    store.push([job("brief"), job("kept")])
    brief, kept = take(store)
    store.turn(Turn(changes=[Change(brief, "succeeded", "", 0.01)]))
    store.turn(Turn(changes=[Change(kept, "succeeded", "result", 3600)]))
    until(lambda: not store.get([brief.id]))
    until(lambda: store.tidy() or store.survey().counts["t"].succeeded == 1)
    assert [each.notes for each in listed(store, "succeeded")] == ["result"]


def test_a_closed_line_opens_at_its_time_and_holds_up_no_other(store):
    now = store.survey().now
    gates = {("t", "soon"): now + 100, ("t", "late"): now + HOUR}
    set_gates(store, {line: Gate("state", opens, opens) for line, opens in gates.items()})
    store.push([job(key, key=key) for key in ("late", "soon", "free")])
    found = []
    until(lambda: found.extend(take(store)) or len(found) == 2)
    assert sorted(payloads(found)) == ["free", "soon"]
    assert store.survey().now >= now + 100
    assert 3500 < store.turn(Turn(wants=[want()], limit=1)).due_in <= 3600.01


def test_an_expired_gate_is_forgotten_only_once_its_line_is_empty(store):
    lines, seen = [("t", "empty"), ("t", "used")], {}

    def look(offer):
        seen.clear()
        seen.update(offer.gates)
        return Decision([], {}, False)

    def gates():
        store.tidy()
        store.turn(Turn(lines=lines, decide=look))
        return set(seen)

    store.push([job(key="used")])
    set_gates(store, dict.fromkeys(lines, Gate("state", 0, store.survey().now)))
    until(lambda: gates() == {("t", "used")})
    store.turn(Turn(done=take(store)))
    until(lambda: not gates())


def test_owners_never_decide_at_once_nor_take_one_job_twice(connect):
    connect().push([job(str(n), task="tu"[n % 2]) for n in range(200)])
    start = threading.Barrier(4)

    def count(offer):
        gate = Gate(str(int(offer.gates.get(("t", ""), 0)) + 1), 0, offer.now + HOUR)
        counted.append(gate.state)
        return Decision(offer.jobs[:1], {("t", ""): gate}, False)

    def work(store):
        turn = Turn(wants=[want(limited=True), want("u")], limit=4, decide=count)
        start.wait(PATIENCE)
        until(lambda: taken.extend(store.turn(turn).jobs) or len(taken) >= 200)

    counted, taken = [], []
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, [connect() for _ in range(4)]))
    assert sorted(map(int, payloads(taken))) == list(range(200))
    assert counted == [str(n) for n in range(1, 101)]


def test_a_decision_that_raises_takes_nothing_and_blocks_nobody(connect):
    one, other = connect(), connect()
    one.push([job()])
    with pytest.raises(ZeroDivisionError):
        decide(one, lambda offer: 1 / 0)
    assert len(decide(other, lambda offer: Decision(offer.jobs, {}, False)).jobs) == 1


def test_an_owner_is_listed_until_it_leaves_with_no_job(connect):
    one, other = connect(), connect()
    one.renew("old", "old")
    one.renew("declared", "about")
    other.push([job()])
    held = take(other)
    owners = one.survey().owners
    assert (owners[one.me], owners[other.me].status) == (("live", "declared"), "live")
    assert other.members()[one.me] == "about"
    other.forget(one.me)
    other.forget(other.me)
    offers = []
    one.turn(Turn(lines=[("t", "")], decide=lambda o: offers.append(o) or Decision([], {}, False)))
    assert set(offers[0].owners) == set(one.survey().owners) == {one.me, other.me}
    other.turn(Turn(done=held))
    other.forget(other.me)
    assert set(one.survey().owners) == set(one.members()) == {one.me}


def test_values_and_their_jobs_are_written_only_as_expected(store):
    assert store.put({"a": "1", "b": ""}, {"a": None}, [job("first")])
    assert not store.put({"a": "2"}, {"a": None}, [job("refused")])
    assert not store.put({"a": "2"}, {"a": "1", "b": None}, [job("refused")])
    assert store.survey().values == {"a": "1", "b": ""}
    assert store.put({"a": None, "c": "é"}, {"a": "1", "b": ""}, [job("second")])
    assert store.survey().values == {"b": "", "c": "é"}
    assert payloads(take(store)) == ["first", "second"]


@pytest.mark.parametrize("value", [None, "", "é"])
def test_every_kind_of_turn_reads_the_watched_value(connect, value):
    store, other = connect(), connect()
    other.put({"watched": value, "another": "x"})
    assert store.turn(Turn(watch="watched")).watched == value
    other.push([job(), job()])
    taken = store.turn(Turn(wants=[want()], limit=1, watch="watched"))
    assert (len(taken.jobs), taken.watched) == (1, value)
    taken = decide(store, lambda offer: Decision(offer.jobs, {}, False), watch="watched")
    assert (len(taken.jobs), taken.watched) == (1, value)


@pytest.mark.parametrize("news", ["push", "edit", "put", "notify"])
def test_a_listener_hears_of_another_owner(connect, news):
    listener, other = connect(), connect()
    other.push([job()])
    (held,) = take(other)
    until(lambda: not listener.listen(0.06))
    match news:
        case "push":
            other.push([job(delay=60)])
        case "edit":
            other.edit([Change(held, "ready")])
        case "put":
            other.put({"k": "v"})
        case "notify":
            other.turn(Turn(lines=[("t", "")], decide=lambda _: Decision([], {}, True)))
    assert listener.listen(PATIENCE)


def test_a_listener_sleeps_through_the_renewal_of_a_lease(connect):
    listener, other = connect(), connect()
    other.push([job()])
    until(lambda: not listener.listen(0.06))
    other.renew("", "busy")
    assert not listener.listen(0.06)


def test_positions_compare_across_tasks(store):
    store.push([job(str(n), task="tu"[n % 2], delay=100 * (n + 1)) for n in range(6)])
    rows = listing(store, "scheduled", "t") + listing(store, "scheduled", "u")
    assert payloads(each for _, each in sorted(rows)) == list("012345")


def test_large_jobs_are_listed_in_smaller_pages(store):
    store.push([job(str(n % 10) * 1_000_000) for n in range(20)])
    assert len(store.find("t", "ready", None, None, 100)) < 20
    assert [each.payload[0] for each in listed(store, "ready")] == list("0123456789" * 2)


def test_a_reader_sees_the_store_and_a_closed_back_end_opens_again(connect):
    store, reader = connect(), connect(create=False)
    store.push([new := job()])
    store.close()
    assert reader.get([new.id]) == listed(reader, "ready") == store.get([new.id])
    assert (reader.survey().counts["t"].ready, reader.members()) == (1, {})
