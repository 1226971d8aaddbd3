"""A private redis-server on a free loopback port, for the stream benchmarks and tests."""

import socket
import subprocess
import tempfile
import time

import redis

DURABLE = ("--appendonly", "yes", "--appendfsync", "always")


def unused_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class RedisServer:
    def __init__(self, *options, password=None):
        self.port = unused_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url, password=password)
        self._options = (*options, "--requirepass", password) if password else options
        self._folder = tempfile.TemporaryDirectory(prefix="redis-")

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        self._folder.cleanup()

    def start(self):
        """Start it, or start it again on the same port and files, and wait until it answers."""
        with open(f"{self._folder.name}/redis.conf", "a"):  # a Sentinel must have one
            pass
        command = ["redis-server", "redis.conf", "--bind", "127.0.0.1", "--port", str(self.port)]
        self.process = subprocess.Popen(
            [*command, "--save", "", *map(str, self._options)],
            cwd=self._folder.name,
            stdout=subprocess.DEVNULL,
        )
        while self.process.poll() is None:
            try:
                self.client.ping()
            except redis.ConnectionError:
                time.sleep(0.005)
            else:
                return
        raise RuntimeError(f"redis-server ended with status {self.process.returncode}")

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.client.connection_pool.disconnect()

    def fill(self, stream, numbers):
        """Add an entry `n=NUMBER` for each, and return their ids."""
        with self.client.pipeline(transaction=False) as pipeline:
            for number in numbers:
                pipeline.xadd(stream, {"n": number})
            return [each.decode() for each in pipeline.execute()]

    def backlog(self, stream, group):
        """The group's entries that are pending or not delivered yet."""
        (about,) = (g for g in self.client.xinfo_groups(stream) if g["name"] == group.encode())
        unread = self.client.xrange(stream, b"(" + about["last-delivered-id"], count=1000)
        return about["pending"] + len(unread)
