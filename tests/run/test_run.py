"""`glasspool run`: the program behaves as under plain Python, and its pools can be seen."""

import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
from pathlib import Path
from urllib.request import urlopen

import pytest

from tests.support import PATIENCE, free_port

GLASSPOOL = [sys.executable, "-m", "glasspool"]
HEAD = "import os, sys, threading, time\nfrom concurrent.futures import *\n"

#: Ends a program by printing the pools and tasks of its default registry.
REPORT = """
import json, prometheus_client
print(json.dumps({
    f"{sample.labels['pool']}/{sample.labels['task']}": sample.value
    for family in prometheus_client.REGISTRY.collect() for sample in family.samples
    if sample.name == "glasspool_jobs_submitted_total"
}))
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(source, name="app.py", tail=""):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(HEAD + textwrap.dedent(source) + tail)
        return name

    return write


def execute(*command, **env):
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=PATIENCE * 2, env=os.environ | env
    )
    return done.returncode, done.stdout, done.stderr


def run(*args, **env):
    return execute(*GLASSPOOL, "run", *args, **env)


def same(*args, **env):
    """Run it both ways, and return what both gave."""
    plain = execute(sys.executable, *args, **env)
    assert run(*args, **env) == plain
    return plain


def seen(script):
    code, out, errors = run(script)
    assert code == 0, errors
    return json.loads(out.splitlines()[-1])


@pytest.mark.parametrize("program", [["pkg/app.py"], ["-m", "pkg.app"]], ids=["script", "module"])
def test_it_starts_and_ends_as_under_python(write, program):
    write(
        """
        print(sys.argv, sys.path, __name__, __file__, __package__, sorted(globals()))
        print(ThreadPoolExecutor().submit(abs, -1).result(), sys.modules["__main__"].__file__)
        raise KeyError
        """,
        "pkg/app.py",
    )
    code, out, errors = same(*program, "--help", "--", "--metrics-port", "-m", "é b", "")
    assert (code, errors.splitlines()[-1]) == (1, "KeyError")
    assert "'--help', '--', '--metrics-port'" in out


def test_a_program_without_jobs_gets_no_thread_and_no_library(write):
    script = write("""
        ThreadPoolExecutor()
        print(threading.active_count(), {"glasspool", "click"} & set(sys.modules))
        sys.exit(7)
    """)
    assert same(script) == (7, "1 set()\n", "")


def test_another_sitecustomize_still_runs(write, tmp_path):
    write("sys.customized = True", "site/sitecustomize.py")
    assert same(write("print(sys.customized)"), PYTHONPATH=str(tmp_path / "site"))[1] == "True\n"


def test_the_class_is_the_standard_one(write):
    script = write("""
        import inspect, pickle
        class Mine(ThreadPoolExecutor):
            def __init__(self):
                super().__init__(1.5, "mine", print, ["initialized"])
                self.name = self.state = self.closed = "mine"

        with Mine() as mine:
            print(mine.submit(lambda: threading.current_thread().name).result(), mine._max_workers)
            print(len(mine._threads), mine._work_queue.qsize())
        print(Mine.__mro__, [name for name in dir(mine) if name[0] != "_"], mine._shutdown)
        print(pickle.dumps(ThreadPoolExecutor), inspect.signature(ThreadPoolExecutor))
        for bad in (lambda: mine.submit(int), lambda: ThreadPoolExecutor(0)):
            try:
                bad()
            except Exception as error:
                print(repr(error))
    """)
    assert "mine_0 1.5" in same(script)[1]


@pytest.mark.parametrize("setup", ["", "import structlog; structlog.configure()"])
def test_failures_stay_as_quiet_as_they_were(write, setup):
    script = write(f"""
        import logging
        logging.basicConfig(level=logging.DEBUG)
        {setup}
        with ThreadPoolExecutor(1) as pool:
            pool.submit(int, "never read")
            print(repr(pool.submit(sys.exit, 3).exception()))
        pool = ThreadPoolExecutor(1)
        pool.submit(time.sleep, 0.05)
        pool.submit(print, "at exit")
    """)
    assert same(script) == (0, "SystemExit(3)\nat exit\n", "")


def test_what_the_standard_executor_logs_is_still_logged(write):
    script = write("""
        import logging
        class Show(logging.Handler):
            def emit(self, record):
                print(record.name, record.levelname, record.msg[:26], record.exc_info[0])

        logging.root.addHandler(Show())
        with ThreadPoolExecutor(1) as pool:
            pool.submit(int).add_done_callback(lambda future: 1 / 0)
        with ThreadPoolExecutor(1, "", int, ["x"]) as pool:
            print(repr(pool.submit(int).exception()))
    """)
    assert len(same(script)[1].splitlines()) == 3


def test_a_job_that_resubmits_itself_ends_with_the_program(write):
    script = write("""
        pool = ThreadPoolExecutor(1)
        def poll():
            time.sleep(0.01)
            try:
                pool.submit(poll)
            except RuntimeError as error:
                print(error)

        pool.submit(poll)
    """)
    assert "after interpreter shutdown" in same(script)[1]


def test_ctrl_c_lets_the_queue_finish(write):
    script = write("""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(time.sleep, 0.05)
            pool.submit(print, "ran")
            signal.raise_signal(signal.SIGINT)
    """)
    assert same(script)[:2] == (-signal.SIGINT, "ran\n")


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_child_processes_work_and_are_seen(write, method):
    script = write(f"""
        import multiprocessing
        def child(n):
            with ThreadPoolExecutor() as pool:
                return type(pool.submit(abs, n)).__name__

        if __name__ == "__main__":
            with ProcessPoolExecutor(1, multiprocessing.get_context({method!r})) as pool:
                print(pool.submit(child, 1).result())
    """)
    assert run(script) == (0, "Job\n", "")


def test_executors_with_machinery_of_their_own_are_left_alone(write):
    script = write(
        """
        import queue
        class Bounded(ThreadPoolExecutor):
            def __init__(self):
                super().__init__(1)
                self._work_queue = queue.Queue(2)

        class Eager(ThreadPoolExecutor):
            def _adjust_thread_count(self):
                super()._adjust_thread_count()

        for kind in (Bounded, Eager):
            with kind() as pool:
                assert type(pool.submit(int)) is Future
        """,
        tail=REPORT,
    )
    assert seen(script) == {}


def test_pools_and_tasks_get_useful_names(write):
    write("def make(): return ThreadPoolExecutor()", "shop/mail.py")
    script = write(
        """
        import asyncio, functools, shop.mail
        class Sub(ThreadPoolExecutor):
            def __init__(self):
                super().__init__()

        def fetch(): pass
        Sub().submit(fetch).result()
        shop.mail.make().submit(functools.partial(fetch)).result()
        ThreadPoolExecutor(thread_name_prefix="db_").submit(fetch).result()
        asyncio.run(asyncio.to_thread(fetch))
        """,
        tail=REPORT,
    )
    assert seen(script) == {f"{pool}/fetch": 1 for pool in ("app", "shop.mail", "db", "asyncio")}


def test_a_running_program_can_be_seen_scraped_and_steered(write):
    script = write("""
        with ThreadPoolExecutor(2, "steered") as pool:
            print(pool.submit(os.getpid).result(), flush=True)
            input()
            print(pool.submit(abs, -1).result())
    """)
    port = free_port()
    command = [*GLASSPOOL, "run", "--metrics-port", str(port), script]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        assert int(process.stdout.readline()) == process.pid
        assert execute(*GLASSPOOL, "resize", f"{process.pid}/steered", "5")[0] == 0
        with urlopen(f"http://127.0.0.1:{port}/metrics") as page:
            assert 'glasspool_workers_max{pool="steered"} 5.0' in page.read().decode()
        assert process.communicate("\n", PATIENCE) == ("1\n", "")


def test_a_port_in_use_stops_it_before_the_program_starts(write):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        code, out, errors = run("--metrics-port", port, write("print('started')"))
    assert (code, out) == (1, "")
    assert port in errors
    assert "Traceback" not in errors


def test_a_file_that_hides_a_standard_module_costs_only_the_view(write):
    write("raise ImportError('mine')", "job/contextvars.py")
    script = write("print(ThreadPoolExecutor().submit(abs, -1).result())", "job/app.py")
    code, out, errors = run(script)
    assert (code, out) == (0, "1\n")
    assert "cannot see a thread pool" in errors


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "Name a script"),
        (["nothing.py"], "no file 'nothing.py'"),
        (["uvicorn"], "-m uvicorn"),
        (["python3", "app.py"], "Leave out"),
        (["-I", "app.py"], "-I would keep"),
        (["--metric-port", "1", "app.py"], "--metrics-port"),
        (["--metrics-host", "::1", "app.py"], "needs --metrics-port"),
    ],
)
def test_a_bad_command_line_says_what_to_do(write, args, message):
    write("")
    code, _, errors = run(*args)
    assert code == 2
    assert message in errors


def test_the_standard_executor_s_contract_still_holds():
    contract = Path(__file__).parents[1] / "dropin" / "test_contract.py"
    code, out, _ = run("-m", "pytest", "-qp", "no:cacheprovider", "-k", "standard", str(contract))
    assert code == 0, out


SERVER = """
import http.server
class Handler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_): pass
server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()
url = f"http://localhost:{server.server_port}/app.py"
"""
LIBRARIES = {
    "dask": """
import dask
assert dask.delayed(sum)([dask.delayed(abs)(-n) for n in range(5)]).compute() == 10
""",
    "tqdm": """
from tqdm.contrib.concurrent import thread_map
assert thread_map(abs, [-1, -2]) == [1, 2]
""",
    "requests_futures": f"""{SERVER}
from requests_futures.sessions import FuturesSession
with FuturesSession() as session:
    session.trust_env = False
    assert session.get(url).result().ok
""",
    "asyncio": f"""{SERVER}
import aiohttp, asyncio
async def main():
    connector = aiohttp.TCPConnector(resolver=aiohttp.ThreadedResolver())
    async with aiohttp.ClientSession(connector=connector) as session, session.get(url) as page:
        assert page.ok
asyncio.run(main())
""",
}


@pytest.mark.parametrize("name", LIBRARIES)
def test_real_libraries(write, name):
    pools = seen(write(LIBRARIES[name], tail=REPORT))
    assert pools
    assert all(pool.startswith(name) for pool in pools), pools
