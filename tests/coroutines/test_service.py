"""Real async libraries, whose connections belong to the loop that opened them."""

import asyncio
from contextlib import asynccontextmanager
from contextvars import ContextVar

import httpx
from fastapi import FastAPI
from openai import AsyncOpenAI, BadRequestError
from sqlalchemy import text
from sqlalchemy.ext.asyncio import create_async_engine

from benchmarks.llm_service import Day, llm_service, reviews
from glasspool import current_job
from tests.support import PATIENCE

connection = ContextVar("connection")


def make_app(folder, pool, loops):
    """A service whose route and job share an engine, and whose job has a transaction around it."""
    engine = create_async_engine(
        f"sqlite+aiosqlite:///{folder}/shop.db", pool_size=1, max_overflow=0
    )

    @asynccontextmanager
    async def transaction():
        async with engine.begin() as open_connection:
            connection.set(open_connection)
            yield

    @pool.task(name="ship", around=transaction, retries=1, backoff=0)
    async def ship(order: int) -> None:
        loops.add(asyncio.get_running_loop())
        update = text("UPDATE orders SET shipped = shipped + 1 WHERE id = :id")
        await connection.get().execute(update, {"id": order})
        if order % 5 == 0 and current_job().attempt == 1:
            raise ConnectionError("the carrier is down, so the update must roll back")

    @asynccontextmanager
    async def lifespan(app):
        async with engine.begin() as setup:
            await setup.execute(text("CREATE TABLE IF NOT EXISTS orders (id, shipped)"))
        async with pool:
            pool.start()
            yield
        await engine.dispose()

    app = FastAPI(lifespan=lifespan)

    @app.post("/orders/{order}")
    async def place(order: int):
        async with engine.begin() as db:
            await db.execute(text("INSERT INTO orders VALUES (:id, 0)"), {"id": order})
        await ship.apush(order)

    @app.get("/orders")
    async def shipped():
        async with engine.connect() as db:
            return list(await db.scalars(text("SELECT shipped FROM orders")))

    return app


@asynccontextmanager
async def serving(app):
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://shop")
    async with app.router.lifespan_context(app), client:
        yield client


async def test_a_fastapi_service_runs_its_stored_jobs_on_its_own_loop(make_pool, tmp_path):
    loops, options = set(), {"name": "shop", "store": tmp_path / "jobs.db"}

    async def place(client, orders):
        replies = await asyncio.gather(*(client.post(f"/orders/{n}") for n in orders))
        assert {reply.status_code for reply in replies} == {200}

    # The first run only stores its jobs, so the second starts with a backlog.
    async with serving(
        make_app(tmp_path, make_pool(produce_only=True, **options), loops)
    ) as client:
        await place(client, range(20))
    pool = make_pool(**options)
    async with serving(make_app(tmp_path, pool, loops)) as client:
        await place(client, range(20, 40))
        assert await asyncio.to_thread(pool.wait_idle, PATIENCE)
        assert (await client.get("/orders")).json() == [1] * 40
    assert loops == {asyncio.get_running_loop()}
    assert (pool.stats().succeeded, pool.stats().dead) == (40, 0)


def test_jobs_share_one_openai_client_and_a_hung_call_is_cancelled(make_pool):
    rows = reviews(100, bad=2)
    day = Day(10_000, 10**7, latency=(0.001, 0.01), outage=(0, 0), hangs=0.05)
    with llm_service(day) as service, make_pool(16) as pool:
        client = AsyncOpenAI(base_url=service.url, api_key="none", max_retries=0)

        @pool.task(retries=5, retry_on="transient", attempt_timeout=1)
        async def summarise(row):
            messages = [{"role": "user", "content": row}]
            reply = await client.chat.completions.create(model="m", messages=messages)
            return reply.choices[0].message.content

        results = list(summarise.imap(rows, return_exceptions=True))
        pool.task(client.close).call()
        assert pool.stats().timeouts >= service.counts()["hung"] > 0
    for row, result in zip(rows, results, strict=True):
        assert isinstance(result, BadRequestError) if "BAD" in row else result == row.upper()
