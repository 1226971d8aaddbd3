"""Beside the libraries that patch the standard executor or threading, in a process of their own."""

import os
import signal
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support import PATIENCE, free_port, run_python, until

EVERY_VERB = """
import asyncio, queue
def through_every_verb(pool, probe):
    seen = queue.SimpleQueue()
    task = pool.task(lambda _: seen.put(probe()))
    pool.submit(task, 0).result()
    list(pool.map(task, [0]))
    task.call(0), task.push(0), task.push_many([0]), list(task.imap([0]))
    asyncio.run(task.acall(0))
    async def coroutine():
        await asyncio.sleep(0)
        seen.put(probe())
    pool.task(coroutine).call(), asyncio.run(pool.task(coroutine).apush())
    return [seen.get(timeout=10) for _ in range(9)]
"""


@pytest.mark.parametrize("first", ["import glasspool", ""], ids=["patched later", "patched first"])
def test_every_verb_keeps_the_opentelemetry_trace(first):
    done = run_python(f"""{first}\n{EVERY_VERB}
from opentelemetry import trace
from opentelemetry.instrumentation.threading import ThreadingInstrumentor
from opentelemetry.sdk.trace import TracerProvider
ThreadingInstrumentor().instrument()
from glasspool import Pool
tracer = TracerProvider().get_tracer("test")
with Pool(1) as pool:
    for name in "first", "second":
        with tracer.start_as_current_span(name):
            print(set(through_every_verb(pool, lambda: trace.get_current_span().name)))
    print(pool.submit(lambda: trace.get_current_span().is_recording()).result())
""")
    assert done.stdout.split() == ["{'first'}", "{'second'}", "False"], done.stderr


def test_a_sentry_user_reaches_the_job_and_leaks_no_further():
    done = run_python(f"""{EVERY_VERB}
import sentry_sdk
from glasspool import Pool
sentry_sdk.init(dsn="")
def user_then_change():
    user = sentry_sdk.get_isolation_scope()._user
    sentry_sdk.set_user({{"id": "job"}})
    return user["id"]
with Pool(1) as pool:
    sentry_sdk.set_user({{"id": "submitter"}})
    print(set(through_every_verb(pool, user_then_change)), user_then_change())
""")
    assert done.stdout.split() == ["{'submitter'}", "submitter"], done.stderr


def test_a_stored_job_gets_no_sentry_user_or_trace_from_another(tmp_path):
    done = run_python(f"""
        import sentry_sdk
        from opentelemetry import trace
        from opentelemetry.instrumentation.threading import ThreadingInstrumentor
        from opentelemetry.sdk.trace import TracerProvider
        from glasspool import Pool
        sentry_sdk.init(dsn="")
        ThreadingInstrumentor().instrument()
        sentry_sdk.set_user({{"id": "pusher"}})
        with TracerProvider().get_tracer("test").start_as_current_span("request"):
            with Pool(1, name="mail", store={str(tmp_path / "jobs.db")!r}) as pool:
                @pool.task
                def send(user):
                    recording = trace.get_current_span().is_recording()
                    print(sentry_sdk.get_isolation_scope()._user, recording)
                    sentry_sdk.set_user({{"id": user}})
                send.push_many(["ann", "bob"])
    """)
    assert done.stdout.splitlines() == ["None False"] * 2, done.stderr


@pytest.mark.parametrize("early", ["", "import glasspool", "import glasspool; glasspool.Pool(1)"])
def test_under_gevent_a_pool_works_or_says_why_not(early):
    done = run_python(f"""
        {early}
        from gevent import monkey; monkey.patch_all()
        from glasspool import Pool
        with Pool(2, attach=False) as pool:
            print(pool.submit(pow, 2, 3).result(10))
    """)
    if early:
        assert "call monkey.patch_all() before" in done.stderr
    else:
        assert done.stdout == "8\n", done.stderr


@pytest.mark.parametrize("then", ["pass", "time.sleep(600)"])
def test_under_gevent_sigterm_drains_and_ends_the_program(then):
    done = run_python(f"""
        from gevent import monkey; monkey.patch_all()
        import os, signal, time
        from glasspool import Pool
        try:
            with Pool(2, handle_signals=True) as pool:
                job = pool.submit(time.sleep, 0.03)
                os.kill(os.getpid(), signal.SIGTERM)
                {then}
        finally:
            print(job.done())
    """)
    assert (done.returncode, done.stdout) == (143, "True\n"), done.stderr


@pytest.mark.parametrize("warm_up", ["", "pool.submit(int).result()"])
def test_a_pool_made_before_uwsgis_fork_works_in_its_workers(tmp_path, warm_up):
    (tmp_path / "app.py").write_text(f"""
import os, glasspool
pool = glasspool.Pool(2)
{warm_up}
def application(environ, start):
    start("200 OK", [])
    return [str(pool.submit(os.getpid).result(10) == os.getpid()).encode()]
""")
    address = f"127.0.0.1:{free_port()}"
    uwsgi = Path(sys.executable).with_name("uwsgi")
    options = ["--master", "--processes=2", "--enable-threads"]
    command = [uwsgi, *options, f"--http-socket={address}", "--wsgi-file=app.py"]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get():
        with suppress(OSError), opener.open(f"http://{address}/", timeout=PATIENCE) as reply:
            return reply.read()

    with subprocess.Popen(
        command, cwd=tmp_path, stderr=subprocess.DEVNULL, start_new_session=True
    ) as server:
        try:
            assert until(get) == b"True"
        finally:
            os.killpg(server.pid, signal.SIGKILL)
