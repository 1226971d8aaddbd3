"""What limits a pool, and the loads that must raise nothing, in simulated time."""

import pytest

from glasspool.model.sources import SourceStats
from glasspool.model.stats import Progress


@pytest.mark.parametrize(
    "world",
    [
        lambda r: {},
        lambda r: {"workers": 8, "arrivals": 60, "takes": lambda: r.expovariate(10)},
        lambda r: {"workers": 4, "arrivals": 1.4, "takes": 2},
        lambda r: {"workers": 32, "arrivals": 40, "takes": lambda: r.lognormvariate(-3, 0.9)},
        lambda r: {"workers": 32, "arrivals": 10, "takes": lambda: r.choice([0.01, 0.01, 1])},
        lambda r: {"workers": 8, "arrivals": 40, "failing": 0.1, "retries": True},
        lambda r: {"workers": 8, "arrivals": 40, "failing": 0.1},
        lambda r: {"workers": 2, "queued": 5000, "takes": 0.02},
        lambda r: {"workers": 200, "queued": 20_000, "takes": lambda: r.expovariate(0.5)},
        lambda r: {"workers": 200, "queued": 20_000, "takes": 2},
        lambda r: {"workers": 4, "queued": 40, "takes": lambda: r.uniform(15, 25)},
    ],
)
def test_healthy_loads_raise_nothing(random_sim, world):
    assert random_sim.set(**world(random_sim.random)).kinds(100) == set()


def test_bursts_are_healthy(sim):
    for _ in range(10):
        assert sim.set(workers=8, queued=500).kinds(8) == set()


def test_saturated_and_its_remedy(random_sim):
    sim = random_sim.set(arrivals=80)
    found = sim.first()
    assert (found.kind, found.severity) == ("saturated", "warning")
    assert "4 workers can end 40/s" in found.evidence
    assert "`glasspool resize mail auto`" in found.remedy
    assert sim.set(workers=12).run(60)[20:] == [[]] * 40


def test_a_consumer_that_submits_nothing_is_saturated_at_its_own_pace(sim):
    for second in range(1, 12):
        store = SourceStats("jobs.db", ready=100 * second)
        sim.set(queued=100, more={"sources": (store,), "submitted": 0}).run(1)
    (found,) = sim.monitor.findings
    assert "4 workers can end 40/s" in found.evidence


def test_saturation_does_not_flicker_under_random_arrivals(random_sim):
    kinds = random_sim.set(arrivals=3.5, takes=2).run(300)
    raised = kinds.index(["saturated"])
    assert raised < 35
    assert kinds[raised:] == [["saturated"]] * (300 - raised)


def test_a_resize_that_helped_is_not_blamed_for_a_later_slowdown(sim):
    sim.set(workers=8, arrivals=400).run(10)
    sim.set(workers=16).run(20)
    assert sim.set(takes=0.5).kinds(20) == {"saturated", "slower"}


def test_a_long_batch_on_few_workers(sim):
    found = sim.set(workers=2, queued=50_000).first()
    assert found.kind == "too_few_workers"
    assert "`glasspool resize mail auto`" in found.remedy


def test_an_imap_is_as_long_as_its_input(sim):
    sim.set(workers=2, queued=250, more={"progress": (Progress("send", 0, 50_000, 1.0),)})
    assert "50,000 jobs will take 41m40s" in sim.first().evidence


@pytest.mark.parametrize(("behind", "kinds"), [(0, set()), (900, {"slow_item"})])
def test_an_ordered_imap_that_one_item_holds_up(sim, behind, kinds):
    batch = Progress("send", 900, 5000, 1.0, behind)
    assert sim.set(queued=1, takes=100, more={"progress": (batch,)}).kinds(6) == kinds


@pytest.mark.parametrize("workers", [8, 100])
def test_a_task_that_has_slowed_down(random_sim, workers):
    sim = random_sim.set(workers=workers, arrivals=50, takes=0.04)
    assert sim.kinds(60) == set()
    found = sim.set(takes=0.9).first()
    assert (found.kind, found.task) == ("slower", "send")
    assert "from 40ms to 900ms" in found.evidence
    assert all("slower" in kinds for kinds in sim.run(30))
    assert "slower" not in sim.set(takes=0.04).run(12)[-1]


def test_a_lasting_slowdown_becomes_the_usual_time(sim):
    sim.set(arrivals=1, takes=0.04).run(1000)
    assert sim.set(takes=0.9).run(60)[-1] == ["slower"]
    assert sim.run(1200)[-1] == []
