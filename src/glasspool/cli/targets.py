"""What the commands share: their options, finding their pools, asking first and failing."""

import io
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import click

from glasspool.attach import opening
from glasspool.attach.discovery import Listed, Survey, address, survey
from glasspool.attach.errors import ControlError
from glasspool.attach.folder import runtime_folder
from glasspool.attach.wire import Snapshot
from glasspool.cli.output import Single, warn
from glasspool.model.text import clean
from glasspool.observe.wording import outcomes, words
from glasspool.observe.wording.words import plural

T = TypeVar("T")
P = TypeVar("P", bound=Single)

target_argument = click.argument("target", required=False)
json_option = click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
all_option = click.option("--all", "every", is_flag=True, help="Act on every pool that matches.")
yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")

_FAILED = "glasspool.failed"


class Command(click.Command):
    """Shows a `ControlError` as a message, and exits with 1 if any part failed."""

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        if os.environ.get("NO_COLOR"):
            ctx.color = False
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


def each(found: Sequence[tuple[P, Snapshot]], ask: Callable[[P], T]) -> Iterator[tuple[P, T]]:
    """One pool's failure does not keep the command from the others."""
    for pool, _ in found:
        try:
            yield pool, ask(pool)
        except ControlError as error:
            fail(f"{pool}: {error}")


def gather(found: Sequence[tuple[P, Snapshot]], ask: Callable[[P], list[T]]) -> list[tuple[P, T]]:
    return [(pool, item) for pool, items in each(found, ask) for item in items]


def print_none(message: str) -> None:
    """A pool that could not be read may have some."""
    if not has_failed():
        click.echo(message)


def no_pools() -> str:
    return f"no pools are running as this user (looked in {runtime_folder()})"


def _listing(found: Sequence[Listed]) -> str:
    lines = (
        f"\n  {address(pool, found)}  ({shot.stats.state}, {shot.program})" for pool, shot in found
    )
    return "".join(lines)


def _unknown(target: str | None) -> str:
    if target is None:
        return no_pools()
    unknown, others = f"no pool matches '{clean(target, 80)}'", survey().pools
    if others:
        return f"{unknown}. These are running:{_listing(others)}"
    return f"{unknown}: {no_pools()}"


def _no_match(target: str | None, found: Survey) -> click.ClickException:
    message = "\n".join(str(error) for _, error in found.silent) or _unknown(target)
    if ended := opening.find(target, ended=True).each()[:5]:
        message += "\nThese have ended, and can be read by their pid:"
        message += "".join(f"\n  {one}  ({outcomes.fate(one.snapshot())})" for one in ended)
    return click.ClickException(message)


def live_pools(target: str | None) -> Sequence[Listed]:
    found = survey(target)
    if not found.pools:
        raise _no_match(target, found)
    for _, error in found.silent:
        warn(str(error))
    return found.pools


def to_read(target: str | None) -> Sequence[tuple[Single, Snapshot]]:
    """The live pools. A record stands in for a frozen process, and for the pid of an ended one."""
    found = survey(target)
    by_pid = opening.has_pid(target) and not found.pools
    pids = [target] if by_pid else [str(process.pid) for process, _ in found.silent]
    recorded = []
    for record in map(opening.find, pids):
        for fault in record.faults:
            (warn if record.tracks or not by_pid else fail)(fault)
        pools = [pool for pool in record.each() if pool.track.matches(target)]
        recorded += [(x, x.snapshot()) for x in pools if by_pid or x.track.fate == "live"]
    if not (found.pools or recorded):
        raise _no_match(target, found)
    for process, error in found.silent:
        (fail if any(pool.pid == process.pid for pool, _ in recorded) else warn)(str(error))
    for pool, shot in recorded:
        ago = words.seconds(max(0, round(time.time() - shot.time)))
        click.echo(f"{pool}: from its record of {ago} ago: {outcomes.fate(shot)}", err=True)
    return [*found.pools, *recorded]


def to_change(target: str | None, every: bool) -> Sequence[Listed]:
    return survey_to_change(target, every).pools


def survey_to_change(target: str | None, every: bool) -> Survey:
    found = survey(target)
    if not found.pools:
        raise _no_match(target, found)
    if not every and (len(found.pools) > 1 or (found.silent and target is None)):
        unread = "".join(f"\n  {error}" for _, error in found.silent)
        raise click.ClickException(
            f"several pools match. Name one, or pass --all:{_listing(found.pools)}{unread}"
        )
    for _, error in found.silent:
        (fail if every else warn)(str(error))
    return found


def names(found: Sequence[Listed]) -> str:
    listed = ", ".join(str(pool) for pool, _ in found)
    return listed if len(found) == 1 else f"{plural(len(found), 'pool')} ({listed})"


def confirm(question: str, yes: bool) -> None:
    if yes:
        return
    if not (sys.stdin and sys.stdin.isatty()):
        raise click.ClickException("there is no terminal to ask on: pass --yes to go ahead")
    click.confirm(question, abort=True, err=True)
