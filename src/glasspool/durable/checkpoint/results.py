"""`Checkpoint`: which items of an `imap` have a result already, and saving the others'."""

import inspect
import json
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from glasspool.durable.checkpoint.file import Maker, ResultFile, Slot
from glasspool.durable.codec import CallCodec, fingerprint, function_id
from glasspool.model import checks
from glasspool.model.errors import CheckpointError
from glasspool.model.events import WARNING, Events
from glasspool.model.naming import innermost
from glasspool.model.text import clean, describe

#: After this many failed saves in a row the batch stops, rather than pay for results and lose them.
MAX_FAILED_SAVES = 10


class Checkpoint:
    """`find` is for the thread that reads the input, and `save` for any worker.

    `named` says that the user chose the task's name, which then vouches for the function.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        function: Callable[..., Any],
        task_name: str,
        id: Callable[[Any], object] | None,
        events: Events,
        *,
        named: bool = False,
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise checks.refuse(TypeError, "checkpoint", "a string or a Path", path)
        checks.check_name("checkpoint", os.fspath(path))
        if id is not None:
            checks.check_callable("id", id)
        self._task, self._id = clean(task_name), id
        self._codec = CallCodec(function)
        self._failed_saves, self._last_failure = 0, ""
        self._file = ResultFile(os.path.realpath(os.path.expanduser(path)), self._task)
        try:
            changed = self._enrol(function, named)
        except BaseException:
            self.close()
            raise
        if changed:
            detail = f"{clean(self._file.path)} has results from before the function changed"
            advice = "they are reused, so delete the file if you want new ones"
            events.emit("checkpoint.changed", WARNING, task=task_name, detail=f"{detail}: {advice}")

    def _enrol(self, function: Callable[..., Any], named: bool) -> bool:
        """Record the function, and tell whether saved results came from an earlier form of it."""
        identity = function_id(function)
        id_function = self._id and function_id(self._id)
        source = fingerprint([identity, _source(function), _bound_data(function), id_function])
        before = self._file.maker()
        if before is not None and before.function != identity and not named:
            raise CheckpointError(
                f"{self._file.path} has the results of {before.function}, and this task runs "
                f"{identity}. Use another file, or give the task name={self._task!r} if those "
                "results are right for it."
            )
        if before != (identity, source):
            self._file.set_maker(Maker(identity, source))
        return before is not None and before.source != source

    def find(self, item: Any) -> tuple[bool, Any]:
        """`(True, its saved result)`, or `(False, the slot to pass to save)`."""
        if self._failed_saves >= MAX_FAILED_SAVES:
            raise CheckpointError(
                f"The batch stopped, since {MAX_FAILED_SAVES} results in a row could not be saved. "
                f"The last failed with {self._last_failure}"
            )
        slot = self._file.next_slot(self._key(item))
        if (text := self._file.read(slot)) is None:
            return False, slot
        try:
            return True, self._codec.decode_result(text)
        except ValueError as error:
            raise CheckpointError(
                f"A result in {self._file.path} cannot be rebuilt: {error}. Restore its class, "
                "or delete the file to run every item again."
            ) from None

    def _key(self, item: Any) -> bytes:
        value, what = (item, "the item") if self._id is None else (self._id(item), "its id")
        try:
            # The prefix keeps an id apart from an item that happens to equal it.
            return b"id:" * (self._id is not None) + fingerprint(value, what)
        except TypeError as error:
            raise TypeError(
                f"A checkpoint cannot recognise this item: {error}. "
                "Pass id=, a function that returns plain data for an item, such as its primary key."
            ) from None

    def save(self, slot: Slot, value: Any) -> None:
        """When this returns, the result survives the process."""
        try:
            self._file.write(slot, self._codec.encode_result(value))
        except Exception as error:
            self._last_failure = describe(error)
            self._failed_saves += 1
            raise
        self._failed_saves = 0

    def close(self) -> None:
        """Jobs that are still running may save afterwards."""
        self._file.close()


def _source(function: Any) -> str | None:
    function = innermost(function, ())
    try:
        return inspect.getsource(function if hasattr(function, "__name__") else type(function))
    except (OSError, TypeError):  # it is built in, or was typed at a prompt
        return None


def _bound_data(function: Any) -> list[str]:
    """A partial's lists and dicts, and a closure's numbers, which `function_id` leaves out.

    Each may be a setting or may be state, so a change is worth a warning and not an error.
    """
    values, texts = [], []
    while isinstance(function, partial):
        values += [*function.args, *sorted(function.keywords.items())]
        function = function.func
    for cell in getattr(inspect.unwrap(function), "__closure__", None) or ():
        with suppress(ValueError):  # The cell is empty.
            if isinstance(cell.cell_contents, int | float):
                values.append(cell.cell_contents)
    for value in values:
        with suppress(TypeError, ValueError, RuntimeError):  # It is not plain data.
            texts.append(json.dumps(value, sort_keys=True))
    return texts
