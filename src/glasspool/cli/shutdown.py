"""`drain` and `stop`."""

import math
import shutil
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Literal

import click

from glasspool.attach.client import Follower, RemotePool
from glasspool.attach.discovery import Listed
from glasspool.attach.errors import ControlError, Gone, NotAnswering
from glasspool.attach.wire import Ending
from glasspool.cli.targets import (
    Command,
    all_option,
    confirm,
    each,
    fail,
    names,
    target_argument,
    to_change,
    yes_option,
)
from glasspool.model.checks import MAX_SECONDS
from glasspool.observe.wording import outcomes, words

POLL = 0.25
LINE_EVERY = 5.0  # seconds between lines of progress, without a terminal
GRACE = 1.0  # seconds past a timeout for the jobs that were asked to cancel
BAR = 20

_no_wait = click.option("--no-wait", is_flag=True, help="Only ask; do not wait for the end.")
_seconds = click.FloatRange(0, MAX_SECONDS)


@click.command(cls=Command)
@target_argument
@click.option("--timeout", type=_seconds, metavar="SECONDS", help="Stop the pool after this long.")
@_no_wait
@all_option
@yes_option
def drain(target: str | None, timeout: float | None, no_wait: bool, every: bool, yes: bool) -> None:
    """Refuse new jobs, finish the accepted ones with their retries, then stop.

    Exits with 0 only if nothing was dropped or left running.
    """
    found = to_change(target, every)
    jobs = words.plural(sum(shot.stats.unfinished for _, shot in found), "job")
    confirm(f"Drain {names(found)}? It will finish {jobs} and take no more.", yes)
    _shut_down(found, "drain", timeout, no_wait)


@click.command(cls=Command)
@target_argument
@click.option(
    "--timeout", type=_seconds, metavar="SECONDS", help="Give up on running jobs after this long."
)
@_no_wait
@all_option
@yes_option
def stop(target: str | None, timeout: float | None, no_wait: bool, every: bool, yes: bool) -> None:
    """Drop the jobs that have not started, and ask the running ones to cancel.

    Exits with 0 once no job is running.
    """
    found = to_change(target, every)
    jobs = words.plural(sum(s.stats.queued + s.stats.scheduled for _, s in found), "waiting job")
    confirm(f"Stop {names(found)} now? It will drop {jobs}.", yes)
    _shut_down(found, "stop", timeout, no_wait)


def _shut_down(
    found: Sequence[Listed], how: Literal["drain", "stop"], timeout: float | None, no_wait: bool
) -> None:
    with ExitStack() as stack:
        asked = list(each(found, lambda pool: stack.enter_context(pool.shut_down(how, timeout))))
        give_up = math.inf if timeout is None else time.monotonic() + timeout + GRACE
        for pool, follower in asked:
            if no_wait:
                click.echo(f"{pool}: asked to {how}")
                continue
            try:
                ending = _wait(pool, follower, give_up)
            except ControlError as error:
                fail(f"{pool}: {error}")
                continue
            except KeyboardInterrupt:
                click.echo(f"\nNo longer waiting. The {how} goes on.", err=True)
                sys.exit(130)
            done = ending.complete if how == "drain" else not ending.still_running
            verb = "drained" if done and how == "drain" else "stopped"
            (click.echo if done else fail)(f"{pool}: {verb}: {outcomes.ending(ending)}")


def _wait(pool: RemotePool, follower: Follower, give_up: float) -> Ending:
    live, due = sys.stderr.isatty(), 0.0
    try:
        while not (ending := follower.wait(POLL)):
            if time.monotonic() > give_up:
                with suppress(Gone):
                    return pool.report()
            if not (live or time.monotonic() >= due) or not (line := _progress(pool, live)):
                continue
            due = time.monotonic() + LINE_EVERY
            if live:
                sys.stderr.write(f"\r{line[: shutil.get_terminal_size().columns - 1]}\x1b[K")
                sys.stderr.flush()
            else:
                click.echo(line, err=True)
        return ending
    finally:
        if live:
            sys.stderr.write("\r\x1b[K")


def _progress(pool: RemotePool, bar: bool) -> str | None:
    with suppress(Gone):
        try:
            shot = pool.snapshot()
        except NotAnswering as error:
            return f"{pool}: {error}"
        if shot.progress:
            full = int(BAR * shot.progress.share)
            drawn = f"{'█' * full}{'░' * (BAR - full)} " if bar else ""
            return f"{pool}: {shot.stats.state} {drawn}{words.progress(shot.progress)}"
    return None
