"""Where the time goes: the sampler on real threads, and the records on known figures."""

import threading
from collections import namedtuple

import pytest

from glasspool.model.profile import Frame, Profile, Stack, group_by_stack, speedscope
from glasspool.observe import profile
from glasspool.observe.profile import Profiler, stacks_of
from glasspool.observe.wording import words
from tests.support import until

SEND, PARSE = (Frame("app.py", n, name, "", False) for n, name in [(3, "send"), (9, "parse")])
READ, CONNECT = (Frame("socket.py", 1, name, "", True) for name in ("read", "connect"))
MAIL = Profile(
    2.0,
    2,
    (
        Stack("send", (SEND, PARSE), 4.0, 4.0),
        Stack("send", (SEND, READ), 3.0, 0.0),
        Stack("send", (SEND, CONNECT), 2.0, 0.0),
        Stack("get", (CONNECT, READ), 1.0, 0.0),
    ),
)


def sampled(pool, busy, samples=30):
    until(lambda: pool.stats().in_flight == busy)
    profiler = Profiler(pool.host)
    for _ in range(samples):
        profiler.tick(pool.host.running())
    return profiler.read()


def test_it_tells_the_users_line_and_whether_it_computes(make_pool, gate):
    def fetch(password):
        gate.wait()

    def render():
        while not gate.is_set():
            sum(n * n for n in range(100_000))

    pool = make_pool(4)
    pool.task(fetch).push_many(["hunter" + str(2)] * 3)
    pool.task(render).push()
    found = sampled(pool, busy=4)
    waiting, computing = found.tasks()
    assert (waiting.task, words.activity(waiting)) == ("fetch", "waits")
    assert waiting.seconds == pytest.approx(3 * found.seconds)
    assert waiting.lines[0].frame.source == "gate.wait()"
    assert waiting.lines[0].inside.function == "Condition.wait"
    assert (computing.task, words.activity(computing)) == ("render", "computes")
    assert "hunter2" not in repr(found)


def test_a_few_threads_stand_for_many(make_pool, gate, monkeypatch):
    monkeypatch.setattr(profile, "MAX_THREADS", 2)
    pool = make_pool(10)
    pool.task(lambda _: gate.wait()).push_many(range(10))
    found = sampled(pool, busy=10, samples=3)
    assert found.tasks()[0].seconds == pytest.approx(10 * found.seconds)


def test_deep_and_varied_stacks_are_bounded(make_pool, gate, monkeypatch):
    monkeypatch.setattr(profile, "MAX_STACKS", 3)
    down = threading.Semaphore(0)

    def dive(depth):
        return dive(depth - 1) if depth else (down.release(), gate.wait())

    pool = make_pool(6)
    pool.task(dive).push_many(range(200, 206))
    assert all(down.acquire() for _ in range(6))
    stacks = sampled(pool, busy=6, samples=2).stacks
    assert [len(stack.frames) for stack in stacks] == [profile.MAX_FRAMES + 1] * 3


def test_watching_samples_fast_and_then_leaves_no_thread(make_pool, gate):
    pool = make_pool()
    pool.submit(gate.wait)
    profiler = Profiler(pool.host)
    until(lambda: profiler.watch(0.2) or profiler.read().samples >= 5)
    until(lambda: all(thread.name != "glasspool-profiler" for thread in threading.enumerate()))


def test_only_the_time_asked_for_is_read(make_pool, monkeypatch):
    now = [0]
    monkeypatch.setattr(profile, "clock", lambda: now[0])
    profiler = Profiler(make_pool().host)
    for now[0] in range(1, 200):
        profiler.tick([])
    assert [profiler.read(seconds).seconds for seconds in (5, 60)] == [5, 60]
    assert profiler.read(1000).seconds < 65


def test_a_live_stack_begins_at_the_job_even_in_a_library(make_pool, gate):
    pool = make_pool()
    pool.submit(gate.wait)
    stack = until(lambda: next(iter(stacks_of(pool.host.running()).values()), None))
    assert stack[0].function == "Event.wait"


def test_library_calls_count_towards_the_line_that_makes_them():
    send, get = MAIL.tasks()
    lines = [(line.frame, line.inside, line.seconds, words.activity(line)) for line in send.lines]
    assert lines == [(SEND, READ, 5.0, "waits"), (PARSE, None, 4.0, "computes")]
    assert get.lines[0].frame == CONNECT


def test_profiles_of_several_processes_add_up():
    both = Profile.merge([MAIL, Profile(1.0, 1, (Stack("send", (SEND, READ), 2.0, 0.5),))])
    assert (both.seconds, both.samples) == (2.0, 3)
    assert both.stacks[0] == Stack("send", (SEND, READ), 5.0, 0.5)


def test_identical_stacks_are_grouped():
    job = namedtuple("job", "id task stack")
    jobs = [job(1, "a", (SEND,)), job(2, "a", (READ,)), job(3, "b", (READ,)), job(4, "a", (READ,))]
    assert [[one.id for one in group] for group in group_by_stack(jobs)] == [[2, 4], [1], [3]]


def test_speedscope_has_a_profile_for_each_task():
    document = speedscope(MAIL, "mail")
    names = [frame["name"] for frame in document["shared"]["frames"]]
    send, get = document["profiles"]
    assert [[names[n] for n in sample] for sample in get["samples"]] == [["connect", "read"]]
    assert (send["name"], send["weights"], send["endValue"]) == ("send", [4.0, 3.0, 2.0], 9.0)
