"""The web that the demo works on: a few hosts behind one loopback port, each with its faults."""

import random
import threading
import time
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

HOSTS = ("shop.test", "blog.test", "docs.test", "news.test")
THROTTLED = "news.test"
ALLOWANCE = 4  # requests a second that the throttled host takes
HANG = 40.0
WAVE = 40.0  # seconds after which the load and the faults repeat
HOOKS = "hooks.test"
OUTAGE = (5, 17)  # when in each wave that host is down
TRANSLATOR = "translate.test"
CAPACITIES = (12, 5)  # the requests that it takes at once, in each half of a wave


class Site(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.closing = threading.Event()
        self.wrapping_up = threading.Event()  # ends the endless downloads
        self._recent: deque[float] = deque([0.0], maxlen=ALLOWANCE)
        self._began = time.monotonic()
        self._translating = 0
        self._lock = threading.Lock()

    def __enter__(self) -> "Site":
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self.closing.set()
        self.shutdown()
        self.server_close()

    def throttles(self) -> bool:
        now = time.monotonic()
        if len(self._recent) == ALLOWANCE and now - self._recent[0] < 1:
            return True
        self._recent.append(now)
        return False

    @property
    def _moment(self) -> float:
        return (time.monotonic() - self._began) % WAVE

    def is_down(self) -> bool:
        return OUTAGE[0] < self._moment < OUTAGE[1] and not self.closing.is_set()

    def translates(self) -> bool:
        """Take a while over one request, or refuse it if too many are under way."""
        with self._lock:
            if self._translating >= CAPACITIES[self._moment > WAVE / 2]:
                return False
            self._translating += 1
        self.closing.wait(random.uniform(0.2, 0.4))
        with self._lock:
            self._translating -= 1
        return True

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A client that has timed out hangs up. That is part of the show."""


class _Handler(BaseHTTPRequestHandler):
    server: Site

    def do_GET(self) -> None:
        kind, luck = self.path.split("/")[1], random.random()
        if self.headers["Host"] == THROTTLED and self.server.throttles():
            return self._reply(429, b"slow down")
        if self.headers["Host"] == HOOKS and self.server.is_down():
            return self._reply(502, b"bad gateway")
        if self.headers["Host"] == TRANSLATOR:
            return self._reply(200, b"hallo") if self.server.translates() else self._reply(503, b"")
        if kind == "archive":
            return self._trickle()
        if kind == "reports":
            self.server.closing.wait(3.0 if "yearly" in self.path else random.uniform(0.2, 0.6))
        else:
            self.server.closing.wait(random.lognormvariate(-2.5, 0.5))
        if "deleted" in self.path:
            self._reply(404, b"no such page")
        elif "broken" in self.path or luck < 0.07:
            self._reply(503, b"try again")
        elif luck > 0.98:
            self.close_connection = True  # with no reply
        elif kind == "images":
            self._reply(200, random.randbytes(20_000))
        else:
            images = (f'<img src="/images/{random.randrange(9999)}.png">' for _ in range(2))
            self._reply(200, f"<html><h1>{self.path}</h1>{''.join(images)}</html>".encode())

    def _trickle(self) -> None:
        """A download that is too slow to finish and too lively to time out."""
        self.send_response(200)
        self.end_headers()
        deadline = time.monotonic() + HANG
        while time.monotonic() < deadline and not self.server.wrapping_up.wait(0.1):
            self.wfile.write(b".")

    def _reply(self, status: int, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if status == 429:
            self.send_header("Retry-After", "1")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """The pool's events tell the story."""
