"""One job at a time, real waits, and the cost of making a pool."""

import asyncio
import http.server
import multiprocessing
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import quantiles

from benchmarks.harness import Row, arguments, rate, report
from glasspool import Pool

OPTIONS = arguments(__doc__)
CALLS = OPTIONS.jobs // 25


def same(item):
    return item


def one_by_one(kind):
    """How long each call took."""
    times = []
    with kind(OPTIONS.workers) as pool:
        for item in range(CALLS):
            began = time.perf_counter()
            assert pool.submit(same, item).result() == item
            times.append(time.perf_counter() - began)
    return times


def awaited(kind, verb):
    async def main():
        times, loop, pool = [], asyncio.get_running_loop(), kind(OPTIONS.workers)
        loop.set_default_executor(pool)
        if verb == "to_thread":
            call = partial(asyncio.to_thread, same)
        else:
            call = (
                pool.task(same).acall if kind is Pool else partial(loop.run_in_executor, pool, same)
            )
        for item in range(CALLS):
            began = time.perf_counter()
            assert await call(item) == item
            times.append(time.perf_counter() - began)
        return times

    return asyncio.run(main())


def per_second(measure, kind):
    return CALLS / sum(measure(kind))


def p99(measure, kind):
    return quantiles(measure(kind), n=100)[98] * 1e6


def waits(kind, workers, wait, count):
    def run(job, count):
        with kind(workers) as pool:
            assert list(pool.map(lambda item: wait() or job(item), range(count))) == list(
                range(count)
            )

    return rate(count, run)


class Hello(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"hello")

    def log_message(self, *_):
        pass


class Server(http.server.HTTPServer):
    request_queue_size = 1024


def serve(ports):
    server = Server(("127.0.0.1", 0), Hello)
    ports.put(server.server_port)
    server.serve_forever()


def fetch(opener, url):
    with opener.open(url) as response:
        assert response.read() == b"hello"


def short_lived(kind):
    def run(job, count):
        for item in range(count):
            with kind(OPTIONS.workers) as pool:
                assert pool.submit(job, item).result() == item

    return rate(CALLS // 4, run)


def burst_time(kind, warm, workers=64):
    """How long it takes a burst of jobs to start, while their producer goes on computing."""
    starts, release = [], threading.Event()
    with kind(workers) as pool:
        if warm:
            together = threading.Barrier(workers)
            list(pool.map(lambda _: together.wait(), range(workers)))
            time.sleep(0.05)
        began = time.perf_counter()
        for _ in range(workers):
            pool.submit(lambda: (starts.append(time.perf_counter()), release.wait()))
        while len(starts) < workers:
            sum(range(1000))
        release.set()
    return (max(starts) - began) * 1e6


def crowd(kind, workers=2000):
    """Start so many workers, each on a job that waits until all have one, and end them."""

    def run(job, count):
        release = threading.Event()
        with kind(workers) as pool:
            for item in range(count):
                pool.submit(lambda item: release.wait() and job(item), item)
            while len(pool._threads) < workers:
                time.sleep(0.01)
            release.set()

    return rate(workers, run)


def row(work, measure, target=1, unit="jobs/s"):
    ours, peer = partial(measure, Pool), partial(measure, ThreadPoolExecutor)
    return Row(work, ours, "ThreadPoolExecutor", peer, target, unit)


def rows(port):
    calls = {
        "one job at a time": one_by_one,
        "acall": partial(awaited, verb="acall"),
        "asyncio.to_thread": partial(awaited, verb="to_thread"),
    }
    for work, measure in calls.items():
        yield row(work, partial(per_second, measure))
        yield row(f"{work}, p99", partial(p99, measure), unit="µs")
    for workers in (64, 512):
        sleeps = partial(waits, workers=workers, wait=partial(time.sleep, 0.001), count=CALLS * 10)
        yield row(f"1 ms sleeps, ideal {workers * 1000:,}", sleeps)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    get = partial(fetch, opener, f"http://127.0.0.1:{port}/")
    yield row("HTTP fetches", partial(waits, workers=OPTIONS.workers, wait=get, count=CALLS))
    for which, warm, target in (("new", False, 0.7), ("idle", True, 1)):
        yield row(f"a burst on 64 {which} workers", partial(burst_time, warm=warm), target, "µs")
    yield row("2,000 workers", crowd, 0.8)
    yield row("make a pool, one job, close", short_lived, 0.5, "pools/s")


if __name__ == "__main__":
    spawn = multiprocessing.get_context("spawn")
    ports = spawn.Queue()
    server = spawn.Process(target=serve, args=(ports,), daemon=True)
    server.start()
    report(rows(ports.get()), OPTIONS)
    server.terminate()
