import threading

import pytest

from glasspool import Pool
from tests.support import PATIENCE


class Latch:
    """A job that holds its worker until the test lets go."""

    __name__ = "latch"

    def __init__(self):
        self._open = threading.Event()
        self._entered = threading.Semaphore(0)

    def __call__(self, value=None):
        self._entered.release()
        assert self._open.wait(PATIENCE)
        return value

    def entered(self, times=1):
        for _ in range(times):
            assert self._entered.acquire(timeout=PATIENCE)

    def open(self):
        self._open.set()


class Recorder:
    """A logger that keeps what is at `level` or above."""

    def __init__(self, level=20):
        self.level = level
        self.lines = []

    def is_enabled_for(self, level):
        return level >= self.level

    def debug(self, event, **fields):
        self.lines.append(("debug", event, fields))

    def info(self, event, **fields):
        self.lines.append(("info", event, fields))

    def warning(self, event, **fields):
        self.lines.append(("warning", event, fields))

    def error(self, event, **fields):
        self.lines.append(("error", event, fields))

    def at(self, level):
        return [(event, fields) for each, event, fields in self.lines if each == level]


@pytest.fixture
def log():
    return Recorder()


@pytest.fixture
def latch(make_pool):
    """Depends on `make_pool` so that it opens before the pools are stopped."""
    latch = Latch()
    yield latch
    latch.open()


@pytest.fixture
def make_pool(log):
    """Makes pools, stops them afterwards, and checks that each accounted for all its jobs."""
    pools = []

    def make(*args, **options):
        pools.append(Pool(*args, **{"logger": log, "registry": None, "attach": False, **options}))
        return pools[-1]

    yield make
    for pool in pools:
        pool.stop(PATIENCE)
        stats = pool.stats()
        assert (stats.state, stats.queued, stats.scheduled, stats.in_flight) == ("stopped", 0, 0, 0)
        ended = stats.succeeded + stats.dead + stats.cancelled + stats.discarded + stats.returned
        assert stats.submitted == ended
