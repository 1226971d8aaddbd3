"""`ls`, `jobs` and `dead`."""

import sys
import time
from collections.abc import Callable, Sequence
from textwrap import indent
from typing import TypeVar

import click

from glasspool.cli import output
from glasspool.cli.targets import (
    Command,
    each,
    has_failed,
    json_option,
    no_pools,
    target_argument,
    to_read,
)
from glasspool.control.client import RemotePool
from glasspool.control.discovery import Listed, address, survey
from glasspool.control.wire import Selection, Working
from glasspool.observe import words
from glasspool.observe.history import STREAM_LISTS, unlisted_letters
from glasspool.records.text import clean

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., None])


@click.command(cls=Command)
@target_argument
@json_option
def ls(target: str | None, as_json: bool) -> None:
    """List the pools that you run on this machine."""
    if target is None:
        everything = survey()
        found: Sequence[Listed] = everything.pools
        for _, error in everything.silent:
            output.warn(str(error))
        if everything.silent and not found:
            raise click.ClickException("no process could be read")
    else:
        found = to_read(target)
    if as_json:
        records = [
            output.record(pool, shot.stats, program=shot.program, findings=shot.findings)
            for pool, shot in found
        ]
        output.print_json({k: v for k, v in one.items() if k != "tasks"} for one in records)
    elif not found:
        click.echo(no_pools().replace("no", "No", 1))
    else:
        output.print_table(
            "TARGET|PROGRAM|STATE|>BUSY|>QUEUED|>RATE|>DEAD|>UP|FINDINGS",
            (
                (
                    address(pool, found),
                    shot.program,
                    output.state(shot.stats.state),
                    f"{shot.stats.in_flight}/{shot.stats.max_workers}",
                    shot.stats.queued,
                    words.rate(shot.trend.succeeded),
                    shot.stats.dead,
                    words.seconds(shot.uptime),
                    ", ".join(finding.kind for finding in shot.findings) or None,
                )
                for pool, shot in found
            ),
        )


def _gather(
    pools: Sequence[Listed], ask: Callable[[RemotePool], list[T]]
) -> list[tuple[RemotePool, T]]:
    return [(pool, item) for pool, items in each(pools, ask) for item in items]


def _print_none(message: str) -> None:
    """A pool that could not be read may have some."""
    if not has_failed():
        click.echo(message)


def _print_with_details(lines: list[str], details: Sequence[str]) -> None:
    click.echo(lines[0])
    for line, detail in zip(lines[1:], details, strict=True):
        click.echo(f"{line}\n{indent(detail.rstrip(), '    ')}\n" if detail else line)


def _stack(job: Working) -> str:
    return "\n".join(
        f'File "{frame.file}", line {frame.line}, in {frame.function}\n  {frame.source}'.rstrip()
        if frame.file
        else frame.function
        for frame in job.stack
    )


@click.command(cls=Command)
@target_argument
@click.option("--stacks", is_flag=True, help="Show where each running job is now.")
@click.option("--waiting", is_flag=True, help="List what is next, and what is in backoff.")
@json_option
def jobs(target: str | None, stacks: bool, waiting: bool, as_json: bool) -> None:
    """List the running jobs, the oldest first."""
    if waiting and stacks:
        raise click.UsageError("a waiting job has no stack: pass --stacks or --waiting")
    if waiting:
        return _waiting(target, as_json)
    found = _gather(to_read(target), lambda pool: pool.running(stacks=sys.maxsize if stacks else 0))
    if as_json:
        return output.print_json(output.record(pool, job) for pool, job in found)
    if not found:
        return _print_none("No job is running.")
    rows = (
        (
            pool,
            str(job.id),
            job.task,
            job.attempt,
            words.seconds(job.age),
            words.doing(job),
            job.label,
        )
        for pool, job in found
    )
    lines = output.table("POOL|>JOB|TASK|>ATTEMPT|>AGE|STATE|LABEL", rows)
    _print_with_details(lines, [_stack(job) for _, job in found])


def _waiting(target: str | None, as_json: bool) -> None:
    found = _gather(to_read(target), RemotePool.waiting)
    if as_json:
        return output.print_json(output.record(pool, job) for pool, job in found)
    if not found:
        return _print_none("No job is waiting.")
    output.print_table(
        "POOL|>JOB|TASK|WHY|>WAITED|>STARTS IN|LABEL|LAST ERROR",
        (
            (
                *(pool, str(job.id), job.task, job.reason),
                *(words.seconds(job.age), words.seconds(job.starts_in), job.label, job.error),
            )
            for pool, job in found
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
@json_option
def dead(
    target: str | None, task: str | None, ids: tuple[str, ...], tracebacks: bool, as_json: bool
) -> None:
    """List the jobs that failed for good, the oldest first."""
    wanted, pools = selection(task, ids), to_read(target)
    found = _gather(pools, lambda pool: pool.dead_letters(wanted))
    for pool, shot in pools:
        if (older := unlisted_letters(shot.stats)) and not (has_failed() or (ids and found)):
            output.warn(
                f"{pool}: {older:,} older ones are not listed: "
                f"a stream lists its newest {STREAM_LISTS:,} dead letters"
            )
    if as_json:
        return output.print_json(output.record(*pair, error=pair[1].summary) for pair in found)
    if not found and ids and not has_failed():
        raise click.ClickException("no dead letter matches")
    if not found:
        return _print_none(f"No dead letters of {wanted.task}." if task else "No dead letters.")
    rows = (
        (
            *(pool, str(letter.id), letter.task, letter.attempts),
            words.seconds(max(0, time.time() - letter.time)),
            *("yes" if letter.replayable else "no", letter.label, letter.summary),
        )
        for pool, letter in found
    )
    lines = output.table("POOL|>ID|TASK|>ATTEMPTS|>AGO|REPLAY|LABEL|ERROR", rows)
    _print_with_details(lines, [one.traceback if tracebacks or ids else "" for _, one in found])
