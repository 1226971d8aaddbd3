"""`imap`: a bounded window of jobs between a lazy input and its consumer."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from functools import partial
from itertools import islice
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple

from glasspool.engine.deadlock import wait_for
from glasspool.engine.door import BLOCK
from glasspool.engine.endings import Unread
from glasspool.engine.feed import Feed
from glasspool.engine.work import Late, Route, Work
from glasspool.threads.waker import Waker

if TYPE_CHECKING:
    from glasspool.engine.scheduler import Scheduler

#: How many items it reads ahead of the consumer, unless the pool has over half as many workers.
WINDOW = 1024


class _Raised(NamedTuple):
    item: Any
    error: BaseException
    unread: Unread | None


class Results:
    """The sink of one `imap`. Any thread adds to `arrived`; the consumer alone takes from it."""

    def __init__(self, scheduler: "Scheduler", route: Route, with_inputs: bool) -> None:
        self._scheduler = scheduler
        self._route = route
        self._with_inputs = with_inputs
        self._arrived: deque[tuple[int, Any]] = deque()
        self._waker = Waker()
        self._waiting = False
        self._closed = False

    def stream(
        self,
        fn: Callable[..., Any],
        items: Iterator[Any],
        ordered: bool,
        return_exceptions: bool,
        pool: object,  # held, so that it stays open while this runs
    ) -> Iterator[Any]:
        """The input is read on the consumer's thread, which a database cursor insists on."""
        scheduler, arrived = self._scheduler, self._arrived
        feed = Feed(scheduler.door, self._route, fn, self, BLOCK)
        source = self._read(feed, items)
        next(source)
        early: dict[int, Any] = {}
        given = 0
        input_error: Exception | None = None
        reading = True
        try:
            while reading or given < feed.accepted:
                room = max(WINDOW, 2 * scheduler.crew.size) - (feed.accepted - given)
                if reading and room > 0:
                    try:
                        source.send(room)
                    except StopIteration:
                        reading = False
                    except Exception as error:
                        reading, input_error = False, error
                elif not arrived:
                    self._wait(None)
                while arrived:
                    index, outcome = arrived.popleft()
                    if ordered and index != given:
                        early[index] = outcome
                        continue
                    while True:
                        given += 1
                        if type(outcome) is _Raised:
                            outcome = self._unwrap(outcome, return_exceptions)
                        yield outcome
                        if given not in early:
                            break
                        outcome = early.pop(given)
            if input_error is not None:
                raise input_error
        finally:
            self._closed = True
            if given < feed.accepted:
                scheduler.post(partial(scheduler.settler.cancel_sink, self))
            arrived.clear()
            early.clear()

    def _read(self, feed: Feed, items: Iterator[Any]) -> Any:
        """Each `send(room)` reads up to `room` items, but stops when a result is there to give."""
        room = yield
        slow = False
        while True:
            before, began = feed.accepted, monotonic()
            room = 1 if slow or not before else room
            feed.pour(islice(items, room), self._arrived)
            count = feed.accepted - before
            if not count:
                return
            # The next read of a slow input would hold back a quick job's result: spend a tenth of
            # a read on waiting for it.
            each = (monotonic() - began) / count
            slow = each > 0.002
            if slow and not self._arrived:
                self._wait(min(each / 10, 0.1))
            room = yield

    def _wait(self, timeout: float | None) -> None:
        self._waker = Waker()
        self._waiting = True
        if not self._arrived:
            wait_for(self._scheduler, self, self._route, self._waker, timeout)
        self._waiting = False

    def _unwrap(self, raised: _Raised, return_exceptions: bool) -> Any:
        if raised.unread is not None:
            raised.unread.dismiss()
        if not return_exceptions:
            raise raised.error
        return (raised.item, raised.error) if self._with_inputs else raised.error

    # The pool's side: see `Sink`.

    def _succeed(self, work: Work, value: Any) -> bool:
        if self._closed:
            return True
        if self._with_inputs and type(value) is not _Raised:
            value = work.args[0], value
        self._arrived.append((work.index, value))
        if self._waiting:
            self._waiting = False
            self._waker.put()
        return True

    def _notify(self) -> None:
        pass

    def _fail(self, work: Work, error: BaseException, unread: Unread | None) -> None:
        self._succeed(work, _Raised(work.args[0], error, unread))

    def _withdraw(self, work: Work) -> bool:
        if not self._closed:
            self._fail(work, CancelledError(), None)
        return True

    def _claim(self, starting: bool) -> bool:
        return not self._closed

    def _asked_to_cancel(self) -> bool:
        return False

    def _ready(self) -> bool:
        return bool(self._arrived)

    def _note_late(self, state: Late) -> None:
        pass

    def _unclaim(self) -> bool:
        return not self._closed

    def _run_callbacks(self) -> None:
        pass
