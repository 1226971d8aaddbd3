"""The commands that change a pool and leave it running."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Literal

import click

from glasspool.attach import steering, sums
from glasspool.attach.client import RemotePool
from glasspool.attach.discovery import Listed, Survey
from glasspool.attach.errors import ControlError
from glasspool.attach.rates import parse_rate
from glasspool.attach.wire import Order, Outcome
from glasspool.cli import stored
from glasspool.cli.look import letter_options, selection
from glasspool.cli.targets import (
    Command,
    all_option,
    confirm,
    each,
    fail,
    names,
    survey_to_change,
    target_argument,
    to_change,
    yes_option,
)
from glasspool.model.text import clean
from glasspool.observe.history import unlisted_letters
from glasspool.observe.wording.words import plural

_task_option = click.option("--task", metavar="NAME", help="Set this task's limit, not the pool's.")


def _report(answers: Iterable[tuple[RemotePool, Outcome | ControlError]]) -> None:
    for pool, answer in answers:
        if isinstance(answer, ControlError):
            fail(f"{pool}: {answer}")
        else:
            (click.echo if answer.complete else fail)(f"{pool}: {answer.message}")


def _steer(found: Sequence[Listed], action: Callable[[RemotePool], Outcome]) -> None:
    _report(each(found, action))


def _order(target: str | None, found: Survey, every: bool, order: Order) -> None:
    """An order to all of a name is also for the pools that start later.

    So is one to a pool that has been forked, or it would reach a server's master and no worker.
    """
    if target is not None and any(pool.name != target.strip() for pool, _ in found.pools):
        return _steer(found.pools, lambda pool: pool.steer(order))
    silent = [process for process, _ in found.silent]
    stand = every or any(shot.forked for _, shot in found.pools)
    for _, pools in groupby((pool for pool, _ in found.pools), lambda pool: pool.name):
        answers = steering.order_all(list(pools), order, stand=stand, silent=silent)
        _report(answers.items())
        if not answers:
            fail("the pool has ended")


def _target_and(value: str, given: Sequence[str]) -> tuple[str | None, str]:
    """The target comes first and may be left out, which click cannot say by itself."""
    if len(given) not in (1, 2):
        raise click.UsageError(f"give {value}, after the target if there are several pools")
    return given[0] if len(given) == 2 else None, given[-1]


def _whole(name: str, text: str) -> int:
    digits = text.strip().lstrip("#")
    if not (digits.isdecimal() and len(digits) < 19 and int(digits)):
        raise click.UsageError(f"{name} must be a whole number from 1, got '{clean(text, 40)}'")
    return int(digits)


@click.command(cls=Command)
@target_argument
@all_option
def pause(target: str | None, every: bool) -> None:
    """Start no more jobs. Running ones finish, and new ones are still accepted."""
    _order(target, survey_to_change(target, every), every, Order("pause"))


@click.command(cls=Command)
@target_argument
@all_option
def resume(target: str | None, every: bool) -> None:
    """Start jobs again after a pause."""
    _order(target, survey_to_change(target, every), every, Order("resume"))


@click.command(cls=Command)
@click.argument("given", nargs=-1, metavar="[TARGET] N")
@_task_option
@all_option
def resize(given: tuple[str, ...], task: str | None, every: bool) -> None:
    """Set the number of workers to N, or to auto. Extra ones leave as they finish their jobs.

    With --task it sets how many jobs of that task may run at once.
    """
    target, text = _target_and("N, the number of workers", given)
    size: int | Literal["auto"] = (
        "auto" if text == "auto" else _whole("the number of workers", text)
    )
    found = survey_to_change(target, every)
    if target is None and any(size == pool.pid > 64 for pool, _ in found.pools):
        raise click.UsageError(f"{size} is the pool's pid: give the number of workers after it")
    _order(target, found, every, Order("resize", max_workers=size, task=task))


@click.command(cls=Command)
@click.argument("given", nargs=-1, metavar="[TARGET] RATE")
@_task_option
@all_option
def rate(given: tuple[str, ...], task: str | None, every: bool) -> None:
    """Set the pool's or a task's rate limit. RATE is like 10/s, 600/min or 5/30s, or is off."""
    target, text = _target_and("a RATE such as 10/s", given)
    try:
        limit = parse_rate(text)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    _order(
        target, survey_to_change(target, every), every, Order("rate", rate_limit=limit, task=task)
    )


@click.command(cls=Command)
@click.argument("given", nargs=-1, metavar="[TARGET] JOB")
@all_option
def cancel(given: tuple[str, ...], every: bool) -> None:
    """Withdraw a waiting job, or ask a running one to cancel. `jobs` shows the ids."""
    target, text = _target_and("JOB, a job's id", given)
    job = _whole("a job's id", text)
    _steer(to_change(target, every), lambda pool: pool.cancel(job))


@click.command(cls=Command)
@target_argument
@letter_options
@stored.option
@all_option
def replay(
    target: str | None, task: str | None, ids: tuple[str, ...], store: str | None, every: bool
) -> None:
    """Run dead letters again, as new jobs: all of them, unless --task or --id is given."""
    if store is not None:
        return stored.replay(store, target, selection(task, ids), every)
    wanted, pools = selection(task, ids), [pool for pool, _ in to_change(target, every)]
    _report(steering.each_in_turn(pools, RemotePool.replay, wanted))


@click.command(cls=Command)
@target_argument
@letter_options
@stored.option
@all_option
@yes_option
def purge(
    target: str | None,
    task: str | None,
    ids: tuple[str, ...],
    store: str | None,
    every: bool,
    yes: bool,
) -> None:
    """Delete dead letters: all of them, unless --task or --id is given."""
    if store is not None:
        return stored.purge(store, target, selection(task, ids), every, yes)
    wanted, found = selection(task, ids), to_change(target, every)
    if yes:
        return _report(steering.each_in_turn([pool for pool, _ in found], RemotePool.purge, wanted))
    seen = {pool: pool.dead_letters(wanted) for pool, _ in found}
    count = plural(len(sums.letters(one for pool in seen for one in seen[pool])), "dead letter")
    if not ids and (older := sum(unlisted_letters(shot.stats) for _, shot in found)):
        count += f" and up to {older:,} older ones"
    confirm(f"Delete {count} of {names(found)} for good?", yes)
    # Those that died while the question waited are spared.
    latest = max((one.time for letters in seen.values() for one in letters), default=0.0)
    _report(steering.each_in_turn(list(seen), RemotePool.purge, replace(wanted, until=latest)))
