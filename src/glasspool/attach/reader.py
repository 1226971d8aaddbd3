"""The one way in which the commands, the dashboard and the exporter read and steer pools.

A `Member` is one pool that answers verbs: over its socket, from a flight record, or from what it
has published to its store. A `Reader` asks its members and merges their answers. Its subclasses
differ in how they find their members.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

from glasspool.attach import merge, verbs
from glasspool.attach.errors import ControlError, Gone, Refused
from glasspool.attach.verbs import READ_TIMEOUT, Q, T, Verb
from glasspool.attach.wire import (
    DEAD,
    Filter,
    FinalReport,
    Order,
    Page,
    Query,
    Reply,
    Snapshot,
    Tail,
)
from glasspool.model.text import clean
from glasspool.observe.ledger import Total

#: How far a client has read in each member, by origin. None marks one with no further page.
Cursors = dict[str, Any]


class Member:
    """Answers each verb with its method of that name, and refuses those that it has none for."""

    live = True
    refusal = ""
    last: Snapshot  # as it was when the member was found, perhaps without tasks

    def __str__(self) -> str:
        return f"{self.last.process}/{self.name}" if self.last.pid else self.name

    @property
    def name(self) -> str:
        return self.last.stats.name

    def matches(self, target: str | None) -> bool:
        """Whether `target` names it, as a name, a pid, `pid/name` or `pid/#id`. None names all."""
        names = map(clean, (self.name, self.last.process, str(self), self.last.origin))
        return target is None or not {clean(target), clean(target.strip())}.isdisjoint(names)

    def ask(self, verb: Verb[Q, T], request: Q) -> T:
        if not hasattr(self, verb.name):
            raise Refused(self.refusal, 409)
        answer: T = getattr(self, verb.name)(request)
        return answer


class Reader:
    """Some pools, read and steered as one. Every call may block, and raise a `ControlError`."""

    live = False
    place = ""  # where it looks for pools, for a message

    def __init__(self, members: Iterable[Member] = (), target: str | None = None) -> None:
        self.members = list(members)
        self.target = target
        self.name = self.members[0].name if self.members else ""  # once narrowed to one name
        self.silent: dict[int, ControlError] = {}  # by pid, the processes that cannot be read
        self.reports: dict[Member, FinalReport | ControlError] = {}  # of followed pools that ended

    def __str__(self) -> str:
        return str(self.members[0]) if len(self.members) == 1 else self.name

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """Let go of the connections to pools that are being followed."""

    def refresh(self, timeout: float = READ_TIMEOUT) -> Self:
        """Find the members again."""
        return self

    def narrow(self, name: str, origin: str | None = None) -> Self:
        """Make a reader of the pools of one name, or of the single pool `origin` among them."""
        part = copy.copy(self)
        part.name, part.target = name, origin or self.target
        part.reports = {}
        part.members = [
            x for x in self.members if x.name == name and origin in (None, x.last.origin)
        ]
        return part

    def split(self) -> list["Reader"]:
        """Make a reader for each name. A record is of another time, so it stays apart."""
        names = sorted({one.name for one in self.members if one.live})
        return [*map(self.narrow, names), *(Reader([x]) for x in self.members if not x.live)]

    def snapshot(
        self, points_after: float | None = None, timeout: float = READ_TIMEOUT
    ) -> Snapshot:
        """Refresh, and add the members up, with the chart points after a time since the epoch."""
        query = Query(points_after=None if points_after is None else 0)
        every = [one.ask(verbs.SNAPSHOT, query) for one in self.refresh(timeout).members]
        if not every:
            raise Gone(f"no pool named {self.name} is left")
        return merge.snapshots(every, points_after)

    def totals(self, timeout: float) -> dict[tuple[str, int], list[Total]]:
        """Read the exporter's figures, by the instance and pid of each process."""
        return {}

    def each(
        self, verb: Verb[Q, T], request: Q, cursors: Cursors | None = None
    ) -> dict[Member, T | ControlError]:
        """Ask every member. With `cursors`, read on from them, and move them past the answers."""
        requests: dict[Member, Any] = {}
        covered: set[object] = set()
        for member in self._asked(verb):
            own: Any = request
            sources = {(member.name, one.address, one.group) for one in member.last.stats.sources}
            if isinstance(request, Filter) and sources and sources <= covered:
                own = replace(own, shared=False)  # another member answers for these sources
            covered |= sources
            if cursors is None or member.last.origin not in cursors:
                requests[member] = own
            elif (cursor := cursors[member.last.origin]) is not None:
                requests[member] = replace(own, cursor=cursor)
        answers = self._send(verb, requests)
        for member, answer in answers.items():
            if cursors is not None and isinstance(answer, Page | Tail):
                cursors[member.last.origin] = answer.cursor
        return answers

    def ask(self, verb: Verb[Q, T], request: Q, cursors: Cursors | None = None) -> T:
        """Merge the members' answers. One that does not answer is left out, unless none does."""
        every = self.each(verb, request, cursors).values()
        errors = [one for one in every if isinstance(one, ControlError)]
        for error in errors:
            if isinstance(error, Refused) or len(errors) == len(every):
                raise error
        if not (every or cursors):
            raise Gone("the pool has ended")
        return verb.merge([one for one in every if not isinstance(one, ControlError)])

    def count(self, wanted: Filter) -> tuple[int, Filter]:
        """Count the jobs that match. The filter that it returns spares letters that come later."""
        if wanted.states == DEAD:  # The bound is a letter's time, since a store has its own clock.
            newest = self.ask(verbs.JOBS, replace(wanted, group=None, limit=1)).jobs
            wanted = replace(wanted, until=max((one.time for one in newest), default=0.0))
        return self.ask(verbs.COUNT, wanted), wanted

    def act(self, verb: Verb[Q, Reply], request: Q) -> Reply:
        """Change every member. The reply is complete only if each did all that was asked."""
        return self._reply(verb.merge, self.each(verb, request).values())

    def steer(self, order: Order) -> Reply:
        return self.act(verbs.ORDERS[order.verb], order)

    def shut_down(self, how: Literal["drain", "stop"], timeout: float | None = None) -> Reply:
        """Ask every member to end, and follow it."""
        raise Refused(self.members[0].refusal, 409)

    def follow(self) -> None:
        """Arrange to get each member's final report, even if its program exits at once."""

    def wait(self, timeout: float) -> bool:
        """Wait for the followed pools to end, and fill `reports`. Returns whether any is left."""
        return False

    def _asked(self, verb: Verb[Any, Any]) -> Sequence[Member]:
        return self.members

    def _send(self, verb: Verb[Q, T], requests: dict[Member, Q]) -> dict[Member, T | ControlError]:
        answers: dict[Member, T | ControlError] = {}
        for member, request in requests.items():
            try:
                answers[member] = member.ask(verb, request)
            except ControlError as error:
                answers[member] = error
        return answers

    def _reply(
        self, join: Callable[[list[Reply]], Reply], answers: Iterable[Reply | ControlError]
    ) -> Reply:
        every = list(answers)
        errors = [one for one in every if isinstance(one, ControlError)]
        if len(errors) == len(every):
            raise errors[0] if errors else Gone("the pool has ended")
        every += self._missed()
        return join([x if isinstance(x, Reply) else Reply(str(x), False) for x in every])

    def _missed(self) -> list[ControlError]:
        """Why an action did not reach the processes that may have a pool that it was for."""
        return []
