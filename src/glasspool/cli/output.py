"""Printing tables and JSON. The text comes from the client, which has cleaned it."""

import json
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import click
from rich.cells import cell_len
from rich.text import Text

from glasspool.attach.codec import plain
from glasspool.attach.reader import Member, Reader
from glasspool.model.text import clip

MAX_CELL = 60

STATE_COLOURS = {"running": "green", "paused": "yellow", "draining": "cyan"}
_STORED = "address ready scheduled taken dead undeclared oldest_ready_age tasks orders"


def warn(message: str) -> None:
    click.echo(f"Warning: {message}", err=True)


def state(name: str) -> str:
    return click.style(name, fg=STATE_COLOURS.get(name, "red"))


def record(pool: Member, value: object, **more: object) -> dict[str, Any]:
    host = {"host": pool.last.host} if pool.last.host else {}
    return {**host, "pid": pool.last.pid, "pool": pool.name, **plain(value), **plain(more)}


def store_record(pools: Reader, each: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Describe one name in a store: its backlog, its orders, and `each` of its processes."""
    shot = pools.members[0].last
    stored = {
        name: value
        for name, value in plain(shot.stats.stores[0]).items()
        if name in _STORED.split()
    }
    processes = [one for one in each if one["pid"]]
    return {"pool": pools.name, **stored, "processes": processes}


def print_json(records: Iterable[dict[str, Any]]) -> None:
    click.echo(json.dumps(list(records), indent=2))


def table(headings: str, rows: Iterable[Sequence[object]], indent: str = "") -> list[str]:
    """Lay out a heading and rows. Headings are split at `|`; `>` aligns right."""
    titles = headings.split("|")
    cells = [[title.lstrip(">") for title in titles]]
    for *first, last in rows:
        cells.append([*(clip(_cell(value), MAX_CELL) for value in first), _cell(last)])
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        padded = []
        for title, width, cell in zip(titles, widths, row, strict=True):
            gap = " " * (width - _width(cell))
            padded.append(gap + cell if title.startswith(">") else cell + gap)
        lines.append(indent + "  ".join(padded).rstrip())
    return [click.style(lines[0], bold=True), *lines[1:]]


def print_table(headings: str, rows: Iterable[Sequence[object]], indent: str = "") -> None:
    click.echo("\n".join(table(headings, rows, indent)))


def print_with_details(lines: Sequence[str], details: Sequence[str]) -> None:
    """Print a table with some indented text below each row."""
    click.echo(lines[0])
    for line, detail in zip(lines[1:], details, strict=True):
        click.echo(f"{line}\n{textwrap.indent(detail.rstrip(), '    ')}\n" if detail else line)


def _cell(value: object) -> str:
    if isinstance(value, Text):
        return click.style(value.plain, fg=str(value.style)) if value.style else value.plain
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def _width(cell: str) -> int:
    return cell_len(click.unstyle(cell))
