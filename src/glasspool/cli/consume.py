"""`glasspool consume`: run a function for each entry of a Redis stream."""

import importlib
import inspect
import logging
import os
import signal
import sys
from contextlib import ExitStack, suppress
from functools import reduce
from typing import Any

import click

from glasspool import Pool, PoolClosed, PoolError, Task, serve_metrics
from glasspool.records.text import describe

#: After the second signal, running jobs have this long to notice that they are cancelled.
STOP_TIMEOUT = 3.0


@click.command()
@click.argument("function", metavar="MODULE:FUNCTION")
@click.option(
    "--url",
    required=True,
    envvar=["GLASSPOOL_REDIS_URL", "REDIS_URL"],
    metavar="URL",
    help="Such as redis://localhost:6379. Other users can read a command line, so put a URL "
    "with a password in GLASSPOOL_REDIS_URL or REDIS_URL.",
)
@click.option("--stream", required=True, metavar="KEY", help="Made if it is missing.")
@click.option("--group", required=True, metavar="NAME", help="A new one starts at the beginning.")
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
def consume(
    function: str,
    workers: int | None,
    retries: int | None,
    metrics_port: int | None,
    metrics_host: str,
    **options: Any,
) -> None:
    """Call FUNCTION with each entry of a Redis stream, at least once.

    MODULE is imported from the current folder. FUNCTION takes a glasspool.streams.Message. If it
    is a task already, it keeps its pool and its options. SIGTERM or Ctrl-C finishes the entries
    in hand, and a second one gives them back to the group.
    """
    try:
        from glasspool.streams import Consumer
    except ModuleNotFoundError as error:
        raise click.ClickException(str(error)) from None
    found = _load(function)
    with ExitStack() as stack:
        try:
            task = _task_of(found, workers, retries, options["stream"])
            consumer = Consumer(task, **options)
        except (TypeError, ValueError) as error:
            raise click.UsageError(str(error)) from None
        signals = _Signals(task.pool)
        try:
            if metrics_port is not None:
                server = stack.enter_context(serve_metrics(metrics_port, metrics_host))
                click.echo(f"Serving {server.url}", err=True)
            with suppress(PoolClosed):  # a signal came first
                consumer.start()
                _show_events()
                click.echo(f"Consuming as {consumer.name}. Watch it with: glasspool top", err=True)
                consumer.run()
        except (PoolError, OSError, ValueError) as error:
            raise click.ClickException(str(error.args[-1])) from None
        task.pool._engine.wait_closed()
    if len(signals.received) > 1:
        sys.exit(128 + signals.received[-1])


def _load(target: str) -> Any:
    """An error inside the module keeps its traceback."""
    module, _, path = target.strip().partition(":")
    module = module.removeprefix(f".{os.sep}").removesuffix(".py").replace(os.sep, ".")
    if not path or not all(module.split(".")):
        raise click.UsageError(f"expected MODULE:FUNCTION, such as jobs:send, got {target!r}")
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


def _task_of(found: Any, workers: int | None, retries: int | None, stream: str) -> Task[Any, Any]:
    if not isinstance(found, Task):
        found = Pool(workers, name=stream or None).task(found)
    elif workers is not None:
        found.pool.resize(workers)
    _check_signature(found)
    task: Task[Any, Any] = found if retries is None else found.options(retries=retries)
    return task


def _check_signature(task: Task[Any, Any]) -> None:
    """Otherwise a slip in the command would send the whole stream to the dead letters."""
    try:
        inspect.signature(task._fn, follow_wrapped=False).bind("a message")
    except TypeError as error:
        raise TypeError(f"{task.name} must take one argument, the message: {error}") from None
    except ValueError:
        pass  # a built-in with no signature


def _show_events() -> None:
    """Unless the module has set logging up in its own way."""
    logger = logging.getLogger("glasspool")
    if not logger.hasHandlers():
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
        logger.setLevel(logging.INFO)


class _Signals:
    """The first drains the pool, and the second stops it."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.received: list[int] = []
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._handle)

    def _handle(self, number: int, _: object) -> None:
        self.received.append(number)
        if len(self.received) == 1:
            self._pool.drain(wait=False)
            words = b"Finishing the entries in hand. Signal again to give them back.\n"
        else:
            self._pool.stop(STOP_TIMEOUT if len(self.received) == 2 else 0, wait=False)
            words = b"Stopping. Unfinished entries go back to the group.\n"
        with suppress(OSError):
            os.write(2, words)  # the signal may have caught `sys.stderr` in mid-write
