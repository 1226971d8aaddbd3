"""The `--store` forms of `ls`, `stats`, `dead`, `replay` and `purge`, which need no process."""

import os
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict

import click

from glasspool.attach.letters import select
from glasspool.attach.wire import Selection
from glasspool.cli import output
from glasspool.cli.targets import confirm
from glasspool.durable.store import Store, StoreError, letters
from glasspool.durable.store.protocol import Backend, TaskCount
from glasspool.model.outcomes import DeadLetter
from glasspool.model.text import clean, clean_block
from glasspool.observe.wording.words import plural, seconds

option = click.option(
    "--store",
    metavar="PATH|URL",
    help="Use this store itself, with no live process. TARGET is then a pool's name.",
)

_COUNTS = ">READY|>SCHEDULED|>TAKEN|>DEAD|>OLDEST"


@contextmanager
def _opened(address: str, name: str | None, every: bool = True) -> Iterator[dict[str, Backend]]:
    """The backend of each chosen pool, by its name."""
    backends: dict[str, Backend] = {}
    try:
        store = Store(address)
        if store.path is not None and not (
            os.path.isfile(store.path) and os.path.getsize(store.path)
        ):
            raise click.ClickException(f"there is no store at {clean(store.path)}")
        with closing(store.open(name or "any")) as backend:
            names = sorted(backend.pools())
        known = ", ".join(map(clean, names)) or "none"
        if name is not None and name not in names:
            raise click.ClickException(f"the store has no pool '{clean(name)}'. It has: {known}")
        if name is None and len(names) > 1 and not every:
            raise click.UsageError(f"name one of the store's pools, or give --all: {known}")
        backends = {clean(each): store.open(each) for each in names if name in (None, each)}
        yield backends
    except (StoreError, ValueError, ModuleNotFoundError) as error:
        raise click.ClickException(clean(str(error))) from None
    finally:
        for backend in backends.values():
            backend.close()


def _record(pool: str, backend: Backend, counts: dict[str, TaskCount]) -> dict[str, object]:
    total = asdict(letters.totals(backend.address, counts, consuming=False))
    shown = ("address", "ready", "scheduled", "taken", "dead", "undeclared", "oldest_ready_age")
    return {"pool": pool, **{key: total[key] for key in shown}}


def ls(address: str, name: str | None, as_json: bool) -> None:
    with _opened(address, name) as pools:
        found = [(pool, backend, backend.count()) for pool, backend in pools.items()]
    if as_json:
        return output.print_json(_record(*each) for each in found)
    if not found:
        return click.echo("No pool has used this store.")
    rows = []
    for pool, backend, counts in found:
        total = letters.totals(backend.address, counts, consuming=False)
        oldest = seconds(total.oldest_ready_age) if total.ready else None
        rows.append((pool, total.ready, total.scheduled, total.taken, total.dead, oldest))
    output.print_table(f"POOL|{_COUNTS}", rows)


def stats(address: str, name: str | None, as_json: bool) -> None:
    with _opened(address, name) as pools:
        found = [(pool, backend, backend.count()) for pool, backend in pools.items()]
    if as_json:
        return output.print_json(
            {**_record(*each), "tasks": {task: n._asdict() for task, n in each[2].items()}}
            for each in found
        )
    rows = [
        (
            *(pool, clean(task), count.ready, count.scheduled, count.taken, count.dead),
            seconds(count.age) if count.ready else None,
            None if count.due_in is None else seconds(max(count.due_in, 0)),
            count.consumers,
        )
        for pool, _, counts in found
        for task, count in sorted(counts.items())
    ]
    if not rows:
        return click.echo("No jobs are stored.")
    output.print_table(f"POOL|TASK|{_COUNTS}|>NEXT DUE|>CONSUMERS", rows)


def _matching(backend: Backend, wanted: Selection) -> Iterator[DeadLetter]:
    for page in letters.pages_of_letters(backend):
        yield from select(page, wanted)


def dead(
    address: str, name: str | None, wanted: Selection, tracebacks: bool, as_json: bool
) -> None:
    """The table has each pool's newest page of matching letters, and the JSON has them all."""
    found: list[tuple[str, DeadLetter]] = []
    with _opened(address, name) as pools:
        for pool, backend in pools.items():
            shown = deque(enumerate(_matching(backend, wanted)), None if as_json else letters.PAGE)
            if shown and (older := shown[0][0]):
                output.warn(f"{pool}: {older:,} older ones are listed only with --json")
            found += [(pool, letter) for _, letter in shown]
    if as_json:
        fields = ("id", "task", "label", "summary", "attempts", "time", "replayable", "traceback")
        return output.print_json(
            {"pool": pool, "error": one.summary, **{key: getattr(one, key) for key in fields}}
            for pool, one in found
        )
    if not found and wanted.ids:
        raise click.ClickException("no dead letter matches")
    if not found:
        return click.echo("No dead letters.")
    rows = (
        (
            *(pool, one.id, one.task, one.attempts, seconds(max(0, time.time() - one.time))),
            *(one.label and clean(one.label), clean(one.summary)),
        )
        for pool, one in found
    )
    output.print_with_details(
        output.table("POOL|>ID|TASK|>ATTEMPTS|>AGO|LABEL|ERROR", rows),
        [clean_block(one.traceback) if tracebacks or wanted.ids else "" for _, one in found],
    )


def _chosen(pools: dict[str, Backend], wanted: Selection) -> dict[str, list[str]]:
    """They are chosen once, so a letter that appears meanwhile is spared."""
    chosen = {pool: [str(one.id) for one in _matching(pools[pool], wanted)] for pool in pools}
    if unknown := set(wanted.ids or ()).difference(*chosen.values()):
        raise click.ClickException(f"no dead letter matches {clean(', '.join(sorted(unknown)))}")
    return chosen


def replay(address: str, name: str | None, wanted: Selection, every: bool) -> None:
    with _opened(address, name, every) as pools:
        for pool, ids in _chosen(pools, wanted).items():
            click.echo(
                f"{pool}: replayed {plural(letters.replay(pools[pool], ids), 'dead letter')}"
            )


def purge(address: str, name: str | None, wanted: Selection, every: bool, yes: bool) -> None:
    with _opened(address, name, every) as pools:
        chosen = _chosen(pools, wanted)
        if count := sum(map(len, chosen.values())):
            confirm(f"Delete {plural(count, 'dead letter')} of {', '.join(pools)} for good?", yes)
        for pool, ids in chosen.items():
            click.echo(f"{pool}: purged {plural(letters.purge(pools[pool], ids), 'dead letter')}")
