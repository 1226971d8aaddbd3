"""The demo's program: a crawler whose load rises and falls."""

import hashlib
import http.client
import json
import logging
import math
import random
import re
import sys
import threading
import time
from contextlib import closing, suppress
from itertools import count
from urllib.parse import urljoin, urlsplit

from glasspool import (
    Backoff,
    Breaker,
    Pool,
    PoolClosed,
    QueueFull,
    RateLimit,
    RetryAfter,
    current_job,
)
from glasspool.cli.demo.site import HOOKS, HOSTS, THROTTLED, TRANSLATOR, WAVE

TICK = 0.1
DRAIN_TIMEOUT = 15.0
SUBSCRIBERS = 1000
COUNTS = ("submitted", "succeeded", "dead", "cancelled", "retries", "timeouts")


class HttpError(Exception):
    def __init__(self, status: int, url: str) -> None:
        super().__init__(f"HTTP {status} from {_url(url)}")
        self.status = status  # `classify` reads this, as it does in a real client's errors.


def _url(url: str) -> str:
    return url.removeprefix("http://")


def _host(url: str) -> str:
    return urlsplit(url).netloc


class Crawler:
    def __init__(self, port: int, store: str) -> None:
        self.port = port
        quiet = logging.Logger("demo", logging.CRITICAL)  # the dashboard and `events` show them
        self.pool = pool = Pool(12, name="demo", store=store, max_queue=5000, logger=quiet)
        self.finishing = threading.Event()
        self.page = pool.task(
            self.fetch_page,
            name="fetch_page",
            retries=3,
            retry_on="transient",
            backoff=Backoff(0.3, cap=2),
            key=_host,
            max_concurrency=4,
            label=_url,
        )
        self.image = pool.task(
            self.fetch_image, name="fetch_image", retries=2, key=_host, label=_url
        )
        self.report = pool.task(
            self.download, name="build_report", retries=1, attempt_timeout=1.0, label=_url
        )
        self.webhook = pool.task(
            self.download,
            name="send_webhook",
            retries=3,
            rate_limit=RateLimit(6),
            breaker=Breaker(failures=5),
            label=_url,
        )
        self.translate = pool.task(
            self.download, name="translate", retries=3, max_concurrency="auto", label=_url
        )
        self.newsletter = pool.task(self.download, name="send_newsletter", label=_url)
        pool.start()

    def counts(self) -> list[int]:
        return [getattr(self.pool.stats(), name) for name in COUNTS]

    def download(self, url: str) -> bytes:
        parts, job, body = urlsplit(url), current_job(), b""
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=5)) as connection:
            connection.request("GET", parts.path, headers={"Host": parts.netloc})
            with connection.getresponse() as response:
                if response.status == 429:
                    raise RetryAfter(float(response.headers["Retry-After"]), hold=True)
                if response.status != 200:
                    raise HttpError(response.status, url)
                while chunk := response.read1():
                    job.sleep(0)  # raises once the job has been asked to cancel
                    body += chunk
        return body

    def fetch_page(self, url: str) -> None:
        for path in re.findall(r'src="([^"]+)"', self.download(url).decode()):
            if random.random() < 0.3:
                with suppress(QueueFull, PoolClosed):
                    self.image.try_push(urljoin(url, path))

    def fetch_image(self, url: str) -> str:
        return hashlib.sha256(self.download(url)).hexdigest()

    def feed(self) -> None:
        """Submit work until the pool closes. A full queue sheds it, as a web service would."""
        began = time.monotonic()
        for tick in count():
            try:
                self._submit(tick, time.monotonic() - began)
            except QueueFull:
                pass
            except PoolClosed:
                return
            if self.finishing.wait(TICK):
                return

    def _submit(self, tick: int, elapsed: float) -> None:
        if tick % 60 == 0:
            self.report.try_push(f"http://shop.test/reports/yearly-{tick // 60}.csv")
        elif tick % 10 == 0:
            self.report.try_push(f"http://shop.test/reports/daily-{tick // 10}.csv")
        if tick % 40 == 0:
            self.page.try_push(f"http://blog.test/posts/broken-{tick // 40}")
        if tick % 25 == 0:
            self.page.try_push(f"http://docs.test/guide/deleted-{tick // 25}")
        if tick % 3 == 0:
            self.webhook.options(delay=2).try_push(f"http://{HOOKS}/orders/{tick // 3}")
        for reader in range(20 * tick, min(20 * tick + 20, SUBSCRIBERS)):
            self.newsletter.options(delay=3600).try_push(f"http://shop.test/news/reader-{reader}")
        if tick % 900 == 150:
            self.page.try_push("http://docs.test/archive/everything.tar")
        waiting = self.pool.stats().stores[0].tasks.get("translate")
        # A limit is only searched for while jobs wait.
        for _ in range(0 if tick % 10 else 50 - (waiting.ready if waiting else 0)):
            self.translate.try_push(f"http://{TRANSLATOR}/pages/{random.randrange(10_000)}")
        per_second = 34 + 26 * math.cos(2 * math.pi * (elapsed - 3) / WAVE)
        for _ in range(int(per_second * TICK + random.random()) + (60 if tick == 0 else 0)):
            (host,) = random.choices(HOSTS, [1 if host == THROTTLED else 5 for host in HOSTS])
            self.page.try_push(f"http://{host}/pages/{random.randrange(10_000)}")


def second_process() -> None:
    """Run jobs until stdin ends. A line on it starts a drain."""
    crawler = Crawler(int(sys.argv[1]), sys.argv[2])
    for _ in sys.stdin:
        crawler.pool.drain(DRAIN_TIMEOUT, wait=False)
    crawler.pool.stop(timeout=2)
    print(json.dumps(crawler.counts()))
