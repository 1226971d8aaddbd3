"""`profile`."""

import json
import time
from contextlib import suppress
from dataclasses import replace
from typing import TextIO

import click

from glasspool.attach import verbs
from glasspool.attach.codec import plain
from glasspool.attach.reader import Member, Reader
from glasspool.attach.wire import Query
from glasspool.cli import output, targets
from glasspool.model.profile import Line, Profile, TaskProfile, speedscope
from glasspool.observe.wording import words

STEP = 2  # seconds between readings, so that a pool which ends meanwhile is not lost
LEAST_SHARE = 0.01  # of its task's time, for a line to be listed
MAX_LINES = 10


@targets.command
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
def profile(target: str | None, seconds: int, file: TextIO | None, as_json: bool) -> None:
    """Show where each task's time goes, and whether it computes or waits there.

    Pools of one name are added up. For a process that has ended it shows its last minute.
    """
    reader = targets.to_read(target, None)
    live = seconds and all(pool.live for pool in reader.members)
    read = _sample(reader, seconds) if live else targets.each(reader, verbs.PROFILE, Query())
    names = sorted({pool.name for pool in read})
    profiles = {name: Profile.merge(read[x] for x in read if x.name == name) for name in names}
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
        targets.print_none("No job was seen running.")


def _sample(reader: Reader, seconds: int) -> dict[Member, Profile]:
    """Read the profile in steps. A pool that ends, or Ctrl-C, leaves what was sampled so far."""
    latest = targets.each(reader, verbs.PROFILE, Query(seconds=0, watch=STEP + 1))
    read, began, done = dict.fromkeys(latest, Profile()), time.monotonic(), 0
    with suppress(KeyboardInterrupt):
        while done < seconds and latest:
            reader.members, step = list(latest), min(STEP, seconds - done)
            done += step
            time.sleep(max(0, began + done - time.monotonic()))
            latest = targets.each(reader, verbs.PROFILE, Query(seconds=step, watch=STEP + 1))
            for pool, more in latest.items():
                both = Profile.merge([read[pool], more])
                read[pool] = replace(both, seconds=read[pool].seconds + more.seconds)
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
