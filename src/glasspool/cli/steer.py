"""The commands that change a pool and leave it running."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import click

from glasspool.cli.look import letter_options, selection
from glasspool.cli.targets import (
    Command,
    all_option,
    confirm,
    each,
    fail,
    names,
    target_argument,
    to_change,
    yes_option,
)
from glasspool.control.client import RemotePool
from glasspool.control.discovery import Listed
from glasspool.control.rates import parse_rate
from glasspool.control.wire import Outcome
from glasspool.observe.history import unlisted_letters
from glasspool.observe.words import plural
from glasspool.records.text import clean


def _steer(found: Sequence[Listed], action: Callable[[RemotePool], Outcome]) -> None:
    for pool, outcome in each(found, action):
        (click.echo if outcome.complete else fail)(f"{pool}: {outcome.message}")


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
    _steer(to_change(target, every), RemotePool.pause)


@click.command(cls=Command)
@target_argument
@all_option
def resume(target: str | None, every: bool) -> None:
    """Start jobs again after a pause."""
    _steer(to_change(target, every), RemotePool.resume)


@click.command(cls=Command)
@click.argument("given", nargs=-1, metavar="[TARGET] N")
@all_option
def resize(given: tuple[str, ...], every: bool) -> None:
    """Set the number of workers to N. Extra ones leave as they finish their jobs."""
    target, text = _target_and("N, the number of workers", given)
    workers = _whole("the number of workers", text)
    found = to_change(target, every)
    if target is None and any(pool.process.pid == workers > 64 for pool, _ in found):
        raise click.UsageError(f"{workers} is the pool's pid: give the number of workers after it")
    _steer(found, lambda pool: pool.resize(workers))


@click.command(cls=Command)
@click.argument("given", nargs=-1, metavar="[TARGET] RATE")
@all_option
def rate(given: tuple[str, ...], every: bool) -> None:
    """Set the pool's rate limit. RATE is like 10/s, 600/min or 5/30s, or is off."""
    target, text = _target_and("a RATE such as 10/s", given)
    try:
        limit = parse_rate(text)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    _steer(to_change(target, every), lambda pool: pool.set_rate_limit(limit))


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
@all_option
def replay(target: str | None, task: str | None, ids: tuple[str, ...], every: bool) -> None:
    """Run dead letters again, as new jobs: all of them, unless --task or --id is given."""
    wanted = selection(task, ids)
    _steer(to_change(target, every), lambda pool: pool.replay(wanted))


@click.command(cls=Command)
@target_argument
@letter_options
@all_option
@yes_option
def purge(
    target: str | None, task: str | None, ids: tuple[str, ...], every: bool, yes: bool
) -> None:
    """Delete dead letters: all of them, unless --task or --id is given."""
    wanted, found = selection(task, ids), to_change(target, every)
    if yes:
        return _steer(found, lambda pool: pool.purge(wanted))
    seen = {pool: pool.dead_letters(wanted) for pool, _ in found}
    count = plural(sum(map(len, seen.values())), "dead letter")
    if not ids and (older := sum(unlisted_letters(shot.stats) for _, shot in found)):
        count += f" and up to {older:,} older ones"
    confirm(f"Delete {count} of {names(found)} for good?", yes)
    # Those that died while the question waited are spared.
    latest = {pool: max((one.time for one in seen[pool]), default=0.0) for pool in seen}
    _steer(found, lambda pool: pool.purge(replace(wanted, until=latest[pool])))
