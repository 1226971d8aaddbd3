"""The rule "auto" in simulated time. `services.py` runs the same over thousands of seeds."""

import math
from statistics import mean
from types import SimpleNamespace

import pytest

from glasspool import Breaker
from glasspool.rules.auto import START, AutoConcurrency
from glasspool.rules.breaker import CircuitBreaker
from glasspool.rules.rule import Fault
from tests.rules.services import KINDS, SIZES, score, service_for
from tests.rules.simulator import Fixed, Paced, Service, Simulation


def simulation(service, *other_rules, **options):
    return Simulation(service, [AutoConcurrency(), *other_rules], **options)


@pytest.mark.parametrize("kind", KINDS)
def test_it_comes_close_to_the_best_fixed_size_and_kills_no_job(kind):
    small = (seed for seed in range(100) if 8 < service_for(kind, seed).capacity < 25)
    scores = [score(kind, next(small)) for _ in range(3)]
    assert mean(each.speed for each in scores) > (0.8 if kind in ("slows", "times out") else 0.88)
    assert mean(each.size for each in scores) < 2
    assert sum(each.dead for each in scores) == 0


@pytest.mark.parametrize("length", [0.005, 30])
def test_it_reaches_a_large_capacity_in_a_few_job_lengths(length):
    run = simulation(Service(150, length, SIZES["varied"])).run(10**6, until=50 * length)
    assert run.succeeded > 0.8 * 150 * 50


@pytest.mark.parametrize("seed", [5, 54])
def test_long_jobs_at_a_small_service_that_thrashes_are_not_crowded_for_ever(seed):
    assert service_for("smooth", seed).length == 30
    assert score("smooth", seed).speed > 0.75


def test_it_does_not_grow_without_a_backlog():
    run = simulation(Service(100))
    for tick in range(1000):
        run.at(tick / 3, run.submit, 1)
    assert run.run().succeeded == 1000
    assert run.rules[0].limit == START


def test_it_grows_for_bursts():
    run = simulation(Service(100, 0.1, SIZES["varied"]))
    for burst in range(10):
        run.at(burst * 10, run.submit, 40)
    assert run.run().finished_at < 90.35


def test_it_stays_near_what_a_rate_limit_needs():
    run = simulation(Service(200, 0.1, SIZES["varied"]), Paced(10, 0.1)).run(3000)
    assert run.finished_at < 32
    assert run.rules[0].limit <= 25


def test_it_stays_under_the_ceiling_and_follows_a_lower_one():
    run = simulation(Service(200))
    run.ceiling = 50
    assert run.run(10**6, until=30).rules[0].limit <= 50
    run.ceiling = 10
    assert run.run(until=60).rules[0].limit <= 10


@pytest.mark.parametrize("share", [0.05, 0.2, 0.5])
def test_failures_that_come_at_any_load_do_not_hold_it_down_for_long(share):
    service = Service(40, size=SIZES["varied"], refuses=lambda load: share)
    run = simulation(service, retries=20).run(10**6, until=150)
    before = run.succeeded
    assert run.run(until=250).succeeded - before > 0.85 * 40 * 100


def test_jobs_that_always_fail_die_after_few_extra_attempts():
    run = simulation(Service(20, bad=lambda row: True)).run(500)
    assert len(run.dead) == 500
    assert run.attempts < 500 * 4 + 50


def test_a_task_that_others_crowd_out_rests_and_keeps_its_last_attempt():
    rule, job, now = AutoConcurrency(), SimpleNamespace(id=1, failed=0), 0.0
    load = SimpleNamespace(running=0, blocked=0, waiting=100, pool=SimpleNamespace(running=5))
    reset = Fault("failed", "no connection is free", True, False, retries=3, retries_left=3)
    rule.started(job, load, now)
    rule.ended(job, load, now := now + 0.04, 0.04, None)
    while rule.limit > 1:
        rule.ended(job, load, now := now + 0.001, 0.0001, reset)
    rule.ended(job, load, now := now + 0.001, 0.0001, reset)
    assert rule.opens_at(job, load, now) > now + 0.01
    last = reset._replace(retries_left=0)
    assert rule.ended(SimpleNamespace(id=2, failed=3), load, now + 0.03, 0.0001, last)
    assert not rule.ended(SimpleNamespace(id=2, failed=6), load, now + 0.06, 0.0001, last)


def test_the_wait_of_a_job_for_one_of_its_own_task_does_not_grow_each_time():
    rule, now = AutoConcurrency(), 0.0
    parent, child = SimpleNamespace(id=1, failed=0), SimpleNamespace(id=2, failed=0)

    def load(running, blocked=0):
        counts = {"running": running, "blocked": blocked, "waiting": 0, "startable": 0}
        quiet = {"ceiling": 2, "announce": lambda *_: None}
        return SimpleNamespace(**counts, **quiet, pool=SimpleNamespace(**counts))

    waits = []
    for _ in range(12):
        rule.started(parent, load(1), began := now)
        now = max(now, rule.opens_at(child, load(1, 1), now))
        waits.append(now - began)
        rule.started(child, load(2, 1), now)
        rule.ended(child, load(1, 1), now := now + 0.001, 0.001, None)
        rule.ended(parent, load(0), now := now + 0.001, now - began, None)
    assert max(waits) < 5


def test_bad_rows_die_and_no_others():
    service = Service(20, refuses=lambda load: load > 1, bad=lambda row: row % 50 == 0)
    assert sorted(simulation(service).run(3000).dead) == list(range(50, 3001, 50))


def test_a_job_with_no_retries_is_never_run_twice():
    run = simulation(Service(20, refuses=lambda load: load > 1), retries=0).run(5000)
    assert run.attempts == 5000
    assert len(run.dead) < 50


class Meeting(Simulation):
    """Each job waits until `parties` of them are running."""

    def __init__(self, parties):
        super().__init__(Service(1), [AutoConcurrency()])
        self.parties, self.arrived = parties, []

    def call(self, attempt):
        self.arrived.append(attempt)
        if len(self.arrived) == self.parties:
            while self.arrived:
                self.at(self.now + 0.05, self.end, self.arrived.pop())


@pytest.mark.parametrize(("parties", "seconds"), [(5, 2), (20, 3), (32, 90), (256, math.inf)])
def test_jobs_that_wait_for_each_other_all_start(parties, seconds):
    run = Meeting(parties).run(parties)
    assert run.succeeded == parties
    assert run.finished_at < seconds


def test_a_limit_that_ended_a_stall_is_kept():
    assert Meeting(16).run(16 * 200).finished_at < 30


def test_it_announces_few_changes_and_says_why():
    service = Service(30, 0.1, SIZES["varied"], changes=((30, 5),))
    run = simulation(service).run(10**6, until=60)
    assert 2 <= len(run.events) <= 5
    assert {event for _, event, _ in run.events} == {"limit.changed"}
    assert "more would add little throughput" in run.events[0][2]


@pytest.mark.parametrize("seed", range(4))
def test_it_stays_at_a_low_cap_although_the_service_has_never_slowed(seed):
    service = Service(12, size=SIZES["varied"], refuses=lambda load: load > 1, changes=((60, 4),))
    run = simulation(service, seed=seed).run(10**6, until=70)
    assert min(run.run(until=second).rules[0].limit for second in range(70, 200)) >= 3


@pytest.mark.parametrize("seed", range(8))
def test_slow_refusals_do_not_come_to_look_usual(seed):
    service = Service(
        12, 0.3, SIZES["varied"], refuses=lambda load: load > 1, refusal=1, changes=((20, 5),)
    )
    run = simulation(service, seed=seed).run(2000)
    assert run.dead == []
    assert run.attempts < 2000 * 1.25


@pytest.mark.parametrize(("before", "after"), [(60, 10), (12, 3)])
def test_a_service_that_shrinks_and_answers_503_is_not_taken_to_be_down(before, after):
    full = {"refuses": lambda load: load > 1, "kind": "unreachable"}
    service = Service(before, 0.1, SIZES["varied"], changes=((3, after),), **full)
    run = simulation(service).run(10**6, until=12)
    assert run.dead == []
    assert run.attempts < 1.3 * run.succeeded


@pytest.mark.parametrize("seed", range(4))
def test_a_batch_under_a_quota_starts_quickly_and_is_back_soon_after_an_outage(seed):
    bad_day = {"timeout": 10, "hangs": 0.005, "down": lambda now: 10 <= now < 20}
    service = Service(1000, 1, lambda rng: 0.1 * 50 ** rng.random(), refusal=0.015, **bad_day)
    rules = [AutoConcurrency(95), Paced(95, 1), CircuitBreaker(Breaker())]
    run = Simulation(service, rules, seed).run(10**6, until=5)
    assert run.attempts > 0.85 * 95 * 5
    before = run.run(until=27).succeeded
    assert run.run(until=37).succeeded - before > 0.85 * 95 * 10
    assert run.attempts - run.succeeded - run.running < 130


@pytest.mark.parametrize("seed", range(3))
def test_a_slow_spell_does_not_keep_a_batch_under_its_rate_limit(seed):
    slow_spell = {"changes": ((10, 60), (13, 1000))}
    service = Service(1000, 1, lambda rng: 0.1 * 50 ** rng.random(), **slow_spell)
    run = Simulation(service, [AutoConcurrency(95), Paced(10, 10 / 95)], seed)
    before = run.run(10**6, until=14).attempts
    assert run.run(until=24).attempts - before > 0.93 * 95 * 10


@pytest.mark.parametrize("seed", [0, 4])
def test_a_generous_rate_limit_does_not_swamp_a_small_service(seed):
    service = service_for("slows", seed)
    assert (service.capacity, service.length) == (5, 1)
    run = Simulation(service, [AutoConcurrency(7.5), Paced(8, 8 / 7.5)], seed)
    assert run.run(10**6, until=200).succeeded > 0.7 * 5 * 200


def test_long_jobs_do_not_wait_for_the_first_to_end():
    run = simulation(Service(256, 20)).run(200, until=3)
    assert run.running >= 24
    assert run.run().finished_at < 90


def test_refusals_under_a_rate_limit_make_it_space_out_its_starts():
    service = Service(5, 0.01, quota=22)  # It takes five at once, and then 22 a second.
    run = Simulation(service, [AutoConcurrency(20), Paced(20, 1)]).run(600)
    assert (run.dead, run.attempts < 630, run.finished_at < 33) == ([], True, True)


@pytest.mark.parametrize("hit", [lambda row, rng: rng.random() < 0.9, lambda row, rng: row < 9000])
def test_cache_hits_neither_swamp_the_service_nor_pin_the_limit(hit):
    class Cached(Simulation):
        def call(self, attempt):
            if hit(attempt[0].id, self.luck):
                self.at(self.now + 1e-5, self.end, attempt)
            else:
                super().call(attempt)

    run = Cached(Service(16, 0.05, SIZES["varied"]), [AutoConcurrency()]).run(10**6, until=4)
    assert 0.8 * 16 < run.busy / run.now < 2 * 16


def test_a_job_that_is_refused_for_ever_at_long_intervals_dies():
    run = Simulation(Service(1, refuses=lambda load: 1), [AutoConcurrency(0.01), Paced(1, 100)])
    assert run.run(1, until=10_000).dead == [1]


def resized_to_auto(service, size):
    """A pool that has run at a fixed size for a while, with a deep backlog."""
    run = Simulation(service, [Fixed(lambda _: size)]).run(10**9, until=20.3 * service.length)
    run.rules, run.peak, run.succeeded = [AutoConcurrency()], 0, 0
    return run


@pytest.mark.parametrize("size", [16, 64])
def test_a_pool_that_swamps_its_service_is_not_made_larger_by_a_resize_to_auto(size):
    service = Service(8, 0.1, SIZES["varied"], curve=lambda load: min(load, load**-0.3))
    run = resized_to_auto(service, size).run(until=12)
    assert run.peak <= max(size + 1, 24)
    assert run.succeeded > 0.7 * 8 * 100


@pytest.mark.parametrize("size", [2, 16, 100])
def test_jobs_that_hang_since_before_a_resize_to_auto_do_not_starve_the_others(size):
    run = resized_to_auto(Service(200, 0.1, hangs=1), size)
    run.service.hangs = 0
    assert run.run(until=15).succeeded > 1000


@pytest.mark.parametrize("rate", [0, 1000])
def test_a_changed_rate_does_not_hurry_in_more_jobs_while_none_ends(rate):
    run = Simulation(Service(200, 1000), [AutoConcurrency(50)]).run(10**6, until=0.2)
    run.rules[0].follow_rate(rate)
    assert run.run(until=2).peak <= (100 if rate else 24)
