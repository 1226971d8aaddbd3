"""The example site, in processes of its own, and Django's connections on a real PostgreSQL."""

import json
import os
import runpy
import subprocess
import sys
import textwrap
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import pytest

from tests.support import PATIENCE, needs, run_python
from tests.web.recipes import recipe

EXAMPLE = Path(__file__).parents[2] / "examples" / "django_webhooks"
postgres = needs("pg_ctlcluster")


def test_the_examples_own_tests_pass_and_touch_no_store(tmp_path):
    env = {**os.environ, "SHOP_DATA": str(tmp_path)}
    subprocess.run([sys.executable, "manage.py", "test"], cwd=EXAMPLE, env=env, check=True)
    assert list(tmp_path.iterdir()) == []


@postgres
@pytest.mark.timeout(300)
def test_every_webhook_arrives_on_a_short_bad_day():
    command = [sys.executable, EXAMPLE / "bad_day.py", "--orders=250", "--outage=3", "--slowest=60"]
    found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert found["arrived"] == found["marked in the database"] == 250
    assert found["connections dropped"] > 0
    assert found["workers started"] > 8 + found["workers killed"] > 8


@postgres
def test_a_dropped_connection_breaks_a_worker_only_without_the_recipe():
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
    start_postgres = runpy.run_path(str(EXAMPLE / "bad_day.py"))["start_postgres"]
    with mock.patch.dict(os.environ), TemporaryDirectory() as folder, ExitStack() as stack:
        start_postgres(stack, folder, subprocess.DEVNULL)
        done = run_python(program)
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
