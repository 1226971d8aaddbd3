import pytest

from tests.attach.harness import gate, home, make_pool  # noqa: F401
from tests.findings.simulation import Simulation


@pytest.fixture
def sim(monkeypatch):
    return Simulation(monkeypatch, seed=0)


@pytest.fixture(params=range(2))
def random_sim(monkeypatch, request):
    return Simulation(monkeypatch, seed=request.param)
