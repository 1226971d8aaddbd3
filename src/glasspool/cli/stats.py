"""`stats`."""

import click

from glasspool.attach import merge, messages, verbs
from glasspool.attach.reader import Member
from glasspool.attach.wire import Query, Snapshot
from glasspool.cli import output, targets
from glasspool.model.stats import LimitStats, TaskStats
from glasspool.model.trends import Percentiles, Trend
from glasspool.observe.wording import words
from glasspool.observe.wording.words import rate, seconds

#: A task with hundreds of keys has a limit for each. The alarming ones come first.
MAX_LIMITS = 12


@click.command(cls=targets.Command)
@targets.target_argument
@targets.store_option
@targets.json_option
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
        _print_tables(shot)
        for finding in shot.findings:
            colour = "red" if finding.severity == "error" else "yellow"
            click.secho(f"\n  ! {finding.title}", fg=colour, bold=True)
            click.echo(f"    {finding.evidence}\n    {finding.remedy}")


def _record(pool: Member, shot: Snapshot) -> dict[str, object]:
    names = "program", "uptime", "trend", "findings", "batches", "fate", "time"
    return output.record(pool, shot.stats, **{name: getattr(shot, name) for name in names})


def _spread(of: Percentiles) -> str:
    return f"p50 {seconds(of.p50)}, p95 {seconds(of.p95)}, p99 {seconds(of.p99)}"


def _print_counts(title: str, shot: Snapshot) -> None:
    now, trend, backlog = shot.stats, shot.trend, shot.backlog()
    state = output.state(
        "killed"
        if shot.fate == "killed"
        else messages.status(shot)
        if not shot.uptime
        else now.state
    )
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
        "wait": _spread(trend.wait),
        "run": _spread(trend.run),
    }
    batches = [("batch", f"{one.task}: {words.progress(one)}") for one in shot.batches]
    notes = [("covers", messages.one_host(shot)), *(("order", order) for order in shot.orders)]
    for label, text in [*notes, *batches, *lines.items()]:
        if text:
            click.echo(f"  {label:<11}{text}")


def _limit_rows(limits: tuple[LimitStats, ...]) -> list[tuple[object, ...]]:
    rows: list[tuple[object, ...]] = []
    for one in limits[:MAX_LIMITS]:
        detail = click.style(one.detail, fg="red") if one.alarming else one.detail
        rows.append((words.limit(one), words.held(one), detail))
    if len(limits) > MAX_LIMITS:
        rows.append(("…", "", "--json lists more"))
    return rows


def _task_row(shot: Snapshot, name: str) -> tuple[object, ...]:
    task, backlog = shot.stats.tasks.get(name, TaskStats()), shot.backlog(name)
    trend = shot.task_trends.get(name, Trend())
    return (
        *(name, backlog.ready, backlog.scheduled, task.in_flight, task.succeeded, task.retries),
        *(backlog.dead, None if shot.stats.state == "stopped" else rate(trend.succeeded)),
        *(seconds(trend.run.p50), seconds(trend.run.p95), messages.task_note(backlog)),
    )


def _print_tables(shot: Snapshot) -> None:
    now = shot.stats
    tables: dict[str, list[tuple[object, ...]]] = {
        "TASK|>QUEUED|>SCHEDULED|>RUNNING|>SUCCEEDED|>RETRIES|>DEAD|>RATE|>RUN P50|>RUN P95|": [
            _task_row(shot, name) for name in shot.task_names
        ],
        "HELD|BY|>WAITING|OPENS": [
            (words.held(hold), words.limit(hold), words.waiting(hold), words.opens(hold))
            for hold in now.holds
        ],
        "LIMIT|OF|NOW": _limit_rows(now.limits),
        "STORE|>READY|>SCHEDULED|>TAKEN|>DEAD|>UNDECLARED|>OLDEST|STATE": [
            (
                *(one.address, one.ready, one.scheduled, one.taken, one.dead, one.undeclared),
                seconds(one.oldest_ready_age) if one.ready else None,
                words.link(one),
            )
            for one in now.stores
        ],
        "STREAM|GROUP|CONSUMER|>LAG|>PENDING|>CLAIMED|>ACKNOWLEDGED|>DEAD|STATE": [
            (
                *(one.address, one.group, one.consumer, one.lag, one.pending, one.claimed),
                *(one.acknowledged, one.dead),
                words.link(one),
            )
            for one in now.streams
        ],
    }
    for headings, rows in tables.items():
        if rows:
            click.echo()
            output.print_table(headings, rows, indent="  ")
