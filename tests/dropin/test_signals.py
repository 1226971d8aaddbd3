"""Ctrl-C and SIGTERM, sent to a real process."""

from signal import SIGINT, SIGTERM

import pytest

from glasspool import Pool

#: Where the main thread is when the signal comes, and how a job can tell that it has got there.
PLACES = {
    "in the block": ("with pool: forever()", "True"),
    "leaving the block": ("with pool: pass", "pool.closed"),
    "in shutdown": ("pool.shutdown()", "pool.closed"),
    "with no block": ("forever()", "True"),
    "at exit": ("", "pool.closed"),
}


def exit_code(place):
    """As for any Python program, a Ctrl-C during exit leaves the code alone."""
    return 0 if place == "at exit" else -SIGINT


def source(place, job, options=""):
    main, there = PLACES[place]
    return f"""
        pool = Pool(1, on_dead_letter=lambda letter: letter.attempts or say("saved"), {options})
        def stubborn():
            say("ready")
            until(lambda: current_job().cancelled)
            time.sleep(0.05)
            say("asked to cancel")
            forever()

        def patient():
            say("ready")
            until(lambda: pool.closed and sys.modules["glasspool.engine.process"].sigterm.received)
            say("draining")
            sys.stdin.read()

        def job():
            until(lambda: {there})
            time.sleep(0.05)  # Python misses a signal that comes just as a thread goes to sleep
            {job}()

        pool.submit(job)
        pool.task(say).push("queued")
        {main}
    """


@pytest.mark.parametrize("place", PLACES)
def test_ctrl_c_stops_the_pool(program, place):
    run = program(source(place, "polite")).after("ready", SIGINT)
    assert sorted(run.ends(exit_code(place), quietly=False)) == ["asked to cancel", "saved"]
    assert "KeyboardInterrupt" in run.errors


@pytest.mark.parametrize("place", PLACES)
def test_a_second_ctrl_c_abandons_the_wait(program, place):
    run = program(source(place, "stubborn")).after("ready", SIGINT)
    run.after("saved", 0).after("asked to cancel", SIGINT)
    assert run.ends(exit_code(place), quietly=False) == []


def test_a_caught_ctrl_c_leaves_the_pool_working(program):
    run = program("""
        with Pool(1) as pool:
            try:
                say("ready")
                forever()
            except KeyboardInterrupt:
                pool.submit(say, "alive")
    """)
    assert run.after("ready", SIGINT).ends() == ["alive"]


@pytest.mark.parametrize("max_queue", [None, 1])
def test_an_interrupted_submit_is_accepted_whole_or_not_at_all(program, max_queue):
    run = program(f"""
        import itertools
        armed, ran, accepted, interrupts = False, [], [], 0
        def interrupt(*_):
            global armed
            if armed:
                armed = False
                raise KeyboardInterrupt

        pool = Pool(2, max_queue={max_queue})
        task = pool.task(ran.append)
        verbs = [task.submit, task.push, task.call, lambda n: task.push_many([n])]
        sys.unraisablehook = id  # an interrupt may land in any finalizer
        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-4)
        for n, verb in enumerate(itertools.cycle(verbs)):
            try:
                armed = True
                verb(n)
                armed = False
                accepted.append(n)
            except KeyboardInterrupt:
                interrupts += 1
                if interrupts == 500:
                    break
        signal.setitimer(signal.ITIMER_REAL, 0)
        say(pool.drain().complete, set(accepted) <= set(ran))
        stats = pool.stats()
        say(len(ran) == len(set(ran)) == stats.succeeded == stats.submitted - stats.cancelled)
    """)
    assert run.ends() == ["True True", "True"]


@pytest.mark.parametrize("place", ["in the block", "leaving the block", "with no block"])
def test_sigterm_drains_and_then_ends_the_program(program, place):
    run = program(source(place, "patient", "handle_signals=True")).after("ready", SIGTERM)
    assert run.ends(128 + SIGTERM) == ["draining", "queued"]


def test_sigterm_ends_a_program_that_it_finds_in_a_finalizer(program):
    run = program("""
        class Slow:
            def __del__(self):
                say("ready")
                forever()

        pool = Pool(1, handle_signals=True)
        pool.submit(int)
        try:
            Slow()
            forever()
        finally:
            say("finally")
    """)
    assert run.after("ready", SIGTERM).ends(128 + SIGTERM) == ["finally"]


def test_sigterm_frees_the_locals_of_the_functions_that_it_ends(program):
    run = program("""
        import atexit

        class Unflushed:
            def __del__(self):
                say("flushed")

        def main():
            file = Unflushed()
            say("ready")
            forever()

        atexit.register(say, "exit")
        pool = Pool(1, handle_signals=True)
        pool.submit(int)
        main()
    """)
    assert run.after("ready", SIGTERM).ends(128 + SIGTERM) == ["flushed", "exit"]


def test_the_signal_that_ends_the_program_still_finds_its_handler(program):
    run = program("""
        kill, sending = os.kill, threading.Event()

        def kill_late(*args):
            sending.set()
            time.sleep(0.1)
            kill(*args)

        class Slow(Pool):
            def shutdown(self, **options):
                super().shutdown(**options)
                sending.wait()

        os.kill = kill_late
        try:
            with Slow(1, handle_signals=True) as pool:
                kill(os.getpid(), signal.SIGTERM)
        finally:
            time.sleep(0.2)
            say("finally")
    """)
    assert run.ends(128 + SIGTERM) == ["finally"]


@pytest.mark.parametrize("options", ["shutdown_mode='immediate'", "shutdown_timeout=0.02"])
def test_sigterm_obeys_the_pool_s_options(program, options):
    run = program(source("in the block", "polite", f"handle_signals=True, {options}"))
    assert "saved" in run.after("ready", SIGTERM).ends(128 + SIGTERM, quietly=False)


def test_a_second_sigterm_stops_at_once(program):
    run = program(source("in the block", "(lambda: (patient(), forever()))", "handle_signals=True"))
    run.after("ready", SIGTERM).after("draining", SIGTERM)
    assert run.ends(128 + SIGTERM, quietly=False) == ["saved"]


def test_sigterm_ends_a_producer_without_a_traceback(program):
    run = program("""
        ran = []
        pool = Pool(2, max_queue=2, handle_signals=True)
        say("ready")
        try:
            while True:
                pool.task(ran.append).push(1)
        finally:
            say("finally")
    """)
    assert run.after("ready", SIGTERM).ends(128 + SIGTERM) == ["finally"]


def test_the_program_s_own_handler_runs_after_the_drain(program):
    run = program("""
        signal.signal(signal.SIGTERM, lambda *_: (say(pool.state), sys.exit(7)))
        pool = Pool(1, handle_signals=True)
        pool.submit(lambda: (say("ready"), until(lambda: pool.closed)))
        forever()
    """)
    assert run.after("ready", SIGTERM).ends(7) == ["stopped"]


@pytest.mark.parametrize("pool", ["pool = Pool()", "Pool(handle_signals=True).drain()"])
def test_otherwise_sigterm_is_left_alone(program, pool):
    assert program(f"{pool}; say('ready'); forever()").after("ready", SIGTERM).ends(-SIGTERM) == []


def test_handle_signals_needs_the_main_thread():
    with Pool(1) as pool:
        error = pool.submit(Pool, handle_signals=True).exception()
    assert isinstance(error, ValueError)
    assert "main thread" in str(error)
