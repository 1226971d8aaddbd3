"""The commands that change a pool and leave it running."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import click

from glasspool.attach import messages, verbs
from glasspool.attach.errors import ControlError
from glasspool.attach.orders import parse_rate, parse_size
from glasspool.attach.reader import Reader
from glasspool.attach.wire import DEAD, UNFINISHED, Filter, Order, Reply
from glasspool.cli import targets

T = TypeVar("T")


def _report(readers: Sequence[Reader], action: Callable[[Reader], Reply]) -> list[Reply]:
    replies = []
    for pools in readers:
        try:
            reply = action(pools)
        except ControlError as error:
            reply = Reply(str(error), complete=False)
        (click.echo if reply.complete else targets.fail)(f"{pools}: {reply.message}")
        replies.append(reply)
    return replies


def _order(readers: Sequence[Reader], every: bool, order: Order) -> None:
    """Give an order. With `--all` it also holds in the pools of the name that start later.

    So does one to a pool that has been forked, or it would reach a server's master and no worker,
    and one to a pool whose store keeps it.
    """
    shots = [one.last for pools in readers for one in pools.members]
    hold = every or any(shot.forked or shot.stats.stores for shot in shots)
    _report(readers, lambda pools: pools.steer(replace(order, hold=hold)))


def _target_and(what: str, given: Sequence[str], parse: Callable[[str], T]) -> tuple[str | None, T]:
    """Split the arguments. The target comes first and is optional, which click cannot express."""
    if len(given) not in (1, 2):
        raise click.UsageError(f"give {what}, after the target if there are several pools")
    try:
        return given[0] if len(given) == 2 else None, parse(given[-1])
    except ValueError as error:
        raise click.UsageError(str(error)) from None


@targets.command
def pause(target: str | None, task: str | None, store: str | None, every: bool) -> None:
    """Start no more jobs. Running ones finish, and new ones are still accepted."""
    _order(targets.to_change(target, store, every), every, Order("pause", task=task))


@targets.command
def resume(target: str | None, task: str | None, store: str | None, every: bool) -> None:
    """Start jobs again after a pause."""
    _order(targets.to_change(target, store, every), every, Order("resume", task=task))


@targets.command
@click.argument("given", nargs=-1, metavar="[TARGET] N")
def resize(given: tuple[str, ...], task: str | None, store: str | None, every: bool) -> None:
    """Set the number of workers to N, to auto, or to default, which is the program's own.

    Extra ones leave as they finish their jobs. With --task it sets how many jobs of that task may
    run at once.
    """
    target, size = _target_and("N, the number of workers", given, parse_size)
    readers = targets.to_change(target, store, every)
    if target is None and any(size == x.last.pid > 64 for pools in readers for x in pools.members):
        raise click.UsageError(f"{size} is the pool's pid: give the number of workers after it")
    _order(readers, every, Order("resize", max_workers=size, task=task))


@targets.command
@click.argument("given", nargs=-1, metavar="[TARGET] RATE")
def rate(given: tuple[str, ...], task: str | None, store: str | None, every: bool) -> None:
    """Set the pool's or a task's rate limit.

    RATE is like 10/s, 600/min or 5/30s, or is off, or is default, which is the program's own.
    """
    target, limit = _target_and("a RATE such as 10/s", given, parse_rate)
    _order(targets.to_change(target, store, every), every, Order("rate", None, limit, task))


def _act(verb: str, readers: Sequence[Reader], wanted: Filter, yes: bool) -> None:
    """Say how many jobs match and ask, unless the action is on one job that was named."""
    wanted = replace(wanted, states=UNFINISHED if verb == "cancel" else DEAD)

    def act(pools: Reader) -> Reply:
        count, seen = (0, wanted) if yes else pools.count(wanted)
        if count > (verb == "cancel" and wanted.ids is not None):
            targets.confirm(" ".join(messages.question(verb, count, seen, str(pools))), yes)
        return pools.act(verbs.ACTIONS[verb], seen)

    replies = _report(readers, act)
    done, filtered = sum(reply.jobs for reply in replies), wanted.task or wanted.label
    if done < len(wanted.ids or ()) + bool(filtered and not done) and not targets.has_failed():
        targets.fail(messages.unmatched(verb, wanted, done))


@targets.command
@click.argument("given", nargs=-1, metavar="[TARGET] [JOB]")
def cancel(
    given: tuple[str, ...], wanted: Filter, store: str | None, every: bool, yes: bool
) -> None:
    """Withdraw waiting jobs, and ask running ones to end: the one JOB, or all that match.

    Pushed jobs become dead letters, so `replay` undoes this and `purge` completes it.
    """
    target = next(iter(given), None)
    if len(given) > 1 or wanted == Filter():
        target, job = _target_and("a job's id, --task or --label", given, str)
        wanted = replace(wanted, ids=targets.parse_ids([job, *(wanted.ids or ())]))
    _act("cancel", targets.to_change(target, store, every), wanted, yes)


@targets.command
def replay(target: str | None, wanted: Filter, store: str | None, every: bool) -> None:
    """Run dead letters again: all of them, or those that match."""
    _act("replay", targets.to_change(target, store, every), wanted, yes=True)


@targets.command
def purge(target: str | None, wanted: Filter, store: str | None, every: bool, yes: bool) -> None:
    """Delete dead letters: all of them, or those that match."""
    _act("purge", targets.to_change(target, store, every), wanted, yes)
