"""`stats`."""

import click

from glasspool.attach import merge, messages, verbs
from glasspool.attach.reader import Member
from glasspool.attach.wire import Query, Snapshot
from glasspool.cli import output, targets
from glasspool.observe.wording import words
from glasspool.observe.wording.words import rate, seconds
from glasspool_dashboard import tables

#: A task with hundreds of keys has a limit for each. The alarming ones come first.
MAX_LIMITS = 12


@targets.command
def stats(target: str | None, store: str | None, as_json: bool) -> None:
    """Show a pool's counts and latencies, what limits are holding, and what is wrong."""
    readers = targets.to_read(target, store).split()
    found = {pools: targets.each(pools, verbs.SNAPSHOT, Query()) for pools in readers}
    if as_json:
        each = {pools: [_record(*pair) for pair in shots.items()] for pools, shots in found.items()}
        if store is not None:
            return output.print_json(output.store_record(*pair) for pair in each.items())
        return output.print_json(record for records in each.values() for record in records)
    for index, (pools, shots) in enumerate(pair for pair in found.items() if pair[1]):
        shot = merge.snapshots(list(shots.values()))
        click.echo("\n" * bool(index), nl=False)
        _print_counts(f"{pools}" + f" ({len(shots)} pools added up)" * (len(shots) > 1), shot)
        for layout in (tables.TASKS, tables.LIMITS, tables.SOURCES):
            _print_table(layout, shot)
        for finding in shot.findings:
            colour = "red" if finding.severity == "error" else "yellow"
            click.secho(f"\n  ! {finding.title}", fg=colour, bold=True)
            click.echo(f"    {finding.evidence}\n    {finding.remedy}")


def _record(pool: Member, shot: Snapshot) -> dict[str, object]:
    names = "program", "uptime", "trend", "findings", "batches", "fate", "time"
    return output.record(pool, shot.stats, **{name: getattr(shot, name) for name in names})


def _print_counts(title: str, shot: Snapshot) -> None:
    now, trend, backlog = shot.stats, shot.trend, shot.backlog()
    state = output.state(now.state if shot.fate == "ended" else messages.status(shot))
    since = f"{shot.program}, up {seconds(shot.uptime)}" if shot.uptime else ""
    click.echo(f"{click.style(title, bold=True)}  {state}  {since}".rstrip())
    room = "" if now.max_queue is None or now.sources else f" of {now.max_queue:,}"
    oldest = f", the oldest for {seconds(backlog.oldest_ready_age)}" if backlog.ready else ""
    workers = [
        f"{now.in_flight:,} on {'up to ' * now.auto}{words.plural(now.max_workers, 'worker')}",
        now.auto and "found automatically",
        now.in_handlers and f"{now.in_handlers} in a handler",
        now.overdue and f"{now.overdue} overdue",
        now.stuck and "none left to start a job",
    ]

    def counted(count: int, per_second: float) -> str:
        return f"{count:,}" if now.state == "stopped" else f"{count:,} ({rate(per_second)})"

    lines = {
        "shutdown": shot.progress and words.progress(shot.progress),
        "in flight": ", ".join(part for part in workers if isinstance(part, str)),
        "queued": f"{backlog.ready:,}{room}{oldest}",
        "scheduled": f"{backlog.scheduled:,}",
        "submitted": counted(now.submitted, trend.submitted),
        "succeeded": counted(now.succeeded, trend.succeeded),
        "retries": counted(now.retries, trend.retries),
        "dead": f"{counted(now.dead, trend.dead)}, {now.stored_letters:,} stored",
        **{
            counter: f"{count:,}"
            for counter in ("timeouts", "cancelled", "discarded", "rejected")
            if (count := getattr(now, counter))
        },
        "rate limit": now.rate_limit and str(now.rate_limit),
        "wait": tables.spread(trend.wait).plain,
        "run": tables.spread(trend.run).plain,
    }
    batches = [("batch", f"{one.task}: {words.progress(one)}") for one in shot.batches]
    notes = [("covers", messages.one_host(shot)), *(("order", order) for order in shot.orders)]
    for label, text in [*notes, *batches, *lines.items()]:
        if text:
            click.echo(f"  {label:<11}{text}")


def _print_table(layout: tables.Layout, shot: Snapshot) -> None:
    """Print one of the dashboard's tables, without its empty and its least important columns."""
    rows = [row.cells for row in layout.rows(shot)]
    if layout is tables.LIMITS and len(rows) > MAX_LIMITS:
        rows[MAX_LIMITS:] = [("…", "", "", "", "", "--json lists more")]
    shown = {
        index: ">" * column.right + column.title
        for index, column in enumerate(layout.columns)
        if column.spare < 5 and any(row[index] for row in rows)
    }
    if rows:
        click.echo()
        output.print_table(
            "|".join(shown.values()), ([row[i] for i in shown] for row in rows), "  "
        )
