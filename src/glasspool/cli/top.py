"""`top`, and `dump`, which makes the files that it opens."""

import gc
import json
import sys

import click

from glasspool.attach import records
from glasspool.attach.client import processes
from glasspool.attach.reader import Reader
from glasspool.cli import targets
from glasspool.cli.output import warn
from glasspool.model.text import clean


def has_terminal() -> bool:
    return all(stream and stream.isatty() for stream in (sys.stdin, sys.stdout, sys.stderr))


def _from_file(path: str, target: str | None) -> Reader:
    whole = records.load(path)
    for fault in whole.faults:
        warn(fault)
    chosen = whole.select(target)
    if len(chosen.names()) != 1:
        raise click.ClickException(f"name one of the pools in the file: {', '.join(whole.names())}")
    return chosen.last()


@targets.command
@click.option("--file", "path", metavar="FILE", help="Open a record that `glasspool dump` saved.")
@click.option("--read-only", is_flag=True, help="Hide the keys that change the pool.")
@click.option("--light", is_flag=True, envvar="GLASSPOOL_LIGHT", help="Use the light theme.")
def top(
    target: str | None, path: str | None, store: str | None, read_only: bool, light: bool
) -> None:
    """Open the live dashboard. It waits for a pool that is not there yet. Press ? for help."""
    if path is not None and store is not None:
        raise click.UsageError("pass --file or --store")
    reader = targets.reader_of(target, store) if path is None else _from_file(path, target)
    if not has_terminal():
        raise click.ClickException("the dashboard needs a terminal: try `glasspool stats`")
    if store is not None:
        reader.refresh()  # refuses a wrong address
    elif path is None:
        processes()  # refuses an unsafe runtime folder

    gc.disable()  # importing makes many objects and no garbage
    from glasspool_dashboard.app import Dashboard

    gc.freeze()
    gc.enable()
    app = Dashboard(reader, read_only=read_only, light=light)
    app.run()
    sys.exit(app.return_code)


@targets.command
def dump(target: str | None) -> None:
    """Print the flight record of live or ended pools as one JSON document, for `top --file`."""
    record = records.find(target)
    for fault in record.faults:
        warn(fault)
    if not record.tracks:
        which = "no pool" if target is None else f"no pool that matches '{clean(target, 80)}'"
        raise click.ClickException(f"{which} has a record. A pool's first is made after 2 seconds")
    click.echo(json.dumps(record.dump(), separators=(",", ":")))
