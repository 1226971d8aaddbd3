"""Steering every pool of one name."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from glasspool.attach import folder, standing
from glasspool.attach.client import STEER_TIMEOUT, Process, RemotePool
from glasspool.attach.discovery import ask_each, processes, survey
from glasspool.attach.errors import ControlError
from glasspool.attach.wire import Order, Outcome, Selection

Answers = dict[RemotePool, Outcome | ControlError]


def order_all(
    pools: Sequence[RemotePool], order: Order, *, stand: bool, silent: Collection[Process] = ()
) -> Answers:
    """Give `order` to `pools`, which share a name, and to those of that name that start meanwhile.

    With `stand`, or if earlier orders for the name still stand, it also holds in later pools.
    """
    name = pools[0].name
    path = standing.path_of(folder.runtime_folder(), name)
    try:
        held = standing.Standing.for_client(path, create=stand)
        if held is None:
            return ask_each(pools, lambda pool: pool.steer(order), STEER_TIMEOUT)
        try:
            answers = ask_each(pools, lambda pool: pool.steer(order, hold=True), STEER_TIMEOUT)
            if not any(isinstance(answer, Outcome) for answer in answers.values()):
                return answers
            held.add(name, order)
            # A pool joins its socket before it reads the file, so it either reads the order
            # there or is found here.
            found = survey(name, among=[one for one in processes() if one not in silent])
            late = [pool for pool, _ in found.pools if pool.name == name and pool not in pools]
            return answers | ask_each(late, lambda one: one.steer(order, hold=True), STEER_TIMEOUT)
        finally:
            held.release()
    except (OSError, ValueError) as error:
        raise ControlError(f"cannot keep the order in {path}: {error}") from None


def each_in_turn(
    pools: Sequence[RemotePool], act: Callable[[RemotePool, Selection], Outcome], letters: Selection
) -> Iterator[tuple[RemotePool, Outcome | ControlError]]:
    """Pools may share a store's letters. One that dies again is not replayed by the next pool."""
    later = replace(letters, until=time.time()) if letters.until is None else letters
    shared_ids = letters.ids and not any(map(str.isdecimal, letters.ids))
    finished = set()  # the names whose shared letters have all been found
    for pool in pools:
        if pool.name in finished:
            continue
        try:
            outcome = act(pool, letters if pool is pools[0] else later)
        except ControlError as error:
            yield pool, error
            continue
        if shared_ids and outcome.complete:
            finished.add(pool.name)
        yield pool, outcome
