"""The `around` recipes on the real libraries, each in a process of its own."""

import textwrap

import pytest

from tests.support import run_python
from tests.web.recipes import recipe


def output(function, program, folder):
    imports = "from glasspool import Pool, current_job\n"
    done = run_python(imports + recipe(function) + textwrap.dedent(program), cwd=folder)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_a_failed_attempt_is_rolled_back_and_no_connection_is_kept(tmp_path):
    program = """
        from sqlalchemy import text
        def insert():
            attempt = current_job().attempt
            session.get().execute(text("INSERT INTO attempts VALUES (:n)"), {"n": attempt})
            assert attempt == 3
        with engine.begin() as connection:
            connection.execute(text("CREATE TABLE attempts (n)"))
        with Pool(1, around=transaction, retries=2, backoff=0) as pool:
            pool.submit(insert).result()
            print(engine.pool.checkedout())
        print(engine.connect().execute(text("SELECT n FROM attempts")).all())
    """
    assert output("transaction", program, tmp_path) == ["0", "[(3,)]"]


def test_an_attempt_that_returns_after_its_timeout_is_rolled_back(tmp_path):
    program = """
        import threading
        from sqlalchemy import text
        given_up = threading.Event()
        def insert():
            session.get().execute(text("INSERT INTO attempts VALUES (1)"))
            given_up.wait()
        with engine.begin() as connection:
            connection.execute(text("CREATE TABLE attempts (n)"))
        with Pool(1, around=transaction, attempt_timeout=0.1) as pool:
            print(type(pool.submit(insert).exception()).__name__)
            given_up.set()
            pool.submit(int).result()  # The pool's one thread has come back.
        print(engine.connect().execute(text("SELECT n FROM attempts")).all())
    """
    assert output("transaction", program, tmp_path) == ["JobTimeout", "[]"]


@pytest.mark.parametrize("store", [None, "jobs.db"])
def test_each_attempt_has_a_span_with_its_error(tmp_path, store):
    program = f"""
        from opentelemetry.sdk.trace import TracerProvider, export
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
        provider, spans = TracerProvider(), InMemorySpanExporter()
        provider.add_span_processor(export.SimpleSpanProcessor(spans))
        trace.set_tracer_provider(provider)
        def send():
            assert current_job().attempt == 2
        with Pool(1, name="app", store={store!r}, around=span, copy_context=True) as pool:
            with tracer.start_as_current_span("request") as request:
                pool.task(send, retries=1, backoff=0).push()
        for each in spans.get_finished_spans():
            if each.name == "send":
                child = each.parent == request.get_span_context()
                print(each.attributes["job.attempt"], each.status.status_code.name, child)
    """
    assert output("span", program, tmp_path) == [f"1 ERROR {not store}", f"2 UNSET {not store}"]


@pytest.mark.parametrize("store", [None, "jobs.db"])
def test_each_attempt_is_reported_once_with_only_its_own_scope(tmp_path, store):
    program = f"""
        class Printer(sentry_sdk.transport.Transport):
            def capture_envelope(self, envelope):
                if event := envelope.get_event():
                    print(event.get("tags"), event.get("user"))
        sentry_sdk.init(dsn="http://key@127.0.0.1/1", transport=Printer)
        def send():
            if current_job().attempt == 1:
                sentry_sdk.set_user({{"id": "ann"}})
            raise OSError
        with Pool(1, name="app", store={store!r}, around=sentry_scope) as pool:
            pool.task(send, retries=1, backoff=0).push()
    """
    assert output("sentry_scope", program, tmp_path) == [
        "{'task': 'send', 'attempt': 1} {'id': 'ann'}",
        "{'task': 'send', 'attempt': 2} None",
    ]
