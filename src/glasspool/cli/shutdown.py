"""`drain` and `stop`."""

import math
import shutil
import sys
import time
from collections.abc import Mapping
from typing import Literal

import click

from glasspool.attach import merge, messages, verbs
from glasspool.attach.errors import ControlError, Gone
from glasspool.attach.reader import Member, Reader
from glasspool.attach.wire import FinalReport, Query
from glasspool.cli import targets
from glasspool.model.checks import MAX_SECONDS
from glasspool.observe.wording import words

POLL = 0.25
LINE_EVERY = 5.0  # seconds between lines of progress, without a terminal
GRACE = 1.0  # seconds past a timeout for the jobs that were asked to cancel
BAR = 20


def _command(how: Literal["drain", "stop"], about: str, timeout_does: str) -> click.Command:
    @targets.command
    @click.option(
        "--timeout", type=click.FloatRange(0, MAX_SECONDS), metavar="SECONDS", help=timeout_does
    )
    @click.option("--no-wait", is_flag=True, help="Only ask; do not wait for the end.")
    def command(
        target: str | None,
        timeout: float | None,
        no_wait: bool,
        store: str | None,
        every: bool,
        yes: bool,
    ) -> None:
        readers = targets.to_change(target, store, every)
        if not every and len(readers[0].members) > 1:
            listed = targets.listing(readers[0])
            raise click.ClickException(f"several processes match. Name one, or pass --all:{listed}")
        for pools in readers:
            total = merge.snapshots([one.last for one in pools.members])
            which = f"{pools}{messages.in_each(total)}"
            targets.confirm(f"{how.title()} {which}? {messages.consequences(how, total)}", yes)
        asked = []
        for pools in readers:
            click.get_current_context().with_resource(pools)
            try:
                reply = pools.shut_down(how, timeout)
                asked.append(pools)
                if no_wait or not reply.complete:
                    (click.echo if reply.complete else targets.fail)(f"{pools}: {reply.message}")
            except ControlError as error:
                targets.fail(f"{pools}: {error}")
        give_up = math.inf if timeout is None else time.monotonic() + timeout + GRACE
        try:
            for pools in [] if no_wait else asked:
                _print_reports(how, _wait(pools, give_up))
                if store is not None and not targets.has_failed():
                    click.echo(f"{pools}: its processes have ended; their logs say how")
        except KeyboardInterrupt:
            click.echo(f"\nNo longer waiting. The {how} goes on.", err=True)
            sys.exit(130)

    command.name, command.help = how, about
    return command


drain = _command(
    "drain",
    "Refuse new jobs, finish the accepted ones with their retries, then stop.\n\n"
    "Exits with 0 only if nothing was dropped or left running.",
    "Stop the pool after this long.",
)
stop = _command(
    "stop",
    "Drop the jobs that have not started, and ask the running ones to cancel.\n\n"
    "Exits with 0 once no job is running.",
    "Give up on running jobs after this long.",
)


def _print_reports(how: str, reports: Mapping[Member, FinalReport | ControlError]) -> None:
    for pool, report in reports.items():
        if isinstance(report, ControlError):
            targets.fail(f"{pool}: {report}")
            continue
        done = report.complete if how == "drain" else not report.still_running
        verb = "drained" if done and how == "drain" else "stopped"
        (click.echo if done else targets.fail)(f"{pool}: {verb}: {messages.ending(report)}")


def _wait(pools: Reader, give_up: float) -> dict[Member, FinalReport | ControlError]:
    """Show progress until the pools end. One that outlasts `give_up` reports how it stands."""
    live, due = sys.stderr.isatty(), 0.0
    try:
        while pools.wait(POLL):
            if time.monotonic() > give_up:
                unfinished = pools.each(verbs.REPORT, Query())
                pools.wait(POLL)
                return unfinished | pools.reports
            if (live or time.monotonic() >= due) and (line := _progress(pools, live)):
                due = time.monotonic() + LINE_EVERY
                width = shutil.get_terminal_size().columns - 1
                click.echo(f"\r{line[:width]}\x1b[K" if live else line, nl=not live, err=True)
        return pools.reports
    finally:
        if live:
            click.echo("\r\x1b[K", nl=False, err=True)


def _progress(pools: Reader, bar: bool) -> str | None:
    try:
        shot = pools.ask(verbs.SNAPSHOT, Query())
    except ControlError as error:
        return None if isinstance(error, Gone) else f"{pools}: {error}"
    if shot.progress is None:
        return None
    full = int(BAR * shot.progress.share)
    drawn = f"{'█' * full}{'░' * (BAR - full)} " if bar else ""
    return f"{pools}: {shot.stats.state} {drawn}{words.progress(shot.progress)}"
