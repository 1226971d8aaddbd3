import asyncio
from inspect import iscoroutinefunction, signature

import pytest

from glasspool import Pool


@pytest.fixture
def make_pool():
    """Make pools that are stopped when the test ends."""
    pools = []

    def make(size=4, **options):
        pools.append(Pool(size, attach=False, registry=None, **options))
        return pools[-1]

    yield make
    for pool in pools:
        pool.stop(5)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Run an `async def` test on a loop of its own."""
    test = pyfuncitem.obj
    if not iscoroutinefunction(test):
        return None
    asyncio.run(test(**{name: pyfuncitem.funcargs[name] for name in signature(test).parameters}))
    return True
