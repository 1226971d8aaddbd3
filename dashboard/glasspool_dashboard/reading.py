"""How Textual's workers talk to pools, so that a frozen pool never freezes the screen."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import ParamSpec, TypeVar

from textual.worker import get_current_worker

P = ParamSpec("P")
T = TypeVar("T")

INTERVAL = 1.0
GLANCE = 0.25  # how long a new screen waits for an answer before it is drawn without one
ANSWER_TIMEOUT = 2.5  # seconds before a pool is shown as not answering


async def ask(call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Run a blocking call on a daemon thread, since quitting would wait for `asyncio.to_thread`."""
    answer: Future[T] = Future()
    answer.set_running_or_notify_cancel()

    def run() -> None:
        try:
            answer.set_result(call(*args, **kwargs))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=run, name="glasspool-dashboard", daemon=True).start()
    try:
        return await asyncio.wrap_future(answer)
    finally:
        # Textual cancels a screen's workers only after it has removed the screen's widgets.
        if not get_current_worker().node.is_running:
            raise asyncio.CancelledError


async def rest(poked: asyncio.Event) -> None:
    """Wait until it is time for the next reading, or somebody wants it now."""
    with suppress(TimeoutError):
        async with asyncio.timeout(INTERVAL):
            await poked.wait()
    poked.clear()
