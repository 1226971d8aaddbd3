"""Requests to another process's socket. Each has a timeout, and all text comes back clean."""

import http.client
import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from glasspool.attach import folder, sockets
from glasspool.attach.codec import changed_fields, typed
from glasspool.attach.errors import ControlError, Gone, NotAnswering, Refused, VersionMismatch
from glasspool.attach.reader import Member
from glasspool.attach.verbs import READ_TIMEOUT, SNAPSHOT, Q, T, Verb
from glasspool.attach.wire import VERSION, VERSION_HEADER, FinalReport, Reply, Snapshot
from glasspool.model.text import clean


@dataclass(frozen=True, slots=True)
class Process:
    """A process that has a socket. `instance` tells it from an earlier one with the same pid."""

    pid: int
    instance: str
    path: str

    def ask(
        self,
        kind: type[T],
        method: str,
        path: str,
        body: object = None,
        timeout: float = READ_TIMEOUT,
    ) -> T:
        with self.explained(timeout):
            connection, response = self.send(method, path, body, timeout)
            with connection, response:
                return typed(kind, json.loads(response.read()))

    def send(
        self, method: str, path: str, body: object, timeout: float
    ) -> tuple[socket.socket, http.client.HTTPResponse]:
        """Send a request, and read its answer's head but not its body."""
        connection = socket.socket(socket.AF_UNIX)
        response = http.client.HTTPResponse(connection)
        try:
            connection.settimeout(timeout)
            connection.connect(self.path)
            request = http.client.HTTPConnection("glasspool")
            request.sock = connection
            data = None if body is None else json.dumps(changed_fields(body)).encode()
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
            message = typed(Reply, json.loads(response.read())).message
            if response.status == 404 or message.startswith("unknown field"):
                message += ". It runs an older glasspool: use the command installed with it"
            raise Gone(message) if response.status == 410 else Refused(message, response.status)

    @contextmanager
    def explained(self, timeout: float) -> Iterator[None]:
        """Turn every way in which a request can fail into a `ControlError`."""
        try:
            yield
        except (TimeoutError, BlockingIOError):
            # `BlockingIOError` means that the socket's queue of connections is full.
            raise NotAnswering(f"process {self.pid} did not answer in {timeout:g} s") from None
        except (ConnectionError, FileNotFoundError, http.client.IncompleteRead) as error:
            if isinstance(error, ConnectionRefusedError):
                sockets.remove_if_dead(self.path)
            raise Gone(f"process {self.pid} has ended, or has no pool left") from None
        except (OSError, http.client.HTTPException, TypeError, ValueError) as error:
            raise ControlError(f"cannot read process {self.pid}: {clean(str(error))}") from None


def _agent() -> str:
    sudo = os.environ.get("SUDO_USER")
    return f"glasspool, through sudo by {ascii(sudo)[1:-1]}" if sudo else "glasspool"


def processes() -> list[Process]:
    """Find this user's processes that have a socket. Raises `UnsafeFolder`."""
    return [Process(*found) for found in folder.search(sockets.find)]


class RemotePool(Member):
    """A live pool in a process on this machine."""

    def __init__(self, process: Process, last: Snapshot) -> None:
        self.process, self.last = process, last

    def path(self, verb: Verb[Any, Any]) -> str:
        return f"/pools/{self.last.id}" + ("" if verb is SNAPSHOT else f"/{verb.name}")

    def ask(self, verb: Verb[Q, T], request: Q) -> T:
        return self.process.ask(verb.answer, verb.method, self.path(verb), request, verb.timeout)


class Follower:
    """A connection on which a pool's final report arrives, even if its program exits at once."""

    def __init__(self, pool: RemotePool, verb: Verb[Q, FinalReport], request: Q) -> None:
        self.pool, self._process = pool, pool.process
        self._data = b""
        with pool.process.explained(verb.timeout):
            sent = pool.process.send(verb.method, pool.path(verb), request, verb.timeout)
        self._connection, self._response = sent
        self._connection.setblocking(False)

    def wait(self, timeout: float) -> FinalReport | None:
        """Wait for the report, or return None. Raises `Gone` if the process died without one."""
        with self._process.explained(timeout):
            self._data += self._response.fp.read1() or b""  # what came in with the headers
            while not self._data.endswith(b"\n"):
                if not sockets.readable(self._connection, timeout):
                    return None
                if not (chunk := self._connection.recv(1 << 20)):
                    raise Gone(f"process {self._process.pid} ended before its pool had stopped")
                self._data += chunk
            return typed(FinalReport, json.loads(self._data))

    def close(self) -> None:
        self._response.close()
        self._connection.close()
