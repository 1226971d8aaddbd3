"""`ls`."""

import time
from collections.abc import Iterator
from typing import Any

import click

from glasspool.attach import merge, messages, records
from glasspool.attach.reader import Member, Reader
from glasspool.attach.wire import Snapshot
from glasspool.cli import output, targets
from glasspool.observe.wording import words


@targets.command
@click.option("--ended", is_flag=True, help="List the records of pools that have ended instead.")
def ls(target: str | None, ended: bool, store: str | None, as_json: bool) -> None:
    """List the pools that you run on this machine, or those of every host that use a store."""
    if ended and store is not None:
        raise click.UsageError("a store keeps no records: pass --ended or --store")
    if ended:
        return _ended(target, as_json)
    reader = targets.reader_of(target, store).refresh()
    if not reader.members and (target is not None or reader.silent):
        raise targets.no_match(target, store, reader)
    for error in reader.silent.values():
        output.warn(str(error))
    if as_json and store is not None:
        output.print_json(
            output.store_record(one, map(_summary, one.members)) for one in reader.split()
        )
    elif as_json:
        output.print_json(map(_summary, reader.members))
    elif reader.members:
        headings = "TARGET|PROGRAM|STATE|>BUSY|>QUEUED|>SCHEDULED|>RATE|>DEAD|>UP|FINDINGS"
        output.print_table(headings, (row for one in reader.split() for row in _rows(one)))
        targets.print_scope(reader)
    else:
        click.echo(targets.no_pools(store, reader).replace("no", "No", 1))
        if store is None and (count := len(records.find(None, ended=True).tracks)):
            click.echo(f"`glasspool ls --ended` lists {words.plural(count, 'record')}.")


def _rows(pools: Reader) -> Iterator[tuple[object, ...]]:
    """A row for each process, and then one for each backlog that they share."""
    for pool in (one for one in pools.members if one.last.pid):
        shot, now = pool.last, pool.last.stats
        yield (
            *(targets.address(pool, pools), shot.program, output.state(now.state)),
            *(f"{now.in_flight}/{now.max_workers}", now.queued, now.scheduled),
            None if now.state == "stopped" else words.rate(shot.trend.succeeded),
            *(now.dead, words.seconds(shot.uptime), _kinds(shot)),
        )
    for one in merge.snapshots([pool.last for pool in pools.members]).stats.distinct_sources():
        counts = (
            (None,) * 5 if one.unopened else (one.taken, one.lag, one.scheduled, None, one.dead)
        )
        yield pools.name, one.address, one.kind, *counts, None, None


def _kinds(shot: Snapshot) -> str | None:
    return ", ".join(finding.kind for finding in shot.findings) or None


def _summary(pool: Member, **more: object) -> dict[str, Any]:
    shot = pool.last
    whole = output.record(pool, shot.stats, program=shot.program, findings=shot.findings, **more)
    return {name: value for name, value in whole.items() if name != "tasks"}


def _ended(target: str | None, as_json: bool) -> None:
    record = records.find(target, ended=True)
    for fault in record.faults:
        output.warn(fault)
    found = {pool: pool.last for pool in record.each()}
    if as_json:
        return output.print_json(_summary(x, fate=x.last.fate, time=x.last.time) for x in found)
    if not found:
        return click.echo("No pool has ended and left a record.")
    rows = (
        (
            *(pool, shot.program, words.seconds(max(0, round(time.time() - shot.time)))),
            *(words.seconds(shot.uptime), _kinds(shot), messages.fate(shot)),
        )
        for pool, shot in found.items()
    )
    output.print_table("TARGET|PROGRAM|>AGO|>UP|FINDINGS|END", rows)
