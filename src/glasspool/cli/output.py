"""Printing tables and JSON. The text comes from the client, which has cleaned it."""

import json
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import click
from rich.cells import cell_len

from glasspool.attach.client import RemotePool
from glasspool.attach.codec import plain
from glasspool.attach.past import Past
from glasspool.model.text import clip

MAX_CELL = 60

#: One pool, live or in a record.
Single = RemotePool | Past

STATE_COLOURS = {"running": "green", "paused": "yellow", "draining": "cyan"}


def warn(message: str) -> None:
    click.echo(f"Warning: {message}", err=True)


def state(name: str) -> str:
    return click.style(name, fg=STATE_COLOURS.get(name, "red"))


def record(pool: Single, value: object, **more: object) -> dict[str, Any]:
    return {"pid": pool.pid, "pool": pool.name, **plain(value), **plain(more)}


def print_json(records: Iterable[dict[str, Any]]) -> None:
    click.echo(json.dumps(list(records), indent=2))


def table(headings: str, rows: Iterable[Sequence[object]], indent: str = "") -> list[str]:
    """The heading line and a line for each row. Headings are split at `|`; `>` aligns right."""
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
    """A table with some indented text below each row."""
    click.echo(lines[0])
    for line, detail in zip(lines[1:], details, strict=True):
        click.echo(f"{line}\n{textwrap.indent(detail.rstrip(), '    ')}\n" if detail else line)


def _cell(value: object) -> str:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def _width(cell: str) -> int:
    return cell_len(click.unstyle(cell))
