"""Children of a process that has pools."""

import pytest

from tests.support import run_python

QUIET = "import warnings; warnings.simplefilter('ignore', DeprecationWarning)"


def test_a_child_gets_an_empty_working_pool(program):
    run = program(f"""
        {QUIET}
        pool, go = Pool(1), threading.Event()
        task = pool.task(say)
        pool.submit(go.wait)
        queued = task.submit("parent's job")
        until(pool.running)
        if not os.fork():
            say("child sees", pool.stats().submitted, len(pool.running()))
            try:
                queued.result()
            except PoolClosed:
                task.call("child's job")
            task.options(delay=0.02).push("child's last job")
            sys.exit(5)
        say("child ended", os.waitstatus_to_exitcode(os.wait()[1]))
        go.set()
    """)
    assert run.ends() == [
        *("child sees 0 0", "child's job", "child's last job", "child ended 5", "parent's job")
    ]


def test_a_pool_that_was_closed_stays_closed_in_a_child(program):
    run = program(f"""
        {QUIET}
        pool = Pool(1)
        pool.shutdown()
        if not os.fork():
            try:
                pool.submit(int)
            except PoolClosed:
                say(pool.stats().state, pool.drain().complete)
            sys.exit()
        sys.exit(os.wait()[1])
    """)
    assert run.ends() == ["stopped True"]


def test_forks_of_a_busy_process_all_work(program):
    run = program(f"""
        {QUIET}
        pool, done = Pool(3, retries=1, backoff=0), []
        def churn():
            while not done:
                list(pool.map(abs, range(50)))
                pool.stats()

        def fork():
            if not (pid := os.fork()):
                signal.alarm(10)
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                fine = pool.submit(abs, -1).result() == 1 and pool.drain().complete
                os._exit(not fine or pool.stats().submitted != 1)
            return os.waitpid(pid, 0)[1]

        threading.Thread(target=churn).start()
        say(*(fork() for _ in range(5)), *(pool.submit(fork).result() for _ in range(5)))
        done.append(True)
    """)
    assert run.ends() == ["0 0 0 0 0 0 0 0 0 0"]


@pytest.mark.parametrize("start", ["start()", "pool.submit(start).result()"], ids=["main", "job"])
def test_a_multiprocessing_child_finishes_its_jobs(program, start):
    run = program(f"""
        {QUIET}
        import multiprocessing
        pool = Pool(1)
        def child():
            pool.task(say, delay=0.02).push("inherited pool")
            Pool(1).task(say, delay=0.02).push("own pool")

        def start():
            process = multiprocessing.get_context("fork").Process(target=child)
            process.start()
            process.join()
            sys.stdout.write(f"ended {{process.exitcode}}")

        {start}
    """)
    assert sorted(run.ends()) == ["ended 0", "inherited pool", "own pool"]


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_fresh_child_finishes_its_jobs(program, method):
    run = program(f"""
        import multiprocessing
        child = "from glasspool import Pool; Pool(1).task(print, delay=0.02).push('child')"
        process = multiprocessing.get_context({method!r}).Process(target=exec, args=(child, {{}}))
        process.start()
        process.join()
        sys.exit(process.exitcode)
    """)
    assert run.ends() == ["child"]


def test_a_child_does_not_report_the_parent_s_failures(program):
    run = program(f"""
        {QUIET}
        from concurrent.futures import wait
        failed = Pool(1).submit(int, "x")
        wait([failed])
        if os.fork():
            os.wait()
            failed.exception()
    """)
    assert run.ends() == []


@pytest.mark.parametrize(
    "verb", ["submit(how)", "push(how); task.push(int)", "push_many([how, int])"]
)
@pytest.mark.parametrize(
    ("how", "said", "error"),
    [
        ("lambda: None", ["0"], ""),
        ("lambda: sys.exit(3)", ["3"], ""),
        ("lambda: sys.exit('no')", ["1"], "no"),
        ("lambda: 1 / 0", ["1"], "ZeroDivisionError: division by zero"),
        ("lambda: pool.task(say, delay=0.02).push('own job')", ["own job", "0"], ""),
        ("lambda: say(threading.Thread().daemon)", ["False", "0"], ""),
    ],
)
def test_a_child_ends_with_the_job_that_forked_it(program, verb, how, said, error):
    run = program(f"""
        {QUIET}
        import contextlib
        pool, how = Pool(1, paused=True, retries=1), {how}
        @pool.task
        def task(then):
            if then is not how or os.fork():
                with contextlib.suppress(ChildProcessError):
                    say(os.waitstatus_to_exitcode(os.wait()[1]))
            else:
                then()

        task.{verb}
        pool.submit(say, "parent's job")
        pool.resume()
        pool.wait_idle()
    """)
    assert run.ends(quietly=not error) == [*said, "parent's job"]
    assert run.errors.rstrip().endswith(error)


def test_an_imap_that_a_child_goes_on_with_leaves_its_pool_working(program):
    run = program(f"""
        {QUIET}
        import itertools
        pool = Pool(1)
        results = pool.task(abs).imap(itertools.count())
        next(results)
        pool.resize(2)
        pool.pause()
        if not os.fork():
            pool.submit(int).result()
            try:
                sum(results)
            except PoolClosed:
                say(pool.task(abs, delay=0.01).call(-1))
        else:
            os.wait()
    """)
    assert run.ends() == ["1"]


def test_a_fork_waits_for_the_imports_of_a_first_pool_on_another_thread():
    done = run_python(f"""
        {QUIET}
        import os, signal, sys, threading, time
        from glasspool import Pool

        class Pause:  # The main thread forks in the middle of the maker's imports.
            def find_spec(self, name, path, target):
                if threading.current_thread() is maker and name.startswith("glasspool"):
                    importing.set()
                    time.sleep(0.01)

        importing, children = threading.Event(), []
        maker = threading.Thread(target=lambda: Pool(1).shutdown())
        sys.meta_path.insert(0, Pause())
        maker.start()
        while maker.is_alive():
            if importing.wait(0.01):
                importing.clear()
                if not (pid := os.fork()):
                    signal.alarm(20)
                    os._exit(Pool(1).submit(int).result())
                children.append(pid)
        print({{os.waitpid(pid, 0)[1] for pid in children}})
    """)
    assert done.stdout == "{0}\n", done.stderr
