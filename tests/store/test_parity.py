"""One seeded scenario gives the same order, counts, events and letters wherever its jobs wait.

docs/store.md lists the differences. Two of them bear on order: a process takes quick jobs a little
ahead, and a stream has no priorities and keeps a retry in its consumer.
"""

import json
import random
from collections import defaultdict
from dataclasses import fields
from typing import NamedTuple

import pytest

from glasspool import JobCancelled, RateLimit, RetryAfter, current_job
from glasspool.durable import pace
from glasspool.model.stats import Counts
from tests.support import PATIENCE, needs, until

TASKS = {
    "plain": {},
    "retried": {"retries": 2, "priority": 1},
    "picky": {"retries": 2, "retry_on": "transient"},
    "keyed": {"retries": 1, "key": lambda plan: plan["key"], "max_concurrency": 1},
    "ordered": {"retries": 3, "key": lambda plan: plan["key"], "fifo": True},
    "metered": {"retries": 1, "rate_limit": RateLimit(10**6, cost=lambda plan: plan["key"])},
}
ERRORS = {
    "down": ConnectionError,
    "bug": KeyError,
    "later": lambda _: RetryAfter(0),
    "exit": SystemExit,
    "gave up": JobCancelled,
}


class Seen(NamedTuple):
    order: list
    counts: dict
    events: dict
    letters: list
    handled: list


def scenario(seed, tasks):
    rng = random.Random(seed)
    return [
        {
            "label": f"job {number}",
            "task": rng.choice(tasks),
            "key": rng.randrange(3),
            "priority": rng.choice([None, None, None, -1, 0.5, 7]),
            "errors": rng.choices(list(ERRORS), [6, 3, 2, 1, 1], k=rng.choice([0, 0, 1, 1, 2, 4])),
        }
        for number in range(60)
    ]


class Run:
    """Runs a scenario on one worker, and notes all that a user could see of it."""

    def __init__(self, pool, unwrap=lambda plan: plan):
        self.pool, self.order, self.handled, self.unwrap = pool, [], [], unwrap
        self.events, self.ids = defaultdict(list), defaultdict(set)
        pool.subscribe(self.note)

    def task(self, name):
        return self.pool.task(
            lambda item: self.work(self.unwrap(item)),
            name=name,
            backoff=0,
            label=lambda item: self.unwrap(item)["label"],
            on_dead_letter=lambda letter: self.handled.append(self.letter(letter)),
            **TASKS[name],
        )

    def work(self, plan):
        attempt = current_job().attempt
        self.order.append((plan["label"], attempt))
        self.ids[plan["label"]].add(current_job().id)
        if attempt <= len(plan["errors"]):
            raise ERRORS[plan["errors"][attempt - 1]](f"attempt {attempt}")

    def note(self, event):
        if event.name.startswith("job."):
            self.ids[event.label].add(event.job_id)
            facts = event.name, event.level, event.task, event.attempt, event.error
            self.events[event.label].append(facts)

    def letter(self, letter):
        return letter.label, letter.task, letter.attempts, letter.summary

    def push(self, plans):
        tasks = {name: self.task(name) for name in TASKS}
        for plan in plans:
            task = tasks[plan["task"]]
            if plan["priority"] is not None and plan["task"] != "ordered":
                task = task.options(priority=plan["priority"])
            task.push(plan)
        self.pool.resume()

    def finish(self):
        assert self.pool.drain(PATIENCE).complete
        letters = self.pool.dead_letters()
        for letter in letters:
            self.ids[letter.label].add(letter.id)
        counts = {
            name: {field.name: getattr(stats, field.name) for field in fields(Counts)}
            | {"waits": stats.wait.count, "runs": stats.run.count}
            for name, stats in self.pool.stats().tasks.items()
            if stats.submitted
        }
        kept = sorted(map(self.letter, letters))
        return Seen(self.order, counts, dict(self.events), kept, sorted(self.handled))


def in_memory(pools, plans):
    run = Run(pools(None, 1, paused=True))
    run.push(plans)
    return run.finish()


@pytest.mark.parametrize("ahead", [False, True], ids=["one by one", "taken ahead"])
@pytest.mark.parametrize("seed", range(4))
def test_a_store_is_as_memory(pools, address, seed, ahead, monkeypatch):
    if not ahead:
        monkeypatch.setattr(pace, "MAX_AHEAD", 0)
    plans, run = scenario(seed, list(TASKS)), Run(pools(address, 1, paused=True))
    run.push(plans)
    stored, expected = run.finish(), in_memory(pools, plans)
    assert {len(ids) for ids in run.ids.values()} == {1}
    assert stored[1:] == expected[1:]
    assert expected.letters
    if not ahead:
        assert stored.order == expected.order
    for key in range(3):
        line = {plan["label"] for plan in plans if (plan["task"], plan["key"]) == ("ordered", key)}
        starts = [[each for each in seen.order if each[0] in line] for seen in (stored, expected)]
        assert starts[0] == starts[1]


@needs("redis-server")
@pytest.mark.parametrize("seed", range(4))
def test_a_stream_is_as_memory(pools, redis_server, seed):
    from glasspool.streams import Consumer

    plans = [{**plan, "priority": None} for plan in scenario(seed, ["picky"])]
    redis_server.client.flushall()
    for plan in plans:
        redis_server.client.xadd("plans", {"plan": json.dumps(plan)})
    run = Run(pools(None, 1), lambda message: json.loads(message.fields["plan"]))
    with Consumer(run.task("picky"), redis_server.url, stream="plans", group="mail"):
        until(lambda: run.pool.stats().succeeded + run.pool.stats().dead == len(plans))
    streamed, expected = run.finish(), in_memory(pools, plans)
    assert (streamed.counts, streamed.events) == (expected.counts, expected.events)
    assert streamed.handled == expected.handled
    assert sorted(each[1:] for each in streamed.letters) == sorted(e[1:] for e in expected.letters)
    firsts = [[each for each in seen.order if each[1] == 1] for seen in (streamed, expected)]
    assert firsts[0] == firsts[1]


@pytest.mark.parametrize(
    "options",
    [{"key": lambda item: {}[item]}, {"key": list}, {"rate_limit": RateLimit(5, cost=lambda _: 6)}],
    ids=["key raises", "key is unhashable", "cost is too high"],
)
def test_a_push_is_checked_as_in_memory(pools, address, options):
    errors = []
    for store in None, address:
        with pytest.raises((KeyError, TypeError, ValueError)) as caught:
            pools(store).task(print, **options).push("item")
        errors.append(repr(caught.value))
    assert errors[0] == errors[1]


def test_a_call_that_does_not_fit_its_function_dies_as_in_memory(pools, address):
    letters = []
    for store in None, address:
        with pools(store) as pool:
            pool.task(lambda item: None, retries=1, backoff=0).push(1, new=2)
        letters += [(each.kwargs, each.attempts, each.summary) for each in pool.dead_letters()]
    assert letters == letters[:1] * 2


def test_jobs_are_found_and_cancelled_as_in_memory(pools, address):
    def account(store):
        pool = pools(store, paused=True)
        mail = pool.task(print, name="mail", label=lambda number: f"order {number}")
        mail.push_many([1, 12, 12, 123])
        mail.options(delay=3600).push(12)
        pool.task(print, name="other").push()

        def labels(**wanted):
            return sorted(job.label for job in pool.jobs(task=mail, **wanted))

        before = labels(), labels(state="scheduled"), labels(label="order 12")
        first = next(pool.jobs(label="order 1"))
        cancelled = pool.cancel(label="order 12"), pool.cancel(first.id), pool.cancel(first.id)
        after = labels(), pool.job(first.id), pool.cancel(task="mail"), len(list(pool.jobs()))
        return before, first.args, cancelled, after, pool.stats().cancelled, pool.dead_letters()

    expected = account(None)
    assert expected[1:] == ((1,), (3, 1, 0), (["order 123"], None, 1, 1), 5, [])
    assert account(address) == expected
