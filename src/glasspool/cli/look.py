"""`ls` and `dead`."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import click

from glasspool.attach import opening, sums
from glasspool.attach.discovery import Listed, address, survey
from glasspool.attach.wire import Selection, Snapshot
from glasspool.cli import output, stored
from glasspool.cli.targets import (
    Command,
    gather,
    has_failed,
    json_option,
    live_pools,
    no_pools,
    print_none,
    target_argument,
    to_read,
)
from glasspool.model.text import clean
from glasspool.observe.history import STREAM_LISTS, unlisted_letters
from glasspool.observe.wording import outcomes, words

F = TypeVar("F", bound=Callable[..., None])


@click.command(cls=Command)
@target_argument
@click.option("--ended", is_flag=True, help="List the records of pools that have ended instead.")
@stored.option
@json_option
def ls(target: str | None, ended: bool, store: str | None, as_json: bool) -> None:
    """List the pools that you run on this machine."""
    if ended and store is not None:
        raise click.UsageError("a store keeps no records: pass --ended or --store")
    if store is not None:
        return stored.ls(store, target, as_json)
    if ended:
        return _ended(target, as_json)
    if target is None:
        everything = survey()
        found: Sequence[Listed] = everything.pools
        for _, error in everything.silent:
            output.warn(str(error))
        if everything.silent and not found:
            raise click.ClickException("no process could be read")
    else:
        found = live_pools(target)
    if as_json:
        output.print_json(_summary(pool, shot) for pool, shot in found)
    elif not found:
        click.echo(no_pools().replace("no", "No", 1))
        if records := len(opening.ended()):
            click.echo(f"`glasspool ls --ended` lists {words.plural(records, 'record')}.")
    else:
        output.print_table(
            "TARGET|PROGRAM|STATE|>BUSY|>QUEUED|>SCHEDULED|>RATE|>DEAD|>UP|FINDINGS",
            (
                (
                    address(pool, found),
                    shot.program,
                    output.state(shot.stats.state),
                    f"{shot.stats.in_flight}/{shot.stats.max_workers}",
                    _with_stored(shot.stats.queued, sum(one.ready for one in shot.stats.stores)),
                    _with_stored(shot.stats.scheduled, sum(s.scheduled for s in shot.stats.stores)),
                    None if shot.stats.state == "stopped" else words.rate(shot.trend.succeeded),
                    shot.stats.dead,
                    words.seconds(shot.uptime),
                    _kinds(shot),
                )
                for pool, shot in found
            ),
        )


def _with_stored(own: int, stored: int) -> str:
    """A store's backlog is shared with other processes, so it is kept apart."""
    return f"{own:,} + {stored:,} stored" if stored else f"{own:,}"


def _kinds(shot: Snapshot) -> str | None:
    return ", ".join(finding.kind for finding in shot.findings) or None


def _summary(pool: output.Single, shot: Snapshot, **more: object) -> dict[str, object]:
    whole = output.record(pool, shot.stats, program=shot.program, findings=shot.findings, **more)
    return {name: value for name, value in whole.items() if name != "tasks"}


def _ended(target: str | None, as_json: bool) -> None:
    record = opening.find(target, ended=True)
    for fault in record.faults:
        output.warn(fault)
    found = [(pool, pool.snapshot()) for pool in record.each()]
    if as_json:
        output.print_json(_summary(*pair, fate=pair[1].fate, time=pair[1].time) for pair in found)
    elif not found:
        click.echo("No pool has ended and left a record.")
    else:
        output.print_table(
            "TARGET|PROGRAM|>AGO|>UP|FINDINGS|END",
            (
                (
                    *(pool, shot.program, words.seconds(max(0, round(time.time() - shot.time)))),
                    *(words.seconds(shot.uptime), _kinds(shot), outcomes.fate(shot)),
                )
                for pool, shot in found
            ),
        )


def letter_options(command: F) -> F:
    task = click.option("--task", metavar="NAME", help="Only those of this task.")
    ids = click.option(
        "--id", "ids", metavar="ID", multiple=True, help="Only this one. Repeatable."
    )
    return task(ids(command))


def selection(task: str | None, ids: Sequence[str]) -> Selection:
    """Ids may be given as events show them, with a `#`, and several to an option."""
    split = [one.lstrip("#") for given in ids for one in given.replace(",", " ").split()]
    if ids and not split:
        raise click.BadParameter("it is empty", param_hint="--id")
    return Selection(ids=tuple(split) or None, task=None if task is None else clean(task))


@click.command(cls=Command)
@target_argument
@letter_options
@click.option("--tracebacks", is_flag=True, help="Show each traceback. --id does so too.")
@stored.option
@json_option
def dead(
    target: str | None,
    task: str | None,
    ids: tuple[str, ...],
    tracebacks: bool,
    store: str | None,
    as_json: bool,
) -> None:
    """List the jobs that failed for good, the oldest first."""
    if store is not None:
        return stored.dead(store, target, selection(task, ids), tracebacks, as_json)
    wanted, pools = selection(task, ids), to_read(target)
    listed = gather(pools, lambda pool: pool.dead_letters(wanted))
    once = set(sums.letters(letter for _, letter in listed))
    found = [(pool, letter) for pool, letter in listed if letter in once]
    for pool, shot in pools:
        if (
            (older := unlisted_letters(shot.stats))
            and pool.live
            and not (has_failed() or (ids and found))
        ):
            output.warn(
                f"{pool}: {older:,} older ones are not listed: "
                f"a store or stream lists its newest {STREAM_LISTS:,} dead letters"
            )
    if as_json:
        return output.print_json(output.record(*pair, error=pair[1].summary) for pair in found)
    if not found and ids and not has_failed():
        raise click.ClickException("no dead letter matches")
    if not found:
        return print_none(f"No dead letters of {wanted.task}." if task else "No dead letters.")
    rows = (
        (
            *(pool, str(letter.id), letter.task, letter.attempts),
            words.seconds(max(0, time.time() - letter.time)),
            *("yes" if letter.replayable else "no", letter.label, letter.summary),
        )
        for pool, letter in found
    )
    lines = output.table("POOL|>ID|TASK|>ATTEMPTS|>AGO|REPLAY|LABEL|ERROR", rows)
    output.print_with_details(
        lines, [one.traceback if tracebacks or ids else "" for _, one in found]
    )
