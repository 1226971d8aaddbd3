"""Admission: how a job gets in without its producer taking the lock.

A producer appends its job to `inbox`, which is one atomic step, and *then* looks at the door. If
the door is open and has room for all that stands before it, the job is certain to be accepted.
Otherwise the producer asks for a verdict. Whoever narrows the door does the reverse: it publishes
the change, and then collects the inbox under the old rule. So no job falls between the two.
"""

import contextvars
import math
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import repeat, starmap
from queue import SimpleQueue
from time import monotonic
from typing import TYPE_CHECKING, Any
from weakref import ref

from glasspool.engine.agenda import Agenda
from glasspool.engine.feed import Feed
from glasspool.engine.future import Job
from glasspool.engine.limits import inert
from glasspool.engine.work import Extra, Keyed, Route, Sink, Work
from glasspool.events import INFO
from glasspool.records.errors import QueueFull
from glasspool.records.text import clean, describe
from glasspool.threads.identity import here, must_not_wait

if TYPE_CHECKING:
    from glasspool.engine.scheduler import Scheduler
    from glasspool.engine.worker import Worker

#: What a producer does about a full queue.
BLOCK, REFUSE, AWAIT = "block", "refuse", "await"

#: With every worker busy, the timer collects an inbox this long, so a snapshot never has to.
_LONG_INBOX = 1024


@dataclass(slots=True, weakref_slot=True)
class Offer:
    """A producer's wait for a verdict. `tell` gets None for yes, or the error."""

    work: Work
    tell: Callable[[Exception | None], object]
    patience: float | None
    sender: "Scheduler | None"  # the pool whose thread this is
    worker: "Worker | None"  # the worker that is blocked meanwhile
    forced: bool = False  # the sender cannot wait for an answer


class Door:
    def __init__(self, scheduler: "Scheduler", capacity: float) -> None:
        self.scheduler = scheduler
        self.events = scheduler.events
        self.crew = scheduler.crew
        self.inbox: deque[Work] = deque()

        # Read by producers without the lock.
        self.closed = False
        self.guarded = capacity < math.inf  # bounded or closed
        self.limit = capacity
        self.pending = 0  # jobs out of the inbox that are neither accepted nor refused
        self.unfinished = 0  # accepted jobs

        self.line: OrderedDict[Work, Offer] = OrderedDict()  # producers that wait for room
        self._capacity = capacity
        self._shut = False  # `closed`, once the inbox of before has been collected
        self._undecided: set[Work] = set()
        # Weak, or a long `submit_timeout` would pin a job for that long after it was let in.
        self._patience: Agenda[ref[Offer]] = Agenda(
            lambda offer, _: offer() is not None, scheduler.ticker.alarm
        )

    # The producer's side: any thread, no lock.

    def admit(
        self,
        route: Route,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None,
        sink: Sink | None = None,
        mode: str = BLOCK,
        index: int = 0,
    ) -> None:
        """The one way in, for every verb."""
        work = route.kind()  # filled in here, as a call to `__init__` would cost a tenth of the job
        work.route = route
        work.fn = fn
        work.args = args
        work.kwargs = kwargs or None
        work.sink = sink
        work.index = index
        work.id = 0
        work.since = monotonic()
        work.extra = None
        if sink is not None and type(sink) is Job:
            sink._work = work
            sink.id = work.id = next(self.scheduler.ids)
        if not route.plain or self.events.verbose:
            self._prepare(work)
        if self.closed and (error := self.scheduler.shutdown.refusal(here.scheduler)):
            self.scheduler.post(partial(self._count_rejected, route))
            raise self._rejected(work, error)
        inbox, crew = self.inbox, self.crew
        try:
            inbox.append(work)
            if self.guarded and (
                len(inbox) + self.pending + self.unfinished > self.limit
                or self.closed
                or work in self._undecided  # the room came only after it was collected
            ):
                if not self.ask(work, mode):
                    return
            elif crew.idle:
                if not crew.rung:
                    crew.ring()
            elif not crew.poked and (crew.vacancy or route.urgent or len(inbox) > _LONG_INBOX):
                self.scheduler.ticker.poke()
        except BaseException:  # such as Ctrl-C: the job is either in or out, and nobody is stuck
            self.scheduler.post(partial(self.retract, work))
            raise
        if work.extra is not None and work.extra.announced is not None:
            self._announce(work)

    def _prepare(self, work: Work) -> None:
        """All the user code that a job's options call for runs here, on the producer's thread."""
        route, args, kwargs = work.route, work.args, work.kwargs
        if (key := route.limits.key) is not None:
            assert isinstance(work, Keyed)
            work.key = inert(key(*args) if kwargs is None else key(*args, **kwargs))
        if not (route.needs_extra or self.events.verbose):
            return
        policy = route.policy
        extra = work.extra = Extra()
        assert work.since is not None
        if policy.label is not None:
            try:
                extra.label = clean(str(policy.label(*args, **kwargs or {})))
            except Exception as error:
                self.events.fault("label", error, task=work.route.name)
        if policy.copy_context:
            extra.context = contextvars.copy_context()
        if policy.total_timeout:
            extra.deadline = work.since + policy.total_timeout
        if self.events.verbose:
            work.id = work.id or next(self.scheduler.ids)
            extra.announced = threading.Lock()
            extra.announced.acquire()

    def _announce(self, work: Work) -> None:
        if work.extra is not None and work.extra.announced is not None:
            try:
                self.events.trace("job.submitted", work)
            finally:
                work.extra.announced.release()

    def ask(self, work: Work, mode: str) -> bool:
        """Wait for the verdict. False if it will go to the job's future instead."""
        scheduler = self.scheduler
        patience = 0 if mode is REFUSE else work.route.policy.submit_timeout
        if mode is AWAIT:
            tell = partial(self._answer_future, work)
            scheduler.post(partial(self._decide, Offer(work, tell, patience, here.scheduler, None)))
            return False
        verdict: SimpleQueue[Exception | None] = SimpleQueue()
        worker = here.worker if here.worker and here.worker.scheduler is scheduler else None
        offer = Offer(work, verdict.put, patience, here.scheduler, worker, must_not_wait())
        scheduler.send(partial(self._decide, offer))
        if offer.forced or (error := verdict.get()) is None:
            return True
        raise self._rejected(work, error)

    def _answer_future(self, work: Work, error: Exception | None) -> None:
        if error is not None or (work.extra is not None and work.extra.announced is not None):
            self.scheduler.ticker.chore(self._tell_future, work, work.sink, error)

    def _tell_future(self, work: Work, sink: Sink, error: Exception | None) -> None:
        if error is None:
            self._announce(work)
        else:
            sink._fail(work, self._rejected(work, error), None)
            sink._run_callbacks()

    def _rejected(self, work: Work, error: Exception) -> Exception:
        fields = {"task": work.route.name, "label": work.label, "error": describe(error)}
        self.events.emit("job.rejected", INFO, **fields)
        return error

    # The scheduler's side: under the lock.

    def collect(self, now: float) -> None:
        """Accept what there is room for: first from the line, then from the inbox."""
        while self.line and self.unfinished < self._capacity:
            self.let_in(next(iter(self.line)), now)
        inbox = self.inbox
        if not (count := len(inbox)):
            return
        self.pending += count  # before they leave the inbox, so producers never count too few
        room = 0 if self._shut else self._capacity - self.unfinished
        fit = count if count <= room else max(int(room), 0)
        self._accept((inbox.popleft(),) if fit == 1 else starmap(inbox.popleft, repeat((), fit)))
        while count > fit:
            self._undecided.add(inbox.popleft())
            count -= 1
        self._recount()

    def _accept(self, works: Iterable[Work]) -> None:
        scheduler, count = self.scheduler, 0
        fifo = scheduler.backlog.fifo
        for work in works:
            if type(work) is Feed:
                work.flush()
                continue
            route = work.route
            route.tally.submitted += 1
            count += 1
            if route.timed:
                scheduler.timeouts.enter(work)
            elif route.priority:
                scheduler.backlog.put(work)
            else:
                fifo.append(work)
        self.unfinished += count

    def _recount(self) -> None:
        self.pending = len(self.line) + len(self._undecided)

    def _decide(self, offer: Offer) -> None:
        work, scheduler = offer.work, self.scheduler
        if type(work) is Feed and not work.items:  # its last flush took this item too
            self.retract(work)
        if work not in self._undecided:
            offer.tell(None)
            return
        self._undecided.remove(work)
        self.line[work] = offer
        error = scheduler.shutdown.refusal(offer.sender) if self._shut else None
        if offer.forced or (error is None and self.unfinished < self._capacity):
            self.let_in(work, monotonic())
            if error is not None:
                scheduler.shutdown.drop_latecomer(work)
        elif error is not None or offer.patience == 0:
            self._refuse(work, error)
        else:
            if offer.patience is not None:
                self._patience.add(monotonic() + offer.patience, ref(offer))
            if offer.worker is not None:
                scheduler.jams.offers[offer.worker] = work

    def _leave_line(self, work: Work) -> Offer:
        offer = self.line.pop(work)
        if offer.worker is not None:
            self.scheduler.jams.offers.pop(offer.worker, None)
        return offer

    def let_in(self, work: Work, now: float) -> None:
        offer = self._leave_line(work)
        work.since = now
        self._accept((work,))
        self._recount()
        offer.tell(None)

    def _refuse(self, work: Work, error: Exception | None) -> None:
        offer = self._leave_line(work)
        self._recount()
        self._count_rejected(work.route)
        waited = f" after {offer.patience:g} s" if offer.patience else ""
        full = (
            f"pool {self.events.pool!r} has no room{waited}: it holds {self.unfinished} "
            f"unfinished jobs, and max_workers + max_queue is {self._capacity:g}"
        )
        offer.tell(error or QueueFull(full))

    def _count_rejected(self, route: Route) -> None:
        route.tally.rejected += 1

    def retract(self, work: Work) -> bool:
        """Take back a job that is not accepted yet. False if it is."""
        if work in self.line:
            self._leave_line(work)
        elif work in self._undecided:
            self._undecided.remove(work)
        else:
            return False
        self._recount()
        return True

    def expire(self, now: float) -> None:
        for due in self._patience.pop_due(now):
            if (offer := due()) is not None and offer.work in self.line:
                self._refuse(offer.work, None)

    def set_capacity(self, capacity: float, now: float) -> None:
        self._capacity = max(self._capacity, capacity)
        self.limit = capacity
        self.collect(now)
        self._capacity = capacity

    def close(self) -> None:
        """Any thread may publish this. `shut` must follow, under the lock."""
        self.closed = self.guarded = True

    def shut(self, now: float) -> None:
        """Close, or close further, and refuse the waiting producers who are no longer welcome."""
        self.close()
        self.collect(now)
        self._shut = True
        for work, offer in list(self.line.items()):
            if error := self.scheduler.shutdown.refusal(offer.sender):
                self._refuse(work, error)
