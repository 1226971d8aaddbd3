"""The breaker in simulated time, at a fixed size and together with "auto"."""

import json
from functools import partialmethod
from types import SimpleNamespace

import pytest

from glasspool import Breaker
from glasspool.rules.auto import AutoConcurrency
from glasspool.rules.breaker import PROBE_TIMEOUT, CircuitBreaker
from glasspool.rules.rule import Fault, Rule
from tests.rules.services import SIZES
from tests.rules.simulator import Fixed, Service, Simulation

LIMITS = {"fixed": lambda: Fixed(lambda now: 20), "auto": AutoConcurrency}


@pytest.fixture(params=LIMITS)
def simulation(request):
    def make(breaker=None, seed=0, length=0.1, retries=3, **service):
        rules = [LIMITS[request.param](), CircuitBreaker(breaker or Breaker())]
        return Simulation(Service(20, length, SIZES["varied"], **service), rules, seed, retries)

    return make


def events(run):
    return [event for _, event, _ in run.events if event.startswith("breaker")]


@pytest.mark.parametrize("seconds", [0.3, 12, 590])
@pytest.mark.parametrize("begins", [0, 3])
@pytest.mark.parametrize("refusal", [0.02, 5])
def test_an_outage_kills_no_job_and_costs_little_more_than_itself(
    simulation, begins, seconds, refusal
):
    run = simulation(down=lambda now: begins <= now < begins + seconds, refusal=refusal).run(2000)
    assert (run.succeeded, run.dead) == (2000, [])
    assert run.finished_at < 10 + seconds + min(5, 0.1 * seconds) + 4


def test_the_service_gets_only_probes_and_then_a_gradual_return(simulation):
    run = simulation(down=lambda now: 3 <= now < 300).run(2000, until=4)
    run.peak = 0
    run.run(until=200)
    assert run.peak == 1
    before = run.attempts
    assert run.run(until=300).attempts - before == 20
    assert run.rules[1].status(run, run.now).alarming
    for tenths in range(3000, 3060):
        if "breaker.closed" in events(run.run(until=tenths / 10)):
            break
    assert run.peak <= 8
    assert events(run.run()) == ["breaker.opened", "breaker.closed"]


def test_calls_that_outlive_the_start_of_an_outage_do_not_close_it(simulation):
    run = simulation(length=30, refusal=0.0001, down=lambda now: 35 <= now < 300).run(90)
    assert run.dead == []
    assert events(run) == ["breaker.opened", "breaker.closed"]


def test_outages_that_come_and_go_kill_no_job(simulation):
    run = simulation(down=lambda now: now % 5 > 2).run(3000)
    assert (run.succeeded, run.dead) == (3000, [])


def test_jobs_that_come_slowly_survive_until_it_opens(simulation):
    run = simulation(down=lambda now: now < 60)
    for tick in range(200):
        run.at(tick / 3, run.submit, 1)
    assert run.run().dead == []


def test_a_restart_during_an_outage_kills_no_job(simulation):
    run = simulation(down=lambda now: now < 100).run(40, until=50)
    run.rules[1] = CircuitBreaker(Breaker())
    assert run.run().succeeded == 40


def test_a_few_jobs_survive_a_short_outage(simulation):
    assert simulation(down=lambda now: now < 4).run(3).dead == []


def test_one_bad_job_that_fails_dies_within_seconds():
    run = Simulation(Service(1, bad=lambda row: True), [CircuitBreaker(Breaker(2))]).run(1)
    assert (run.dead, run.events) == ([1], [])
    assert run.finished_at < 7


@pytest.mark.parametrize(
    "bad",
    [range(1, 49), range(500, 548), range(7, 1000, 10), range(996, 1001)],
    ids=["first", "dozens in a row", "scattered", "a few at the end"],
)
def test_bad_rows_die_and_hold_it_for_seconds_at_most(simulation, bad):
    run = simulation(bad=bad.__contains__).run(1000)
    assert sorted(run.dead) == list(bad)
    assert run.finished_at < 5 + 8


@pytest.mark.parametrize("kind", ["rejected", "unknown"])
@pytest.mark.parametrize("retries", [0, 3])
def test_rows_that_are_plainly_bad_never_open_it_or_run_more_often(simulation, kind, retries):
    run = simulation(retries=retries, bad=lambda row: True, bad_kind=kind).run(200)
    assert (len(run.dead), run.attempts, events(run)) == (200, 200 * (retries + 1), [])


@pytest.mark.parametrize("kind", ["rejected", "unknown"])
def test_any_answer_closes_it(simulation, kind):
    run = simulation(down=lambda now: now < 3, bad=lambda row: True, bad_kind=kind).run(50)
    assert events(run) == ["breaker.opened", "breaker.closed"]
    assert run.finished_at < 6


@pytest.mark.parametrize("outage", ["unreachable", "failed"])
@pytest.mark.parametrize("retries", [0, 1, 3])
@pytest.mark.parametrize("gap", [0.001, 0.3, 4])
def test_an_outage_kills_no_job_at_any_traffic_or_retries(simulation, outage, retries, gap):
    run = simulation(retries=retries, down=lambda now: 0.2 < now < 100, outage=outage)
    for tick in range(500):
        run.at(tick * gap, run.submit, 1)
    assert (run.run().succeeded, run.dead) == (500, [])


@pytest.mark.parametrize("retries", [0, 3])
def test_a_lone_job_waits_for_a_service_that_is_unreachable(simulation, retries):
    assert simulation(retries=retries, down=lambda now: now < 500).run(1).succeeded == 1


@pytest.mark.parametrize("retries", [0, 3])
def test_a_service_that_is_back_for_a_moment_kills_no_job(simulation, retries):
    run = simulation(retries=retries, down=lambda now: now < 3 or 3.3 < now < 90).run(40)
    assert run.dead == []


def test_it_says_how_long_it_will_wait(simulation):
    run = simulation(down=lambda now: True).run(30, until=1)
    [(opened_at, _, _)] = run.events
    assert "for 500 s more at most" in run.rules[1].status(run, opened_at + 100).detail


@pytest.mark.parametrize("begins", [1, 6])
def test_an_outage_does_not_make_bad_rows_look_like_another(simulation, begins):
    bad = range(7, 2000, 50)
    run = simulation(bad=bad.__contains__, down=lambda now: begins < now < begins + 2)
    run.read_ahead = 2000  # So every retry waits for the end of the batch.
    assert sorted(run.run(2000).dead) == list(bad)
    assert run.finished_at < 25


def test_refusals_here_and_there_cost_little(simulation):
    run = simulation(refuses=lambda load: 0.03, kind="unreachable").run(4000)
    assert (run.dead, events(run)) == ([], [])
    assert run.finished_at < 20 / 0.8


class Rebuilt(Rule):
    """A breaker that is kept as JSON between decisions, and whose jobs have strings for ids."""

    def __init__(self):
        self.texts = ["{}"]

    def _ask(self, method, job, *args):
        rule = CircuitBreaker(Breaker())
        vars(rule).update(json.loads(self.texts[-1]))
        answer = getattr(rule, method)(SimpleNamespace(id=f"j{job.id}", failed=job.failed), *args)
        text = json.dumps({name: value for name, value in vars(rule).items() if name != "options"})
        if text != self.texts[-1]:
            self.texts.append(text)
        return answer

    opens_at = partialmethod(_ask, "opens_at")
    started = partialmethod(_ask, "started")
    ended = partialmethod(_ask, "ended")


def test_its_state_is_a_little_json_that_healthy_traffic_leaves_alone():
    rule, service = Rebuilt(), Service(20, 0.1, down=lambda now: 1 < now < 30)
    run = Simulation(service, [Fixed(lambda now: 20), rule], retries=0).run(400, until=0.9)
    assert len(rule.texts) == 2
    assert (run.run().succeeded, events(run)) == (400, ["breaker.opened", "breaker.closed"])
    written = len(rule.texts)
    assert run.run(200).succeeded == 600
    assert len(rule.texts) == written
    assert max(map(len, rule.texts)) < 1000


def test_a_probe_that_never_reports_holds_up_no_other_for_good():
    run = Simulation(Service(1, down=lambda now: True), [rule := CircuitBreaker(Breaker())])
    job = SimpleNamespace(id=1, failed=0)
    run.run(1, until=1)
    rule.started(job, run, 2)
    run.running = 1
    assert 2 < rule.opens_at(job, run, 2) <= 62
    run.running = 0
    assert rule.opens_at(job, run, 2) <= 2


def test_an_earlier_probes_failure_starts_no_probe_beside_a_later_one():
    run = Simulation(Service(1, down=lambda now: True), [rule := CircuitBreaker(Breaker())])
    job = SimpleNamespace(id=1, failed=0)
    run.run(1, until=1)
    rule.started(job, run, 2)
    rule.started(job, run, 3)
    run.running = 1
    rule.ended(job, run, 4, 2, Fault("unreachable", "refused", True, True, 3, 3))
    assert rule.opens_at(job, run, 4) == 3 + PROBE_TIMEOUT


def test_after_it_gives_up_jobs_die_until_one_succeeds(simulation):
    run = simulation(Breaker(give_up_after=30), down=lambda now: now < 100 or 200 < now < 220)
    assert len(run.run(100).dead) == 100
    assert 30 < run.finished_at < 40
    assert "gave up" in run.rules[1].status(run, run.now).detail
    run.at(199, run.submit, 1000)
    assert (run.run().succeeded, len(run.dead)) == (1000, 100)
    assert [event.removeprefix("breaker.") for event in events(run)] == [
        *("opened", "gave_up", "closed", "opened", "closed")
    ]


def test_it_does_not_slow_the_search_of_a_service_that_refuses():
    service = Service(40, 0.1, SIZES["varied"], refuses=lambda load: load > 1)
    run = Simulation(service, [AutoConcurrency(), CircuitBreaker(Breaker())]).run(8000)
    assert run.dead == []
    assert run.finished_at < 20 / 0.9


def test_an_outage_too_quiet_to_open_it_leaves_a_job_some_retries():
    class HangsAfterwards(Simulation):
        hung = False

        def call(self, attempt):
            if self.now > 3 and not self.hung:
                self.hung = True
                self.at(self.now + 10, self.end, attempt, "failed")
            else:
                super().call(attempt)

    service = Service(20, 0.1, down=lambda now: now < 3, outage="failed")
    run = HangsAfterwards(service, [Fixed(lambda now: 4), CircuitBreaker(Breaker())]).run(4)
    assert (run.succeeded, run.dead) == (4, [])
