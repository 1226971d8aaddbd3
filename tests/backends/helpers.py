"""Short ways to call a back end."""

import itertools
import json

from glasspool.durable.backends.protocol import Decision, NewJob, Turn, Want

STATES = ("ready", "scheduled", "taken", "dead", "succeeded")
HOUR = 3_600_000

_numbers = itertools.count()


def job(payload="x", *, task="t", key="", rank=0, unique="", label="", notes="", delay=0):
    return NewJob(f"j{next(_numbers)}", task, key, rank, unique, label, notes, payload, delay)


def want(task="t", *, limited=False, per_key=10_000, rooms=None):
    return Want(task, limited, per_key, rooms or {})


def take(store, limit=10_000, **options):
    return store.turn(Turn(wants=[want()], limit=limit, **options)).jobs


def decide(store, decide, **options):
    """Take a turn for the limited task "t"."""
    return store.turn(Turn(wants=[want(limited=True)], limit=100, decide=decide, **options))


def set_gates(store, gates):
    assert store.turn(Turn(lines=list(gates), decide=lambda _: Decision([], gates, False))).decided


def payloads(jobs):
    return [each.payload for each in jobs]


def listing(store, state, task="t", label=None, page=100):
    """Every (position, job) that `find` gives, with each cursor passed through JSON."""
    found, after = [], None
    while rows := store.find(task, state, label, after, page):
        assert len(rows) <= page
        found += rows
        after = json.loads(json.dumps(rows[-1][0]))
    return found


def listed(store, state, **options):
    return [each for _, each in listing(store, state, **options)]
