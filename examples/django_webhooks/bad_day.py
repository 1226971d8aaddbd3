"""Runs the shop under gunicorn and PostgreSQL on a bad day, and counts what arrives.

While orders come in, the receiver is down, the database drops its connections, workers are
recycled, gunicorn is reloaded, and every worker is killed. It needs gunicorn, psycopg and Debian's
postgresql package, and works in a temporary folder.
"""

import argparse
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psycopg

HERE = Path(__file__).parent
PATIENCE = 120


def wait_for(condition):
    end = time.monotonic() + PATIENCE
    while not (met := condition()) and time.monotonic() < end:
        time.sleep(0.1)
    return met


def run(stack, command, stop=signal.SIGTERM, **options):
    child = stack.enter_context(subprocess.Popen(command, **options))
    stack.callback(child.send_signal, stop)
    return child


def start_postgres(stack, folder, log):
    """It listens only on a socket in `folder`. It refuses to run as root."""
    programs = max(Path("/usr/lib/postgresql").glob("*/bin"))
    options = {"cwd": folder, "stdout": log, "stderr": log}
    if os.getuid() == 0:
        shutil.chown(folder, "postgres")
        options["user"] = "postgres"
    init = [programs / "initdb", "--no-sync", "--auth=trust", "--username=shop", "pg"]
    subprocess.run(init, check=True, **options)
    run(
        stack, [programs / "postgres", "-D", "pg", "-k", folder, "-h", ""], signal.SIGINT, **options
    )
    os.environ.update(PGHOST=folder, PGUSER="shop", PGDATABASE="postgres")
    wait_for(lambda: subprocess.call([programs / "pg_isready", "--quiet"]) == 0)


class Receiver(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Webhook)
        self.state, self.orders = "up", []

    def handle_error(self, request, client_address):
        """A sender that has been killed cannot be answered."""


class Webhook(BaseHTTPRequestHandler):
    def do_POST(self):
        order = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["order"]
        if up := self.server.state == "up":
            self.server.orders.append(order)
        wait_for(lambda: self.server.state != "hanging")
        self.send_response(204 if up else 503)
        self.end_headers()

    def log_message(self, *args):
        pass


class Customers:
    """They place orders at a steady rate, and repeat one that is not accepted."""

    def __init__(self, port):
        self.port, self.seconds, self.repeats = port, [], []

    def place(self, number, at=0):
        time.sleep(max(at - time.monotonic(), 0))
        if not wait_for(lambda: self._accepted(number)):
            raise TimeoutError(f"order {number} was never accepted")

    def _accepted(self, number):
        began, status = time.monotonic(), None
        connection = HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        with closing(connection), suppress(OSError, HTTPException):
            connection.request("PUT", f"/orders/{number}")
            status = connection.getresponse().status
        self.seconds.append(time.monotonic() - began)
        if status != 202:
            self.repeats.append(number)
        return status == 202


def make_trouble(receiver, gunicorn, database, outage):
    """The outage starts with refusals and ends with silence. The rest happens during it."""

    def drop_connections():
        others = "FROM pg_stat_activity WHERE usename = 'shop' AND pid <> pg_backend_pid()"
        database.execute(f"SELECT pg_terminate_backend(pid) {others} AND datname IS NOT NULL")

    def kill_workers():
        for pid in Path(f"/proc/{gunicorn.pid}/task/{gunicorn.pid}/children").read_text().split():
            with suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)

    steps = [
        lambda: setattr(receiver, "state", "refusing"),
        drop_connections,
        lambda: setattr(receiver, "state", "hanging"),
        lambda: gunicorn.send_signal(signal.SIGHUP),
        kill_workers,
        lambda: setattr(receiver, "state", "up"),
        drop_connections,
    ]
    for step in steps:
        time.sleep(outage / 5)
        step()


def bad_day(stack, orders, outage):
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="shop-"))
    log = stack.enter_context(open(f"{folder}/log", "a+"))  # noqa: SIM115
    start_postgres(stack, folder, log)
    database = stack.enter_context(psycopg.connect(autocommit=True))
    receiver = stack.enter_context(Receiver())
    threading.Thread(target=receiver.serve_forever, daemon=True).start()
    stack.callback(receiver.shutdown)
    url = f"http://127.0.0.1:{receiver.server_port}/"
    os.environ.update(SHOP_DATA=folder, WEBHOOK_URL=url, no_proxy="127.0.0.1")
    options = {"cwd": HERE, "stdout": log, "stderr": log}
    subprocess.run([sys.executable, "manage.py", "migrate", "--run-syncdb"], check=True, **options)
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    command = [sys.executable, "-m", "gunicorn", f"--bind=fd://{listener.fileno()}"]
    command += [f"--max-requests={orders // 25}", f"--max-requests-jitter={orders // 50}"]
    command += ["--no-control-socket"]
    gunicorn = run(stack, command, pass_fds=[listener.fileno()], **options)
    port = listener.getsockname()[1]
    Customers(port).place(0)  # This one waits for gunicorn to start.

    customers, began, day = Customers(port), time.monotonic(), outage * 8 / 5
    with ThreadPoolExecutor(16) as threads:
        placed = [
            threads.submit(customers.place, number, began + day * number / orders)
            for number in range(1, orders)
        ]
        make_trouble(receiver, gunicorn, database, outage)
    for each in placed:
        each.result()

    def notified():
        return database.execute("SELECT count(*) FROM shop_order WHERE notified").fetchone()[0]

    wait_for(lambda: notified() == orders)
    log.seek(0)
    said = log.read()
    return {
        "orders": orders,
        "arrived": len(set(receiver.orders)),
        "arrived again": len(receiver.orders) - len(set(receiver.orders)),
        "marked in the database": notified(),
        "requests repeated": len(customers.repeats),
        "slowest request": round(max(customers.seconds), 3),
        "workers started": said.count("Booting worker"),
        "workers killed": said.count("SIGKILL"),
        "connections dropped": said.count("FATAL:  terminating connection"),
        "seconds": round(time.monotonic() - began, 1),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--orders", type=int, default=5000)
    parser.add_argument("--outage", type=float, default=30, metavar="SECONDS")
    parser.add_argument("--slowest", type=float, default=1, metavar="SECONDS")
    asked = parser.parse_args()
    with ExitStack() as stack:
        found = bad_day(stack, asked.orders, asked.outage)
    print(json.dumps(found, indent=2))
    complete = found["arrived"] == found["marked in the database"] == asked.orders
    sys.exit(0 if complete and found["slowest request"] <= asked.slowest else 1)
