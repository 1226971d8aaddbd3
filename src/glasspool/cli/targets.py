"""What the commands share: their options, finding their pools, asking first and failing."""

import io
import os
import sys
import time
from collections.abc import Callable, Sequence
from inspect import signature
from typing import Any

import click
from click import Option

from glasspool.attach import messages, records
from glasspool.attach.errors import ControlError
from glasspool.attach.host import HostReader
from glasspool.attach.reader import Cursors, Member, Reader
from glasspool.attach.verbs import Q, T, Verb
from glasspool.attach.wire import Filter
from glasspool.cli.output import warn
from glasspool.model.text import clean
from glasspool.observe.wording import words

#: The argument and the options that commands share, by the name of the parameter that takes each.
_SHARED: dict[str, list[click.Parameter]] = {
    "target": [click.Argument(["target"], required=False)],
    "task": [Option(["--task"], metavar="NAME", help="Only this task, not the whole pool.")],
    "wanted": [
        Option(["--task"], metavar="NAME", help="Only those of this task."),
        Option(["--label"], metavar="TEXT", help="Only those with this label."),
        Option(["--id", "ids"], metavar="ID", multiple=True, help="Only this one. Repeatable."),
    ],
    "store": [
        Option(
            ["--store"],
            metavar="PATH|URL",
            help="Go through this store, which covers every host and needs no pool on this one.",
        )
    ],
    "every": [Option(["--all", "every"], is_flag=True, help="Act on every pool that matches.")],
    "yes": [Option(["--yes", "-y"], is_flag=True, help="Do not ask first.")],
    "as_json": [Option(["--json", "as_json"], is_flag=True, help="Print a JSON list.")],
}

_FAILED = "glasspool.failed"


def command(function: Callable[..., None]) -> click.Command:
    """Make a command, with the options of `_SHARED` that the function has parameters for."""
    made = click.command(cls=_Command)(function)
    made.params += [one for name in signature(function).parameters for one in _SHARED.get(name, ())]
    return made


def _filter(task: str | None, label: str | None, ids: Sequence[str]) -> Filter:
    if "" in (task, label):
        raise click.UsageError("--task and --label cannot be empty")
    return Filter(ids=parse_ids(ids), task=task and clean(task), label=label and clean(label))


def parse_ids(given: Sequence[str]) -> tuple[str, ...] | None:
    """Read ids as events show them, with a `#`, and several to an argument."""
    split = [clean(one.lstrip("#")) for text in given for one in text.replace(",", " ").split()]
    if given and not split:
        raise click.UsageError("an id cannot be empty")
    return tuple(dict.fromkeys(split)) or None


class _Command(click.Command):
    """Shows a `ControlError` as a message, and exits with 1 if any part failed."""

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        if os.environ.get("NO_COLOR"):
            ctx.color = False
        if "ids" in ctx.params:
            ctx.params["wanted"] = _filter(*map(ctx.params.pop, ("task", "label", "ids")))
        try:
            super().invoke(ctx)
        except ControlError as error:
            raise click.ClickException(str(error)) from None
        ctx.exit(1 if has_failed() else 0)


def fail(message: str) -> None:
    """Say what went wrong and carry on. The command will exit with 1."""
    click.get_current_context().meta[_FAILED] = True
    click.echo(f"Error: {message}", err=True)


def has_failed() -> bool:
    return bool(click.get_current_context().meta.get(_FAILED))


def print_none(message: str) -> None:
    """Say that nothing was found, unless a pool that could not be read may have some."""
    if not has_failed():
        click.echo(message)


def print_scope(reader: Reader) -> None:
    """Say so if a list of processes, or of their jobs, may leave out those of other hosts."""
    if scope := next(filter(None, (messages.one_host(x.last) for x in reader.members)), None):
        click.echo(f"This covers {scope}.", err=True)


def confirm(question: str, yes: bool) -> None:
    if yes:
        return
    if not (sys.stdin and sys.stdin.isatty()):
        raise click.ClickException(f"there is no terminal to ask on, so pass --yes. {question}")
    click.confirm(question, abort=True, err=True)


def each(
    reader: Reader, verb: Verb[Q, T], request: Q, cursors: Cursors | None = None
) -> dict[Member, T]:
    """Ask every pool, and report those that fail, which keep nobody from the others."""
    answers = {}
    for pool, answer in reader.each(verb, request, cursors).items():
        if isinstance(answer, ControlError):
            fail(f"{pool}: {answer}")
        else:
            answers[pool] = answer
    return answers


def reader_of(target: str | None, store: str | None) -> Reader:
    """Make a reader of this machine or of a store, which has not looked for pools yet."""
    if store is None:
        return HostReader(target)
    from glasspool.attach.stored import StoreReader

    return StoreReader(store, target)


def _open(target: str | None, store: str | None) -> Reader:
    reader: Reader = click.get_current_context().with_resource(reader_of(target, store))
    return reader.refresh()


def to_read(target: str | None, store: str | None) -> Reader:
    """Find the live pools. A record stands in for a frozen process, and for an ended one's pid."""
    reader = _open(target, store)
    by_pid = store is None and records.pid_in(target) is not None and not reader.members
    recorded: list[Member] = []
    for record in map(records.find, [target] if by_pid else map(str, reader.silent)):
        for fault in record.faults:
            (warn if record.tracks or not by_pid else fail)(fault)
        recorded += [x for x in record.select(target).each() if by_pid or x.track.fate == "live"]
    if not (reader.members or recorded):
        raise no_match(target, store, reader)
    for pid, error in reader.silent.items():
        (fail if any(pool.last.pid == pid for pool in recorded) else warn)(str(error))
    for pool in recorded:
        ago = words.seconds(max(0, round(time.time() - pool.last.time)))
        click.echo(f"{pool}: from its record of {ago} ago: {messages.fate(pool.last)}", err=True)
    reader.members += recorded
    return reader


def to_change(target: str | None, store: str | None, every: bool) -> list[Reader]:
    """Find the live pools, by name. Several need `--all`, unless a store makes them one pool."""
    reader = _open(target, store)
    if not reader.members:
        raise no_match(target, store, reader)
    homes = {(x.name, *(one.address for one in x.last.stats.stores)) for x in reader.members}
    one = len(reader.members) == 1 or (len(homes) == 1 and len(homes.pop()) > 1)
    if not every and (not one or (reader.silent and target is None)):
        unread = "".join(f"\n  {error}" for error in reader.silent.values())
        raise click.ClickException(
            f"several pools match. Name one, or pass --all:{listing(reader)}{unread}"
        )
    if not every:  # A silent process is then unlikely to have the pool, and fails no action.
        while reader.silent:
            warn(str(reader.silent.popitem()[1]))
    return reader.split()


def address(pool: Member, among: Reader) -> str:
    """A target that names `pool` alone."""
    twins = sum(str(other) == str(pool) for other in among.members) > 1
    return pool.last.origin if twins and pool.live else str(pool)


def listing(reader: Reader) -> str:
    return "".join(
        f"\n  {address(pool, reader)}  ({messages.status(pool.last)}, {pool.last.program})"
        for pool in reader.members
    )


def no_pools(store: str | None, reader: Reader) -> str:
    if store is not None:
        return f"no pool has used {reader.place}"
    where = f"looked in {reader.place}; --store reaches other hosts"
    return f"no pools are running as this user on this machine ({where})"


def no_match(target: str | None, store: str | None, reader: Reader) -> click.ClickException:
    message = no_pools(store, reader)
    if reader.silent:
        message = "\n".join(map(str, reader.silent.values()))
    elif target is not None:
        others = listing(_open(None, store))
        there = f". These are there:{others}" if others else f": {message}"
        message = f"no pool matches '{clean(target, 80)}'{there}"
    if store is None and (ended := records.find(target, ended=True).each()[:5]):
        message += "\nThese have ended, and can be read by their pid:"
        message += "".join(f"\n  {one}  ({messages.fate(one.last)})" for one in ended)
    return click.ClickException(message)
