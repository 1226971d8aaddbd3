"""An `imap` whose jobs are not simply its items: it has a checkpoint, or a `batch` size."""

from collections.abc import Collection, Iterable, Mapping, Set
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from glasspool.batches.window import Raised, Window
from glasspool.engine.context import current_job
from glasspool.engine.entry import Entry
from glasspool.engine.verdict import judge
from glasspool.engine.worker_loop import Fatal, call_inside
from glasspool.engine.workers import Worker, current
from glasspool.model.errors import CheckpointError, JobCancelled, JobCrashed
from glasspool.model.failure import Failure
from glasspool.rules.rule import Fault
from glasspool.threads.clock import clock

if TYPE_CHECKING:
    from glasspool.durable.checkpoint import Checkpoint

#: After this many failed saves in a row the batch stops, rather than pay for results and lose them.
MAX_FAILED_SAVES = 10

#: A job returns this if its call was rejected, so that each half of its items gets a call.
_SPLIT = object()
#: The task's rules hear this of such a job, so that "auto" does not take it for throughput.
_REJECTED = Fault("rejected", "the call was split", False, False, 0, 0)


@dataclass(slots=True, eq=False)
class _Item:
    value: Any
    slot: Any = None  # This is the place of its result in the checkpoint.


class CallWindow(Window):
    """Gathers the items that have no saved result into calls, and gives each item its outcome."""

    checkpoint: "Checkpoint | None" = None

    def __init__(self, *args: Any, batch: int | None) -> None:
        super().__init__(*args)
        self._batched, self._items_per_job = batch is not None, batch or 1
        self._gathered: list[_Item] = []
        self._suspects: list[_Item] = []  # These failed in an earlier run, so they are kept apart.
        self._calls: dict[Entry, list[_Item]] = {}
        self._refusal: Exception | None = None  # The pool has refused a call with this error.
        self._failed_saves = 0
        # A job must save its result, or hide a rejection, only after `around` has seen it, since
        # that may be a transaction. The `around` of a coroutine is entered on its loop.
        self._around = () if self._spec.is_async else self._spec.around
        if self._around:
            self._spec = copy(self._spec)
            self._spec.around = ()

    # On the consumer's thread.

    def _submit(self, item: Any) -> object:
        if self._refusal is not None:
            raise self._refusal
        key, group = _Item(item), self._gathered
        if self.checkpoint is not None:
            key.slot = self.checkpoint.slot_of(item)
            if found := self.checkpoint.read([key.slot]):
                self.progress.skipped += 1
                self._give(key, found[key.slot])
                return key
            if self._batched and self.checkpoint.has_failed(key.slot):
                group = self._suspects
        group.append(key)
        if len(group) == self._items_per_job:
            self._send_all(group)
        return key

    def _before_waiting(self, reading: bool) -> None:
        self._send_all(self._suspects)
        if not (reading and self._calls):  # Otherwise more items may yet fill the call.
            self._send_all(self._gathered)
        if self._refusal is not None and not (self._calls or self._arrived):
            raise self._refusal

    def _send_all(self, group: list[_Item]) -> None:
        if group:
            self._send(group.copy())
            group.clear()

    def _send(self, items: list[_Item], half: bool = False) -> None:
        spec, args = self._spec, (self._argument(items),)
        if half:  # The smallest calls go first, so a bad item is found before more are sent.
            spec = copy(spec)
            spec.rank -= 1 / (len(items) + 1)
        try:
            if self._refusal is None:
                self._calls[self._admit(spec, partial(self._run, items), args, None, self)] = items
        except Exception as error:
            self._refusal = error

    def _spread(self, job: Any, outcome: Any) -> None:
        items = self._calls.pop(job)
        if type(outcome) is Raised:
            outcomes: Any = [outcome] * len(items)
            if self._batched and self.checkpoint is not None and len(items) == 1:
                self.checkpoint.note_failure(items[0].slot)
        elif (outcomes := outcome[1] if self._with_inputs else outcome) is _SPLIT:
            self.progress.skipped -= 1
            self._send(items[: len(items) // 2], half=True)
            self._send(items[len(items) // 2 :], half=True)
            return
        self.progress.skipped += len(items) - 1
        # Under `inline(run=False)` a job's result is None.
        for item, each in zip(items, outcomes or [None] * len(items), strict=True):
            self._give(item, each)

    def _give(self, item: _Item, outcome: Any) -> None:
        if type(outcome) is Raised:
            outcome = outcome._replace(item=item.value)
        elif self._with_inputs:
            outcome = item.value, outcome
        self._arrived.append((item, outcome))

    def _jobs(self) -> Iterable[Entry]:
        return self._calls

    def _argument(self, items: list[_Item]) -> Any:
        return [item.value for item in items] if self._batched else items[0].value

    # On a worker.

    def _run(self, items: list[_Item], _: object) -> Any:
        """Return an outcome for each item, or `_SPLIT`."""
        worker, checkpoint = current.worker, self.checkpoint
        assert worker is not None
        if checkpoint is None:
            return self._call(worker, items)
        slots = [item.slot for item in items]
        # An earlier `imap` that is still alive, as in a notebook, may be running the same items.
        with checkpoint.reserve(slots, current_job().sleep):
            try:
                outcomes = checkpoint.read(slots)
            except CheckpointError as error:
                self.abort(error)
                raise Fatal from error
            if missing := [item for item in items if item.slot not in outcomes]:
                if (values := self._call(worker, missing)) is _SPLIT:
                    return _SPLIT
                new = {item.slot: value for item, value in zip(missing, values, strict=True)}
                outcomes |= new
                if not _may_be_partial(worker):
                    outcomes |= self._save(checkpoint, new)
        return [outcomes[slot] for slot in slots]

    def _call(self, worker: Worker, items: list[_Item]) -> Any:
        try:
            values = call_inside(self._around, partial(self._fn, self._argument(items)))
        except Exception as error:
            if len(items) > 1 and self._blames_an_item(worker, error):
                worker.hidden_fault = _REJECTED
                return _SPLIT
            raise
        return _one_for_each(values, len(items)) if self._batched else [values]

    def _blames_an_item(self, worker: Worker, error: Exception) -> bool:
        """Whether an error is a rejection, or an unknown one that the policy will not retry."""
        if isinstance(error, JobCancelled | JobCrashed | Fatal) or worker.asked or not worker.job:
            return False
        fault = judge(worker.job, Failure.of(error), self._scheduler.events, False).fault
        return fault.kind == "rejected" or (fault.kind == "unknown" and not fault.retryable)

    def _save(self, checkpoint: "Checkpoint", results: dict[Any, Any]) -> dict[Any, Raised]:
        """Save the results, and return the failures of those that cannot be saved."""
        errors = checkpoint.save(results)
        self._failed_saves = self._failed_saves + len(errors) if len(errors) == len(results) else 0
        if errors:
            first = next(iter(errors.values()))
            if self._failed_saves >= MAX_FAILED_SAVES:
                why = f"{MAX_FAILED_SAVES} results in a row could not be saved"
                self.abort(CheckpointError(f"The batch stopped, since {why}. {first}"))
            if not self._batched:
                raise Fatal from first  # A retry would pay for the same result twice.
        return {slot: Raised(None, error) for slot, error in errors.items()}


def _may_be_partial(worker: Worker) -> bool:
    """Whether the attempt has seen a cancel, or has run out of time and may know it."""
    return worker.saw_cancel or worker.asked == "timeout" or clock() >= worker.expires


def _one_for_each(values: Any, count: int) -> list[Any]:
    rule = "with batch=, the function must return a list with one result for each item"
    if not isinstance(values, Collection) or isinstance(values, str | bytes | Mapping | Set):
        raise Fatal from TypeError(f"{rule}, but it returned a {type(values).__name__}")
    if len(results := list(values)) != count:
        raise Fatal from ValueError(f"{rule}, but it returned {len(results)} for {count}")
    return results
