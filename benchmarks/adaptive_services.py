"""The services that `adaptive.py` calls, in this process or over HTTP in another."""

import asyncio
import heapq
import http.client
import multiprocessing
import random
import threading
import time
from collections import deque
from contextlib import contextmanager, suppress
from dataclasses import dataclass

LENGTH = 0.04  # seconds that a call of size 1 takes on an idle service


class Refused(ConnectionError):
    pass


@dataclass
class Service:
    """`admit` says how long a call takes, or raises. Its clock starts at the first call."""

    capacity: int
    later: int | None = None  # the capacity from `shifts_at` seconds on
    shifts_at: float = 0

    def __post_init__(self):
        self.calls, self.began, self.free_at = 0, None, []

    def enter(self, size):
        self.began = self.began or time.monotonic()
        now = time.monotonic() - self.began
        if self.later and now > self.shifts_at:
            self.capacity = self.later
        seconds = self.admit(size, now)
        self.calls += 1
        return seconds


class Queues(Service):
    def admit(self, size, now):
        start = now
        while len(self.free_at) >= self.capacity:
            start = max(now, heapq.heappop(self.free_at))
        heapq.heappush(self.free_at, start + size * LENGTH)
        return start + size * LENGTH - now


class Slows(Service):
    def admit(self, size, now):
        return size * LENGTH * max(1, (self.calls + 1) / self.capacity) ** 1.5


class Refuses(Service):
    def admit(self, size, now):
        if self.calls >= self.capacity:
            raise Refused
        return size * LENGTH


class Api(Service):
    """Quotas of requests and tokens, an outage and calls that hang. A call's size is its tokens."""

    WINDOW, REQUESTS, TOKENS = 0.5, 100, 3000
    OUTAGE = (3, 8)

    def __post_init__(self):
        super().__post_init__()
        self.recent, self.luck = deque(), random.Random(1)

    def admit(self, size, now):
        # Its window is a little short, so that a client that keeps to the quotas is not refused.
        while self.recent and self.recent[0][0] < now - 0.95 * self.WINDOW:
            self.recent.popleft()
        over = len(self.recent) >= self.REQUESTS
        over |= size + sum(tokens for _, tokens in self.recent) > self.TOKENS
        if over or self.OUTAGE[0] < now < self.OUTAGE[1]:
            raise Refused
        self.recent.append((now, size))
        return 30 if self.luck.random() < 0.01 else LENGTH * self.luck.uniform(0.5, 2)


@contextmanager
def in_process(service):
    lock = threading.Lock()

    def call(size):
        with lock:
            seconds = service.enter(size)
        time.sleep(seconds)
        with lock:
            service.calls -= 1

    yield call


@contextmanager
def over_http(service, timeout=10):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    server = context.Process(target=_serve, args=(service, theirs), daemon=True)
    server.start()
    port, local, opened = ours.recv(), threading.local(), []

    def call(size):
        if not hasattr(local, "connection"):
            local.connection = http.client.HTTPConnection("127.0.0.1", port, timeout=timeout)
            opened.append(local.connection)
        try:
            local.connection.request("GET", f"/{size}")
            response = local.connection.getresponse()
            response.read()
        except OSError:
            local.connection.close()  # The next request connects again.
            raise
        if response.status != 200:
            raise Refused(f"HTTP {response.status}")

    try:
        yield call
    finally:
        server.kill()
        server.join()
        for connection in opened:
            connection.close()


def _serve(service, pipe):
    async def answer(reader, writer):
        with suppress(OSError, EOFError):
            while True:
                size = float((await reader.readuntil(b"\r\n\r\n")).split()[1][1:])
                try:
                    await asyncio.sleep(service.enter(size))
                    service.calls -= 1
                    status = b"200 OK"
                except Refused:
                    status = b"503 Service Unavailable"
                writer.write(b"HTTP/1.1 %s\r\nContent-Length: 0\r\n\r\n" % status)
        writer.close()

    async def main():
        server = await asyncio.start_server(answer, "127.0.0.1", 0, backlog=512)
        pipe.send(server.sockets[0].getsockname()[1])
        await server.serve_forever()

    asyncio.run(main())
