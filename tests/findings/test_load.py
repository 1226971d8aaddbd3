"""What limits a pool, and the loads that must raise nothing, in simulated time."""

import re

import pytest

from glasspool.model.stats import Progress


def advice(sim):
    """The size that a finding asks for, once it is sure."""
    for _ in range(30):
        for finding in sim.monitor.findings:
            if found := re.search(r"Resize to about (\d+)", finding.remedy):
                return int(found[1])
        sim.run(1)
    return None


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
    assert 8 < advice(sim) < 12
    assert sim.set(workers=advice(sim)).run(60)[20:] == [[]] * 40


def test_saturation_does_not_flicker_under_random_arrivals(random_sim):
    kinds = random_sim.set(arrivals=3.5, takes=2).run(300)
    raised = kinds.index(["saturated"])
    assert raised < 35
    assert kinds[raised:] == [["saturated"]] * (300 - raised)


@pytest.mark.parametrize("workers", [4, 16, 24])
def test_advice_stops_at_what_the_service_takes(random_sim, workers):
    sim = random_sim.set(workers=workers, arrivals=500)
    sim.places(24)
    sizes = [workers]
    while size := advice(sim):
        sizes.append(size)
        sim.set(workers=size).run(1)
        assert len(sizes) <= 3, sizes
    (found,) = sim.monitor.findings
    assert found.kind == "limit_elsewhere"
    assert re.search(r"serves about 2[45] at once.*app.py:12 in send", found.evidence)
    size = int(re.search(r"glasspool resize mail (\d+)", found.remedy)[1])
    assert sim.set(workers=size).kinds(120) == {"limit_elsewhere"}


def test_a_limit_is_forgotten_once_the_service_has_grown(sim):
    sim.set(workers=8, arrivals=400).places(8)
    sim.run(10)
    assert sim.set(workers=16).run(15)[-1] == ["limit_elsewhere"]
    sim.places(100)
    assert sim.run(20)[-1] == ["saturated"]
    assert advice(sim) > 16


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


def test_a_batch_whose_resize_did_not_help_has_too_many(sim):
    sim.set(workers=8, queued=50_000).places(8)
    assert sim.first().kind == "too_few_workers"
    found = sim.set(workers=32).first()
    assert found.kind == "too_many_workers"
    assert re.search("resize mail [89]`", found.remedy)
    assert sim.set(workers=9).run(60)[10:] == [[]] * 50


@pytest.mark.parametrize(("workers", "places"), [(200, 8), (100, 4), (500, 50)])
def test_a_batch_that_starts_with_far_too_many(sim, workers, places):
    sim.set(workers=workers, queued=50_000, takes=0.09).places(places)
    found = sim.first()
    assert found.kind == "too_many_workers"
    assert places <= int(re.search(r"resize mail (\d+)", found.remedy)[1]) <= 2 * places


@pytest.mark.parametrize("easy", [50, 300, 3000])
def test_a_batch_whose_first_jobs_are_easy_has_not_too_many(random_sim, easy):
    sim = random_sim
    times = (sim.random.uniform(0, 0.3) for _ in range(easy))
    sim.set(workers=200, queued=50_000, takes=lambda: next(times, 2.0))
    assert "too_many_workers" not in sim.kinds(40)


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
