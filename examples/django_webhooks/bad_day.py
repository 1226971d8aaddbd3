"""Runs the shop as two gunicorn hosts on one PostgreSQL on a bad day, and checks what arrives.

While orders come in, the webhooks are down for a while, a rolling deploy adds an argument to a task
and is rolled back, a host is killed, the database crashes, and the deploy is made again. It needs
gunicorn, psycopg and Debian's postgresql package, and works in a temporary folder.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from bisect import bisect_left
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path

import psycopg

from glasspool import Pool

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parents[1]))
from benchmarks.postgres_server import PostgresServer, free_port  # noqa: E402

TIMEOUT = 120
CUSTOMERS = 8

#: The second release of the shop is the first with these changes.
RELEASE_2 = [
    ("tasks.py", "call_webhook(customer, number)", "call_webhook(customer, number, currency=None)"),
    ("tasks.py", "customer, order=number)", "customer, order=number, currency=currency)"),
    ("urls.py", "customer, number=number)", "customer, number=number, currency='EUR')"),
]


def wait_for(condition):
    end = time.monotonic() + TIMEOUT
    while not (met := condition()) and time.monotonic() < end:
        time.sleep(0.1)
    return met


def put(port, path, body=None):
    """Return the status of a request, or None if there is no answer."""
    connection = HTTPConnection("127.0.0.1", port, timeout=10)
    with closing(connection), suppress(OSError, HTTPException):
        connection.request("PUT", path, json.dumps(body))
        return connection.getresponse().status
    return None


class Services(ThreadingHTTPServer):
    """Stands in for all that the shop calls, and keeps the bodies that it accepts by their path."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Call)
        self.down, self.calls = set(), defaultdict(list)

    def handle_error(self, request, client_address):
        """A sender that has been killed cannot be answered."""


class Call(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if up := self.path not in self.server.down:
            self.server.calls[self.path].append({**body, "arrived": time.monotonic()})
        self.send_response(204 if up else 503)
        self.end_headers()

    def log_message(self, *args):
        pass


class Host:
    """One gunicorn and its workers."""

    def __init__(self, log):
        self.port, self._log, self._process = free_port(), log, None

    def deploy(self, release):
        self.end(signal.SIGTERM)
        command = [sys.executable, "-m", "gunicorn", f"--bind=127.0.0.1:{self.port}"]
        output = {"stdout": self._log, "stderr": self._log}
        self._process = subprocess.Popen(
            [*command, "--no-control-socket"], cwd=release, process_group=0, **output
        )
        if not wait_for(lambda: put(self.port, "/") == 404):
            raise TimeoutError("gunicorn did not start")

    def end(self, how=signal.SIGKILL):
        if (process := self._process) is not None:
            self._process = None
            (os.killpg if how == signal.SIGKILL else os.kill)(process.pid, how)
            process.wait()


def shop(customer, hosts, closing_time, pause):
    """Order, and pay for every other order. Each fifth one is too large, and is rolled back."""
    turns = count(customer)

    def send(path, body=None):
        if not wait_for(lambda: put(hosts[next(turns) % 2].port, path, body) in (202, 400)):
            raise TimeoutError(f"{path} was never answered")

    for nth in count():
        number, too_large = nth * CUSTOMERS + customer, nth % 5 == 4
        order = {"customer": f"c{customer}", "product": f"p{nth % 3}"}
        send(f"/orders/{number}", {**order, "quantity": 99 if too_large else 1})
        if nth % 2 and not too_large:
            send(f"/orders/{number}/payment")
        if closing_time.wait(pause):
            return (nth + 1) // 5


def make_trouble(services, hosts, releases, postgres, pause):
    (a, b), (first, second) = hosts, releases
    steps = [
        lambda: a.deploy(second),
        lambda: services.down.add("/webhook"),  # So the new release's jobs outlive the release.
        lambda: b.deploy(second),
        lambda: (a.deploy(first), b.deploy(first)),
        lambda: (services.down.clear(), a.end()),
        lambda: (postgres.kill(), time.sleep(pause), postgres.start()),
        lambda: (a.deploy(second), b.deploy(second)),
    ]
    for step in steps:
        time.sleep(pause)
        step()


def make_releases(folder):
    first, second = (shutil.copytree(HERE, folder / name) for name in ("first", "second"))
    for name, old, new in RELEASE_2:
        text = (path := second / "shop" / name).read_text()
        assert text.count(old) == 1, old
        path.write_text(text.replace(old, new))
    return first, second


def findings(url, pool, services, mail):
    """Compare the orders with all that has arrived. On a good day, every fault's count is 0."""
    with psycopg.connect(url) as database:
        rows = database.execute("SELECT number, product, status, reminder FROM shop_order")
        rows = rows.fetchall()
    orders, sold = {row[0] for row in rows}, Counter(row[1] for row in rows)
    mailed = "".join(path.read_text() for path in mail.glob("*"))
    receipts = [int(number) for number in re.findall(r"Subject: Receipt (\d+)", mailed)]
    calls = {path: list(services.calls[f"/{path}"]) for path in ("webhook", "partner", "index")}
    hooks, told = ([call["order"] for call in calls[path]] for path in ("webhook", "partner"))
    lines = [[n for n in hooks if n % CUSTOMERS == customer] for customer in range(CUSTOMERS)]
    times = sorted(call["arrived"] for call in calls["partner"])
    indexed = {call["product"]: call["sold"] for call in calls["index"]}
    reminders = {job.id for job in pool.jobs(task="shop.tasks.remind")}
    # A tick that was missed is made up for, and its job may be pushed as the next second begins.
    ticks = Counter(int(at) for _, at in {(c["id"], c["at"]) for c in services.calls["/monitor"]})
    faults = {
        "receipts lost, or for no order": len(orders ^ set(receipts)),
        "webhooks lost, or for no order": len(orders ^ set(hooks)),
        "partner's calls lost, or for no order": len(orders ^ set(told)),
        "customers whose webhooks were out of order": sum(line != sorted(line) for line in lines),
        "products with a stale index": sum(indexed.get(name) != n for name, n in sold.items()),
        "reminders lost or not cancelled": len(reminders ^ {r[3] for r in rows if r[2] != "paid"}),
        "ticks doubled": sum(n > 1 + (second - 1 not in ticks) for second, n in ticks.items()),
    }
    return {
        "faults": faults,
        "orders": len(orders),
        "tasks that ran again": sum(len(each) - len(set(each)) for each in (receipts, hooks, told)),
        "webhooks with the new argument": sum(bool(c.get("currency")) for c in calls["webhook"]),
        "partner's busiest second": max(
            (bisect_left(times, at + 1) - n for n, at in enumerate(times)), default=0
        ),
        "reindexes": len(calls["index"]),
        "ticks": ticks.total(),
    }


def bad_day(stack, step, rate, log):
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="shop-")))
    postgres, services = stack.enter_context(PostgresServer()), stack.enter_context(Services())
    threading.Thread(target=services.serve_forever, daemon=True).start()
    stack.callback(services.shutdown)
    os.environ.update(PGHOST="127.0.0.1", PGPORT=str(postgres.port), PGUSER="postgres")
    os.environ.update(PGDATABASE="postgres", MAIL_FOLDER=str(folder / "mail"), no_proxy="127.0.0.1")
    os.environ.update(SERVICES_URL=f"http://127.0.0.1:{services.server_port}")
    releases, hosts = make_releases(folder), [Host(log), Host(log)]
    migrate = [sys.executable, "manage.py", "migrate"]
    subprocess.run(migrate, cwd=releases[0], stdout=log, check=True)
    for host in hosts:
        stack.callback(host.end)
        host.deploy(releases[0])

    began, closing_time = time.monotonic(), threading.Event()
    with ThreadPoolExecutor(CUSTOMERS) as threads:
        pause = CUSTOMERS / rate
        shoppers = [threads.submit(shop, n, hosts, closing_time, pause) for n in range(CUSTOMERS)]
        try:
            make_trouble(services, hosts, releases, postgres, step)
        finally:
            closing_time.set()
    refused = sum(each.result() for each in shoppers)

    pool = stack.enter_context(Pool(name="django", store=postgres.url, produce_only=True))
    wait_for(
        lambda: not any(findings(postgres.url, pool, services, folder / "mail")["faults"].values())
    )
    found = findings(postgres.url, pool, services, folder / "mail")
    return {**found, "orders rolled back": refused, "seconds": round(time.monotonic() - began, 1)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--step", type=float, default=6, metavar="SECONDS", help="The time between troubles.")
    add("--rate", type=float, default=30, help="How many orders are placed each second.")
    add("--log", default=os.devnull, metavar="PATH", help="Where the hosts write their logs.")
    asked = parser.parse_args()
    with open(asked.log, "a") as log, ExitStack() as stack:
        found = bad_day(stack, asked.step, asked.rate, log)
    print(json.dumps(found, indent=2))
    sys.exit(any(found["faults"].values()))
