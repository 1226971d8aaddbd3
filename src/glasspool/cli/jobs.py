"""`jobs` and `dead`."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace

import click

from glasspool.attach import verbs
from glasspool.attach.reader import Cursors, Member, Reader
from glasspool.attach.wire import DEAD, PAGE, WAITING, Filter, ListedJob, Query, Working
from glasspool.cli import output, targets
from glasspool.model.profile import Frame, group_by_stack
from glasspool.observe.wording import words

SHOWN_OF_GROUP = 3  # jobs


@targets.command
@click.option("--stacks", is_flag=True, help="Group the running jobs by where they are now.")
@click.option("--waiting", is_flag=True, help="List what is next, and what is scheduled.")
@click.option(
    "--limit",
    type=click.IntRange(1),
    default=50,
    show_default=True,
    metavar="N",
    help="The most to list of what is found, or of each kind that waits.",
)
def jobs(
    target: str | None,
    stacks: bool,
    waiting: bool,
    wanted: Filter,
    limit: int,
    store: str | None,
    as_json: bool,
) -> None:
    """List the running jobs, the oldest first.

    With --task, --label or --id it finds jobs in any state, in memory or in a store.
    """
    if stacks and (waiting or wanted != Filter()):
        raise click.UsageError("--stacks shows all running jobs, and takes no filter or --waiting")
    reader = targets.to_read(target, store)
    if not waiting and wanted == Filter():
        return _running(reader, stacks, as_json)
    kinds = [replace(wanted, states=(state,)) for state in WAITING] if waiting else [wanted]
    found = [pair for kind in kinds for pair in _find(reader, kind, limit)]
    if as_json:
        return output.print_json(output.record(*pair) for pair in found)
    if not found and wanted.ids and not targets.has_failed():
        raise click.ClickException(
            "no job matches. One that has succeeded is kept only with `keep`"
        )
    if not found:
        return targets.print_none("No job is waiting." if wanted == Filter() else "No job matches.")
    rows = (
        (
            *(_home(pool, job), str(job.id), job.task, job.reason, job.attempts),
            *(words.seconds(job.age), words.seconds(job.starts_in), job.label, job.error),
        )
        for pool, job in found
    )
    output.print_table("POOL|>JOB|TASK|STATE|>TRIES|>FOR|>STARTS IN|LABEL|LAST ERROR", rows)


@targets.command
@click.option("--tracebacks", is_flag=True, help="Show each traceback. --id does so too.")
@click.option("--limit", type=click.IntRange(1), metavar="N", help="List only the newest N.")
def dead(
    target: str | None,
    wanted: Filter,
    tracebacks: bool,
    limit: int | None,
    store: str | None,
    as_json: bool,
) -> None:
    """List the jobs that failed for good, the oldest first."""
    filtered, tracebacks = wanted != Filter(), tracebacks or as_json or bool(wanted.ids)
    wanted = replace(wanted, states=DEAD, tracebacks=tracebacks)
    found = _find(targets.to_read(target, store), wanted, limit or sys.maxsize)[::-1]
    if as_json:
        return output.print_json(output.record(*pair, summary=pair[1].error) for pair in found)
    if not found and wanted.ids and not targets.has_failed():
        raise click.ClickException("no dead letter matches")
    if not found:
        return targets.print_none(f"No dead letters{' match' * filtered}.")
    rows = (
        (
            *(_home(pool, one), str(one.id), one.task, one.attempts, words.seconds(one.age)),
            *("yes" if one.replayable else "no", one.label, one.error),
        )
        for pool, one in found
    )
    lines = output.table("POOL|>ID|TASK|>ATTEMPTS|>AGO|REPLAY|LABEL|ERROR", rows)
    output.print_with_details(lines, [one.traceback for _, one in found])


def _find(reader: Reader, wanted: Filter, limit: int) -> list[tuple[Member, ListedJob]]:
    """Read up to `limit` jobs, and say on stderr if more match.

    A part of a label is enough. Jobs with just that label come first, or those of `order 120` to
    `order 129` would bury that of `order 12`.
    """
    found, more = _read_pages(reader, replace(wanted, label=None, text=wanted.label), limit)
    if more and wanted.label:
        others = [pair for pair in found if pair[1].label != wanted.label]
        found = _read_pages(reader, wanted, limit)[0] + others
    if more or len(found) > limit:
        which = f"are {wanted.states[0]}" if len(wanted.states) == 1 else "match"
        click.echo(f"More than {limit:,} jobs {which}. Raise --limit to list more.", err=True)
    whole = wanted.label or object()
    return sorted(found, key=lambda pair: (pair[1].label != whole, pair[1].place))[:limit]


def _read_pages(
    reader: Reader, wanted: Filter, limit: int
) -> tuple[list[tuple[Member, ListedJob]], bool]:
    """Read pages until they hold `limit` jobs, and say whether more follow."""
    wanted, more = replace(wanted, limit=min(limit, PAGE)), True
    found: list[tuple[Member, ListedJob]] = []
    cursors: Cursors = {}
    while more and len(found) < limit:
        pages = targets.each(reader, verbs.JOBS, wanted, cursors)
        found += [(pool, job) for pool, page in pages.items() for job in page.jobs]
        more = any(page.cursor for page in pages.values())
    return found, more


def _home(pool: Member, job: ListedJob) -> str:
    """A job in a store or a stream belongs to the name, and not to the process that listed it."""
    return str(pool) if job.origin else pool.name


def _running(reader: Reader, stacks: bool, as_json: bool) -> None:
    answers = targets.each(reader, verbs.RUNNING, Query(stacks=sys.maxsize if stacks else 0))
    pools = {job: pool for pool, running in answers.items() for job in running}
    oldest_first = verbs.RUNNING.merge(list(answers.values()))
    if as_json:
        return output.print_json(output.record(pools[job], job) for job in oldest_first)
    targets.print_scope(reader)
    if not pools:
        return targets.print_none("No job is running.")
    if not stacks:
        return _print_running(oldest_first, pools)
    for index, group in enumerate(group_by_stack(oldest_first)):
        heading = f"{words.plural(len(group), 'job')} of {group[0].task}"
        click.secho("\n" * bool(index) + heading, bold=True)
        _print_running(group[:SHOWN_OF_GROUP], pools, "  ")
        if rest := group[SHOWN_OF_GROUP:]:
            click.echo(f"  and {len(rest):,} more, the youngest {words.seconds(rest[-1].age)} old")
        click.echo("\n".join(map(_frame, group[0].stack)) or "    No stack was caught.")


def _frame(frame: Frame) -> str:
    if not frame.file:
        return f"    {frame.function}"
    place = f'    File "{frame.file}", line {frame.line}, in {frame.function}'
    return click.style(f"{place}\n      {frame.source}".rstrip(), dim=frame.library)


def _print_running(
    found: Sequence[Working], pools: Mapping[Working, Member], indent: str = ""
) -> None:
    rows = (
        (pools[x], str(x.id), x.task, x.attempt, words.seconds(x.age), words.doing(x), x.label)
        for x in found
    )
    output.print_table("POOL|>JOB|TASK|>ATTEMPT|>AGE|STATE|LABEL", rows, indent)
