"""The example site, in processes of its own, and Django's connections on a real PostgreSQL."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import psycopg
import pytest

from benchmarks.postgres_server import PostgresServer
from tests.support import PATIENCE, needs, run_python
from tests.web.recipes import recipe

EXAMPLE = Path(__file__).parents[2] / "examples" / "django_webhooks"
postgres = needs("pg_ctlcluster")


@pytest.fixture(scope="module")
def server():
    with PostgresServer(fsync="off") as server:
        yield server


@pytest.fixture
def env(server):
    """It names a new database, as the example's settings expect."""
    name = server.new_database().rpartition("/")[2]
    where = {"PGHOST": "127.0.0.1", "PGPORT": str(server.port), "PGUSER": "postgres"}
    return {**os.environ, **where, "PGDATABASE": name}


def connect(server, env):
    return psycopg.connect(server.url, dbname=env["PGDATABASE"], autocommit=True)


@postgres
@pytest.mark.parametrize("how", [[], ["--parallel=2"]], ids=["serial", "parallel"])
def test_the_examples_own_tests_pass_in_the_test_database_alone(server, env, how):
    command = [sys.executable, "manage.py", "test", *how]
    subprocess.run(command, cwd=EXAMPLE, env=env, check=True, timeout=2 * PATIENCE)
    with connect(server, env) as real:
        assert not real.execute("SELECT 1 FROM pg_tables WHERE schemaname = 'public'").fetchall()
        assert not real.execute("SELECT 1 FROM pg_database WHERE datname ~ '^test_'").fetchall()


@postgres
@pytest.mark.timeout(300)
def test_nothing_is_lost_on_a_short_bad_day():
    command = [sys.executable, EXAMPLE / "bad_day.py", "--step=0.7", "--rate=15"]
    found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
    assert set(found["faults"].values()) == {0}, found
    assert found["orders"] > found["webhooks with the new argument"] > 0
    assert found["orders"] > found["reindexes"] > 0
    assert found["orders rolled back"] > 0
    assert found["ticks"] > 3


@postgres
def test_a_dropped_connection_breaks_a_worker_only_without_the_recipe(env):
    program = recipe("django_connections") + textwrap.dedent("""
        from django.conf import settings
        from glasspool import Pool
        database = {"ENGINE": "django.db.backends.postgresql", "NAME": "postgres"}
        settings.configure(DATABASES={"default": {**database, "CONN_MAX_AGE": None}})
        def ask(query):
            connections["default"].cursor().execute(query)
        for around in None, django_connections:
            with Pool(1, around=around) as pool:
                assert pool.submit(ask, "SELECT pg_terminate_backend(pg_backend_pid())").exception()
                print(pool.submit(ask, "SELECT 1").exception() is None)
    """)
    done = run_python(program, env=env)
    assert done.stdout.split() == ["False", "True"], done.stderr


SETTINGS = """
INSTALLED_APPS = ["glasspool.django"]
options = {"store": "jobs.db", "produce_only": True}
TASKS = {"default": {"BACKEND": "glasspool.django.Backend", "OPTIONS": options}}
"""
TASKS = """
import os
from django.tasks import task
@task
def whose(): return os.getpid()
"""


def test_a_separate_worker_finds_a_task_and_any_process_reads_its_result(tmp_path):
    (tmp_path / "settings.py").write_text(SETTINGS)
    (tmp_path / "elsewhere.py").write_text(TASKS)
    options = {"cwd": tmp_path, "env": {**os.environ, "DJANGO_SETTINGS_MODULE": "settings"}}
    enqueue = "from elsewhere import whose; print(whose.enqueue().id, end='')"
    read = """
        import sys, time
        from django.tasks import default_task_backend
        result = default_task_backend.get_result(sys.argv[1])
        while not result.is_finished:
            time.sleep(0.02)
            result.refresh()
        print(result.task.name, result.return_value)
    """
    result_id = run_python(enqueue, **options).stdout
    command = [sys.executable, "-m", "django", "glasspool_worker", "--workers=2"]
    with subprocess.Popen(command, **options) as worker:
        try:
            done = run_python(read, result_id, **options)
        finally:
            worker.terminate()
        assert worker.wait(PATIENCE) == 0
    assert done.stdout.split() == ["whose", str(worker.pid)], done.stderr
