"""A failure harms nothing but its own job, and no work is lost or miscounted in silence."""

import gc
import logging
import logging.handlers
import queue
import weakref

import pytest

from glasspool import Pool
from tests.engine.jobs import Flaky, Payload, boom, same
from tests.support import PATIENCE, until


def test_jobs_that_share_one_exception_all_end(make_pool):
    shared, pool = ConnectionError("login failed"), make_pool(8, retries=1, backoff=0)

    def fail(_):
        raise shared

    pool.task(fail).push_many(range(2000))
    assert pool.drain(PATIENCE).complete
    assert pool.stats().dead == 2000
    assert max(len(letter.traceback) for letter in pool.dead_letters()) < 2000


@pytest.mark.parametrize("retries", [0, 1], ids=["a letter", "a waiting retry"])
def test_a_kept_failure_pins_neither_its_frames_nor_its_response(make_pool, retries):
    alive = weakref.WeakSet()

    def fetch():
        alive.add(local := Payload())
        error = OSError(5, "broken")
        alive.add(response := Payload())
        error.response = response
        raise error from ValueError(id(local))

    pool = make_pool(1, retries=retries, backoff=600)
    pool.task(fetch).push()
    until(lambda: pool.stats().dead or pool.stats().scheduled)
    until(lambda: (gc.collect(), not alive)[1])
    pool.stop()
    (letter,) = pool.dead_letters()
    assert (type(letter.error), str(letter.error)) == (OSError, "[Errno 5] broken")


def generator(_):
    yield


async def coroutine(_):
    pass


def test_a_push_whose_body_never_ran_is_dead_also_when_replayed(make_pool):
    pool = make_pool(1, retries=3)
    pool.task(generator).push(1)
    pool.wait_idle()
    assert pool.replay() == 1
    pool.wait_idle()
    (letter,) = pool.dead_letters()
    assert (type(letter.error), letter.attempts, pool.stats().succeeded) == (TypeError, 1, 0)


def test_a_future_may_return_a_generator(make_pool):
    assert list(make_pool(1).submit(generator, 1).result()) == [None]


class AsyncCallable:
    async def __call__(self, _):
        pass


@pytest.mark.parametrize("fn", [coroutine, AsyncCallable()])
@pytest.mark.parametrize("option", ["on_dead_letter", "initializer", "label", "retry_on"])
def test_an_async_callback_is_refused(option, fn):
    with pytest.raises(TypeError, match=f"{option} must be a plain def"):
        Pool(1, **{option: fn})


def test_a_handler_that_hides_being_async_is_reported(make_pool, log):
    pool = make_pool(1, on_dead_letter=lambda letter: coroutine(letter))
    pool.task(boom).push()
    pool.drain()
    assert "returned a coroutine" in dict(log.at("error"))["pool.callback_failed"]["error"]


def test_records_of_futures_make_room_before_the_only_copy_of_a_push(make_pool, log):
    pool = make_pool(1, max_dead_letters=3)
    task = pool.task(boom)
    task.push("order")
    for _ in range(10):
        task.submit().exception()
    assert [letter.args for letter in pool.dead_letters()] == [("order",), None, None]
    assert log.at("warning") == []
    task.push_many("abcd")
    pool.drain()
    assert [letter.args for letter in pool.dead_letters()] == [("b",), ("c",), ("d",)]
    assert [name for name, _ in log.at("warning")] == ["pool.letters_evicted"]


def test_an_error_that_the_log_cannot_take_reaches_stderr(make_pool, log, capsys):
    log.error = boom
    pool = make_pool(1)
    pool.task(int).push("x")
    pool.drain()
    assert "job.dead" in capsys.readouterr().err


@pytest.mark.parametrize("queued", [False, True], ids=["direct", "through a QueueListener"])
@pytest.mark.parametrize("level", [logging.WARNING, logging.DEBUG])
def test_a_log_handler_that_ships_through_the_pool_does_not_loop(make_pool, level, queued, capsys):
    logger, shipped, lines = logging.Logger("shipping", level), [], queue.Queue()
    pool = make_pool(1, logger=logger)
    ship = pool.task(lambda line: boom(shipped.append(line)))

    class Shipper(logging.Handler):
        def emit(self, record):
            ship.push(record.getMessage())

    listener = logging.handlers.QueueListener(lines, Shipper())
    logger.addHandler(logging.handlers.QueueHandler(lines) if queued else Shipper())
    listener.start()
    logger.warning("one line")
    for _ in range(20):  # A loop would ship at least one more line in each round.
        lines.join()
        pool.wait_idle()
    logger.handlers.clear()
    listener.stop()
    assert 1 <= len(shipped) <= 2
    assert capsys.readouterr().err.count("a log handler submitted this job") == 1


def test_asyncio_of_python_3_15_counts_as_reading_an_exception(make_pool, log):
    pool = make_pool(1)
    job = pool.submit(boom)
    pool.wait_idle()
    assert type(job._get_snapshot()[3]) is ValueError
    del job
    gc.collect()
    assert log.at("error") == []


def test_cancel_futures_spares_the_jobs_that_had_a_free_worker(make_pool, latch):
    pool = make_pool(3, initializer=latch)
    jobs = [pool.submit(same, number) for number in range(5000)]
    pool.shutdown(wait=False, cancel_futures=True)
    latch.open()
    assert [job.result(PATIENCE) for job in jobs if not job.cancelled()] == [0, 1, 2]


def test_a_stop_drops_more_than_one_slice_and_tells_of_it_once(make_pool, log):
    pool = make_pool(1, paused=True)
    pool.task(same, key=lambda number: number % 3).push_many(range(7000))
    assert [job.args[0] for job in pool.stop().unrun] == list(range(7000))
    assert [(name, fields["jobs"]) for name, fields in log.at("warning")] == [
        ("pool.stopping", 7000)
    ]


def test_cancel_futures_does_not_wait_out_an_outage(make_pool):
    pool = make_pool(4, retries=3, breaker=True)
    jobs = [pool.submit(Flaky(10**6)) for _ in range(50)]
    until(lambda: any(limit.alarming for limit in pool.stats().limits))
    pool.shutdown(cancel_futures=True)
    assert all(job.cancelled() or type(job.exception(0)) is ConnectionError for job in jobs)
