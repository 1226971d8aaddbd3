import pytest

from glasspool_dashboard import reading
from tests.attach.harness import gate, home, make_pool, program  # noqa: F401


@pytest.fixture(autouse=True)
def _brisk(monkeypatch):
    monkeypatch.setattr(reading, "INTERVAL", 0.15)
