"""The HTTP server behind `/metrics` and `/healthz`. Nothing on it steers a pool."""

import socket
import sys
import threading
from collections.abc import Callable, Collection
from functools import partial
from http import HTTPStatus
from http.server import ThreadingHTTPServer
from socketserver import TCPServer
from typing import Any, Self
from urllib.parse import urlsplit

from prometheus_client import REGISTRY, CollectorRegistry, MetricsHandler

from glasspool.model import checks
from glasspool.model.text import describe
from glasspool.observe.health import STALLED_AFTER, problems
from glasspool.observe.metrics import totals_of
from glasspool.threads.hooks import after_fork

Check = Callable[[], list[str]]


class MetricsServer:
    """A running server, which works as a context manager and never keeps the program alive."""

    def __init__(self, port: int, host: str, registry: CollectorRegistry, check: Check) -> None:
        port = checks.check_count("port", port)
        if port > 65535:
            raise checks.refuse(ValueError, "port", "at most 65535", port)
        checks.check_name("host", host)
        host = host.strip().removeprefix("[").removesuffix("]")
        try:
            self._server = _Server(host, port, registry, check)
        except OSError as error:
            problem = f"cannot serve metrics on {host} port {port}: {error.strerror}"
            raise OSError(error.errno, problem) from None
        self.host = host
        self.port: int = self._server.server_address[1]
        self._thread = threading.Thread(
            target=self._server.serve_forever, args=(0.2,), name="glasspool-metrics", daemon=True
        )
        _open.add(self)
        self._thread.start()

    @property
    def url(self) -> str:
        """Where the metrics are."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"http://{host}:{self.port}/metrics"

    def close(self) -> None:
        """Free the port. A second call does nothing."""
        if self in _open:
            self._server.shutdown()
            self._server.server_close()
            self._thread.join()
            _open.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def serve_metrics(
    port: int,
    host: str = "127.0.0.1",
    *,
    registry: CollectorRegistry | None = None,
    stalled_after: float = STALLED_AFTER,
    require: Collection[str] | None = None,
) -> MetricsServer:
    """Serve `/metrics` and `/healthz` in the background, until `close()` or the program's end.

    Port 0 picks a free port, which the result's `port` gives. `registry` defaults to
    prometheus-client's own. `/healthz` fails when a pool has had work that it may start and has
    started none for `stalled_after` seconds, or when a pool is stopped. `require` names the only
    pools that must be live.
    """
    stalled_after = checks.check_period("stalled_after", stalled_after)
    if require is not None:
        if isinstance(require, str) or not isinstance(require, Collection):
            raise checks.refuse(TypeError, "require", "a list of pool names", require)
        require = tuple(require)
        for name in require:
            checks.check_name("each name in require", name)
    totals_of(registry)
    check = partial(problems, registry, stalled_after=stalled_after, require=require)
    return MetricsServer(port, host, REGISTRY if registry is None else registry, check)


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, host: str, port: int, registry: CollectorRegistry, check: Check) -> None:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        self.address_family, *_, address = min(found)  # IPv4 comes first, if a name has both.
        self.registry = registry
        self.check = check
        super().__init__(address, _MetricsHandler)  # type: ignore[arg-type]

    def server_bind(self) -> None:
        TCPServer.server_bind(self)  # HTTPServer adds a reverse look-up, which can take seconds.

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # A scraper that gave up is no fault.
            super().handle_error(request, client_address)


class _MetricsHandler(MetricsHandler):
    server: _Server
    timeout = 30  # A client that says nothing does not keep its thread.

    def do_GET(self) -> None:
        path = urlsplit(self.path).path.rstrip("/")
        if path == "/metrics":
            self._metrics()
        elif path != "/healthz":
            self._say(HTTPStatus.NOT_FOUND, "this server has /metrics and /healthz")
        elif found := self.server.check():
            self._say(HTTPStatus.SERVICE_UNAVAILABLE, "\n".join(found))
        else:
            self._say(HTTPStatus.OK, "ok")

    def do_HEAD(self) -> None:
        if urlsplit(self.path).path.rstrip("/") == "/metrics":
            self._say(HTTPStatus.OK, "")
        else:
            self.do_GET()

    def _metrics(self) -> None:
        self.registry = self.server.registry
        try:
            super().do_GET()
        except (ConnectionError, TimeoutError):
            raise
        except Exception as error:  # One of the application's own collectors has raised.
            self._say(HTTPStatus.INTERNAL_SERVER_ERROR, f"a collector raised {describe(error)}")

    def _say(self, status: HTTPStatus, text: str) -> None:
        body = f"{text}\n".encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.send_header("X-Content-Type-Options", "nosniff")
        if self.command != "HEAD":
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


_open: set[MetricsServer] = set()


@after_fork
def _leave_ports_to_the_parent() -> None:
    """Close the inherited sockets, which would hold their ports after the parent let them go."""
    while _open:
        _open.pop()._server.socket.close()
