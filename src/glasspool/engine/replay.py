"""Listing, replaying and purging dead letters: the pool's own, and those of its sources."""

from functools import partial

from glasspool.engine.intake import Intake, Mode
from glasspool.engine.job import Details
from glasspool.engine.letters import Death
from glasspool.engine.scheduler import Scheduler
from glasspool.model import checks
from glasspool.model.errors import PoolError
from glasspool.model.outcomes import DeadLetter
from glasspool.model.protocols import Ids, Source


def dead_letters(scheduler: Scheduler) -> list[DeadLetter]:
    deaths = scheduler.lock.call(partial(scheduler.letters.select, None), reading=True)
    outside = [letter for source in list(scheduler.sources) for letter in source.dead_letters()]
    return [death.letter() for death in deaths] + outside


def replay(scheduler: Scheduler, intake: Intake, ids: Ids, mode: Mode) -> int:
    """A letter is removed only once its job is accepted, and runs in its first job's context."""
    lock, letters = scheduler.lock, scheduler.letters
    wanted, outside = _sort_ids(ids)
    reserved: list[Death] = []
    count = 0
    try:
        lock.call(partial(letters.reserve, wanted, reserved))
        for death in reserved:
            call, details = death.call, Details()
            assert call is not None
            details.carrier = death.carrier
            intake.admit(death.spec, call.fn, call.args, call.kwargs, None, mode, details)
            lock.post(partial(letters.remove, [death.id]))
            count += 1
    except PoolError as error:
        error.accepted = count
        raise
    finally:
        lock.post(partial(letters.release, reserved))
    return count + sum(source.replay(outside) for source in _sources(scheduler, outside))


def purge(scheduler: Scheduler, ids: Ids) -> int:
    wanted, outside = _sort_ids(ids)
    removed = scheduler.lock.call(partial(scheduler.letters.remove, wanted)) or ()
    return len(removed) + sum(source.purge(outside) for source in _sources(scheduler, outside))


def _sources(scheduler: Scheduler, ids: list[str] | None) -> list[Source]:
    return list(scheduler.sources) if ids is None or ids else []


def _sort_ids(ids: Ids) -> tuple[list[int | str] | None, list[str] | None]:
    """The ids of the pool's own letters, and those that name letters of a source."""
    if ids is None:
        return None, None
    listed: list[int | str] = [ids] if isinstance(ids, int | str) else list(ids)
    for each in listed:
        if type(each) not in (int, str):
            raise checks.refuse(TypeError, "ids", "ids of dead letters", each)
    return listed, [each for each in listed if isinstance(each, str)]
