"""`glasspool exporter`: every pool of this user on the host, or of a store, from one port."""

import json
import os
import signal
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import click
from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import GaugeMetricFamily

from glasspool.attach.errors import ControlError
from glasspool.attach.final_totals import FinalTotals, TotalsListener
from glasspool.attach.folder import prepare, runtime_folder
from glasspool.attach.reader import Reader
from glasspool.attach.wire import VERSION
from glasspool.cli import targets
from glasspool.cli.output import warn
from glasspool.model.checks import check_period
from glasspool.observe.endpoint import MetricsServer
from glasspool.observe.families import families
from glasspool.observe.fleet import Fleet
from glasspool.observe.health import STALLED_AFTER, stalls
from glasspool.observe.ledger import Total

#: How long a scrape waits for the processes. One that takes longer shows its last answer.
SCRAPE_TIMEOUT = 0.5

#: How often the exporter looks whether it has been asked to end.
POLL = 0.1

_option = partial(click.option, show_default=True)


class FleetCollector:
    """Collects `reader`'s pools, and the final totals of those that end in the folder `home`.

    `memory` is a file that carries the counters over a restart of the exporter itself. Without it
    they would drop to those of the living processes, which Prometheus would take for fresh work.
    """

    def __init__(self, reader: Reader, home: str | None, memory: Path | None) -> None:
        self._reader = reader
        self._lock = threading.Lock()
        self._listener = TotalsListener(home, self._take_final) if home else None
        self._memory, self._saved = memory, ""
        self._running = self._warned = False
        self._silent_since: dict[int, float] = {}  # by pid
        self._fleet = _recall(memory)

    def run(self, interval: float, until: Callable[[], object]) -> None:
        """Read between scrapes too, so that a killed process loses little."""
        self._running, read_at = True, time.monotonic()
        while not until():
            if time.monotonic() >= read_at:
                with suppress(ControlError):  # The next scrape reports it.
                    self._read()
                read_at = time.monotonic() + interval
            (self._listener.wait if self._listener else time.sleep)(min(interval, POLL))

    def close(self) -> None:
        if self._listener:
            self._listener.close()
        with self._lock:
            if self._running:  # one that found its port taken must not overwrite the owner's file
                self._save()

    def collect(self) -> Iterator[Metric]:
        totals, found = self._refresh()
        yield from families(totals)
        name, silent = "glasspool_exporter_processes", len(self._silent_since)
        yield GaugeMetricFamily(name, "Processes with a pool to read.", found)
        yield GaugeMetricFamily(f"{name}_unresponsive", "Those of them not answering.", silent)

    def problems(self, stalled_after: float) -> list[str]:
        """List stalled pools and frozen processes. A stopped pool is none, as processes recycle."""
        try:
            totals, _ = self._refresh()
        except ControlError as error:
            return [str(error)]
        now, since = time.monotonic(), self._silent_since
        return stalls(totals, stalled_after) + [
            str(error)
            for pid, error in self._reader.silent.items()
            if now - since.get(pid, now) >= stalled_after
        ]

    def _refresh(self) -> tuple[list[Total], int]:
        readings = self._read()
        # A name with no process has no pid, and the fleet keeps no gauges of a stopped pool.
        idle = {x.name: x.sources for (_, pid), every in readings.items() if not pid for x in every}
        with self._lock:
            self._save()  # first, so that nothing is served that a restart could take back
            totals = [replace(x, sources=idle.get(x.name, x.sources)) for x in self._fleet.totals()]
        return totals, len(readings) - len(idle)

    def _read(self) -> dict[tuple[str, int], list[Total]]:
        """Record each process's totals, and drop the gauges of those that have gone."""
        readings = self._reader.totals(SCRAPE_TIMEOUT)
        if self._listener:
            self._listener.empty()
        with self._lock:
            for (instance, pid), totals in readings.items():
                if totals:
                    self._fleet.record(instance, pid, totals)
            for instance in self._fleet.present - {instance for instance, _ in readings}:
                self._fleet.release(instance)
            self._fleet.prune()
            silent, before = self._reader.silent, self._silent_since
            for pid in silent.keys() - before.keys():
                warn(str(silent[pid]))
            self._silent_since = {pid: before.get(pid, time.monotonic()) for pid in silent}
        return readings

    def _take_final(self, final: FinalTotals) -> None:
        with self._lock:
            self._fleet.record(final.instance, final.pid, final.totals)

    def _save(self) -> None:
        if self._memory is None or (text := json.dumps(self._fleet.dump())) == self._saved:
            return
        draft = self._memory.with_suffix(f".{os.getpid()}")
        try:
            draft.write_text(text)
            draft.replace(self._memory)
            self._saved = text
        except OSError as error:
            if not self._warned:
                self._warned = True
                warn(f"counters will not survive a restart of the exporter: {error}")


def _recall(memory: Path | None) -> Fleet:
    try:
        return Fleet() if memory is None else Fleet.load(json.loads(memory.read_text()))
    except FileNotFoundError:
        return Fleet()
    except (OSError, LookupError, TypeError, ValueError) as error:
        warn(f"counting afresh, as {memory} cannot be read: {error}")
        return Fleet()


@targets.command
@_option("--port", type=click.IntRange(0, 65535), default=9464, metavar="PORT", help="0 picks one.")
@_option("--host", default="127.0.0.1", metavar="ADDRESS", help="0.0.0.0 opens it to the network.")
@_option(
    "--interval",
    default=1.0,
    metavar="SECONDS",
    help="How often to read the pools between scrapes.",
)
@_option(
    "--stalled-after",
    default=STALLED_AFTER,
    metavar="SECONDS",
    help="How long a stalled pool or a frozen process passes /healthz.",
)
def exporter(
    port: int, host: str, interval: float, stalled_after: float, store: str | None
) -> None:
    """Serve /metrics and /healthz for all of this user's pools on this machine.

    Pools of one name add up across processes, and counters carry on when a process ends. Use it
    for gunicorn and other servers with several worker processes. With --store it serves every
    host's pools that use that store, and their backlog even when no process runs.
    """
    home, reader = runtime_folder(), targets.reader_of(None, store)
    if store is not None:
        reader.refresh()  # refuses a wrong address
    of_store = "" if store is None else f"-{zlib.crc32(ascii(reader.place).encode()):08x}"
    memory = Path(home, f"exporter-{port}.v{VERSION}{of_store}.json") if port else None
    registry = CollectorRegistry()
    # The handler raises nothing, since Python drops an exception that lands in a finalizer.
    received: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: received.append(number))
    with ExitStack() as stack:
        try:
            check_period("--interval", interval)
            check_period("--stalled-after", stalled_after)
            prepare(home)
            collector = FleetCollector(reader, home if store is None else None, memory)
        except ValueError as error:
            raise click.UsageError(str(error)) from None
        except OSError as error:
            raise click.ClickException(f"cannot use the runtime folder {home}: {error}") from None
        stack.callback(collector.close)
        registry.register(collector)
        try:
            check = partial(collector.problems, stalled_after)
            server = stack.enter_context(MetricsServer(port, host, registry, check))
        except (OSError, ValueError) as error:
            raise click.ClickException(str(error.args[-1])) from None
        click.echo(f"Serving {server.url} for the pools in {reader.place}")
        collector.run(interval, until=lambda: received)
