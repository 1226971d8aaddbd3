"""`classify` on what real clients raise against servers on the loopback address."""

import asyncio
import errno
import socket
import socketserver
import sqlite3
import struct
import threading
import time
import urllib.request
from contextlib import closing, contextmanager
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import aiohttp
import anthropic
import asyncpg
import boto3
import botocore.config
import httpx
import openai
import psycopg
import psycopg2
import pymysql
import pytest
import redis
import requests
import sqlalchemy
import urllib3

from glasspool import Breaker, JobTimeout, Pool, RetryAfter, classify
from glasspool.model.classify import retry_after
from tests.support import free_port

SHORT = 0.05


@contextmanager
def serving(handler):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handler) as server:
        server.daemon_threads, server.handle_error = True, lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def raised(call, *args):
    try:
        call(*args)
    except Exception as error:
        return error
    pytest.fail("the call raised nothing")


@pytest.fixture(autouse=True)
def _only_loopback(monkeypatch):
    """The name "nowhere.invalid" fails to resolve, and no resolver is asked."""
    resolve = socket.getaddrinfo

    def getaddrinfo(host, *args, **kwargs):
        if host != "127.0.0.1" and host != b"127.0.0.1":
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("no_proxy", "*")


def http_handler(behaviour):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if behaviour == "reset":
                self.connection.setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                )
                self.connection.close()
            elif behaviour in ("hang", "stall", "cut"):
                if behaviour != "hang":
                    self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n{")
                if behaviour != "cut":
                    self.rfile.read()
            elif behaviour != "close":
                status, code = behaviour if isinstance(behaviour, tuple) else (behaviour, "Error")
                body = f'{{"__type": "{code}"}}'
                head = f"HTTP/1.0 {status} X\r\nRetry-After: 7\r\nContent-Length: {len(body)}"
                self.wfile.write(f"{head}\r\n\r\n{body}".encode())

    return Handler


def by_urllib(url, timeout):
    with urllib.request.build_opener().open(url, b"", timeout) as reply:
        reply.read()


def by_urllib3(url, timeout):
    retries = urllib3.Retry(0, status_forcelist=range(400, 600), allowed_methods=None)
    with urllib3.PoolManager() as http:
        http.request("POST", url, timeout=timeout, retries=retries)


def by_aiohttp(url, timeout):
    async def call():
        connector = aiohttp.TCPConnector(resolver=aiohttp.ThreadedResolver())
        async with aiohttp.ClientSession(connector=connector, raise_for_status=True) as session:
            await (await session.post(url, timeout=aiohttp.ClientTimeout(timeout))).read()

    asyncio.run(call())


def by_async_httpx(url, timeout):
    async def call():
        async with httpx.AsyncClient(verify=False) as client:
            (await client.post(url, timeout=timeout)).raise_for_status()

    asyncio.run(call())


def by_openai(url, timeout):
    with openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=timeout) as client:
        client.chat.completions.create(model="m", messages=[])


def by_anthropic(url, timeout):
    with anthropic.Anthropic(
        base_url=url, api_key="none", max_retries=0, timeout=timeout
    ) as client:
        client.messages.create(model="m", messages=[], max_tokens=1)


def by_boto3(url, timeout):
    config = botocore.config.Config(read_timeout=timeout, retries={"total_max_attempts": 1})
    keys = {"aws_access_key_id": "none", "aws_secret_access_key": "none"}
    boto3.client("kinesis", "us-east-1", endpoint_url=url, config=config, **keys).list_streams()


HTTP_CLIENTS = {
    "requests": lambda url, timeout: requests.post(url, timeout=timeout).raise_for_status(),
    "httpx": lambda url, timeout: httpx.post(url, timeout=timeout, verify=False).raise_for_status(),
    "async httpx": by_async_httpx,
    "urllib": by_urllib,
    "urllib3": by_urllib3,
    "aiohttp": by_aiohttp,
    "openai": by_openai,
    "anthropic": by_anthropic,
    "boto3": by_boto3,
}
REPLIES = {
    "overloaded": (429, 529),
    "unreachable": (502, 503),
    "failed": (408, 500, 504, "hang", "stall", "cut", "close", "reset"),
    "rejected": (400, 401, 404),
}


def error_of(client, behaviour):
    timeout = SHORT if behaviour in ("hang", "stall") else 20
    with serving(http_handler(behaviour)) as port:
        return raised(HTTP_CLIENTS[client], f"http://127.0.0.1:{port}", timeout)


@pytest.mark.parametrize("client", HTTP_CLIENTS)
def test_the_errors_of_an_http_client(client):
    expected = {behaviour: kind for kind, some in REPLIES.items() for behaviour in some}
    errors = {behaviour: error_of(client, behaviour) for behaviour in expected}
    for host in ("127.0.0.1", "nowhere.invalid"):
        errors[host] = raised(HTTP_CLIENTS[client], f"http://{host}:{free_port()}", 20)
        expected[host] = "unreachable"
    assert {behaviour: classify(error) for behaviour, error in errors.items()} == expected
    assert retry_after(errors[429]) == (0 if client == "urllib3" else 7)  # It keeps no reply.
    assert retry_after(errors["close"]) == 0


@pytest.mark.parametrize(
    "reply",
    [
        (400, "ThrottlingException"),
        (400, "ProvisionedThroughputExceededException"),
        (503, "SlowDown"),
    ],
)
def test_aws_throttling_codes_outrank_their_status(reply):
    assert classify(error_of("boto3", reply)) == "overloaded"


def answering(*replies, greeting=b""):
    """A server that sends each reply after one read, and then closes."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.sendall(greeting)
            for reply in replies:
                self.request.recv(65536)
                self.request.sendall(reply)

    return Handler


def postgres_message(tag, body):
    return tag + struct.pack("!i", len(body) + 4) + body


def postgres_error(state, text):
    return postgres_message(b"E", f"SERROR\0C{state}\0M{text}\0\0".encode())


POSTGRES_READY = postgres_message(b"Z", b"I")
POSTGRES_WELCOME = b"".join(
    [
        postgres_message(b"R", bytes(4)),
        postgres_message(b"S", b"client_encoding\0UTF8\0"),
        postgres_message(b"S", b"DateStyle\0ISO\0"),
        postgres_message(b"S", b"server_version\x0015.0\0"),
        POSTGRES_READY,
    ]
)


def by_dbapi(module):
    def query(port):
        dsn = f"host=127.0.0.1 port={port} user=u sslmode=disable gssencmode=disable"
        with closing(module.connect(dsn)) as connection:
            connection.autocommit = True
            connection.cursor().execute("select 1")

    return query


def by_asyncpg(port):
    async def query():
        connection = await asyncpg.connect(host="127.0.0.1", port=port, user="u", ssl=False)
        try:
            await connection.execute("select 1")
        finally:
            connection.terminate()

    asyncio.run(query())


POSTGRES_CLIENTS = {
    "psycopg": by_dbapi(psycopg),
    "psycopg2": by_dbapi(psycopg2),
    "asyncpg": by_asyncpg,
}


@pytest.mark.parametrize("client", POSTGRES_CLIENTS.values(), ids=POSTGRES_CLIENTS)
@pytest.mark.parametrize(
    ("replies", "kind"),
    [
        ([postgres_error("53300", "sorry, too many clients already")], "overloaded"),
        ([postgres_error("57P03", "the database system is starting up")], "unreachable"),
        ([POSTGRES_WELCOME, b""], "failed"),
        ([POSTGRES_WELCOME, postgres_error("40P01", "deadlock") + POSTGRES_READY, b""], "failed"),
        ([POSTGRES_WELCOME, postgres_error("23505", "a twin") + POSTGRES_READY, b""], "rejected"),
        (None, "unreachable"),
    ],
    ids=["full", "starting", "closed", "deadlock", "duplicate", "down"],
)
def test_the_errors_of_a_postgresql_driver(client, replies, kind):
    with serving(answering(*replies or ())) as port:
        assert classify(raised(client, port if replies else free_port())) == kind


@pytest.mark.parametrize(
    ("code", "kind"),
    [(1040, "overloaded"), (1045, "rejected"), (0, "failed"), (None, "unreachable")],
)
def test_the_errors_of_pymysql(code, kind):
    body = b"\xff" + struct.pack("<H", code or 0) + b"#08004no"
    greeting = struct.pack("<I", len(body)) + body if code else b""
    with serving(answering(greeting=greeting)) as port:
        port = free_port() if code is None else port
        assert classify(raised(lambda: pymysql.connect(host="127.0.0.1", port=port))) == kind


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (b"-ERR max number of clients reached\r\n", "overloaded"),
        (b"-LOADING Redis is loading the dataset in memory\r\n", "unreachable"),
        (b"", "failed"),
        (None, "unreachable"),
    ],
)
def test_the_errors_of_redis(reply, kind):
    with serving(answering(reply or b"")) as port:
        url = f"redis://127.0.0.1:{free_port() if reply is None else port}"
        with redis.Redis.from_url(url) as client:
            assert classify(raised(client.ping)) == kind


def test_the_errors_of_sqlite_and_sqlalchemy(tmp_path):
    path = tmp_path / "rows.db"
    engine = sqlalchemy.create_engine(
        f"sqlite:///{path}",
        pool_size=1,
        max_overflow=0,
        pool_timeout=0.001,
        connect_args={"timeout": 0},
    )
    with engine.connect() as first, closing(sqlite3.connect(path, timeout=0)) as second:
        assert classify(raised(engine.connect)) == "overloaded"
        first.exec_driver_sql("create table rows (n unique)")
        first.exec_driver_sql("insert into rows values (1)")
        assert classify(raised(first.exec_driver_sql, "insert into rows values (1)")) == "rejected"
        assert classify(raised(second.execute, "insert into rows values (2)")) == "overloaded"
    engine.dispose()
    for driver in ("postgresql+psycopg", "postgresql+psycopg2", "mysql+pymysql"):
        down = sqlalchemy.create_engine(f"{driver}://u@127.0.0.1:{free_port()}/db")
        assert classify(raised(down.connect)) == "unreachable"


def test_an_empty_connection_pool_is_overload():
    with urllib3.HTTPConnectionPool("127.0.0.1", free_port(), maxsize=1, block=True) as pool:
        pool.pool.get()
        assert classify(raised(lambda: pool.urlopen("GET", "/", pool_timeout=0))) == "overloaded"
    connections = redis.BlockingConnectionPool(1, 0.001, host="127.0.0.1", port=free_port())
    connections.pool.get()
    assert classify(raised(connections.get_connection)) == "overloaded"


def while_handling(inner, outer):
    outer.__context__ = inner
    return outer


class Hostile(Exception):
    def __getattr__(self, name):
        raise RuntimeError(name)


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (RetryAfter(1), "overloaded"),
        (OSError(errno.EMFILE, "Too many open files"), "overloaded"),
        (ConnectionError("down"), "unreachable"),
        (ConnectionRefusedError(), "unreachable"),
        (ExceptionGroup("tasks", [ConnectionRefusedError()]), "unreachable"),
        (while_handling(ConnectionRefusedError(), RuntimeError("wrapped")), "unreachable"),
        (while_handling(ConnectionRefusedError(), KeyError("a bug in the handler")), "unknown"),
        (while_handling(ConnectionRefusedError(), JobTimeout()), "failed"),
        (BrokenPipeError(), "failed"),
        (TimeoutError(), "failed"),
        (FileNotFoundError(errno.ENOENT, "Connection refused.txt"), "unknown"),
        (ValueError("Connection refused", 429), "unknown"),
        (SystemExit(2), "unknown"),
        (Hostile(), "unknown"),
    ],
    ids=repr,
)
def test_the_errors_of_python_itself(error, kind):
    assert classify(error) == kind


def test_an_error_that_causes_itself_is_unknown():
    error = Exception()
    error.__cause__ = error
    assert classify(error) == "unknown"


def refusal(header, status=429):
    error = Exception()
    error.response = SimpleNamespace(status_code=status, headers={"Retry-After": header})
    return error


@pytest.mark.parametrize(
    ("header", "seconds"),
    [("0.5", 0.5), ("86400", 600), ("inf", 600), ("-1", 0), ("nan", 0), ("soon", 0), ("1:2", 0)],
)
def test_a_retry_after_header_is_bounded(header, seconds):
    assert retry_after(refusal(header)) == seconds


def test_a_retry_after_header_may_be_a_date():
    assert 10 < retry_after(refusal(formatdate(time.time() + 60, usegmt=True))) <= 60


def attempts(error, **options):
    """How often a job that always raises `error` runs, and the events that it causes."""
    events = []

    def fail():
        raise error

    with Pool(1) as pool:
        pool.subscribe(events.append)
        job = pool.task(fail, **{"retries": 2, "backoff": 0, **options}).submit()
        assert job.exception() is error
    return job.attempts, events


@pytest.mark.parametrize(
    ("error", "runs"), [(TimeoutError(), 3), (refusal("0", 404), 1), (KeyError(), 1)]
)
def test_retry_on_transient(error, runs):
    assert attempts(error, retry_on="transient")[0] == runs


def test_a_policys_classify_goes_first_and_may_pass():
    options = {"retry_on": "transient", "classify": lambda e: "failed" if e.args else None}
    assert [attempts(e, **options)[0] for e in (KeyError(1), KeyError(), TimeoutError())] == [
        3,
        1,
        3,
    ]


@pytest.mark.parametrize("mistake", [lambda error: "down", lambda error: 1 / 0])
def test_a_classify_that_goes_wrong_is_reported_and_costs_no_retry(mistake):
    runs, events = attempts(TimeoutError(), retry_on="transient", classify=mistake)
    assert runs == 3
    assert any(event.detail == "classify raised" for event in events)


@pytest.mark.parametrize("breaker", [True, Breaker(1, on=Exception)])
def test_a_rejection_is_never_excused(breaker):
    assert attempts(refusal("0", 400), breaker=breaker)[0] == 3


def test_a_retry_waits_for_retry_after():
    _, events = attempts(refusal("0.03"))
    assert [event.delay for event in events if event.name == "job.retrying"] == [0.03, 0.03]


def test_a_misspelt_retry_on_names_the_right_word():
    with pytest.raises(TypeError, match="'transient', an exception type"):
        Pool(retry_on="transiant")
