"""`events`."""

import json
from contextlib import suppress

import click

from glasspool.attach import verbs
from glasspool.attach.errors import ControlError
from glasspool.attach.reader import Cursors, Member
from glasspool.attach.wire import Query, Tail
from glasspool.cli import output, targets
from glasspool.model.events import ERROR, RECENT, WARNING, Event
from glasspool.observe.wording import words

POLL = 0.2


@targets.command
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the pool ends.")
@click.option(
    "--last",
    "-n",
    type=click.IntRange(0, RECENT),
    metavar="N",
    help=f"Begin with this many past events.  [default: {RECENT}, or 20 with --follow]",
)
@click.option(
    "--verbose",
    "-v",
    is_flag=True,
    help="With --follow, every job's start and success too. This slows a busy pool.",
)
def events(
    target: str | None,
    follow: bool,
    last: int | None,
    verbose: bool,
    store: str | None,
    as_json: bool,
) -> None:
    """Show a pool's retries, deaths and changes of state.

    With --follow, --json prints one object on each line.
    """
    if verbose and not follow:
        raise click.UsageError("the pool does not keep successes: --verbose needs --follow")
    reader = targets.to_read(target, store)
    limit, named = last if last is not None else 20 if follow else RECENT, len(reader.members) > 1
    cursors: Cursors = {}
    if follow:
        reader.follow()
    tails = targets.each(reader, verbs.EVENTS, Query(limit=limit, everything=verbose), cursors)
    if as_json and not follow:
        return output.print_json(output.record(*pair) for pair in _in_order(tails))
    _print(tails, as_json, named)
    with suppress(KeyboardInterrupt):
        while follow:
            follow, tails = reader.wait(POLL), {}
            for pool, tail in reader.each(verbs.EVENTS, Query(everything=verbose), cursors).items():
                if isinstance(tail, ControlError):
                    output.warn(str(tail))
                    continue
                tails[pool] = tail
                if tail.skipped:
                    output.warn(f"{pool}: skipped {words.plural(tail.skipped, 'event')}")
            _print(tails, as_json, named)
    for report in reader.reports.values():
        if isinstance(report, ControlError):
            targets.fail(str(report))


def _in_order(tails: dict[Member, Tail]) -> list[tuple[Member, Event]]:
    pairs = ((pool, event) for pool, tail in tails.items() for event in tail.events)
    return sorted(pairs, key=lambda pair: pair[1].time)


def _print(tails: dict[Member, Tail], as_json: bool, named: bool) -> None:
    for pool, event in _in_order(tails):
        if as_json:
            click.echo(json.dumps(output.record(pool, event)))
            continue
        colour = "red" if event.level >= ERROR else "yellow" if event.level >= WARNING else None
        name = click.style(f"{event.name:<15}", fg=colour)
        where = f"{pool}  " if named else ""
        click.echo(f"{words.clock(event.time)}  {where}{name}  {words.story(event)}".rstrip())
