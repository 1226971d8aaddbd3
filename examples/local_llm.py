"""A stand-in for an LLM's API, on this machine only. It has two quotas and one outage."""

import json
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REQUESTS_A_SECOND, TOKENS_A_SECOND = 250, 15_000
LATENCY, OUTAGE = 0.04, 1.0


class Api(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, outage_at: int) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/complete"
        self.answers = 0
        self._outage_at, self._down_until = outage_at, 0.0
        self._recent: deque[tuple[float, int]] = deque()
        self._lock = threading.Lock()

    def admit(self, tokens: int) -> int:
        """The HTTP status of a request that costs this many tokens."""
        with self._lock:
            now = time.monotonic()
            if now < self._down_until:
                return 503
            while self._recent and self._recent[0][0] < now - 1:
                self._recent.popleft()
            spent = sum(cost for _, cost in self._recent)
            if len(self._recent) >= REQUESTS_A_SECOND or spent + tokens > TOKENS_A_SECOND:
                return 429
            self._recent.append((now, tokens))
            self.answers += 1
            if self.answers == self._outage_at:
                self._down_until = now + OUTAGE
            return 200


class Handler(BaseHTTPRequestHandler):
    server: Api

    def do_POST(self) -> None:
        prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["prompt"]
        answer = {"text": "negative" if "broke" in prompt else "positive"}
        tokens = len(prompt) // 4 + 5
        status = self.server.admit(tokens)
        time.sleep(LATENCY)
        with suppress(ConnectionError):
            self.send_response(status)
            if status == 429:
                self.send_header("Retry-After", "1")
            self.end_headers()
            if status == 200:
                self.wfile.write(json.dumps({**answer, "tokens": tokens}).encode())

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def llm(outage_at: int) -> Iterator[Api]:
    """A server that answers 503 for a second once it has given `outage_at` answers."""
    with Api(outage_at) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
