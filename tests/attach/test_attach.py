"""The life of a process's socket."""

import gc
import os
import signal
import threading
import weakref

import pytest

from glasspool import Pool
from glasspool.attach import folder
from glasspool.attach.client import processes
from glasspool.attach.errors import UnsafeFolder
from tests.attach.harness import GATED, final_report, found, remote
from tests.support import run_python, until


def sockets(home):
    return [name for name in os.listdir(home) if name.endswith(".sock")]


def attach_threads():
    return {thread for thread in threading.enumerate() if thread.name == "glasspool-attach"}


def test_the_socket_and_its_thread_go_with_the_last_pool(home):
    before = attach_threads()
    with Pool(name="a"), Pool(name="b"):
        assert [pool.name for pool in found()] == ["a", "b"]
        assert len(sockets(home)) == 1
    assert found() == []
    until(lambda: not os.listdir(home) and not attach_threads() - before)


def test_short_lived_pools_share_one_server_and_are_not_kept():
    before, engines = attach_threads(), []
    for _ in range(300):
        with Pool(1, name="brief", registry=None) as pool:
            engines.append(weakref.ref(pool._engine))
    assert len(attach_threads() - before) <= 2
    del pool
    until(lambda: gc.collect() >= 0 and not any(engine() for engine in engines))


def test_the_instance_outlasts_the_socket(home):
    with Pool():
        (first,) = processes()
    until(lambda: not os.listdir(home))
    with Pool():
        assert processes() == [first]


@pytest.mark.parametrize("value", ["0", "false", " OFF "])
def test_the_variable_turns_it_off(home, monkeypatch, value):
    monkeypatch.setenv("GLASSPOOL_ATTACH", value)
    with Pool():
        assert os.listdir(home) == []


def test_the_option_turns_it_off(home):
    with Pool(attach=False):
        assert os.listdir(home) == []


def test_the_default_folder_ignores_the_session(monkeypatch):
    monkeypatch.delenv("GLASSPOOL_RUNTIME_DIR")
    plain = folder.runtime_folder()
    for name in ("TMPDIR", "XDG_RUNTIME_DIR", "HOME", "USER"):
        monkeypatch.setenv(name, "/elsewhere")
    assert folder.runtime_folder() == plain
    assert plain.endswith(f"/glasspool-{os.geteuid()}")


@pytest.mark.parametrize("fault", ["0755", "symbolic link", "belongs to user", "not a folder"])
def test_neither_end_uses_an_unsafe_folder(home, monkeypatch, caplog, fault):
    real, chosen = os.path.join(home, "real"), os.path.join(home, "other")
    os.mkdir(real, 0o700)
    if fault == "0755":
        os.chmod(chosen := real, 0o755)
    elif fault == "symbolic link":
        os.symlink(real, chosen)
    elif fault == "not a folder":
        open(chosen, "w").close()
    else:
        chosen, stranger = real, os.geteuid() + 1
        monkeypatch.setattr(os, "geteuid", lambda: stranger)
    monkeypatch.setenv("GLASSPOOL_RUNTIME_DIR", chosen + "/")
    for _ in range(2):
        with Pool() as pool:
            assert pool.submit(abs, -1).result() == 1
            assert os.listdir(real) == []
    (warning,) = caplog.records
    assert fault in caplog.text
    assert warning.levelname == "WARNING"
    with pytest.raises(UnsafeFolder, match=fault):
        processes()


def test_a_path_too_long_for_a_socket_costs_only_a_warning(home, monkeypatch, caplog):
    monkeypatch.setenv("GLASSPOOL_RUNTIME_DIR", os.path.join(home, "x" * 120))
    with Pool() as pool:
        assert pool.submit(abs, -1).result() == 1
    assert "too long" in caplog.text


def test_a_removed_socket_comes_back(home, make_pool):
    make_pool()
    os.unlink(processes()[0].path)
    os.rmdir(home)
    assert remote().name == "mail"


def test_a_client_removes_the_socket_of_a_killed_process(home, program):
    child = program(GATED)
    child.kill()
    child.wait()
    assert len(sockets(home)) == 1
    assert found() == []
    assert sockets(home) == []


def test_so_does_the_next_server(home, program, make_pool):
    child = program(GATED)
    (stale,) = sockets(home)
    child.kill()
    child.wait()
    make_pool()
    until(lambda: stale not in os.listdir(home))


def test_it_answers_while_a_pool_drains_at_exit_and_is_then_removed(home, program):
    child = program("""
        pool = Pool(1, name="late")
        pool.submit(sys.stdin.readline)
        print("ready")
    """)
    pool = remote("late")
    until(lambda: pool.snapshot().stats.state == "draining")
    with pool:
        pool.follow()
        child.go()
        assert final_report(pool).complete
    assert child.wait() == 0
    assert child.stderr.read() == ""
    assert os.listdir(home) == []


def test_an_exit_that_leaves_a_hung_job_says_so_and_removes_the_socket(home, program):
    child = program("""
        pool = Pool(1, name="hung", shutdown_timeout=0.05)
        pool.submit(threading.Event().wait)
        print("ready")
        sys.stdin.readline()
    """)
    with remote() as pool:
        pool.follow()
        child.go()
        ending = final_report(pool)
    assert (ending.complete, ending.still_running) == (False, 1)
    child.wait()
    assert sockets(home) == []


def test_a_forked_child_has_its_own_socket_and_leaves_its_parents(home, program):
    parent = program("""
        import multiprocessing
        pool = Pool(1, name="shared")
        def child():
            pool.submit(abs, 1).result()
            print("ready")
            os.read(lines, 1)
        lines = os.dup(0)
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        print("joined")
        os.read(lines, 1)
    """)
    assert len({process.instance for process in processes()}) == len(found()) == 2
    parent.go()
    assert parent.line() == "joined"
    assert len(sockets(home)) == 1
    assert remote().snapshot().pid == parent.pid


def test_a_forked_child_does_not_keep_a_dead_parents_socket_alive(program):
    parent = program("""
        pool = Pool(1)
        if not os.fork():
            print("ready")
        sys.stdin.readline()
        os._exit(0)
    """)
    parent.send_signal(signal.SIGKILL)
    parent.wait()
    assert processes() == []


def test_a_pool_imports_no_client_and_no_dashboard():
    result = run_python("""
        import sys, glasspool
        glasspool.Pool(registry=None).drain()
        print(*{"textual", "click", "http.client", "http.server"} & set(sys.modules))
    """)
    assert (result.stdout, result.stderr) == ("\n", "")


def test_on_windows_a_pool_is_quiet_and_a_command_says_what_it_needs(home):
    result = run_python("""
        import logging, os, socket, sys
        from click.testing import CliRunner
        import glasspool
        sys.platform, sys.modules["fcntl"], sys.modules["pwd"] = "win32", None, None
        del socket.AF_UNIX, os.geteuid
        with glasspool.Pool(registry=None) as pool:
            assert pool.submit(abs, -1).result() == 1
        from glasspool.cli.main import main
        assert "top" in CliRunner().invoke(main, ["--help"]).output
        for name in set(main.list_commands(None)) - {"run", "consume"}:
            said = CliRunner().invoke(main, [name], catch_exceptions=False)
            assert (said.exit_code, "needs Unix sockets" in said.output) == (1, True), name
    """)
    assert (result.returncode, result.stderr, os.listdir(home)) == (0, "", [])
