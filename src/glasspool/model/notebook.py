"""A pool's counts as the HTML table that a notebook shows."""

from collections.abc import Iterable
from typing import Any

from glasspool.threads.hooks import no_fork

_COLUMNS = ("queued", "scheduled", "in_flight", "succeeded", "dead", "cancelled", "retries")


def as_html(stats: Any) -> str:
    """Render a `Stats` as a table, with a row for each task."""
    size = f"{'auto, up to ' if stats.auto else ''}{stats.max_workers:,}"
    caption = f"Pool {stats.name}: {stats.state}, max_workers {size}"
    if stats.sources:
        caption += f", backlog {stats.backlog:,}"
    rows = [_row("th", ("task", *_COLUMNS))]
    rows += [_counts(name, counts) for name, counts in stats.tasks.items()]
    if len(stats.tasks) != 1:
        rows.append(_counts("all", stats))
    return f"<table><caption>{_text(caption)}</caption>{''.join(rows)}</table>"


def _counts(name: str, counts: object) -> str:
    return _row("td", (name, *(f"{getattr(counts, column):,}" for column in _COLUMNS)))


def _row(tag: str, cells: Iterable[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{_text(cell)}</{tag}>' for cell in cells)}</tr>"


def _text(text: str) -> str:
    """Escape markup. A notebook also reads what lies between two dollar signs as a formula."""
    with no_fork():
        from html import escape

    return escape(text).replace("$", "<span>$</span>")
