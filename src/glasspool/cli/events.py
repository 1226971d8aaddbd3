"""`events`."""

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress

import click

from glasspool.attach.errors import Gone, NotAnswering
from glasspool.attach.wire import Cursor, Snapshot, Tail
from glasspool.cli import output
from glasspool.cli.targets import Command, each, fail, json_option, target_argument, to_read
from glasspool.model.events import ERROR, RECENT, WARNING, Event
from glasspool.observe.wording import words

POLL = 0.2


@click.command(cls=Command)
@target_argument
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
@json_option
def events(
    target: str | None, follow: bool, last: int | None, verbose: bool, as_json: bool
) -> None:
    """Show a pool's retries, deaths and changes of state.

    With --follow, --json prints one object on each line.
    """
    if verbose and not follow:
        raise click.UsageError("the pool does not keep successes: --verbose needs --follow")
    found = to_read(target)
    limit = last if last is not None else 20 if follow else RECENT
    tails = dict(each(found, lambda pool: pool.events(Cursor(), limit, verbose)))
    past = [(pool, event) for pool, tail in tails.items() for event in tail.events]
    past.sort(key=lambda pair: pair[1].time)
    if as_json and not follow:
        return output.print_json(output.record(*pair) for pair in past)
    _print(past, as_json, named=len(found) > 1)
    if follow:
        cursors = {pool: tail.cursor for pool, tail in tails.items()}
        with suppress(KeyboardInterrupt):
            _print(_follow(found, cursors, verbose), as_json, named=len(found) > 1)


def _print(pairs: Iterable[tuple[output.Single, Event]], as_json: bool, named: bool) -> None:
    for pool, event in pairs:
        if as_json:
            click.echo(json.dumps(output.record(pool, event)))
            continue
        colour = "red" if event.level >= ERROR else "yellow" if event.level >= WARNING else None
        name = click.style(f"{event.name:<15}", fg=colour)
        where = f"{pool}  " if named else ""
        click.echo(f"{words.clock(event.time)}  {where}{name}  {words.story(event)}".rstrip())


def _follow(
    found: Sequence[tuple[output.Single, Snapshot]],
    cursors: dict[output.Single, Cursor],
    verbose: bool,
) -> Iterator[tuple[output.Single, Event]]:
    with ExitStack() as stack:
        live = [(pool, shot) for pool, shot in found if pool in cursors and pool.live]
        followers = dict(each(live, lambda pool: stack.enter_context(pool.follow())))
        while followers:
            time.sleep(POLL)
            for pool, follower in list(followers.items()):
                tail: Tail | None = None
                try:
                    tail = pool.events(cursors[pool], everything=verbose)
                except NotAnswering as error:
                    output.warn(str(error))
                except Gone:
                    try:
                        if ending := follower.wait(POLL):
                            tail = ending.after(cursors[pool])
                            del followers[pool]
                    except Gone as error:
                        fail(str(error))
                        del followers[pool]
                if tail:
                    cursors[pool] = tail.cursor
                    if tail.skipped:
                        output.warn(f"{pool}: skipped {words.plural(tail.skipped, 'event')}")
                    yield from ((pool, event) for event in tail.events)
