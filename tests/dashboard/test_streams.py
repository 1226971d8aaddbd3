"""A consumer of a real Redis, in the dashboard and the commands."""

import json
import logging

import pytest
from click.testing import CliRunner

from benchmarks.streams_redis import RedisServer
from glasspool.cli.main import main
from glasspool.streams import Consumer
from tests.dashboard.driver import dashboard, in_loop
from tests.support import needs, until

pytestmark = needs("redis-server")


@pytest.fixture
def redis():
    with RedisServer() as server:
        yield server


def consume(pool, redis, entries):
    """Each entry dies once. Returns the ids of those that then succeed."""
    seen, done = set(), []

    def handle(message):
        if (fields := str(message.fields)) not in seen:
            seen.add(fields)
            raise ValueError("not yet")
        done.append(fields)

    redis.fill("orders", range(entries))
    task = pool.task(handle)
    consumer = Consumer(task, redis.url, stream="orders", group="billing", claim_after=1)
    consumer.start()
    until(lambda: pool.stats().streams[0].dead == entries)
    return done


@in_loop
async def test_the_dashboard_shows_a_consumer_and_replays_its_dead_entries(redis, make_pool):
    pool = make_pool()
    done = consume(pool, redis, 3)
    async with dashboard() as top:
        await top.sees("streams", "orders", "connected", "3 stored")
        await top.press("5")
        await top.sees("ValueError: not yet", "Traceback of handle")
        await top.press("r", "y")
        await top.until(lambda: len(done) == 3)
        await top.sees("No dead letters.")
        redis.client.shutdown(nosave=True)
        await top.press("1")
        await top.sees("A stream is unreachable", "disconnected", "RUNNING")
    pool.stop()


def run(*args):
    result = CliRunner().invoke(main, args)
    return result.exit_code, result.output


@in_loop
async def test_a_stream_that_is_down_is_not_shown_as_empty(redis, make_pool):
    pool = make_pool()
    consume(pool, redis, 3)
    letter = pool.dead_letters()[0].id
    redis.client.shutdown(nosave=True)
    for args in (["dead"], ["dead", "--id", letter]):
        code, output = run(*args)
        assert (code, "cannot read" in output) == (1, True)
        assert "no dead letter" not in output.lower()
    async with dashboard() as top:
        await top.sees("RUNNING")
        await top.press("5")
        await top.sees("cannot be read now", "Check the address", without=["No dead letters"])
    pool.stop()


@in_loop
async def test_letters_are_read_in_pages_and_an_action_reaches_all_of_them(redis, make_pool):
    pool = make_pool(4, logger=logging.Logger("quiet", logging.CRITICAL))
    consume(pool, redis, 1005)
    assert "orders  billing" in run("stats")[1]
    listed = json.loads(run("dead", "--json")[1])
    assert len({letter["id"] for letter in listed}) == 1005
    assert run("purge", "-y", "--id", listed[0]["id"])[1].endswith("purged 1 dead letter\n")
    async with dashboard() as top:
        await top.sees("RUNNING")
        await top.press("5")
        await top.sees("1,000 of the 1,004 stored", "n for more")
        await top.press("n")
        await top.sees("4 of the 1,004 stored", "page 2", without=["n for more"])
        await top.press("u")
        await top.sees("Purge 1,004 dead letters")
        await top.press("y")
        await top.sees("Purged 1,004 dead letters")
    pool.stop()
