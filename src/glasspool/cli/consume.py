"""`glasspool consume`: run a pool's stored jobs, or a function for each entry of a stream."""

import importlib
import inspect
import json
import logging
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import datetime
from functools import partial, reduce
from typing import Any, NamedTuple

import click

from glasspool import Pool, PoolClosed, PoolError, Task, serve_metrics
from glasspool.model.sourcing import Host, Port
from glasspool.model.text import describe
from glasspool.threads.hooks import no_fork

#: After the second signal, running jobs have this long to notice that they are cancelled.
STOP_TIMEOUT = 3.0


@click.command()
@click.argument("target", metavar="MODULE:POOL|MODULE:FUNCTION")
@click.option(
    "--url",
    envvar=["GLASSPOOL_REDIS_URL", "REDIS_URL"],
    metavar="URL",
    help="Such as redis://localhost:6379. Other users can read a command line, so put a URL "
    "with a password in GLASSPOOL_REDIS_URL or REDIS_URL.",
)
@click.option("--stream", metavar="KEY", help="Made if it is missing.")
@click.option("--group", metavar="NAME", help="A new one starts at the beginning.")
@click.option("--workers", type=click.IntRange(1), metavar="N", help="Jobs at once.")
@click.option("--retries", type=click.IntRange(0), metavar="N", help="Before an entry is dead.")
@click.option(
    "--claim-after",
    default=60.0,
    show_default=True,
    metavar="SECONDS",
    help="When to take over the entries of a consumer that died.",
)
@click.option(
    "--max-deliveries",
    type=click.IntRange(2),
    default=5,
    show_default=True,
    metavar="N",
    help="How many consumers an entry may kill before it is dead.",
)
@click.option("--name", metavar="NAME", help="This consumer's name, unique in the group.")
@click.option(
    "--metrics-port",
    type=click.IntRange(0, 65535),
    metavar="PORT",
    help="Serve /metrics and /healthz. 0 picks a port.",
)
@click.option(
    "--metrics-host",
    default="127.0.0.1",
    show_default=True,
    metavar="ADDRESS",
    help="0.0.0.0 opens that port to the network.",
)
@click.option(
    "--log-format",
    envvar="GLASSPOOL_LOG_FORMAT",
    type=click.Choice(["console", "json"]),
    help="How events are written to stderr. GLASSPOOL_LOG_FORMAT sets it too.",
)
def consume(
    target: str,
    workers: int | None,
    metrics_port: int | None,
    metrics_host: str,
    log_format: str | None,
    **stream: Any,
) -> None:
    """Run the stored jobs of POOL, or call FUNCTION with each entry of a Redis stream.

    MODULE is imported from the current folder. FUNCTION takes a glasspool.streams.Message, and
    needs --url, --stream and --group. If it is a task already, it keeps its pool and its options.
    SIGTERM or Ctrl-C finishes the jobs in hand, and a second one gives them back.
    """
    if log_format:  # A module may run jobs as it is imported.
        _show_events(log_format)
    found = _load(target)
    if isinstance(found, Pool):
        source_of = click.get_current_context().get_parameter_source
        for name in stream:
            if source_of(name) is click.core.ParameterSource.COMMANDLINE:
                raise click.UsageError(f"--{name.replace('_', '-')} is for a stream, not a pool")
        return run_stored(found, workers, metrics_port, metrics_host, log_format)
    try:
        work = _stream_work(found, **stream)
    except (TypeError, ValueError) as error:
        raise click.UsageError(str(error)) from None
    _run(work, workers, metrics_port, metrics_host, log_format)


def run_stored(
    pool: Pool,
    workers: int | None,
    metrics_port: int | None,
    metrics_host: str,
    log_format: str | None = None,
) -> None:
    """Run the pool's stored jobs until a signal or a command ends it."""
    if not (stores := pool.stats().stores):
        raise click.UsageError(f"pool {pool.name!r} has no store: give it store=PATH or store=URL")
    if not stores[0].consuming:
        raise click.UsageError(
            f"pool {pool.name!r} has produce_only=True, so it runs no stored job: "
            "set that from the environment, and only in the producers"
        )
    work = _Work(pool.host, pool.start, f"the jobs of {pool.name} from {stores[0].address}")
    _run(work, workers, metrics_port, metrics_host, log_format)


class _Work(NamedTuple):
    host: Host
    start: Callable[[], object]
    what: str


def _run(
    work: _Work,
    workers: int | None,
    metrics_port: int | None,
    metrics_host: str,
    log_format: str | None,
) -> None:
    if workers is not None:
        work.host.resize(workers)
    with ExitStack() as stack:
        try:
            say = partial(_say, log_format=_show_events(log_format))
            signals = _Signals(work.host, say)
            if metrics_port is not None:
                server = stack.enter_context(serve_metrics(metrics_port, metrics_host))
                say(f"Serving {server.url}")
            with suppress(PoolClosed):  # A signal came first.
                work.start()
                say(f"Consuming {work.what}. Watch it with: glasspool top")
        except (PoolError, OSError, ValueError) as error:
            logging.getLogger("glasspool").setLevel(logging.WARNING)  # Let this be the last line.
            raise click.ClickException(str(error.args[-1])) from None
        while not work.host.closed:
            time.sleep(0.1)
        work.host.wait_closed()
    if len(signals.received) > 1:
        sys.exit(128 + signals.received[-1])


def _stream_work(found: Any, retries: int | None, **options: Any) -> _Work:
    try:
        from glasspool.streams import Consumer
    except ModuleNotFoundError as error:
        raise click.ClickException(str(error)) from None
    for name in ("url", "stream", "group"):
        if options[name] is None:
            raise ValueError(f"Missing option '--{name}', which a function or a task needs.")
    task = found if isinstance(found, Task) else Pool(name=options["stream"] or None).task(found)
    port = task.port()
    _check_signature(port)
    consumer = Consumer(task if retries is None else task.options(retries=retries), **options)
    return _Work(port.host, consumer.start, f"as {consumer.name}")


def _load(target: str) -> Any:
    """Import `MODULE:NAME`. An error inside the module keeps its traceback."""
    module, _, path = target.strip().partition(":")
    module = module.removeprefix(f".{os.sep}").removesuffix(".py").replace(os.sep, ".")
    if not path or not all(module.split(".")):
        raise click.UsageError(
            f"expected MODULE:FUNCTION or MODULE:POOL, such as app:pool, got {target!r}"
        )
    sys.path.insert(0, os.getcwd())
    try:
        imported = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise click.UsageError(f"no module {module!r} in {os.getcwd()} or installed") from None
    try:
        return reduce(getattr, path.split("."), imported)
    except AttributeError as error:
        raise click.UsageError(describe(error).partition(": ")[2]) from None


def _check_signature(port: Port) -> None:
    """Refuse a function that cannot take a message, or the whole stream would die in it."""
    try:
        inspect.signature(port.function, follow_wrapped=False).bind("a message")
    except TypeError as error:
        raise TypeError(f"{port.name} must take one argument, the message: {error}") from None
    except ValueError:
        pass  # a built-in with no signature


def _show_events(log_format: str | None) -> str:
    with no_fork():  # The other commands start sooner without structlog.
        from glasspool.observe.console import show_events

    return show_events(log_format)


def _say(text: str, log_format: str) -> None:
    """Tell the operator something, whatever the log's level. This is safe in a signal handler."""
    if log_format == "json":
        now = datetime.now().astimezone().isoformat(timespec="milliseconds")
        line = {"timestamp": now, "level": "info", "event": "consume.status", "detail": text}
        text = json.dumps(line)
    with suppress(OSError):  # A signal may have caught `sys.stderr` in mid-write.
        os.write(2, f"{text}\n".encode(errors="backslashreplace"))


class _Signals:
    """Drains the pool at the first SIGINT or SIGTERM, and stops it at the second."""

    def __init__(self, host: Host, say: Callable[[str], None]) -> None:
        self._host = host
        self._say = say
        self.received: list[int] = []
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._handle)

    def _handle(self, number: int, _: object) -> None:
        self.received.append(number)
        if len(self.received) == 1:
            for source in list(self._host.sources):
                source.notify("exit")
            self._host.drain(wait=False)
            self._say("Finishing the jobs in hand. Signal again to give them back.")
        else:
            self._host.stop(STOP_TIMEOUT if len(self.received) == 2 else 0, wait=False)
            self._say("Stopping. Unfinished jobs go back where they came from.")
