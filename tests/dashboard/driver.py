"""Driving the real app without a terminal, and reading its screen as a person would."""

import asyncio
import functools
import re
import time
from contextlib import asynccontextmanager

import pytest

from glasspool.attach.host import HostReader
from glasspool_dashboard.app import Dashboard
from tests.support import PATIENCE


def in_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


class Driver:
    def __init__(self, pilot):
        self.app = pilot.app
        self.pilot = pilot
        self.press = pilot.press

    @property
    def text(self):
        return "\n".join(strip.text for strip in self.app.screen._compositor.render_strips())

    @property
    def tiles(self):
        """At 80 columns: queued, in flight, scheduled, succeeded and dead."""
        row = re.search(r"Queued.*\n(.*)", self.text)
        return re.findall(r"│ ([\d,]+) ", row[1] if row else "")

    async def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if time.monotonic() > deadline:
                pytest.fail(f"timed out at this screen:\n{self.text}")
            await asyncio.sleep(0.02)

    async def sees(self, *words, without=()):
        def shown():
            text = self.text
            return all(word in text for word in words) and not any(w in text for w in without)

        await self.until(shown)


@asynccontextmanager
async def dashboard(target=None, size=(80, 24), reader=None, **options):
    app = Dashboard(reader or HostReader(target), **options)
    async with app.run_test(size=size, notifications=True) as pilot:
        yield Driver(pilot)
