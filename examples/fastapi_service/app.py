"""A service that accepts work over HTTP, does it in the background and drains on SIGTERM.

uvicorn app:app  # One process only: a second could not have the metrics port.
curl -X POST 'http://127.0.0.1:8000/reports/7?seconds=2'
"""

import asyncio
import logging
import os
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import FastAPI, HTTPException, Query, Request

from glasspool import Pool, PoolClosed, QueueFull, current_job, serve_metrics

DRAIN_SECONDS = float(os.environ.get("DRAIN_SECONDS", "30"))
METRICS_HOST = os.environ.get("METRICS_HOST", "127.0.0.1")
METRICS_PORT = int(os.environ.get("METRICS_PORT", "9464"))

logging.basicConfig(level=logging.INFO, format="%(levelname)s %(name)s %(message)s")
log = logging.getLogger("reports")


def build_report(number: int, seconds: float) -> None:
    current_job().sleep(seconds)  # the slow work goes here
    log.info("built report %d", number)


def give_back(letter) -> None:
    """Gets each job that failed for good or ran out of time. Save it somewhere durable."""
    log.warning("did not build report %d", letter.args[0])


@asynccontextmanager
async def lifespan(app: FastAPI):
    pool = Pool(4, name="reports", max_queue=100)
    build = pool.task(build_report, retries=2, attempt_timeout=20, on_dead_letter=give_back)
    # On a port of their own, metrics go on answering after uvicorn has closed its port.
    with serve_metrics(METRICS_PORT, METRICS_HOST, require=["reports"]):
        try:
            yield {"build": build}
        finally:
            # uvicorn skips atexit on SIGTERM, so this is the place to drain.
            await asyncio.to_thread(pool.drain, DRAIN_SECONDS)
            # If the drain timed out, let the cancelled jobs reach give_back.
            log.info("drained: %s", await asyncio.to_thread(pool.stop, 2))


app = FastAPI(lifespan=lifespan)


@app.post("/reports/{number}", status_code=202)
async def order_report(
    request: Request, number: int, seconds: Annotated[float, Query(ge=0, le=15)] = 1.0
):
    try:
        request.state.build.try_push(number, seconds)  # never blocks the event loop
    except (QueueFull, PoolClosed) as refusal:
        raise HTTPException(503, str(refusal), headers={"Retry-After": "5"}) from None
    return {"accepted": number}
