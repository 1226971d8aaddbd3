"""`jobs`."""

import sys
from collections.abc import Sequence

import click

from glasspool.attach.wire import Working
from glasspool.cli import output
from glasspool.cli.output import Single
from glasspool.cli.targets import Command, gather, json_option, print_none, target_argument, to_read
from glasspool.model.profile import Frame, group_by_stack
from glasspool.observe.wording import words

SHOWN_OF_GROUP = 3  # jobs


@click.command(cls=Command)
@target_argument
@click.option("--stacks", is_flag=True, help="Group the jobs by where they are now, and show it.")
@click.option("--waiting", is_flag=True, help="List what is next, and what is in backoff.")
@json_option
def jobs(target: str | None, stacks: bool, waiting: bool, as_json: bool) -> None:
    """List the running jobs, the oldest first."""
    if waiting and stacks:
        raise click.UsageError("a waiting job has no stack: pass --stacks or --waiting")
    if waiting:
        return _waiting(target, as_json)
    found = gather(to_read(target), lambda pool: pool.running(stacks=sys.maxsize if stacks else 0))
    if as_json:
        return output.print_json(output.record(pool, job) for pool, job in found)
    if not found:
        return print_none("No job is running.")
    if not stacks:
        return _print_running(found)
    pools = {job.origin: pool for pool, job in found}
    oldest_first = sorted((job for _, job in found), key=lambda job: -job.age)
    for index, group in enumerate(group_by_stack(oldest_first)):
        heading = f"{words.plural(len(group), 'job')} of {group[0].task}"
        click.secho("\n" * bool(index) + heading, bold=True)
        _print_running([(pools[job.origin], job) for job in group[:SHOWN_OF_GROUP]], "  ")
        if rest := group[SHOWN_OF_GROUP:]:
            click.echo(f"  and {len(rest):,} more, the youngest {words.seconds(rest[-1].age)} old")
        click.echo("\n".join(map(_frame, group[0].stack)) or "    No stack was caught.")


def _frame(frame: Frame) -> str:
    if not frame.file:
        return f"    {frame.function}"
    place = f'    File "{frame.file}", line {frame.line}, in {frame.function}'
    return click.style(f"{place}\n      {frame.source}".rstrip(), dim=frame.library)


def _print_running(found: Sequence[tuple[Single, Working]], indent: str = "") -> None:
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
    output.print_table("POOL|>JOB|TASK|>ATTEMPT|>AGE|STATE|LABEL", rows, indent)


def _waiting(target: str | None, as_json: bool) -> None:
    found = gather(to_read(target), lambda pool: pool.waiting())
    if as_json:
        return output.print_json(output.record(pool, job) for pool, job in found)
    if not found:
        return print_none("No job is waiting.")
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
