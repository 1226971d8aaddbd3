"""Everything that can be asked of a pool: the one table that the server and every reader use.

A verb's name is its path on the socket, and the name of the method that answers it in a live
pool's `Session` and in each kind of `Member`.
"""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from glasspool.attach import merge
from glasspool.attach.wire import (
    Filter,
    FinalReport,
    ListedJob,
    Order,
    Page,
    Query,
    Reply,
    ShutdownRequest,
    Snapshot,
    Tail,
    Working,
)
from glasspool.model.profile import Profile

Q = TypeVar("Q")  # a verb's request
T = TypeVar("T")  # its answer

READ_TIMEOUT = 5.0
STEER_TIMEOUT = 20.0  # a process whose threads all compute can take seconds to act
BULK_TIMEOUT = 600.0  # a backlog may be very long, and a replay waits for room in the queue


class Verb(NamedTuple, Generic[Q, T]):
    name: str
    method: str  # "POST" changes the pool
    request: type[Q]
    answer: type[T]
    merge: Callable[[Sequence[T]], T]  # makes one answer of several pools' answers
    timeout: float = READ_TIMEOUT


SNAPSHOT = Verb("snapshot", "GET", Query, Snapshot, merge.snapshots)
RUNNING = Verb("running", "GET", Query, list[Working], merge.running)
WAITING = Verb("waiting", "GET", Query, list[ListedJob], merge.waiting)
EVENTS = Verb("events", "GET", Query, Tail, merge.tails)
PROFILE = Verb("profile", "GET", Query, Profile, Profile.merge)
JOBS = Verb("jobs", "GET", Filter, Page, merge.pages, STEER_TIMEOUT)
COUNT: Verb[Filter, int] = Verb("count", "GET", Filter, int, sum, BULK_TIMEOUT)
REPORT = Verb("report", "GET", Query, FinalReport, merge.reports)

ACTIONS = {
    name: Verb(name, "POST", Filter, Reply, merge.counted(name), BULK_TIMEOUT)
    for name in ("cancel", "replay", "purge")
}
ORDERS = {
    name: Verb(name, "POST", Order, Reply, merge.replies, STEER_TIMEOUT)
    for name in ("pause", "resume", "resize", "rate")
}

# The server accepts these at once, and answers when the pool ends.
END = Verb("end", "GET", Query, FinalReport, merge.reports, STEER_TIMEOUT)
SHUTDOWNS = {
    name: Verb(name, "POST", ShutdownRequest, FinalReport, merge.reports, STEER_TIMEOUT)
    for name in ("drain", "stop")
}

_READING: list[Verb[Any, Any]] = [SNAPSHOT, RUNNING, WAITING, EVENTS, PROFILE, JOBS, COUNT, REPORT]
BY_NAME = {verb.name: verb for verb in [*_READING, END]} | ACTIONS | ORDERS | SHUTDOWNS
