"""The example site, in processes of its own, and Django's connections on a real PostgreSQL."""

import json
import os
import subprocess
import sys
import textwrap
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from benchmarks.postgres_server import PostgresServer
from glasspool.durable.store import Backlog
from glasspool.model.jobs import Selection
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
import os
SECRET_KEY, ROOT_URLCONF, INSTALLED_APPS = "x", "shop", ["glasspool.django", "shop"]
TASKS = {"default": {"BACKEND": "glasspool.django.Backend", "OPTIONS": {"store": "jobs.db"}}}
"""
IN_THE_DATABASE = """
TASKS = {"default": {"BACKEND": "glasspool.django.Backend", "DATABASE": "default"}}
DATABASES = {"default": {"ENGINE": "django.db.backends.postgresql", "PASSWORD": "p@ss/&w rd%"}}
DATABASES["default"].update(NAME=os.environ["PGDATABASE"], CONN_MAX_AGE=None)
"""
TASKS = """
import os
from django.tasks import task
@task
def whose(): return os.getpid()
"""


class Project:
    """A site in a folder, with one app, `shop`."""

    def __init__(self, folder, env=os.environ, settings="", **modules):
        self.folder = folder
        self.options = {"cwd": folder, "env": {**env, "DJANGO_SETTINGS_MODULE": "settings"}}
        (folder / "settings.py").write_text(SETTINGS + settings)
        (folder / "shop").mkdir()
        self.write(__init__="urlpatterns = []", **modules)

    def write(self, **modules):
        for name, text in modules.items():
            (self.folder / "shop" / f"{name}.py").write_text(textwrap.dedent(text))

    def run(self, program, *args):
        program = "import django; django.setup()\n" + textwrap.dedent(program)
        done = run_python(program, *args, **self.options)
        assert done.returncode == 0, done.stderr
        return done

    def manage(self, *args):
        return self.run("import django.core.management as m; m.execute_from_command_line()", *args)

    def states(self):
        with closing(Backlog.open(self.folder / "jobs.db", "django")) as backlog:
            return [job.state for job in Selection().every_job(backlog)]


def test_a_separate_worker_finds_a_task_and_any_process_reads_its_result(tmp_path):
    project = Project(tmp_path, elsewhere=TASKS)
    result_id = project.run("""
        from datetime import timedelta
        from django.utils import timezone
        from shop.elsewhere import whose
        print(whose.using(run_after=timezone.now() + timedelta(seconds=1)).enqueue().id, end="")
    """).stdout
    read = """
        import sys, time
        from django.tasks import default_task_backend
        result = default_task_backend.get_result(sys.argv[1])
        while not result.is_finished:
            time.sleep(0.02)
            result.refresh()
        print(result.task.name, result.return_value)
    """
    command = [sys.executable, "-m", "django", "glasspool_worker", "--log-format=json"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, **project.options) as worker:
        try:
            done = project.run(read, result_id)
        finally:
            worker.terminate()
        log = worker.communicate(timeout=PATIENCE)[1]
    assert (worker.returncode, done.stdout.split()) == (0, ["whose", str(worker.pid)])
    assert [json.loads(line) for line in log.splitlines()]


@pytest.mark.parametrize("how", [[], ["--parallel=2"]], ids=["serial", "parallel"])
def test_a_test_runner_leaves_the_real_store_alone(tmp_path, how):
    tests = """
        from django.tasks import default_task_backend as backend
        from django.test import SimpleTestCase
        import glasspool.django
        from shop.tasks import whose
        class First(SimpleTestCase):
            def test(self):
                self.client.get("/")
                result = whose.enqueue()
                glasspool.django.start()
                assert backend.pool.wait_idle(20)
                assert whose.get_result(result.id).return_value
        class Second(First): pass
    """
    early = "from django.tasks import default_task_backend; default_task_backend.pool"
    project = Project(tmp_path, tasks=TASKS, tests=tests, models=early)
    project.run("from shop.tasks import whose; whose.enqueue()")
    assert "Ran 2 tests" in project.manage("test", *how).stderr
    assert project.states() == ["ready"]


def test_the_tasks_of_a_module_that_breaks_half_way_wait_for_its_repair(tmp_path):
    project = Project(tmp_path, tasks=TASKS)
    project.run("from shop.tasks import whose; whose.enqueue()")
    serve = """
        from django.core.signals import request_started
        from django.tasks import default_task_backend
        request_started.send(None)
        assert default_task_backend.pool.wait_idle(20)
    """
    project.write(tasks=TASKS + "import missing")
    assert "No module named 'missing'" in project.run(serve).stderr
    assert "(glasspool.W001) shop.tasks is broken" in project.manage("check").stderr
    assert project.states() == ["ready"]
    project.write(tasks=TASKS)
    project.run(serve)
    assert project.states() == ["succeeded"]


DATABASE_TASKS = """
    from asgiref.sync import sync_to_async
    from django.db import connection, transaction
    from glasspool.django import task
    def ask(query):
        with connection.cursor() as cursor:
            cursor.execute(query)
            return cursor.fetchone()[0] if cursor.description else None
    @task
    async def aask(query):
        return await sync_to_async(ask)(query)
    @task(around=transaction.atomic)
    async def half_done():
        await sync_to_async(ask)("CREATE TABLE half ()")
        raise ValueError
"""


@postgres
def test_tasks_in_the_sites_database(tmp_path, server, env):
    project = Project(tmp_path, env, IN_THE_DATABASE, tasks=DATABASE_TASKS)
    for _ in range(2):
        project.manage("migrate")
    with connect(server, env) as database:
        assert database.execute("SELECT count(*) FROM glasspool_jobs").fetchone() == (0,)
    done = project.run("""
        import time
        from django.db import transaction
        from django.tasks import default_task_backend as backend
        import glasspool.django
        from shop.tasks import aask, ask, half_done
        with transaction.atomic():
            kept = aask.enqueue("SELECT pg_backend_pid()")
            assert aask.get_result(kept.id) == kept
            with transaction.atomic():
                aask.enqueue("SELECT 0")
                transaction.set_rollback(True)
        failed = half_done.enqueue()
        glasspool.django.start()
        assert backend.pool.wait_idle(20)
        kept.refresh()
        assert {job.id: job.state for job in backend.pool.jobs()} == {
            kept.id: "succeeded", failed.id: "dead"
        }
        assert ask("SELECT to_regclass('half')") is None
        while ask(f"SELECT count(*) FROM pg_stat_activity WHERE pid = {kept.return_value}"):
            time.sleep(0.02)
        print(backend.pool.stats(), backend.pool.job(kept.id))
    """)
    assert "postgresql://" in done.stdout
    assert "rd%" not in done.stdout + done.stderr


@postgres
def test_a_table_of_the_site_that_is_named_like_the_stores_is_left_alone(tmp_path, server, env):
    with connect(server, env) as database:
        database.execute("CREATE TABLE glasspool_shop_order AS SELECT 1")
        project = Project(tmp_path, env, IN_THE_DATABASE)
        project.manage("migrate")
        assert database.execute("SELECT count(*) FROM glasspool_jobs").fetchone() == (0,)
        project.run("""
            from glasspool.django import stores
            stores._is_for_tests = lambda alias: True
            stores.make_tables(using="default")
        """)
        assert database.execute("SELECT * FROM glasspool_shop_order").fetchall() == [(1,)]


@postgres
def test_an_async_task_under_inline_is_in_its_tests_transaction(tmp_path, env):
    tests = """
        from django.test import TestCase
        from glasspool.testing import inline
        from shop.tasks import aask, ask
        class Tests(TestCase):
            def test(self):
                with inline():
                    result = aask.enqueue("SELECT txid_current()")
                assert result.return_value == ask("SELECT txid_current()")
    """
    project = Project(tmp_path, env, IN_THE_DATABASE, tasks=DATABASE_TASKS, tests=tests)
    assert "Ran 1 test" in project.manage("test").stderr
