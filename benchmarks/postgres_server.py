"""A private PostgreSQL server for tests and benchmarks, on a free port of the loopback address."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, Self

import psycopg

#: PostgreSQL and PgBouncer refuse to run as root.
NOT_ROOT: dict[str, Any] = {"user": 65534, "group": 65534} if os.geteuid() == 0 else {}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def wait_until_up(url: str, process: subprocess.Popen[bytes], log: Path) -> None:
    end = time.monotonic() + 60
    while True:
        try:
            psycopg.connect(url, connect_timeout=10).close()
            return
        except psycopg.OperationalError:
            if process.poll() is not None or time.monotonic() > end:
                raise RuntimeError(f"The server did not start:\n{log.read_text()}") from None
            time.sleep(0.02)


class PostgresServer:
    """Use it in `with`. Keyword arguments are the server's settings, such as `fsync="off"`."""

    def __init__(self, **settings: str) -> None:
        self.port = free_port()
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        self._settings = {
            "listen_addresses": "127.0.0.1",
            "port": str(self.port),
            "unix_socket_directories": "",
            **settings,
        }
        self._names = count()
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        self._programs = Path(shutil.which("initdb") or debian[-1]).parent
        self.folder = Path(tempfile.mkdtemp(prefix="postgres-", dir="/tmp"))
        if NOT_ROOT:
            shutil.chown(self.folder, **NOT_ROOT)
        options = ["-Upostgres", "-Atrust", "-EUTF8", "--locale=C", "--no-sync"]
        command = [str(self._programs / "initdb"), *options, "data"]
        subprocess.run(command, cwd=self.folder, check=True, capture_output=True, **NOT_ROOT)
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()
        shutil.rmtree(self.folder)

    def start(self) -> None:
        """Start the server, or start it again on the same data and port."""
        settings = [f"--{name}={value}" for name, value in self._settings.items()]
        command = [str(self._programs / "postgres"), "-Ddata", *settings]
        with (self.folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                command, cwd=self.folder, stdout=log, stderr=log, **NOT_ROOT
            )
        wait_until_up(self.url, self._process, self.folder / "log")

    def kill(self) -> None:
        """End the server as a crash would, so that it recovers from its log when it starts."""
        if self._process is not None:
            self.signal(signal.SIGCONT)
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait()
            self._process = None

    def signal(self, number: int) -> None:
        """Send a signal to each of the server's processes, such as SIGSTOP to hang it."""
        assert self._process is not None
        self._process.send_signal(number)
        for path in Path("/proc").glob("[0-9]*/stat"):
            with suppress(FileNotFoundError, ProcessLookupError):
                parent = int(path.read_bytes().rpartition(b")")[2].split()[1])
                if parent == self._process.pid:
                    os.kill(int(path.parent.name), number)

    def new_database(self) -> str:
        """Make an empty database and return its URL."""
        name = f"test{next(self._names)}"
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{self.url.removesuffix('postgres')}{name}"
