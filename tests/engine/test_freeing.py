"""An ended pool is freed, whatever inside it leads back to it."""

import gc
import weakref

import pytest

from glasspool import Pool
from tests.support import until


class Service:
    def __init__(self, option):
        self.pool = Pool(1, **{option: self.hear} if option else {})

    def hear(self, *_):
        pass

    def fail(self):
        raise ValueError


@pytest.mark.parametrize("option", [None, "initializer", "finalizer", "on_dead_letter"])
def test_an_ended_pool_goes_with_the_object_that_owns_it(option):
    service = Service(option)
    with service.pool:
        service.pool.task(Service.fail).push(service)
    assert len(service.pool.dead_letters()) == 1
    gone = weakref.ref(service)
    del service
    until(lambda: (gc.collect(), gone() is None)[1])
