import os
import socket
import subprocess
import sys
import textwrap
import threading
from contextlib import closing, suppress

from glasspool import Pool, current_job
from glasspool.streams import Consumer
from tests.support import PATIENCE, until

DEAD = "{s}:dead:g"


class Rig:
    """A Redis with the stream `s` and the group `g`, and whatever a test starts against it."""

    def __init__(self, server, stack):
        self.server = server
        self.redis = server.client
        self.stack = stack
        self.events = []

    def fill(self, count, start=0):
        return self.server.fill("s", range(start, start + count))

    def pool(self, workers=4, **options):
        pool = Pool(workers, **{"registry": None, "attach": False, **options})
        pool.subscribe(self.events.append)
        self.stack.callback(pool.stop, PATIENCE)
        return pool

    def consumer(self, task, url=None, **options):
        options = {"stream": "s", "group": "g", "claim_after": 0.4, **options}
        return Consumer(task, url or self.server.url, **options)

    def consume(self, task, url=None, **options):
        consumer = self.consumer(task, url, **options)
        consumer.start()
        return consumer

    def gate(self):
        gate = Gate()
        self.stack.callback(gate.open.set)
        return gate

    def proxy(self):
        return self.stack.enter_context(closing(Proxy(self.server.port)))

    def named(self, name):
        return [event for event in self.events.copy() if event.name == f"stream.{name}"]

    def pending(self, group="g"):
        """By id: the owner, and the count of deliveries."""
        rows = self.redis.xpending_range("s", group, "-", "+", 10_000)
        return {
            row["message_id"].decode(): (row["consumer"].decode(), row["times_delivered"])
            for row in rows
        }

    def emptied(self, group="g"):
        until(lambda: not self.server.backlog("s", group), what=lambda: f"{self.pending(group)}")

    def calls(self, command):
        return self.redis.info("commandstats").get(f"cmdstat_{command}", {}).get("calls", 0)

    def beats(self, count):
        """Wait until consumers have had this many heartbeats, each a quarter of `claim_after`."""
        goal = self.calls("xlen") + 2 * count
        until(lambda: self.calls("xlen") >= goal)

    def command(self, folder, source, *arguments, **env):
        """Start `glasspool consume` in `folder`, where `source` is jobs.py."""
        (folder / "jobs.py").write_text(textwrap.dedent(source))
        process = subprocess.Popen(
            [sys.executable, "-m", "glasspool", "consume", "--stream=s", "--group=g", *arguments],
            cwd=folder,
            env={**os.environ, "GLASSPOOL_REDIS_URL": self.server.url, **env},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        return process


class Proxy:
    """An address in front of Redis. `up` and `down` see each chunk, and cut by returning False."""

    def __init__(self, port):
        self.target = port
        self.up = self.down = lambda chunk: True
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}"
        threading.Thread(target=self._serve, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _serve(self):
        with suppress(OSError):
            while client := self._listener.accept()[0]:
                server = socket.create_connection(("127.0.0.1", self.target))
                for ends in (client, server, "up"), (server, client, "down"):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink, way):
        with suppress(OSError):
            while (chunk := source.recv(65536)) and getattr(self, way)(chunk) is not False:
                sink.sendall(chunk)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
        source.close()


class Seen(list):
    """A job that keeps its messages."""

    __name__ = "seen"
    __hash__ = object.__hash__

    def __call__(self, message):
        self.append(message)

    @property
    def numbers(self):
        return sorted(int(message.fields["n"]) for message in self.copy())


class Gate(Seen):
    """A job that runs until `open` is set, or until it is cancelled."""

    def __init__(self):
        self.open = threading.Event()

    def __call__(self, message):
        self.append(message)
        while not self.open.wait(0.005):
            current_job().sleep(0)


def fail(message):
    raise ValueError(f"no good: {message.id}")
