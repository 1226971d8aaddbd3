"""`glasspool exporter`: every pool of this user on the host, from one port."""

import signal
import zlib
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import click
from prometheus_client import CollectorRegistry

from glasspool.attach.folder import prepare, runtime_folder
from glasspool.attach.wire import VERSION
from glasspool.cli.exporter_collector import Collector
from glasspool.cli.targets import Command, reader_of, store_option
from glasspool.model.checks import check_period
from glasspool.observe.endpoint import MetricsServer
from glasspool.observe.health import STALLED_AFTER


@click.command(cls=Command, context_settings={"show_default": True})
@click.option(
    "--port", type=click.IntRange(0, 65535), default=9464, metavar="PORT", help="0 picks one."
)
@click.option(
    "--host", default="127.0.0.1", metavar="ADDRESS", help="0.0.0.0 opens it to the network."
)
@click.option(
    "--interval",
    default=1.0,
    metavar="SECONDS",
    help="How often to read the pools between scrapes.",
)
@click.option(
    "--stalled-after",
    default=STALLED_AFTER,
    metavar="SECONDS",
    help="How long a stalled pool or a frozen process passes /healthz.",
)
@store_option
def exporter(
    port: int, host: str, interval: float, stalled_after: float, store: str | None
) -> None:
    """Serve /metrics and /healthz for all of this user's pools on this machine.

    Pools of one name add up across processes, and counters carry on when a process ends. Use it
    for gunicorn and other servers with several worker processes. With --store it serves every
    host's pools that use that store, and their backlog even when no process runs.
    """
    home, reader = runtime_folder(), reader_of(None, store)
    if store is not None:
        reader.refresh()  # refuses a wrong address
    of_store = "" if store is None else f"-{zlib.crc32(ascii(reader.place).encode()):08x}"
    memory = Path(home, f"exporter-{port}.v{VERSION}{of_store}.json") if port else None
    registry = CollectorRegistry()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        try:
            check_period("--interval", interval)
            check_period("--stalled-after", stalled_after)
            prepare(home)
            collector = Collector(reader, home if store is None else None, memory)
        except ValueError as error:
            raise click.UsageError(str(error)) from None
        except OSError as error:
            raise click.ClickException(f"cannot use the runtime folder {home}: {error}") from None
        stack.callback(collector.close)
        registry.register(collector)
        try:
            check = partial(collector.problems, stalled_after)
            server = stack.enter_context(MetricsServer(port, host, registry, check))
        except (OSError, ValueError) as error:
            raise click.ClickException(str(error.args[-1])) from None
        click.echo(f"Serving {server.url} for the pools in {reader.place}")
        collector.run(interval)
