"""Talking to another process's pools. Every call has a timeout, and all text comes back clean."""

import http.client
import json
import os
import select
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from glasspool.attach import folder
from glasspool.attach.codec import plain, typed
from glasspool.attach.errors import ControlError, Gone, NotAnswering, Refused, VersionMismatch
from glasspool.attach.reader import TIMEOUT, Reader
from glasspool.attach.wire import (
    VERSION,
    VERSION_HEADER,
    Cursor,
    Ending,
    Group,
    Letter,
    Order,
    Outcome,
    Selection,
    Snapshot,
    Tail,
    Waiting,
    Working,
    origin_of,
)
from glasspool.model.events import RECENT
from glasspool.model.profile import Profile
from glasspool.model.stats import Stats
from glasspool.model.text import clean
from glasspool.observe.ledger import Total

T = TypeVar("T")

STEER_TIMEOUT = 20.0  # a process whose threads all compute can take seconds to act
SLOW_TIMEOUT = 600.0  # for a replay, which waits for room in the queue


@dataclass(frozen=True, slots=True)
class Process:
    """A process that has a socket. `instance` tells it from an earlier one with the same pid."""

    pid: int
    instance: str
    path: str

    def pools(self, timeout: float = TIMEOUT) -> list[Snapshot]:
        """Its live pools, without their tasks."""
        return self.ask(list[Snapshot], "GET", "/pools", timeout=timeout)

    def named(self, name: str, points_for: float | None, timeout: float) -> list[Snapshot]:
        """Its pools of that name, whole, with the chart points of the last `points_for` seconds."""
        body = {"name": name, "points_for": points_for}
        return self.ask(list[Snapshot], "GET", "/pools", body, timeout)

    def stats(self, timeout: float = TIMEOUT) -> list[Stats]:
        """Of each live pool, with tasks and histograms."""
        return self.ask(list[Stats], "GET", "/stats", timeout=timeout)

    def totals(self, timeout: float = TIMEOUT) -> list[Total]:
        """One for each pool name, ended pools included. No counter ever goes backwards."""
        return self.ask(list[Total], "GET", "/totals", timeout=timeout)

    def ask(
        self, kind: type[T], method: str, path: str, body: object = None, timeout: float = TIMEOUT
    ) -> T:
        with self.explained(timeout):
            connection, response = self.send(method, path, body, timeout)
            with connection, response:
                return typed(kind, json.loads(response.read()))

    def send(
        self, method: str, path: str, body: object, timeout: float
    ) -> tuple[socket.socket, http.client.HTTPResponse]:
        """An accepted request, whose answer is yet to be read."""
        connection = socket.socket(socket.AF_UNIX)
        response = http.client.HTTPResponse(connection)
        try:
            connection.settimeout(timeout)
            connection.connect(self.path)
            request = http.client.HTTPConnection("glasspool")
            request.sock = connection
            data = None if body is None else json.dumps(plain(body)).encode()
            with suppress(BrokenPipeError, ConnectionResetError):  # it refused early: read why
                request.request(method, f"/v{VERSION}{path}", data, {"User-Agent": _agent()})
            response.begin()
            self._check(response)
        except BaseException:
            response.close()
            connection.close()
            raise
        return connection, response

    def _check(self, response: http.client.HTTPResponse) -> None:
        theirs = response.getheader(VERSION_HEADER, "unknown")
        if theirs != str(VERSION):
            raise VersionMismatch(
                f"version mismatch: process {self.pid} speaks protocol {clean(theirs, 20)} and "
                f"this command speaks {VERSION}. Use the glasspool installed with that program"
            )
        if response.status != 200:
            message = typed(Outcome, json.loads(response.read())).message
            raise Gone(message) if response.status == 410 else Refused(message, response.status)

    @contextmanager
    def explained(self, timeout: float) -> Iterator[None]:
        """Turns every way in which a request can fail into a `ControlError`."""
        try:
            yield
        except (TimeoutError, BlockingIOError):  # the second: its backlog is full
            raise NotAnswering(f"process {self.pid} did not answer in {timeout:g} s") from None
        except (ConnectionError, FileNotFoundError, http.client.IncompleteRead) as error:
            if isinstance(error, ConnectionRefusedError):
                folder.remove_if_dead(self.path)
            raise Gone(f"process {self.pid} has ended, or has no pool left") from None
        except (OSError, http.client.HTTPException, TypeError, ValueError) as error:
            raise ControlError(f"cannot read process {self.pid}: {clean(str(error))}") from None


def _agent() -> str:
    sudo = os.environ.get("SUDO_USER")
    return f"glasspool, through sudo by {ascii(sudo)[1:-1]}" if sudo else "glasspool"


class Follower:
    """A connection on which a pool's ending will arrive, even if its program exits at once."""

    def __init__(self, process: Process, method: str, path: str, body: object = None) -> None:
        self._process = process
        self._data = b""
        with process.explained(STEER_TIMEOUT):
            self._connection, self._response = process.send(method, path, body, STEER_TIMEOUT)
        self._connection.setblocking(False)

    def wait(self, timeout: float) -> Ending | None:
        """None while the pool lives. Raises `Gone` if its process died without a word."""
        with self._process.explained(timeout):
            self._data += self._response.fp.read1() or b""  # what came in with the headers
            while not self._data.endswith(b"\n"):
                poll = select.poll()
                poll.register(self._connection, select.POLLIN)
                if not poll.poll(timeout * 1000):
                    return None
                if not (chunk := self._connection.recv(1 << 20)):
                    raise Gone(f"process {self._process.pid} ended before its pool had stopped")
                self._data += chunk
            return typed(Ending, json.loads(self._data))

    def __enter__(self) -> "Follower":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._response.close()
        self._connection.close()


@dataclass(frozen=True, slots=True)
class RemotePool(Reader):
    process: Process
    id: int
    name: str = field(compare=False)

    def __str__(self) -> str:
        return f"{self.process.pid}/{self.name}"

    @property
    def live(self) -> bool:
        return True

    @property
    def pid(self) -> int:
        return self.process.pid

    @property
    def origin(self) -> str:
        return origin_of(self.pid, self.id)

    def snapshot(self, points_after: float | None = None, timeout: float = TIMEOUT) -> Snapshot:
        body = {"points_after": points_after}
        return self.process.ask(Snapshot, "GET", f"/pools/{self.id}", body, timeout)

    def running(self, stacks: int = 0, job: int | None = None) -> list[Working]:
        return self._get(list[Working], "running", stacks=stacks, job=job)

    def waiting(self, limit: int = 50) -> list[Waiting]:
        return self._get(list[Waiting], "waiting", limit=limit)

    def events(self, cursor: Cursor, limit: int = RECENT, everything: bool = False) -> Tail:
        return self._get(Tail, "events", cursor=cursor, limit=limit, everything=everything)

    def dead_letters(self, letters: Selection) -> list[Letter]:
        return self._get(list[Letter], "dead", letters=letters)

    def dead_groups(self) -> list[Group]:
        return self._get(list[Group], "dead_groups")

    def profile(self, seconds: float = 60, watch: float = 3) -> Profile:
        return self._get(Profile, "profile", seconds=seconds, watch=watch)

    def report(self) -> Ending:
        """How a shutdown stands, for when a hung job keeps the pool from ending."""
        return self._get(Ending, "report")

    def steer(self, order: Order, hold: bool = False) -> Outcome:
        """With `hold`, the pool keeps the orders for its name standing for as long as it lives."""
        return self._post(order.verb, {**plain(order), "hold": hold})

    def cancel(self, job: int) -> Outcome:
        return self._post("cancel", {"job": job})

    def replay(self, letters: Selection) -> Outcome:
        return self._post("replay", letters, SLOW_TIMEOUT)

    def purge(self, letters: Selection) -> Outcome:
        return self._post("purge", letters, SLOW_TIMEOUT)

    def shut_down(self, how: Literal["drain", "stop"], timeout: float | None = None) -> Follower:
        return Follower(self.process, "POST", f"/pools/{self.id}/{how}", {"timeout": timeout})

    def follow(self) -> Follower:
        return Follower(self.process, "GET", f"/pools/{self.id}/end")

    def _get(self, kind: type[T], verb: str, **options: Any) -> T:
        return self.process.ask(kind, "GET", f"/pools/{self.id}/{verb}", options)

    def _post(self, verb: str, body: object = None, timeout: float = STEER_TIMEOUT) -> Outcome:
        return self.process.ask(Outcome, "POST", f"/pools/{self.id}/{verb}", body, timeout)
