"""The end of the interpreter."""

import pytest


def test_queued_delayed_paused_and_retried_jobs_are_finished(program):
    run = program("""
        def flaky():
            if current_job().attempt == 1:
                main_ended()
                raise OSError
            say("retried")

        pool, paused = Pool(1, finalizer=lambda: say("finalized")), Pool(1, paused=True)
        pool.task(flaky, retries=1, backoff=0.05).push()
        pool.task(say, delay=0.05).push("delayed")
        paused.submit(say, "paused")
        sys.exit(3)
    """)
    assert sorted(run.ends(3)) == ["delayed", "finalized", "paused", "retried"]


@pytest.mark.parametrize("made", ["pool = Pool(1)", "pool = None"], ids=["by main", "by it"])
def test_a_producer_that_outlives_main_is_served(program, made):
    run = program(f"""
        {made}
        def produce():
            main_ended()
            task = (pool or Pool(1)).task(say)
            task.call("called")
            task.options(delay=0.02).push("pushed")

        threading.Thread(target=produce).start()
    """)
    assert run.ends() == ["called", "pushed"]


def test_pools_that_feed_each_other_finish(program):
    run = program("""
        pools = Pool(1), Pool(1)
        def bounce(n):
            main_ended()
            time.sleep(0.002)
            pools[n % 2].submit(bounce, n - 1) if n else say("done")

        pools[1].submit(bounce, 20)
    """)
    assert run.ends() == ["done"]


def test_a_job_may_make_a_pool_or_start_a_thread_during_exit(program):
    run = program("""
        def outer():
            until(lambda: pool.closed)
            with Pool(1) as inner:
                inner.submit(say, "inner")
            threading.Thread(target=lambda: (time.sleep(0.05), say("thread"))).start()

        pool = Pool(1)
        pool.submit(outer)
    """)
    assert run.ends() == ["inner", "thread"]


def test_a_daemon_producer_does_not_hold_the_process(program):
    run = program("""
        task = Pool(2, max_queue=5).task(time.sleep)
        def produce():
            try:
                task.push_many(iter(float, 1))
            except PoolClosed:
                pass

        threading.Thread(target=produce, daemon=True).start()
        until(lambda: task.pool.stats().succeeded)
    """)
    assert run.ends() == []


@pytest.mark.parametrize("ending", ["", "with pool: pass"], ids=["exit", "with"])
def test_a_hung_job_does_not_outlast_shutdown_timeout(program, ending):
    run = program(f"""
        pool = Pool(1, shutdown_timeout=0.02, on_dead_letter=lambda letter: say(*letter.args))
        pool.task(lambda _: forever()).push('running')
        until(pool.running)
        pool.task(print).push("saved")
        {ending}
    """)
    assert sorted(run.ends(quietly=False)) == ["running", "saved"]
    assert run.errors.count("1 waiting job") == run.errors.count("job.dead") == 1
    assert "in forever" in run.errors


def test_a_hung_job_left_by_a_timeout_does_not_hold_the_process(program):
    run = program("""
        pool = Pool(1)
        pool.submit(forever)
        until(pool.running)
        say(len(pool.drain(0.01).still_running))
    """)
    assert run.ends(quietly=False) == ["1"]
    assert run.errors.count("pool.abandoned") == run.errors.count("job.unread") == 1


def test_immediate_mode_stops_at_exit(program):
    run = program("""
        pool = Pool(1, shutdown_mode="immediate")
        pool.submit(polite)
        until(pool.running)
        pool.submit(say, "never")
    """)
    assert run.ends(quietly=False) == ["ready", "asked to cancel"]


def test_failures_that_nobody_read_are_logged_once(program):
    run = program("""
        def fail(word):
            main_ended() if word == "late" else None
            raise KeyError(word)

        pool = Pool(1)
        kept, read = pool.submit(fail, "kept"), pool.submit(fail, "read")
        read.exception()
        pool.submit(fail, "late")
    """)
    run.ends(quietly=False)
    lines = run.errors.splitlines()
    assert [lines.count(f"KeyError: '{word}'") for word in ("kept", "late", "read")] == [1, 1, 0]


def test_an_atexit_hook_is_refused_or_served_but_never_hangs(program):
    run = program("""
        import atexit
        pool = Pool(1)
        pool.submit(int).result()

        @atexit.register
        def late():
            for get in (lambda: pool, Pool):
                try:
                    get().submit(int).result()
                except RuntimeError:
                    pass
            say(pool.stats().state, pool.drain().complete)
    """)
    assert run.ends(quietly=False) == ["stopped True"]
