"""The exporter's collector: it adds up a reader's processes, and never waits long for one."""

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from glasspool.attach.errors import ControlError
from glasspool.attach.final_totals import FinalTotals, TotalsListener
from glasspool.attach.reader import Reader
from glasspool.cli.output import warn
from glasspool.observe.families import families
from glasspool.observe.fleet import Fleet
from glasspool.observe.health import stalls
from glasspool.observe.ledger import Total

#: How long a scrape waits for the processes. One that takes longer shows its last answer.
SCRAPE_TIMEOUT = 0.5


class Collector:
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

    def run(self, interval: float) -> None:
        """Read between scrapes too, so that a killed process loses little. Never returns."""
        self._running = True
        while True:
            with suppress(ControlError):  # the next scrape reports it
                self._read()
            (self._listener.wait if self._listener else time.sleep)(interval)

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
