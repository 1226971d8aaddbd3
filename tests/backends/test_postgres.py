"""What only PostgreSQL does: a caller's transaction, roles, PgBouncer, and a server's bad days."""

import asyncio
import os
import re
import signal
import subprocess
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import psycopg
import psycopg2.extras
import pytest
import sqlalchemy
from sqlalchemy.orm import Session

from benchmarks.postgres_server import NOT_ROOT, free_port, wait_until_up
from glasspool.durable.backends import postgres, postgres_connection, tables
from glasspool.durable.backends.postgres import SCHEMA, PostgresBackend
from glasspool.durable.backends.protocol import Change, Decision, StoreError
from tests.backends.helpers import decide, job, payloads, take
from tests.support import PATIENCE, needs, run_python, until


@pytest.fixture
def store(postgres_url):
    with closing(PostgresBackend(postgres_url, "mail")) as store:
        yield store


@pytest.fixture
def admin(postgres_url):
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        yield connection


@contextmanager
def alchemy(url, driver, make):
    engine = sqlalchemy.create_engine(url.replace("://", f"+{driver}://"))
    with make(engine) as connection:
        yield connection
    engine.dispose()


CALLERS = {
    "psycopg": lambda url: psycopg.connect(url, row_factory=psycopg.rows.dict_row),
    "psycopg2": lambda url: closing(psycopg2.connect(url)),
    "dict": lambda url: closing(
        psycopg2.connect(url, cursor_factory=psycopg2.extras.RealDictCursor)
    ),
    "session": lambda url: alchemy(url, "psycopg", Session),
    "connection": lambda url: alchemy(url, "psycopg2", sqlalchemy.Engine.connect),
}


@pytest.mark.parametrize("caller", CALLERS)
def test_only_a_committed_transactions_jobs_exist(store, postgres_url, caller):
    text = "it's 100% \\ é :pool %(pool)s"
    with CALLERS[caller](postgres_url) as connection:
        store.push([job("rolled back")], connection=connection)
        connection.rollback()
        jobs = [job(text, rank=1.5), job("later", delay=3600), job("no room")]
        assert store.push(jobs, 2, connection) == [each.id for each in jobs[:2]]
        assert take(store) == store.get([jobs[0].id]) == []
        assert store.get_within(connection, jobs[0].id)[:8] == jobs[0][:8]
        assert store.get_within(connection, jobs[2].id) is None
        connection.commit()
    assert [(each.payload, each.rank) for each in take(store)] == [(text, 1.5)]
    assert store.survey().counts["t"].scheduled == 1


@pytest.mark.parametrize("level", ["READ COMMITTED", "SERIALIZABLE"])
def test_open_transactions_with_twins_hold_up_nobody(store, postgres_url, level):
    (twin,) = store.push([job("first", unique="u")])
    with psycopg.connect(postgres_url) as one, psycopg.connect(postgres_url) as two:
        for connection in one, two:
            connection.execute(f"SET TRANSACTION ISOLATION LEVEL {level}")
            assert store.push([job("again", unique="u")], connection=connection) == [twin]
        store.push([job("outside", unique="u")])
        assert payloads(take(store)) == ["outside"]
    assert payloads(take(store)) == ["again"]
    assert store.merged == {"t": 2}


def test_committed_twins_count_as_one(store, admin):
    ids = {store.push([job(str(n), unique="u")], connection=admin)[0] for n in range(3)}
    assert store.survey().counts["t"].ready == 1
    assert payloads(store.get(list(ids))) == ["2"]


def test_a_transaction_may_push_more_than_one_step_files(store, admin):
    jobs = [job(str(number)) for number in range(tables.STEP * 2 + 1)]
    store.push(jobs, connection=admin)
    assert store.edit([Change(*store.get([jobs[-1].id]), None)]) == 1
    assert payloads(take(store)) == payloads(jobs[:-1])


def test_a_connection_that_cannot_push_is_refused_and_stays_usable(store, postgres_server, admin):
    admin.execute("SET default_transaction_read_only = on")
    with psycopg.connect(postgres_server.url) as elsewhere, admin.transaction():
        for connection in elsewhere, admin:
            with pytest.raises(StoreError, match="another database, is read-only"):
                store.push([job()], connection=connection)
            assert connection.execute("SELECT 1").fetchone() == (1,)


def test_the_wrong_kind_of_connection_is_refused(store, postgres_url):
    awaited = asyncio.run(psycopg.AsyncConnection.connect(postgres_url))
    engine = sqlalchemy.create_engine("sqlite://")
    with Session(engine) as session:
        for connection in awaited, session, engine, postgres_url:
            with pytest.raises(TypeError, match="not async"):
                store.push([job()], connection=connection)
    asyncio.run(awaited.close())
    engine.dispose()


def test_many_make_the_tables_at_once(postgres_url):
    barrier = threading.Barrier(8)

    def start(_):
        with closing(PostgresBackend(postgres_url, "mail")) as store:
            barrier.wait()
            return len(store.push([job()]))

    with ThreadPoolExecutor(8) as threads:
        assert sum(threads.map(start, range(8))) == 8


def test_many_threads_share_a_few_connections(store, admin):
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(lambda _: store.push([job()]), range(400)))
    ours = """SELECT count(*) FROM pg_stat_activity
        WHERE application_name = 'glasspool' AND datname = current_database()"""
    assert admin.execute(ours).fetchone()[0] <= postgres.CONNECTIONS
    assert len(take(store)) == 400


def test_with_every_connection_in_use_a_push_raises_in_time_and_a_lease_renews(store, monkeypatch):
    def crowd(offer):
        store.renew("", "")
        with pytest.raises(StoreError, match="not answered"):
            store.push([job()])
        return Decision(offer.jobs, {}, False)

    store.push([job()])
    monkeypatch.setattr(postgres, "CONNECTIONS", 1)
    monkeypatch.setattr(postgres, "TIMEOUT", 0.05)
    assert len(decide(store, crowd).jobs) == 1
    store.push([job()])


def test_the_documented_rights_are_enough(postgres_url, admin):
    page = (Path(__file__).parents[2] / "docs" / "store-postgres.md").read_text()
    admin.execute("CREATE ROLE worker LOGIN; CREATE ROLE reader LOGIN")
    url = postgres_url.replace("postgres@", "worker@")
    with closing(PostgresBackend(url, "mail")) as store, psycopg.connect(url) as connection:
        with pytest.raises(StoreError, match=r"permission denied.*SCHEMA"):
            store.survey()
        for sql in SCHEMA, SCHEMA, re.search(r"```sql\n(.*?)```", page, re.DOTALL)[1]:
            admin.execute(sql)
        store.push([job()], connection=connection)
        connection.commit()
        store.push([job()])
        store.push([job()])
        assert len(take(store, 2)) == 2
    admin.execute("GRANT SELECT ON ALL TABLES IN SCHEMA public TO reader")
    with closing(PostgresBackend(url.replace("worker", "reader"), "mail", create=False)) as reader:
        assert reader.survey().counts["t"][:3] == (1, 0, 2)
        assert len(reader.find("t", "ready", None, None, 10)) == 1


def test_a_reader_makes_no_tables_and_a_newer_format_is_refused(store, postgres_url, admin):
    with pytest.raises(StoreError, match="no tables"):
        PostgresBackend(postgres_url, "mail", create=False).survey()
    admin.execute(f"{SCHEMA} INSERT INTO glasspool_format VALUES (2)")
    with pytest.raises(StoreError, match=r"version 2.*Upgrade"):
        store.survey()


def test_a_server_that_does_not_flush_is_a_caution(store):
    store.survey()
    assert "fsync" in store.caution


def test_a_listener_hears_of_a_callers_commit(store, admin):
    until(lambda: not store.listen(0.02))
    store.push([job()], connection=admin)
    assert store.listen(PATIENCE)


@needs("pgbouncer")
def test_it_works_behind_pgbouncer(postgres_server, postgres_url):
    folder, port = postgres_server.folder, free_port()
    (folder / "pgbouncer.ini").write_text(
        f"[databases]\n* = host=127.0.0.1 port={postgres_server.port} user=postgres\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        "auth_type = any\npool_mode = transaction\ndefault_pool_size = 2\n"
        "server_reset_query_always = 1\nlogfile = pgbouncer.log\n"
    )
    url = postgres_url.replace(f":{postgres_server.port}/", f":{port}/")
    with subprocess.Popen(["pgbouncer", "-q", "pgbouncer.ini"], cwd=folder, **NOT_ROOT) as bouncer:
        try:
            wait_until_up(url, bouncer, folder / "pgbouncer.log")
            producer, consumer = PostgresBackend(url, "mail"), PostgresBackend(url, "mail")
            with closing(producer), closing(consumer), psycopg.connect(url) as caller:
                for connection in None, None, None, caller:
                    until(lambda: not consumer.listen(0.04))
                    producer.push([job()], connection=connection)
                    caller.commit()
                    assert consumer.listen(PATIENCE)
                    assert len(take(consumer)) == 1
        finally:
            bouncer.kill()


def test_a_restart_fails_only_the_pushes_that_come_during_it(store, postgres_server, postgres_url):
    with closing(PostgresBackend(postgres_url, "mail")) as idle:
        idle.push([job("before")])
        store.survey()
        postgres_server.kill()
        try:
            with pytest.raises(StoreError, match=r"127\.0\.0\.1.*refused"):
                store.push([job("during")])
        finally:
            postgres_server.start()
        idle.push([job("after")])
    assert payloads(take(store)) == ["before", "after"]


def test_a_crash_of_the_server_leaves_a_taken_job_with_its_owner(store, admin, postgres_server):
    store.push([job()])
    writer = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'"
    (pid,) = until(lambda: admin.execute(writer).fetchone())
    os.kill(pid, signal.SIGSTOP)  # Now only a commit that waits for it reaches the disk.
    try:
        assert len(take(store)) == 1
    finally:
        admin.close()
        os.kill(pid, signal.SIGKILL)
        postgres_server.kill()
        postgres_server.start()
    assert take(store) == []


def test_a_hung_server_raises_in_time(store, postgres_server, monkeypatch):
    store.push([job()])
    postgres_server.signal(signal.SIGSTOP)
    try:
        monkeypatch.setattr(postgres_connection, "TIMEOUT", 0.1)
        with pytest.raises(StoreError, match="not answered"):
            take(store)
    finally:
        monkeypatch.undo()
        postgres_server.signal(signal.SIGCONT)
    assert len(take(store)) == 1


def test_a_read_only_server_says_so(store, admin):
    admin.execute(f"ALTER DATABASE {admin.info.dbname} SET default_transaction_read_only = on")
    with pytest.raises(StoreError, match="read-only"):
        store.push([job()])


def test_a_frozen_decider_is_cut_off(store, postgres_url):
    with closing(PostgresBackend(postgres_url, "mail")) as other:
        taken = []

        def freeze(offer):
            other.renew("", "")
            taken.extend(take(other))
            return Decision(offer.jobs, {}, False)

        store.push([job()])
        with pytest.raises(StoreError):
            decide(store, freeze)
        assert [each.owner for each in store.get([taken[0].id])] == [other.me]


@pytest.mark.parametrize("fork", ["os.fork", "ctypes.PyDLL(None).fork"])
def test_a_child_leaves_its_parents_connection_alone(store, postgres_url, fork):
    source = f"""
    import ctypes, os, sys
    from glasspool.durable.backends.postgres import PostgresBackend
    from glasspool.durable.backends.protocol import NewJob

    store = PostgresBackend(sys.argv[1], "mail")
    store.survey()
    child = {fork}()
    for number in range(50):
        store.push([NewJob(f"{{child}}-{{number}}", "t", "", 0, "", "", "", "x", 0)])
    store.close()
    if child:
        os.wait()
    """
    assert run_python(source, postgres_url).stderr == ""
    assert len(take(store)) == 100


@pytest.mark.parametrize(
    "url",
    [
        "me:hunter2@HOST/nowhere",
        "HOST/nowhere?user=me&password=hunter2",
        "me:x@hunter2@HOST/db",
        "me:hunter2/x@HOST/db",
        "me:1/hunter2?x@HOST/db",
        "me:hunter2%zz@HOST/db",
        "me:hunter2@[HOST/db",
        "127.0.0.1:hunter2/db",
        "127.0.0.1?password=hunter2@HOST",
        "HOST/db?password=x&hunter2",
    ],
)
def test_no_password_shows(postgres_server, url):
    url = "postgresql://" + url.replace("HOST", f"127.0.0.1:{postgres_server.port}")
    with pytest.raises((ValueError, StoreError)) as caught:
        PostgresBackend(url, "mail").survey()
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_a_sequence_that_was_set_back_loses_no_job(store, admin):
    store.push([job() for _ in range(5)])
    admin.execute("SELECT setval('glasspool_seq', 1)")  # Logical replication copies no sequence.
    store.push([new := job()])
    with pytest.raises(StoreError, match="duplicate key"):
        store.tidy()
    assert store.get([new.id])
