"""A service whose webhooks outlive it. It is killed while its receiver is down, and all arrive.

Run `python examples/webhooks_service.py`. It works in a temporary folder, or with the store that
WEBHOOK_STORE names, which may be a Redis URL.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from glasspool import Pool, current_job

ORDERS = 200

# The service. Nothing here opens the store until the first push, or `pool.start()`.

pool = Pool(8, name="webhooks", store=os.environ.get("WEBHOOK_STORE", "webhooks.db"))


@dataclass(frozen=True)
class OrderPaid:
    order: int
    total: Decimal


@pool.task(
    retries=8,
    attempt_timeout=10,
    breaker=True,
    key=lambda url, event: urlsplit(url).netloc,  # One customer's outage delays no other.
    max_concurrency=4,
    label=lambda url, event: f"order {event.order}",
)
def deliver(url: str, event: OrderPaid) -> None:
    """A kill can make it run twice, so it sends a key by which the receiver knows a repeat."""
    body = json.dumps({"order": event.order, "total": str(event.total)}).encode()
    request = Request(url, body, {"Idempotency-Key": f"paid-{event.order}"})
    urlopen(request, timeout=current_job().remaining).close()


def take_orders(url: str) -> None:
    for order in range(ORDERS):
        deliver.push(url, OrderPaid(order, Decimal("19.90")))
    print(f"The service took {ORDERS} orders while the receiver was down.", flush=True)
    sys.stdin.read()


def catch_up() -> None:
    with pool:
        while pool.wait_idle() and pool.stats().stores[0].taken:
            time.sleep(0.5)  # Redis takes some seconds to notice that a process has died.


# The rest plays the customer and the bad day.


class Receiver(BaseHTTPRequestHandler):
    up = threading.Event()
    keys: set[str] = set()  # noqa: RUF012

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        if up := self.up.is_set():
            self.keys.add(self.headers["Idempotency-Key"])
        self.send_response(204 if up else 503)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


def main() -> None:
    command = [sys.executable, os.path.abspath(__file__)]
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as receiver,
        tempfile.TemporaryDirectory() as folder,
    ):
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        url, pipe = f"http://127.0.0.1:{receiver.server_port}/", subprocess.PIPE
        with subprocess.Popen([*command, url], cwd=folder, stdin=pipe, stdout=pipe) as service:
            assert service.stdout is not None
            print(service.stdout.readline().decode(), end="")
            service.kill()
        print("It was killed with SIGKILL. The receiver is back, and so is the service.")
        Receiver.up.set()
        subprocess.run([*command, "again"], cwd=folder, check=True)
        receiver.shutdown()
    print(f"{len(Receiver.keys)} of {ORDERS} webhooks arrived.")


if __name__ == "__main__":
    match sys.argv[1:]:
        case []:
            main()
        case ["again"]:
            catch_up()
        case [url]:
            take_orders(url)
