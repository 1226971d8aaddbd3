"""The programs that `incidents.py` runs: each stages one incident, or one healthy load.

A program prints a JSON line for each finding that its pool logs, and one of figures each second.
An incident yields when its trouble begins. It is resumed to mend the cause, where the remedy is
not a command.
"""

import heapq
import inspect
import json
import logging
import os
import random
import socket
import sys
import tempfile
import threading
import time
import traceback
from contextlib import ExitStack, suppress
from typing import NamedTuple

import redis

from benchmarks.streams_redis import RedisServer
from glasspool import Pool, PoolClosed, RateLimit
from glasspool.durable.store import StoreError
from glasspool.model.histogram import Histogram
from glasspool.streams import Consumer

WARM = 12  # seconds of good health before trouble that is told from the past
MEND = None  # in place of the number of a command in the remedy


class Step(NamedTuple):
    """The finding that must come first, and how following it must show."""

    kind: str
    names: str  # words of its evidence
    follow: int | None  # which of the remedy's commands to run
    figure: str = "succeeded"  # a second; it must rise, and any other must fall


INCIDENTS, HEALTHY = {}, {}


def incident(*steps):
    def register(program):
        INCIDENTS[program.__name__] = program, steps

    return register


def healthy(program):
    HEALTHY[program.__name__] = program


class Service:
    """Serves `places` calls at once and the rest in turn. Its callers see only how long."""

    def __init__(self, seconds=0.1, places=1000):
        self.seconds, self.down = seconds, False
        self._lock, self._free_at = threading.Lock(), [0.0] * places

    def call(self, _=None):
        with self._lock:
            ends = max(time.monotonic(), self._free_at[0]) + self.seconds
            heapq.heapreplace(self._free_at, ends)
        time.sleep(max(0, ends - time.monotonic()))
        if self.down:
            raise ConnectionError("the service is down")


def feed(push, rate):
    """Call `push` at random times, `rate` a second on average."""

    def run():
        due = time.monotonic()
        with suppress(PoolClosed):
            while True:
                due += random.expovariate(rate)
                time.sleep(max(0, due - time.monotonic()))
                push()

    threading.Thread(target=run, daemon=True).start()


def read_silent_socket():
    ours, _theirs = socket.socketpair()
    ours.recv(1)


def hangs(times):
    """A job, and a function that makes its next few runs hang."""
    to_hang = []

    def fetch():
        with suppress(IndexError):
            to_hang.pop()()
        time.sleep(0.1)

    return fetch, lambda: to_hang.extend([read_silent_socket] * times)


@incident(Step("saturated", "4 workers", 0))
def arrivals_outrun_workers(pool):
    feed(pool(4).task(Service().call).push, 80)
    yield


@incident(Step("lock_convoy", "in lock_convoy.save", MEND))
def lock_convoy(pool):
    lock, service, mended = threading.Lock(), Service(0.05), threading.Event()

    def save():
        if mended.is_set():
            return service.call()
        with lock:
            service.call()

    feed(pool(16).task(save).push, 60)
    yield
    mended.set()


@incident(Step("cpu_bound", "in cpu_bound.render", MEND))
def cpu_bound(pool):
    size = [400_000]

    def render(_):
        sum(n * n for n in range(size[0]))

    pool(8).task(render).push_many(range(30_000))
    yield
    size[0] = 4000


@incident(Step("slower", "in Service.call", 0))
def service_slows_down(pool):
    service = Service(0.05)
    feed(pool(8).task(service.call).push, 50)
    time.sleep(WARM)
    service.seconds = 0.5
    yield


@incident(Step("too_few_workers", "2 workers", 0))
def batch_on_two_workers(pool):
    pool(2).task(Service().call).push_many(range(50_000))
    yield


@incident(Step("stuck", "in read_silent_socket", 0))
def sockets_hang(pool):
    fetch, hang = hangs(16)
    feed(pool(16).task(fetch).push, 50)
    time.sleep(3)
    hang()
    yield


@incident(Step("wedged", "in read_silent_socket", 0))
def sockets_hang_past_their_timeouts(pool):
    fetch, hang = hangs(8)
    feed(pool(4, max_overdue=4).task(fetch, attempt_timeout=1).push, 20)
    time.sleep(3)
    hang()
    yield


@incident(Step("handler_stuck", "in read_silent_socket", 0))
def dead_letter_handler_hangs(pool):
    ours = pool(2, on_dead_letter=lambda letter: read_silent_socket())
    feed(ours.task(Service(0.05).call).push, 20)
    time.sleep(3)
    ours.task(int).push_many("ab")
    yield


@incident(Step("limit_tripped", "the service is down", MEND))
def outage_with_a_breaker(pool):
    service = Service(0.05)
    feed(pool(8).task(service.call, retries=3, breaker=True).push, 50)
    time.sleep(3)
    service.down = True
    yield
    service.down = False


@incident(Step("dying", "the service is down", 0, "failed"))
def outage_with_no_retries(pool):
    service = Service(0.05)
    feed(pool(8).task(service.call).push, 50)
    time.sleep(3)
    service.down = True
    yield


@incident(Step("retry_storm", "too busy", 1, "failed"))
def service_refuses_a_crowd(pool):
    places = threading.Semaphore(6)

    def post(_):
        if not places.acquire(blocking=False):
            time.sleep(0.1)
            raise ConnectionError("too busy")
        time.sleep(0.1)
        places.release()

    pool(32).task(post, retries=50, backoff=0.1).push_many(range(5000))
    yield


@incident(Step("rate_limited", "of Service.call", 0))
def rate_limit_is_too_low(pool):
    feed(pool(8).task(Service().call, rate_limit=RateLimit(10)).push, 40)
    yield


@incident(Step("concurrency_limited", "of Service.call", 0))
def max_concurrency_is_too_low(pool):
    feed(pool(16).task(Service().call, max_concurrency=2).push, 60)
    yield


@incident(Step("paused", "queued", 0))
def left_paused(pool):
    feed(pool(8, paused=True).task(Service().call).push, 40)
    yield


def consume(task, server, rate, fields=lambda: {"to": "a"}):
    def add():
        with suppress(redis.ConnectionError):
            server.client.xadd("jobs", fields())

    Consumer(task, server.url, stream="jobs", group="workers").start()
    feed(add, rate)


@incident(Step("saturated", "wait in jobs", 0))
def consumer_falls_behind(pool, server):
    consume(pool(2).task(Service().call), server, 60)
    yield


@incident(Step("stream_disconnected", "jobs", MEND))
def redis_goes_away(pool, server):
    consume(pool(8).task(Service().call), server, 30)
    time.sleep(3)
    server.kill()
    yield
    server.start()


@incident(Step("store_backlog", "no process", MEND, "stored"))
def nobody_consumes_the_store(pool, folder):
    producer = pool(8, store=f"{folder}/jobs.db", produce_only=True)
    feed(producer.task(Service().call).push, 20)
    yield
    consumer = Pool(32, name=producer.name, store=f"{folder}/jobs.db", registry=None)
    consumer.task(Service().call)
    consumer.start()
    yield  # so that the consumer stays alive


@incident(Step("store_disconnected", "does not answer", MEND))
def store_goes_away(pool, server):
    task = pool(8, store=server.url).task(Service().call)

    def push():
        with suppress(StoreError):
            task.push()

    feed(push, 30)
    time.sleep(3)
    server.kill()
    yield
    server.start()


@healthy
def idle(pool):
    pool(8).submit(abs, 1)


@healthy
def three_quarters_busy(pool):
    feed(pool(8).task(lambda: time.sleep(random.expovariate(10))).push, 60)


@healthy
def bursts(pool):
    task = pool(8).task(Service().call)
    while True:
        task.push_many(range(400))
        time.sleep(8)


@healthy
def batch_of_the_right_size(pool):
    for _ in pool(16).task(Service(places=16).call).imap(range(10_000)):
        pass


@healthy
def batch_on_auto(pool):
    pool("auto").task(Service(places=24).call).push_many(range(50_000))


@healthy
def long_jobs(pool):
    pool(4).task(time.sleep).push_many([8, 9, 10, 11] * 3)


@healthy
def heavy_tail(pool):
    feed(pool(32).task(lambda: time.sleep(min(random.lognormvariate(-2.5, 1), 2.9))).push, 60)


@healthy
def a_tenth_fail_and_are_retried(pool):
    def flaky():
        time.sleep(0.05)
        if random.random() < 0.1:
            raise ConnectionError("reset")

    feed(pool(8).task(flaky, retries=5, backoff=0.2, rate_limit=RateLimit(200)).push, 50)


def say(**fields):
    sys.stdout.write(json.dumps({"at": time.monotonic(), **fields}) + "\n")
    sys.stdout.flush()


class Findings(logging.Handler):
    def emit(self, record):
        if record.getMessage().startswith("finding.raised"):
            say(kind=record.kind, detail=record.detail)


def report(pool):
    succeeded, failed, runs = 0, 0, Histogram()
    while True:
        time.sleep(1)
        now, before = pool.stats(), (succeeded, failed, runs)
        succeeded, failed = now.succeeded, now.retries + now.dead
        runs = sum((task.run for task in now.tasks.values()), Histogram())
        say(
            succeeded=succeeded - before[0],
            failed=failed - before[1],
            run=(runs - before[2]).sum / max(1, (runs - before[2]).count),
            stored=sum(store.ready for store in now.stores),
        )


def main(name):
    def pool(workers, **options):
        made = Pool(workers, name=name, **options)
        threading.Thread(target=report, args=[made], daemon=True).start()
        return made

    random.seed(1)
    logging.basicConfig(level=logging.INFO, handlers=[Findings()])
    if name in HEALTHY:
        threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0))).start()
        HEALTHY[name](pool)
        threading.Event().wait()
    program, _ = INCIDENTS[name]
    with ExitStack() as stack:
        tools = {"server": RedisServer, "folder": tempfile.TemporaryDirectory}
        wanted = list(inspect.signature(program).parameters)[1:]
        stages = program(pool, *(stack.enter_context(tools[tool]()) for tool in wanted))
        next(stages)
        say(trouble=True)
        for _ in sys.stdin:
            next(stages, None)


if __name__ == "__main__":
    try:
        main(sys.argv[1])
    except Exception:
        traceback.print_exc()
    os._exit(0)  # the pools hold jobs that never end
