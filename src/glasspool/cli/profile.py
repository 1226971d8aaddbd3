"""`profile`."""

import json
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import TextIO

import click

from glasspool.attach.codec import plain
from glasspool.attach.wire import Snapshot
from glasspool.cli import output
from glasspool.cli.output import Single
from glasspool.cli.targets import Command, each, json_option, print_none, target_argument, to_read
from glasspool.model.profile import Line, Profile, TaskProfile, speedscope
from glasspool.observe.wording import words

STEP = 2  # seconds between readings, so that a pool which ends meanwhile is not lost
LEAST_SHARE = 0.01  # of its task's time, for a line to be listed
MAX_LINES = 10


@click.command(cls=Command)
@target_argument
@click.option(
    "--seconds",
    type=click.IntRange(0, 3600),
    default=5,
    show_default=True,
    metavar="N",
    help="Sample for this long. With 0, show the slower samples of the last minute.",
)
@click.option(
    "--speedscope",
    "file",
    type=click.File("w"),
    metavar="FILE",
    help="Also save it for speedscope.app.",
)
@json_option
def profile(target: str | None, seconds: int, file: TextIO | None, as_json: bool) -> None:
    """Show where each task's time goes, and whether it computes or waits there.

    Pools of one name are added up. For a process that has ended it shows its last minute.
    """
    found = to_read(target)
    live = seconds and all(pool.live for pool, _ in found)
    read = _sample(found, seconds) if live else dict(each(found, lambda x: x.profile(watch=0)))
    by_name = groupby(sorted(read, key=lambda pool: pool.name), lambda pool: pool.name)
    profiles = {name: Profile.merge(read[pool] for pool in pools) for name, pools in by_name}
    if file:
        json.dump(speedscope(Profile.merge(profiles.values()), ", ".join(profiles)), file)
    if as_json:
        return output.print_json(
            {
                "pool": name,
                "seconds": one.seconds,
                "samples": one.samples,
                "tasks": plain(one.tasks()),
            }
            for name, one in profiles.items()
        )
    tasks = [(name, one, task) for name, one in profiles.items() for task in one.tasks()]
    for index, (name, whole, task) in enumerate(tasks):
        click.echo("\n" * bool(index), nl=False)
        _print_task(name, whole, task)
    if not tasks:
        print_none("No job was seen running.")


def _sample(found: Sequence[tuple[Single, Snapshot]], seconds: int) -> dict[Single, Profile]:
    """A pool that ends, or Ctrl-C, leaves what was sampled so far."""
    read = dict.fromkeys(dict(each(found, lambda pool: pool.profile(0, STEP + 1))), Profile())
    began, done = time.monotonic(), 0
    with suppress(KeyboardInterrupt):
        while done < seconds and (found := [pair for pair in found if pair[0] in read]):
            step = min(STEP, seconds - done)
            done += step
            time.sleep(max(0, began + done - time.monotonic()))
            more = dict(each(found, lambda pool: pool.profile(step, STEP + 1)))  # noqa: B023
            for pool, latest in more.items():
                both = Profile.merge([read[pool], latest])
                read[pool] = replace(both, seconds=read[pool].seconds + latest.seconds)
            found = [pair for pair in found if pair[0] in more]
    return read


def _print_task(pool: str, whole: Profile, task: TaskProfile) -> None:
    share = task.seconds / (sum(stack.seconds for stack in whole.stacks) or 1)
    click.echo(
        f"{click.style(task.task, bold=True)} in {pool}: {share:.0%} of busy time over "
        f"{words.seconds(round(whole.seconds))}, {words.plural(whole.samples, 'sample')}"
    )
    lines = [line for line in task.lines if line.seconds >= LEAST_SHARE * task.seconds]
    output.print_table(
        ">TIME|DOES|WHERE|LINE",
        (
            (
                f"{line.seconds / (task.seconds or 1):.0%}",
                words.activity(line),
                words.place(line.frame),
                _source(line),
            )
            for line in lines[:MAX_LINES]
        ),
        indent="  ",
    )


def _source(line: Line) -> str | None:
    inside = f"  (in {words.place(line.inside)})" if line.inside else ""
    return line.frame.source + inside if line.frame else None
