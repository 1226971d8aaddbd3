"""A failure's text is Python's own, and what is kept of it pins nothing."""

import dataclasses
import gc
import http.server
import json
import pickle
import subprocess
import sys
import threading
import traceback
import urllib.error
import urllib.request
import weakref
from concurrent.futures import Future
from contextlib import suppress

import pytest

from glasspool import RetryAfter
from glasspool.model.failure import Failure
from glasspool.model.text import clip


class Heavy:
    status = 503


def caught(fn, *args):
    try:
        fn(*args)
    except BaseException as error:
        return Failure.of(error)
    pytest.fail("it did not raise")


def throw(error, local=None):
    raise error


def chained(explicit):
    try:
        {}["missing"]
    except KeyError as error:
        if explicit:
            raise ValueError("two\nlines") from error
        throw(OSError(2, "gone", "file.txt"))


def noted():
    try:
        throw(ValueError())
    except ValueError as error:
        error.add_note("stuck at:\n  line 3")
        raise error


def recurse():
    recurse()


@pytest.mark.parametrize(
    "fn",
    [
        *(lambda: chained(True), lambda: chained(False), noted, recurse),
        *(lambda: json.laods, lambda: jsno, lambda: json.loads("{")),  # noqa: F821
        lambda: compile("a b", "rules.py", "exec"),
        lambda: throw(ExceptionGroup("both", [caught(noted).error, KeyError(1)])),
    ],
)
def test_the_text_is_pythons_own_the_first_time_and_the_next(fn):
    for _ in range(2):
        failure = caught(fn)
        assert failure.traceback == "".join(traceback.format_exception(failure.error))


def test_glasspools_leading_frames_are_left_out():
    class Odd:
        def __len__(self):
            raise ValueError("odd")

    try:
        clip(Odd())
    except ValueError as error:
        failure = Failure.of(error.with_traceback(error.__traceback__.tb_next))
    assert [frame.name for frame in traceback.extract_tb(failure.error.__traceback__)] == [
        "__len__"
    ]
    assert "text.py" not in failure.traceback


def depth(error):
    return len(list(traceback.walk_tb(error.__traceback__)))


def test_a_shared_exception_shows_this_raise_and_its_origin():
    def log_in():
        raise ConnectionError("login failed")

    def first():
        token.result()

    def second():
        token.result()

    token = Future()
    token.set_exception(caught(log_in).error)
    failure = [caught(job) for job in [first, second] * 50 + [second]][-1]
    counts = [failure.traceback.count(f"in {name}\n") for name in ("first", "second", "log_in")]
    assert counts == [0, 1, 1]
    assert depth(failure.error) < 10


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_shared_exception_stays_short_among_many_threads(wrapped):
    token, longest = Future(), []
    token.set_exception(ConnectionError("login failed"))

    def job():
        try:
            token.result()
        except ConnectionError as error:
            if wrapped:
                raise RuntimeError from error
            raise

    def work():
        texts = {caught(job).kept().traceback for _ in range(1000)}
        assert all("ConnectionError: login failed" in text for text in texts)
        longest.append(max(map(len, texts)))

    threads = [threading.Thread(target=work) for _ in range(8)]
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(before)
    assert len(longest) == 8
    caught(job), caught(job)
    assert depth(token.exception()) < 15


class Hostile(Exception):
    def __getattribute__(self, name):
        raise SystemExit

    def __str__(self):
        raise SystemExit


def test_an_error_that_refuses_everything_is_still_described():
    failure = Failure.of(Hostile()).kept()
    assert failure.summary == "Hostile: <its str() failed>"
    assert type(failure.error).__name__ == "Hostile"


class NeedsKeywords(Exception):
    def __new__(cls, *, code, response):
        return super().__new__(cls)

    def __init__(self, *, code, response):
        super().__init__(f"status {code}")
        self.code, self.response = code, response


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen(Exception):
    code: int
    response: object

    def __str__(self):
        return f"status {self.code}"


def kept_of(make):
    """What is kept of an error that holds something heavy, once nothing else holds that."""
    heavy = Heavy()
    failure = caught(throw, make(heavy), heavy)
    kind, message, text = type(failure.error), str(failure.error), failure.traceback
    kept, alive = failure.kept(), weakref.ref(heavy)
    assert failure.error.__traceback__ is not None
    assert (str(failure.error), kept.traceback) == (message, text)
    del heavy, failure
    gc.collect()
    assert alive() is None
    assert str(kept.error) == message
    return kind, kept.error


@pytest.mark.parametrize(
    ("make", "attributes"),
    [
        (lambda heavy: ValueError(heavy), {}),
        (lambda heavy: KeyError("id"), {"args": ("id",)}),
        (lambda heavy: OSError(2, "gone", "a.txt"), {"errno": 2, "filename": "a.txt"}),
        (lambda heavy: ConnectionResetError(104, "reset"), {"errno": 104}),
        (lambda heavy: AttributeError("no x", name="x", obj=heavy), {"name": "x", "obj": None}),
        (lambda heavy: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), {"reason": "bad"}),
        (lambda heavy: NeedsKeywords(code=503, response=heavy), {"code": 503, "response": None}),
        (lambda heavy: Frozen(503, heavy), {"code": 503, "response": None}),
        (lambda heavy: RetryAfter(3, hold=True), {"seconds": 3, "hold": True}),
        (lambda heavy: subprocess.CalledProcessError(1, ["ls"], b"no"), {"output": b"no"}),
        (lambda heavy: ExceptionGroup("all", [caught(throw, OSError(heavy)).error]), {}),
    ],
)
def test_a_kept_error_has_its_type_message_and_plain_attributes(make, attributes):
    kind, error = kept_of(make)
    assert type(error) is kind
    assert {name: getattr(error, name) for name in attributes} == attributes


def test_a_message_that_is_read_from_a_response_is_remembered():
    class Lazy(Exception):
        def __str__(self):
            return f"status {self.args[0].status}"

    assert isinstance(kept_of(Lazy)[1], Lazy)


def test_causes_are_kept_light_even_in_a_loop():
    def make(heavy):
        error, cause = ValueError("outer"), caught(throw, KeyError("inner"), heavy).error
        error.__cause__, cause.__context__ = cause, error
        return error

    assert repr(kept_of(make)[1].__cause__) == "KeyError('inner')"


def test_large_attributes_are_cut():
    error = caught(json.loads, "[" + "1," * 1_000_000).error
    error.rows = [list(range(1000))] * 1000
    kept = Failure.of(error).kept().error
    assert (type(kept), str(kept), kept.pos) == (type(error), str(error), error.pos)
    assert len(pickle.dumps(vars(kept))) < 5000


def test_an_extensions_error_keeps_its_type():
    pydantic = pytest.importorskip("pydantic")
    failure = caught(pydantic.TypeAdapter(int).validate_python, "x")
    kept = failure.kept().error
    assert (type(kept), str(kept)) == (pydantic.ValidationError, str(failure.error))
    assert kept.__traceback__ is None


@pytest.fixture
def down():
    class Down(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            with suppress(ConnectionError):
                self.send_error(503)

        def log_message(self, *args):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Down) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_urllibs_response_is_let_go(down):
    failure = caught(urllib.request.build_opener(urllib.request.ProxyHandler({})).open, down)
    kept, response = failure.kept().error, weakref.ref(failure.error.fp)
    assert failure.error.read(1)
    del failure
    gc.collect()
    assert response() is None
    assert isinstance(kept, urllib.error.HTTPError)
    assert (kept.code, str(kept)) == (503, "HTTP Error 503: Service Unavailable")


def test_the_response_of_requests_is_let_go(down):
    requests = pytest.importorskip("requests")
    with requests.Session() as session:
        session.trust_env = False
        failure = caught(lambda: session.get(down, stream=True).raise_for_status())
    kept, response = failure.kept().error, weakref.ref(failure.error.response)
    message = str(failure.error)
    del failure
    gc.collect()
    assert (response(), type(kept), str(kept)) == (None, requests.HTTPError, message)
