"""The exporter's collector: it reads every process of this user, and never waits long for one."""

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from glasspool.attach.client import Process
from glasspool.attach.discovery import ask_each, processes
from glasspool.attach.errors import ControlError, Gone
from glasspool.attach.handover import Inbox, Parting
from glasspool.cli.output import warn
from glasspool.observe.families import families
from glasspool.observe.fleet import Fleet
from glasspool.observe.health import stalls
from glasspool.observe.ledger import Total

#: How long a scrape waits for the processes. One that takes longer shows its last answer.
PATIENCE = 0.5


class HostCollector:
    """`memory` is a file that carries the counters over a restart of the exporter itself.

    Without it they would drop to those of the living processes, and Prometheus would take the
    whole of the new value for fresh work.
    """

    def __init__(self, home: str, memory: Path | None) -> None:
        self._lock = threading.Lock()
        self._unheard: dict[Process, float] = {}  # since when
        self._errors: dict[Process, ControlError] = {}
        self._inbox = Inbox(home, self._part)
        self._memory, self._saved = memory, ""
        self._running = self._warned = False
        self._fleet = _recall(memory)

    def run(self, interval: float) -> None:
        """Read between scrapes too, so that a killed process loses little. Never returns."""
        self._running = True
        while True:
            with suppress(ControlError):  # the next scrape reports it
                ask_each(self._find(), self._read, 0)
            self._inbox.wait(interval)

    def close(self) -> None:
        self._inbox.close()
        with self._lock:
            if self._running:  # one that found its port taken must not overwrite the owner's file
                self._save()

    def collect(self) -> Iterator[Metric]:
        totals, found = self._refresh()
        silent = len(self._silent(PATIENCE))
        yield from families(totals)
        name = "glasspool_exporter_processes"
        yield GaugeMetricFamily(name, "Processes with a pool to read.", found)
        yield GaugeMetricFamily(f"{name}_unresponsive", "Those of them not answering.", silent)

    def problems(self, stalled_after: float) -> list[str]:
        """Processes come and go, so a stopped pool is no problem here."""
        try:
            totals, _ = self._refresh()
        except ControlError as error:
            return [str(error)]
        return stalls(totals, stalled_after) + [
            str(self._errors.get(process, f"process {process.pid} does not answer"))
            for process in self._silent(stalled_after)
        ]

    def _refresh(self) -> tuple[list[Total], int]:
        found, silent = self._find(), self._silent(PATIENCE)
        ask_each([process for process in found if process not in silent], self._read, PATIENCE)
        self._inbox.empty()
        found = self._find()
        with self._lock:
            self._save()  # first, so that nothing is served that a restart could take back
            return self._fleet.totals(), len(found)

    def _find(self) -> list[Process]:
        """The processes that are there now. The gauges of the rest are dropped."""
        with self._lock:
            found = processes()
            for instance in self._fleet.present - {process.instance for process in found}:
                self._fleet.release(instance)
            for process in self._unheard.keys() - found:
                self._forget_silence(process)
            self._fleet.prune()
        return found

    def _read(self, process: Process) -> None:
        """On its own thread. An answer counts even if the scrape has stopped waiting for it."""
        with self._lock:
            self._unheard.setdefault(process, time.monotonic())
        try:
            totals = process.totals()
        except Gone:
            with self._lock:
                self._forget_silence(process)
                self._fleet.release(process.instance)
        except ControlError as error:
            with self._lock:
                if process in self._unheard and self._errors.setdefault(process, error) is error:
                    warn(str(error))
        else:
            with self._lock:
                self._forget_silence(process)
                self._fleet.record(process.instance, process.pid, totals)

    def _part(self, parting: Parting) -> None:
        with self._lock:
            self._fleet.record(parting.instance, parting.pid, parting.totals)

    def _forget_silence(self, process: Process) -> None:
        self._unheard.pop(process, None)
        self._errors.pop(process, None)

    def _silent(self, seconds: float) -> list[Process]:
        with self._lock:
            now = time.monotonic()
            return [process for process, since in self._unheard.items() if now - since >= seconds]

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
