"""One HTTP request and its answer, on one connection.

The few lines of HTTP here stand in for `http.server`, which is slow to import in a process whose
threads are all busy.
"""

import json
import os
import re
import socket
import struct
import sys
import threading
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from glasspool.attach import sockets
from glasspool.attach.codec import plain
from glasspool.attach.errors import Refused
from glasspool.attach.wire import VERSION, VERSION_HEADER
from glasspool.model.text import clean
from glasspool.threads.clock import clock
from glasspool.threads.hooks import no_fork

MAX_HEAD = 8 * 1024
MAX_BODY = 256 * 1024
READ_TIMEOUT = 2.0  # seconds for a whole request to arrive
SEND_TIMEOUT = 10.0  # seconds for a whole answer to be taken

_QUIETLY = getattr(socket, "MSG_NOSIGNAL", 0)  # the program may have made SIGPIPE fatal
_REQUEST_LINE = re.compile(r"([A-Z]+) (/\S*) HTTP/1\.[01]")


class Exchange:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.connection = connection
        self._deadline = clock() + READ_TIMEOUT
        self.method = self.path = ""
        self._headers: dict[str, str] = {}
        self._data = b""
        self._begun = False
        self._beginning = threading.RLock()  # a pool may end, and answer, just as `begin` runs

    def receive(self) -> None:
        """Read the whole request. Raises `Refused` if it is bad, or too slow."""
        while not self._read_head():
            self._receive_more()
        length = self._headers.get("content-length", "0")
        if not length.isdecimal() or "transfer-encoding" in self._headers:
            raise Refused("a body needs a plain Content-Length")
        if len(length) > 18 or int(length) > MAX_BODY:
            raise Refused(f"a body may be at most {MAX_BODY} bytes", 413)
        while len(self._data) < int(length):
            self._receive_more()
        self._data = self._data[: int(length)]

    def _receive_more(self) -> None:
        try:
            if not (chunk := self.connection.recv(MAX_HEAD + MAX_BODY + 1)):
                raise Refused("the request ended early")
            self._data += chunk
        except BlockingIOError:
            if not sockets.readable(self.connection, self._deadline - clock()):
                raise Refused("the request took too long to arrive", 408) from None

    def _read_head(self) -> bool:
        head, whole, rest = self._data.partition(b"\r\n\r\n")
        if len(head) > MAX_HEAD:
            raise Refused(f"the headers may be at most {MAX_HEAD} bytes", 431)
        first, *lines = head.decode(errors="replace").split("\r\n")
        request = _REQUEST_LINE.fullmatch(first)
        if not request and (whole or b"\n" in head):
            raise Refused("this is not an HTTP request")
        if not (request and whole):
            return False
        self.method, self.path, self._data = request[1], request[2], rest
        pairs = (line.partition(":") for line in lines)
        self._headers = {name.lower(): value.strip() for name, _, value in pairs}
        return True

    def body(self) -> Any:
        try:
            return json.loads(self._data or b"{}")
        except (ValueError, RecursionError) as error:
            raise Refused(f"the body is not JSON: {error}") from None

    def asker(self) -> str:
        """The user and pid as the kernel knows them, and the client as it names itself."""
        with no_fork():
            import pwd

        uid, facts = os.geteuid(), [clean(self._headers.get("user-agent", ""), 120)]
        if sys.platform == "linux":
            peer = self.connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            pid, uid, _ = struct.unpack("iII", peer)
            facts.append(f"pid {pid}")
        try:
            user = pwd.getpwuid(uid).pw_name
        except KeyError:
            user = f"user {uid}"
        return f"{user} ({', '.join(filter(None, facts))})"

    def wanted(self) -> bool:
        """Whether the client is still there."""
        try:
            self.connection.send(b"", _QUIETLY)
        except (BlockingIOError, TimeoutError):
            pass
        except OSError:
            return False
        return True

    def begin(self) -> None:
        """Say yes now, and leave the body to `answer`."""
        with self._beginning, suppress(OSError):  # the client may be gone
            if not self._begun:
                self._begun = True
                self.connection.sendall(_head(200), _QUIETLY)

    def answer(self, value: Any, status: int = 200, timeout: float = SEND_TIMEOUT) -> None:
        body = json.dumps(plain(value), separators=(",", ":")).encode() + b"\n"
        with self._beginning:
            head = b"" if self._begun else _head(status, f"Content-Length: {len(body)}\r\n")
            self._begun = True
        with suppress(OSError):
            self.connection.settimeout(timeout)
            self.connection.sendall(head + body, _QUIETLY)
            self.connection.shutdown(socket.SHUT_WR)  # a forked child may hold a copy
        self.connection.close()

    def refuse(self, refusal: Refused) -> None:
        self.answer({"message": str(refusal)}, refusal.status, timeout=0)


def _head(status: int, more: str = "") -> bytes:
    return (
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n{VERSION_HEADER}: {VERSION}\r\n"
        f"Content-Type: application/json\r\nConnection: close\r\n{more}\r\n"
    ).encode()
