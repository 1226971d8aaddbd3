"""`demo`."""

import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress

import click

from glasspool import Pool, Stats, serve_metrics
from glasspool.attach.host import HostReader
from glasspool.cli import targets
from glasspool.cli.demo.site import Site
from glasspool.cli.demo.work import DRAIN_TIMEOUT, Crawler
from glasspool.cli.top import has_terminal
from glasspool.observe.wording.words import plural, seconds

UNATTENDED = 10.0  # seconds that it runs without a terminal


@targets.command
@click.option("--no-ui", is_flag=True, help="Print progress instead of opening the dashboard.")
@click.option(
    "--duration",
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    help=f"Drain after this long; inf never does.  [default: {UNATTENDED:g} without a terminal]",
)
@click.option(
    "--metrics-port", type=click.IntRange(1, 65535), metavar="PORT", help="Serve /metrics."
)
@click.option("--metrics-host", default="127.0.0.1", show_default=True, metavar="ADDRESS")
def demo(no_ui: bool, duration: float | None, metrics_port: int | None, metrics_host: str) -> None:
    """Crawl a flaky, throttling web server on loopback, and watch the pool that does it."""
    if duration is None:
        duration = math.inf if has_terminal() else UNATTENDED
    if math.isnan(duration):
        raise click.BadParameter("nan is not a number of seconds", param_hint="--duration")
    if metrics_port is not None:
        try:
            serve_metrics(metrics_port, host=metrics_host)
        except OSError as error:
            raise click.ClickException(error.strerror or str(error)) from None

    with Site() as site, tempfile.TemporaryDirectory(prefix="glasspool-") as folder:
        store = os.path.join(folder, "demo.db")
        crawler = Crawler(site.server_port, store)
        source = f"from {Crawler.__module__} import second_process; second_process()"
        command = [sys.executable, "-c", source, str(site.server_port), store]
        pool, pipe = crawler.pool, subprocess.PIPE
        second = subprocess.Popen(command, 0, stdin=pipe, stdout=pipe, start_new_session=True)

        def finish(*_: object) -> None:
            crawler.finishing.set()
            site.closing.set()  # the slow pages end too
            pool.drain(DRAIN_TIMEOUT, wait=False)
            with suppress(OSError, ValueError):  # An operator may have ended it.
                second.stdin.write(b"\n")  # type: ignore[union-attr]

        def feed() -> None:
            crawler.feed()
            site.wrapping_up.set()

        timer = threading.Timer(min(duration, threading.TIMEOUT_MAX), finish)
        timer.daemon = True
        timer.start()
        threading.Thread(target=feed, name="feed", daemon=True).start()
        try:
            if no_ui or not has_terminal():
                signal.signal(signal.SIGTERM, finish)
                with suppress(KeyboardInterrupt):
                    _print_progress(pool, store, metrics_host, metrics_port)
            else:
                _open_dashboard(exit_at_end=duration < math.inf)
        finally:
            timer.cancel()
            crawler.finishing.set()
            site.closing.set()
            pool.stop(timeout=2)
            theirs = json.loads(second.communicate()[0] or "[0, 0, 0, 0, 0, 0]")
    _print_summary(*map(sum, zip(crawler.counts(), theirs, strict=True)))


def _open_dashboard(exit_at_end: bool) -> None:
    from glasspool_dashboard.app import Dashboard

    reader = HostReader("demo")
    if not reader.refresh().members:
        raise click.ClickException(
            "the pool has no socket to attach to: check GLASSPOOL_ATTACH and "
            "GLASSPOOL_RUNTIME_DIR, or pass --no-ui"
        )
    Dashboard(reader, exit_at_end=exit_at_end).run()


def _print_progress(pool: Pool, store: str, host: str, port: int | None) -> None:
    click.echo("Crawling a flaky local server. Watch it with: glasspool top demo")
    click.echo(f"Or through its store: glasspool top --store {store}")
    if port is not None:
        click.echo(f"Metrics are at http://{host}:{port}/metrics")
    began = shown = time.monotonic()
    while (now := pool.stats()).state != "stopped":
        if time.monotonic() - shown >= 1:
            shown += 1
            click.echo(
                f"{seconds(shown - began):>6}  {now.state:<8} queued {now.backlog:>3}  "
                f"in flight {now.in_flight:>2}  succeeded {now.succeeded:>5,}  "
                f"retries {now.retries:>3,}  dead {now.dead:>2,}{_adapting(now)}"
            )
        time.sleep(0.05)


def _adapting(stats: Stats) -> str:
    auto = (f"  auto {each.value:>2.0f}" for each in stats.limits if each.rule == "auto")
    return "".join(auto) + "".join(f"  {each.rule} open" for each in stats.limits if each.alarming)


def _print_summary(
    submitted: int, succeeded: int, dead: int, cancelled: int, retries: int, timeouts: int
) -> None:
    click.echo(
        f"{plural(submitted, 'job')} submitted: {succeeded:,} succeeded, {dead:,} dead, "
        f"{cancelled:,} cancelled, {submitted - succeeded - dead - cancelled:,} left stored. "
        f"Retries: {retries:,}. Timeouts: {timeouts:,}."
    )
