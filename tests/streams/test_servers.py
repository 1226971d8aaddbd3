"""Addresses, passwords and options; TLS, Sentinel and a cluster."""

import subprocess
import traceback
from contextlib import suppress

import pytest
import redis

from benchmarks.streams_redis import RedisServer, unused_port
from glasspool import Pool, StoreError
from glasspool.streams import Consumer, StreamError
from tests.streams.helpers import Seen, fail
from tests.support import needs, run_python, until

pytestmark = needs("redis-server")

SECRET = "hunter2"


def round_trip(rig, url, client, stream="s"):
    """An entry dies, is replayed and succeeds."""
    seen, pool = Seen(), rig.pool()
    task = pool.task(lambda m: (seen(m), len(seen) > 1 or fail(m)))
    with rig.consumer(task, url, stream=stream) as consumer:
        client.xadd(stream, {"n": b"\xff"})
        until(pool.dead_letters)
        assert pool.replay() == 1
        until(lambda: consumer.stats().acknowledged)
    assert [message.raw for message in seen] == [{b"n": b"\xff"}] * 2
    assert not rig.named("disconnected")


def refusal(rig, url, kind=StreamError):
    pool = rig.pool()
    with pytest.raises(kind) as caught:
        rig.consume(pool.task(Seen()), url)
    assert SECRET not in "".join(traceback.format_exception(caught.value))
    assert pool.stats().streams == ()
    return str(caught.value)


def test_a_wrong_address_is_a_clear_error(rig):
    rig.server.kill()
    text = refusal(rig, f"redis://:{SECRET}@127.0.0.1:{rig.server.port}/3")
    assert f"cannot join group 'g' of stream 's' on 127.0.0.1:{rig.server.port}/3" in text
    assert "that Redis is running" in text


@pytest.mark.parametrize("login", ["", f":{SECRET}@", f"{SECRET}@"])
def test_a_wrong_password_is_a_clear_error(rig_on, login):
    rig = rig_on(password="right")
    assert "the password" in refusal(rig, f"redis://{login}127.0.0.1:{rig.server.port}")


def test_the_right_password_works_and_is_never_shown(rig_on):
    rig = rig_on(password=f"{SECRET}/#")
    url = f" redis://:{SECRET}%2F%23@127.0.0.1:{rig.server.port}/0\r\n"
    round_trip(rig, url, rig.redis)
    assert SECRET not in repr((rig.events, rig.consumer(rig.pool().task(fail), url)))


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("{secret}@{place}", "must look like"),
        ("http://:{secret}@{place}", "must look like"),
        ("redis://:{secret}", "must look like"),
        ("redis://127.0.0.1:{secret}", "must look like"),
        ("redis://:{secret}/x@{place}", "%2F"),
        ("redis://:1#{secret}@{place}", "%23"),
        ("redis://:1?{secret}@{place}", "%3F"),
        ("redis://:{secret}@{place}/jobs", "not a database number"),
        ("redis://{place}?passwd={secret}", "an option"),
    ],
)
def test_a_malformed_url_is_refused_without_quoting_it(rig, url, words):
    url = url.format(secret=SECRET, place=f"127.0.0.1:{rig.server.port}")
    assert words in refusal(rig, url, ValueError)


@pytest.mark.parametrize("key", ["s", "{s}:dead:g"])
def test_a_key_of_another_type_is_a_clear_error(rig, key):
    rig.redis.lpush(key, "x")
    assert f"the key {key} holds a list, not a stream" in refusal(rig, None)


def test_the_documented_acl_is_enough_and_less_is_a_clear_error(rig):
    rules = ["on", ">pw", "~s", "+@stream", "+@scripting", "+@connection"]
    rig.redis.execute_command("ACL", "SETUSER", "w", *rules, "+type", "+exists", "+time")
    url = f"redis://w:pw@127.0.0.1:{rig.server.port}"
    assert "NoPermissionError" in refusal(rig, url)
    rig.redis.execute_command("ACL", "SETUSER", "w", "~{s}:dead:*")
    round_trip(rig, url, rig.redis)


@pytest.mark.parametrize(
    "options",
    [{"claim_after": 0}, {"claim_after": "60"}, {"max_deliveries": 1}, {"stream": ""}, {"name": 1}],
    ids=str,
)
def test_a_bad_option_is_named(rig, options):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(options))} must be"):
        rig.consumer(rig.pool().task(fail), **options)


def test_a_plain_function_or_an_async_client_is_refused(rig):
    with pytest.raises(TypeError, match=r"pool\.task"):
        Consumer(fail, rig.server.url, stream="s", group="g")
    client = redis.asyncio.Redis.from_url(rig.server.url, password=SECRET)
    assert "redis.asyncio" in refusal(rig, client, TypeError)


def test_without_redis_py_the_error_names_what_to_install():
    done = run_python("import sys; sys.modules['redis'] = None; import glasspool.streams")
    assert "pip install 'redis>=5.3'" in done.stderr


def test_a_unix_socket(rig_on, tmp_path_factory):
    path = tmp_path_factory.mktemp("u") / "r"
    rig = rig_on("--unixsocket", path)
    round_trip(rig, f"unix://{path}", rig.redis)


@needs("openssl")
def test_tls(rig_on, tmp_path):
    key, cert, port = tmp_path / "key", tmp_path / "cert", unused_port()
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test"
    names = "-addext", "subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*request.split(), *names, "-keyout", key, "-out", cert], check=True, capture_output=True
    )
    rig = rig_on(
        *("--tls-port", port, "--tls-auth-clients", "no"),
        *("--tls-key-file", key, "--tls-cert-file", cert),
    )
    assert "certificate verify failed" in refusal(rig, f"rediss://127.0.0.1:{port}")
    assert "needs TLS" in refusal(rig, f"redis://127.0.0.1:{port}")
    round_trip(rig, f"rediss://127.0.0.1:{port}?ssl_ca_certs={cert}", rig.redis)


def test_sentinel_and_a_failover(rig_on):
    rig = rig_on("--repl-diskless-sync-delay", 0)
    replica = rig_on("--replicaof", "127.0.0.1", rig.server.port)
    until(lambda: replica.redis.info()["master_link_status"] == "up")
    watcher = rig.stack.enter_context(
        RedisServer(
            *("--sentinel", "monitor", "main", "127.0.0.1", rig.server.port, 1),
            *("--sentinel", "down-after-milliseconds", "main", 500),
        )
    )
    client = redis.Sentinel([("127.0.0.1", watcher.port)]).master_for("main")
    round_trip(rig, client, client, "other")
    assert "read only" in refusal(rig, replica.server.url)

    gate = rig.gate()
    rig.fill(10)
    rig.consume(rig.pool(2).task(gate), client)
    until(lambda: len(gate) == 2 and replica.redis.exists("s") and len(replica.pending()) == 2)
    until(lambda: [r for r in watcher.client.sentinel_slaves("main") if r["slave-repl-offset"]])
    rig.server.kill()
    gate.open.set()
    until(lambda: len(gate) == 10)
    replica.emptied()
    assert gate.numbers == list(range(10))


def test_a_cluster_of_three(rig_on):
    ports = [unused_port() for _ in range(3)]
    nodes = [rig_on("--cluster-enabled", "yes", "--cluster-port", port) for port in ports]
    rig = nodes[0]
    for index, node in enumerate(nodes):
        slots = range(16384)[index * 5462 : (index + 1) * 5462]
        node.redis.execute_command("CLUSTER", "ADDSLOTSRANGE", slots[0], slots[-1])
        node.redis.execute_command("CLUSTER", "MEET", "127.0.0.1", rig.server.port, ports[0])

    def ready(node):
        with suppress(redis.RedisError):
            return node.redis.cluster("INFO")["cluster_state"] == "ok"

    until(lambda: all(map(ready, nodes)))
    client = rig.stack.enter_context(redis.RedisCluster.from_url(rig.server.url))
    for stream in ("a", "b", "c", "{tagged}:jobs"):
        round_trip(rig, client, client, stream)
    assert all(node.redis.dbsize() for node in nodes)
    assert "give Consumer a redis.RedisCluster" in refusal(rig, nodes[1].server.url)
    pool = Pool(name="mail", store=rig.server.url, produce_only=True)
    rig.stack.callback(pool.stop)
    with pytest.raises(StoreError, match="This is a node of a cluster"):
        pool.task(abs).push(1)
