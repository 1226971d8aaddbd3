"""`imap`: a bounded window of jobs between a lazy input and its consumer."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError
from functools import partial
from itertools import islice, takewhile
from typing import Any, NamedTuple
from weakref import WeakMethod

from glasspool.engine.entry import Entry, Sink, TaskSpec
from glasspool.engine.scheduler import Scheduler
from glasspool.engine.tally import Batch
from glasspool.engine.unread import UnreadFailure
from glasspool.engine.wait import refuse_inherited, wait_for
from glasspool.model.sizes import estimate_size
from glasspool.threads.clock import clock
from glasspool.threads.waker import Waker

#: How many items a window reads ahead by default, unless the pool has over half as many workers.
WINDOW = 1024
#: Results that wait behind a slow item may take this many bytes, on top of the default window.
SPARE_MEMORY = 64 * 2**20
#: An item counts as slow once it has held up a full window for this many seconds.
_SLOW_ITEM = 0.05
#: An input that takes this long over each item is read one item at a time.
_SLOW_READ = 0.002

#: An input yields this if its next item has not come yet, and calls `wake` when it does.
NOT_YET = object()
#: With `Window.pauses`, the stream yields this before it may block and before each failure.
PAUSE = object()


class Raised(NamedTuple):
    """The outcome of an item that has failed."""

    item: Any
    error: BaseException
    unread: UnreadFailure | None = None


class Window(Sink):
    """The sink of one `imap`. Any thread adds to `_arrived`, and only its consumer takes."""

    def __init__(
        self,
        scheduler: Scheduler,
        spec: TaskSpec,
        admit: Callable[..., Entry],
        fn: Callable[..., Any],
        progress: Batch,
        with_inputs: bool,
        buffersize: int | None,
    ) -> None:
        self._scheduler, self._spec, self._admit, self._fn = scheduler, spec, admit, fn
        self.progress = progress
        self._with_inputs = with_inputs
        self._buffersize = buffersize
        self._items_per_job = 1
        self._places: dict[object, int] = {}  # This is where each unfinished item stood.
        self._arrived: deque[tuple[object, Any]] = deque()
        self._early: dict[int, Any] = {}  # These outcomes wait for an earlier item's, by place.
        # By place, the bytes that each outcome in `_early` has been charged to `_spare_memory`.
        self._excused: dict[int, int] = {}
        self._spare_memory = SPARE_MEMORY
        self._stalled_at = -1, 0.0  # The consumer has waited at this place since this time.
        self._read_count = 0
        self._waker = Waker()
        self._waiting = self._woken = self._closed = self._slow_input = False
        self._aborted: BaseException | None = None
        # The pool holds this weakly, so that an `imap` that is dropped in a cycle is collected.
        self._on_resize = WeakMethod(self.wake)
        self.sleep = wait_for
        self.pauses = False

    def stream(
        self, items: Iterator[Any], ordered: bool, raises: bool
    ) -> Generator[Any, None, None]:
        """Yield the outcomes. The input is read on the consumer's thread, as a cursor requires."""
        arrived, places, early, excused = self._arrived, self._places, self._early, self._excused
        given = 0
        input_error: Exception | None = None
        reading = True
        try:
            self._scheduler.on_resize.add(self._on_resize)
            while reading or given < self._read_count:
                if self._aborted is not None and not arrived:
                    raise self._aborted
                room = self._size() + len(excused) - (self._read_count - given)
                if reading and room > 0:
                    try:
                        reading = self._read(items, room)
                    except Exception as error:
                        reading, input_error = False, error
                elif not arrived:
                    self._before_waiting(reading)
                    if reading and early:
                        self._wait_behind(given)
                    else:
                        self._wait(None)
                while arrived:
                    job, outcome = arrived.popleft()
                    if (place := places.pop(job, None)) is None:
                        self._spread(job, outcome)
                        continue
                    del job  # The job holds the item, which the consumer may want gone.
                    if ordered and place != given:
                        early[place] = outcome
                        continue
                    while True:
                        given += 1
                        if type(outcome) is Raised:
                            # Unwrapping marks a failure as read, so wait until it is asked for.
                            if self.pauses:
                                yield PAUSE
                            outcome = self._unwrap(outcome, raises)
                        yield outcome
                        if given not in early:
                            break
                        outcome = early.pop(given)
                        self._spare_memory += excused.pop(given, 0)
                if self.pauses:
                    yield PAUSE
            if input_error is not None:
                raise input_error
        finally:
            self._close()

    def wake(self) -> None:
        """Make the consumer look at its input again. Any thread may call this."""
        self._woken = True
        self._waker.put()

    def abort(self, error: BaseException) -> None:
        """Start no more jobs, and raise `error` in the consumer. Any thread may call this."""
        self._closed, self._aborted = True, error
        self.wake()

    # A subclass whose jobs each hold several items overrides these four.

    def _submit(self, item: Any) -> object:
        """Start on an item, and return the key under which its outcome will arrive."""
        return self._admit(self._spec, self._fn, (item,), None, self)

    def _before_waiting(self, reading: bool) -> None:
        """Start whatever the consumer would otherwise wait for in vain."""

    def _spread(self, job: Any, outcome: Any) -> None:
        """Turn the outcome of a job that `_submit` did not return into those of its items."""

    def _jobs(self) -> Iterable[Any]:
        return self._places

    def _size(self) -> float:
        scheduler, each = self._scheduler, self._items_per_job
        size = self._buffersize or max(WINDOW, 2 * scheduler.workers.size * each)
        return min(size, scheduler.admission.limit * each)

    def _read(self, items: Iterator[Any], room: float) -> bool:
        """Read up to `room` items, but stop when a result is there to give. False at the end."""
        refuse_inherited(self._scheduler)
        arrived, places, submit = self._arrived, self._places, self._submit
        before, began = self._read_count, clock()
        for item in islice(items, 1 if self._slow_input or not before else int(room)):
            if item is NOT_YET:
                self._wait(1.0)  # A wait with a timeout is not taken for a wait for a job.
                return True
            places[submit(item)] = self._read_count
            self._read_count += 1
            if arrived or self._closed:
                break
        if self._read_count == before:
            return False
        # The next read of a slow input would hold back a quick job's result, so a tenth of a read
        # is spent on waiting for it.
        each = (clock() - began) / (self._read_count - before)
        self._slow_input = each > _SLOW_READ
        if self._slow_input and not arrived:
            self._wait(min(each / 10, 0.1))
        return True

    def _wait_behind(self, place: int) -> None:
        """Wait for the item that holds up a full window, or make room if that item is slow."""
        early, excused = self._early, self._excused
        if self._stalled_at[0] != place:
            self._stalled_at = place, clock()
        if self._buffersize or self._spare_memory <= 0 or len(excused) == len(early):
            self.progress.behind = len(early)
            self._wait(None)
            self.progress.behind = 0
        elif (left := self._stalled_at[1] + _SLOW_ITEM - clock()) > 0:
            self._wait(left)
        else:
            newest = list(takewhile(lambda each: each not in excused, reversed(early)))
            while newest and self._spare_memory > 0:
                each = newest.pop()
                # An object that hides its size is taken to be so large that it doubles the window.
                # So is an error, which reaches all the connections of the client that raised it.
                outcome, unknown = early[each], SPARE_MEMORY // WINDOW
                failed = type(outcome) is Raised
                excused[each] = unknown if failed else estimate_size(outcome, unknown)
                self._spare_memory -= excused[each]

    def _wait(self, timeout: float | None) -> None:
        self._waker = Waker()
        self._waiting = True
        if not (self._arrived or self._woken):
            self.sleep(self._scheduler, self, self._spec, self._waker, timeout)
        self._waiting = self._woken = False

    def _unwrap(self, raised: Raised, raises: bool) -> Any:
        if raised.unread is not None:
            raised.unread.dismiss()
        if raises:
            raise raised.error
        return (raised.item, raised.error) if self._with_inputs else raised.error

    def _close(self) -> None:
        """Cancel the jobs that have not started. Those that run finish, as `map`'s do."""
        self._closed = True
        self._scheduler.on_resize.discard(self._on_resize)
        if jobs := list(self._jobs()):
            self._scheduler.lock.post(partial(_withdraw_waiting, self._scheduler, jobs))
        for held in (self._places, self._arrived, self._early):
            held.clear()

    # The pool's side: see `Sink`.

    def _succeed(self, job: Entry, value: Any) -> bool:
        if self._closed:
            return True
        if self._with_inputs and type(value) is not Raised:
            value = job.args[0], value
        self._arrived.append((job, value))
        if self._waiting:
            self._waiting = False
            self._waker.put()
        return True

    def _fail(self, job: Entry, error: BaseException, unread: UnreadFailure | None) -> None:
        self._succeed(job, Raised(job.args[0], error, unread))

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


def _withdraw_waiting(scheduler: Scheduler, jobs: list[Entry]) -> None:
    for job in jobs:
        if job.waiting:
            scheduler.withdraw(job)
