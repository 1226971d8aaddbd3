"""`stats`."""

from collections.abc import Iterable, Iterator

import click

from glasspool.attach import sums
from glasspool.attach.wire import Snapshot
from glasspool.cli import output, stored
from glasspool.cli.targets import Command, each, json_option, target_argument, to_read
from glasspool.model.stats import LimitStats
from glasspool.model.trends import Percentiles
from glasspool.observe.wording import words
from glasspool.observe.wording.words import rate, seconds

#: A task with hundreds of keys has a limit for each. The alarming ones come first.
MAX_LIMITS = 12


@click.command(cls=Command)
@target_argument
@stored.option
@json_option
def stats(target: str | None, store: str | None, as_json: bool) -> None:
    """Show a pool's counts and latencies, what limits are holding, and what is wrong."""
    if store is not None:
        return stored.stats(store, target, as_json)
    found = each(to_read(target), lambda pool: pool.snapshot())
    if as_json:
        return output.print_json(
            output.record(
                pool,
                shot.stats,
                program=shot.program,
                uptime=shot.uptime,
                trend=shot.trend,
                findings=shot.findings,
                batches=shot.batches,
                fate=shot.fate,
                time=shot.time,
            )
            for pool, shot in found
        )
    for index, (title, shot) in enumerate(_by_name(found)):
        click.echo("\n" * bool(index), nl=False)
        _print_counts(title, shot)
        _print_tables(shot)
        for finding in shot.findings:
            colour = "red" if finding.severity == "error" else "yellow"
            click.secho(f"\n  ! {finding.title}", fg=colour, bold=True)
            click.echo(f"    {finding.evidence}\n    {finding.remedy}")


def _by_name(found: Iterable[tuple[output.Single, Snapshot]]) -> Iterator[tuple[str, Snapshot]]:
    """The live pools of one name are added up. A record is of another time, and stays apart."""
    groups: dict[object, list[tuple[output.Single, Snapshot]]] = {}
    for pool, shot in found:
        groups.setdefault(pool.name if pool.live else pool, []).append((pool, shot))
    for (pool, shot), *others in groups.values():
        if others:
            every = [shot, *(other for _, other in others)]
            yield f"{pool.name} ({len(every)} pools added up)", sums.snapshots(every, None)
        else:
            yield str(pool), shot


def _spread(of: Percentiles) -> str:
    return f"p50 {seconds(of.p50)}, p95 {seconds(of.p95)}, p99 {seconds(of.p99)}"


def _print_counts(title: str, shot: Snapshot) -> None:
    now, trend = shot.stats, shot.trend
    state = output.state("killed" if shot.fate == "killed" else now.state)
    name = click.style(title, bold=True)
    click.echo(f"{name}  {state}  {shot.program}, up {seconds(shot.uptime)}")
    room = "" if now.max_queue is None else f" of {now.max_queue:,}"
    oldest = f", the oldest for {seconds(now.oldest_queued_age)}" if now.queued else ""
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
        "queued": f"{now.queued:,}{room}{oldest}",
        "scheduled": f"{now.scheduled:,}",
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
    for label, text in [*batches, *lines.items()]:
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


def _print_tables(shot: Snapshot) -> None:
    now, trends = shot.stats, shot.task_trends
    tables: dict[str, list[tuple[object, ...]]] = {
        "TASK|>QUEUED|>RUNNING|>SUCCEEDED|>RETRIES|>DEAD|>RATE|>RUN P50|>RUN P95": [
            (
                *(name, task.queued, task.in_flight, task.succeeded, task.retries, task.dead),
                None if now.state == "stopped" else rate(trends[name].succeeded),
                *(seconds(trends[name].run.p50), seconds(trends[name].run.p95)),
            )
            for name, task in sorted(now.tasks.items())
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
