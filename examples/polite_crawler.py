"""Crawl three sites politely. One is slow and one throttles, and neither holds up the third.

Run `python examples/polite_crawler.py`, and `glasspool top` beside it to see the limits at work.
"""

import threading
import time
from collections.abc import Iterable
from html.parser import HTMLParser
from urllib.error import HTTPError
from urllib.parse import urldefrag, urljoin, urlsplit
from urllib.request import urlopen

from local_sites import site

from glasspool import Pool, RateLimit, RetryAfter, current_job


def host_of(url: str) -> str:
    return urlsplit(url).netloc


class Links(HTMLParser):
    def __init__(self, html: str) -> None:
        super().__init__()
        self.found: list[str] = []
        self.feed(html)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (href := dict(attrs).get("href")):
            self.found.append(href)


def download(url: str) -> str:
    try:
        with urlopen(url, timeout=current_job().remaining) as response:
            return response.read().decode(errors="replace")
    except HTTPError as error:
        error.close()
        if error.code == 429:  # hold=True makes all of this host's pages wait
            wait = error.headers.get("Retry-After", "")
            raise RetryAfter(int(wait) if wait.isdecimal() else 30, hold=True) from error
        raise


def crawl(seeds: list[str]) -> dict[str, float]:
    """Fetch every page of the seeds' hosts. Returns when each arrived."""
    hosts = set(map(host_of, seeds))
    seen: set[str] = set()
    lock = threading.Lock()
    fetched: dict[str, float] = {}
    began = time.monotonic()

    def follow(urls: Iterable[str]) -> None:
        with lock:
            new = {url for url in urls if url.startswith("http") and host_of(url) in hosts} - seen
            seen.update(new)
        fetch.push_many(new)  # outside the lock, since it may wait for room

    with Pool(8, name="crawler", max_queue=20) as pool:

        @pool.task(
            key=host_of,
            rate_limit=RateLimit(20, per=1.0),
            max_concurrency=2,
            attempt_timeout=30,
            retries=3,
            retry_on="transient",
            label=str,
        )
        def fetch(url: str) -> None:
            links = Links(download(url)).found
            fetched[url] = time.monotonic() - began
            follow(urldefrag(urljoin(url, link)).url for link in links)

        follow(seeds)
    return fetched  # leaving `with` waited for the jobs that jobs had pushed


def main() -> None:
    with site() as quick, site(latency=0.2) as slow, site(throttle_at=5, pause=3) as strict:
        sites = {"quick": quick, "slow": slow, "strict": strict}
        fetched = crawl([each.url for each in sites.values()])
    for name, each in sites.items():
        times = [when for url, when in fetched.items() if url.startswith(each.url)]
        print(f"{name:6} {len(times)} pages in {max(times):.1f} s, {each.refused} refused")


if __name__ == "__main__":
    main()
