"""Bad requests, bad answers and frozen processes."""

import json
import socket
import time
from contextlib import ExitStack

import pytest

from glasspool.attach import client, codec, routes, server
from glasspool.attach.errors import Gone, NotAnswering, Refused, VersionMismatch
from glasspool.attach.exchange import READ_TIMEOUT
from glasspool.attach.host import HostReader
from glasspool.attach.orders import parse_rate
from glasspool.attach.wire import Order, Snapshot
from glasspool.model.options import RateLimit
from glasspool.model.stats import Stats
from glasspool.model.trends import Point
from glasspool.observe.ledger import Total
from tests.attach.harness import GATED, final_report, found, remote
from tests.support import PATIENCE, until


def connect(pool):
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(PATIENCE)
    connection.connect(pool.members[0].process.path)
    return connection


def reply(connection):
    head, _, body = connection.recv(1 << 20).partition(b"\r\n\r\n")
    return int(head.split()[1]), json.loads(body)


def post(verb, body):
    return b"POST /v1/pools/ID/%s HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s" % (
        verb,
        len(body),
        body,
    )


BAD = {
    "not HTTP": (b"hello\n", 400, "not an HTTP request"),
    "binary": (bytes(range(256)), 400, "not an HTTP request"),
    "long head": (b"GET /" + b"a" * 20_000, 431, "at most"),
    "long body": (b"POST /v1/pools HTTP/1.1\r\nContent-Length: 9999999999\r\n\r\n", 413, "at most"),
    "bad length": (b"GET /v1/pools HTTP/1.1\r\nContent-Length: -1\r\n\r\n", 400, "Content-Length"),
    "no path": (b"GET /nothing HTTP/1.1\r\n\r\n", 404, "there is no GET"),
    "steering by GET": (b"GET /v1/pools/ID/stop HTTP/1.1\r\n\r\n", 404, "there is no GET"),
    "no pool": (b"GET /v1/pools/0 HTTP/1.1\r\n\r\n", 410, "has ended"),
    "version": (b"GET /v2/pools HTTP/1.1\r\n\r\n", 400, "version mismatch"),
    "not JSON": (post(b"stop", b"{"), 400, "not JSON"),
    "deep JSON": (post(b"stop", b"[" * 100_000), 400, "not JSON"),
    "not an object": (post(b"stop", b"[]"), 400, "cannot be []"),
    "misspelt field": (post(b"purge", b'{"tsk": "a"}'), 400, "unknown field tsk"),
    "missing field": (post(b"resize", b"{}"), 400, "max_workers"),
    "wrong type": (post(b"resize", b'{"max_workers": true}'), 400, "max_workers cannot be"),
    "out of range": (post(b"resize", b'{"max_workers": 0}'), 400, "max_workers"),
    "NaN": (post(b"drain", b'{"timeout": NaN}'), 400, "timeout cannot be"),
    "negative": (post(b"drain", b'{"timeout": -1}'), 400, "timeout must be"),
}


@pytest.mark.parametrize(("request_", "status", "words"), BAD.values(), ids=BAD)
def test_a_bad_request_is_refused_and_changes_nothing(make_pool, request_, status, words):
    local, pool = make_pool(), remote()
    with connect(pool) as connection:
        connection.sendall(request_.replace(b"/ID/", b"/%d/" % pool.members[0].last.id))
        got, body = reply(connection)
    assert got == status
    assert words in body["message"]
    assert pool.snapshot().stats == local.stats()
    assert (local.state, local.stats().max_workers) == ("running", 2)


def test_stalled_requests_hold_up_nobody_and_are_refused(make_pool):
    make_pool()
    pool = remote()
    with ExitStack() as stack:
        stalled = [stack.enter_context(connect(pool)) for _ in range(100)]
        stalled[-1].sendall(b"GET /v1/po")
        began = time.monotonic()
        assert pool.snapshot().stats.name == "mail"
        assert time.monotonic() - began < READ_TIMEOUT
        assert {reply(connection)[0] for connection in stalled} == {408}


def test_requests_beyond_the_bound_are_refused_until_there_is_room(make_pool, monkeypatch):
    make_pool()
    pool = remote()
    monkeypatch.setattr(server, "MAX_REQUESTS", 3)
    with ExitStack() as stack:
        stalled = [stack.enter_context(connect(pool)) for _ in range(4)]
        assert reply(stalled[-1])[0] == 503
    until(lambda: found("mail"))


def test_a_request_may_arrive_in_pieces(make_pool):
    local, pool = make_pool(), remote()
    with connect(pool) as connection:
        for byte in post(b"resize", b'{"max_workers": 5}').replace(
            b"ID", b"%d" % pool.members[0].last.id
        ):
            connection.sendall(bytes([byte]))
        assert reply(connection)[0] == 200
    assert local.stats().max_workers == 5


def test_a_version_mismatch_says_so(make_pool, monkeypatch):
    make_pool()
    pool = remote()
    monkeypatch.setattr(client, "VERSION", 2)
    with pytest.raises(VersionMismatch, match="speaks protocol 1 and this command speaks 2"):
        pool.steer(Order("pause"))
    (error,) = HostReader().refresh().silent.values()
    assert isinstance(error, VersionMismatch)


def test_a_frozen_process_costs_one_timeout_and_hides_no_other(program, make_pool):
    program(GATED).freeze()
    make_pool(name="alive")
    pools = HostReader().refresh(timeout=1)
    assert [pool.name for pool in pools.members] == ["alive"]
    assert [type(error) for error in pools.silent.values()] == [NotAnswering]


def test_an_action_that_timed_out_is_not_done_when_the_process_thaws(program):
    child, pool = program(GATED), remote()
    child.freeze()
    with pytest.raises(NotAnswering):
        pool.members[0].process.ask(
            Snapshot, "POST", f"/pools/{pool.members[0].last.id}/stop", timeout=0.1
        )
    child.thaw()
    assert pool.steer(Order("pause")).complete
    assert pool.snapshot().stats.state == "paused"


def test_a_follower_hears_of_a_killed_process(program):
    child = program(GATED)
    with remote() as pool:
        pool.follow()
        assert pool.wait(0.01)
        child.kill()
        assert isinstance(final_report(pool), Gone)


def test_a_draining_pool_refuses_to_pause_or_resume(program):
    program(GATED)
    pool = remote()
    with pool:
        pool.shut_down("drain")
        for verb in ("pause", "resume"):
            with pytest.raises(Refused, match="shutting down"):
                pool.steer(Order(verb))


def test_stats_cross_the_socket_unchanged(make_pool):
    local = make_pool(max_queue=9, rate_limit=RateLimit(1000, 2.5))
    assert list(local.map(abs, range(5))) == list(range(5))
    local.wait_idle()
    process = remote().members[0].process
    assert process.ask(list[Stats], "GET", "/stats") == [local.stats()]
    (totals,) = (one for one in process.ask(list[Total], "GET", "/totals") if one.name == "mail")
    assert isinstance(totals, Stats)
    assert totals.tasks["abs"].run.count >= 5


def test_extra_fields_from_a_newer_process_are_passed_over(make_pool):
    make_pool().submit(abs, 1).result()
    shot = remote().snapshot()
    newer = codec.plain(shot)
    for record in (newer, newer["stats"], newer["stats"]["tasks"]["abs"]):
        record["from_the_future"] = {"nested": [1]}
    assert codec.typed(Snapshot, newer) == shot


def test_a_number_that_no_chart_could_draw_is_refused():
    point = codec.plain(Point(1, 0, 0, float("nan"), 0, None, None))
    with pytest.raises(ValueError, match="succeeded cannot be nan"):
        codec.typed(Point, point)


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("10/s", RateLimit(10)),
        (" 600 / MIN ", RateLimit(600, 60)),
        ("5/30s", RateLimit(5, 30)),
        ("3 per hour", RateLimit(3, 3600)),
        ("0.5/s", RateLimit(1, 2)),
        ("1/0.25s", RateLimit(1, 0.25)),
        ("Off", None),
    ],
)
def test_rates_as_people_type_them(text, limit):
    assert parse_rate(text) == limit
    assert limit is None or parse_rate(str(limit)) == limit


@pytest.mark.parametrize("text", ["", "10", "0/s", "-1/s", "1/0s", "2.5/s", "1.000/s", "1,5/s"])
def test_unclear_rates_are_refused(text):
    with pytest.raises(ValueError, match=r"rate|whole number|greater than 0"):
        parse_rate(text)


def test_a_blocked_log_does_not_keep_a_pool_from_being_steered(make_pool, gate, monkeypatch):
    monkeypatch.setattr(routes, "LOG_TIMEOUT", 0.01)
    local = make_pool()
    local.subscribe(lambda event: event.name == "pool.steered" and gate.wait())
    assert remote().steer(Order("pause")).complete
    with remote() as pool:
        pool.shut_down("stop")
        assert final_report(pool).complete


@pytest.mark.parametrize("how", ["drain", "stop"])
def test_the_door_is_closed_when_the_client_hears_yes(how, make_pool, gate, monkeypatch):
    monkeypatch.setattr(routes, "LOG_TIMEOUT", 0.1)
    local = make_pool()
    local.subscribe(lambda event: event.name == "pool.steered" and gate.wait())
    with remote() as pool:
        pool.shut_down(how)
        assert local.closed
        assert final_report(pool).complete
