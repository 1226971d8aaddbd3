"""`imap`: a bounded window of jobs between a lazy input and its consumer."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import CancelledError
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from glasspool.engine.job import Entry, Late, TaskSpec
from glasspool.engine.scheduler import Scheduler
from glasspool.engine.unread import Unread
from glasspool.engine.waiting import refuse_inherited, wait_for
from glasspool.threads.clock import clock
from glasspool.threads.waker import Waker

#: How many items it reads ahead by default, unless the pool has over half as many workers.
WINDOW = 1024
#: An input that takes this long over each item is read one item at a time.
_SLOW_READ = 0.002


class _Raised(NamedTuple):
    item: Any
    error: BaseException
    unread: Unread | None


class Results:
    """The sink of one `imap`. Any thread adds to `_arrived`, and only its consumer takes."""

    def __init__(
        self, scheduler: Scheduler, spec: TaskSpec, with_inputs: bool, buffersize: int | None
    ) -> None:
        self._scheduler = scheduler
        self._spec = spec
        self._with_inputs = with_inputs
        self._buffersize = buffersize
        self._places: dict[object, int] = {}  # This is where each unfinished job's item stood.
        self._arrived: deque[tuple[object, Any]] = deque()
        self._waker = Waker()
        self._waiting = self._closed = self._slow_input = False
        self.read = 0

    def known(self, item: Any, value: Any) -> object:
        """Stands in for the job of an item whose result needs none."""
        token = object()
        self._arrived.append((token, (item, value) if self._with_inputs else value))
        return token

    def stream(
        self, items: Iterator[Any], submit: Callable[[Any], object], ordered: bool, raises: bool
    ) -> Generator[Any, None, None]:
        """The input is read on the consumer's thread, which a database cursor insists on."""
        arrived, places = self._arrived, self._places
        early: dict[int, Any] = {}
        given = 0
        input_error: Exception | None = None
        reading = True
        try:
            while reading or given < self.read:
                room = self._window() - (self.read - given)
                if reading and room > 0:
                    try:
                        reading = self._read(items, submit, room)
                    except Exception as error:
                        reading, input_error = False, error
                elif not arrived:
                    self._wait(None)
                while arrived:
                    job, outcome = arrived.popleft()
                    place = places.pop(job)
                    del job  # It holds the item, which the consumer may want gone.
                    if ordered and place != given:
                        early[place] = outcome
                        continue
                    while True:
                        given += 1
                        yield self._unwrap(outcome, raises) if type(outcome) is _Raised else outcome
                        if given not in early:
                            break
                        outcome = early.pop(given)
            if input_error is not None:
                raise input_error
        finally:
            self._close()
            early.clear()

    def _window(self) -> float:
        window = self._buffersize or max(WINDOW, 2 * self._scheduler.workers.size)
        return min(window, self._scheduler.admission.limit)

    def _read(self, items: Iterator[Any], submit: Callable[[Any], object], room: float) -> bool:
        """Read up to `room` items, but stop when a result is there to give. False at the end."""
        refuse_inherited(self._scheduler)
        arrived, places, before, began = self._arrived, self._places, self.read, clock()
        for item in islice(items, 1 if self._slow_input or not before else int(room)):
            places[submit(item)] = self.read
            self.read += 1
            if arrived:
                break
        if self.read == before:
            return False
        # The next read of a slow input would hold back a quick job's result, so a tenth of a read
        # is spent on waiting for it.
        each = (clock() - began) / (self.read - before)
        self._slow_input = each > _SLOW_READ
        if self._slow_input and not arrived:
            self._wait(min(each / 10, 0.1))
        return True

    def _wait(self, timeout: float | None) -> None:
        self._waker = Waker()
        self._waiting = True
        if not self._arrived:
            wait_for(self._scheduler, self, self._spec, self._waker, timeout)
        self._waiting = False

    def _unwrap(self, raised: _Raised, raises: bool) -> Any:
        if raised.unread is not None:
            raised.unread.dismiss()
        if raises:
            raise raised.error
        return (raised.item, raised.error) if self._with_inputs else raised.error

    def _close(self) -> None:
        """Jobs that have not started are cancelled. Those that run finish, as `map`'s do."""
        self._closed = True
        if jobs := [job for job in self._places if isinstance(job, Entry)]:
            self._scheduler.lock.post(partial(_withdraw_waiting, self._scheduler, jobs))
        self._places.clear()
        self._arrived.clear()

    # The pool's side: see `Sink`.

    def _succeed(self, job: Entry, value: Any) -> bool:
        if self._closed:
            return True
        if self._with_inputs and type(value) is not _Raised:
            value = job.args[0], value
        self._arrived.append((job, value))
        if self._waiting:
            self._waiting = False
            self._waker.put()
        return True

    def _fail(self, job: Entry, error: BaseException, unread: Unread | None) -> None:
        self._succeed(job, _Raised(job.args[0], error, unread))

    def _withdraw(self, job: Entry) -> bool:
        if not self._closed:
            self._fail(job, CancelledError(), None)
        return True

    def _claim(self, starting: bool) -> bool:
        return not self._closed

    def _unclaim(self) -> bool:
        return not self._closed

    def _ready(self) -> bool:
        return bool(self._arrived)

    def _asked_to_cancel(self) -> bool:
        return False

    def _resolved(self) -> bool:
        return False

    def _notify(self) -> None:
        pass

    def _run_callbacks(self) -> None:
        pass

    def _note_late(self, late: Late) -> None:
        pass


def _withdraw_waiting(scheduler: Scheduler, jobs: list[Entry]) -> None:
    for job in jobs:
        if job.waiting:
            scheduler.withdraw(job)
