"""Jobs that were saved as dead at a timeout while their threads ran on, and may yet succeed."""

from collections.abc import Callable
from contextlib import suppress

from glasspool.durable.letterfile import record
from glasspool.durable.letterfile.edit import Edit
from glasspool.model.outcomes import DeadLetter


class Withdrawals:
    """The late successes that a file has been told of. Each comes after its job's record."""

    def __init__(self, edit: Edit) -> None:
        self._edit = edit
        self._tokens: set[str] = set()
        self._offset = 0

    def __contains__(self, token: str) -> bool:
        """This reads the file as it is now, so it also sees those that came during the replay."""
        found, self._offset = self._edit.search(b'"withdraws"', self._offset)
        for text in found:
            with suppress(record.Unusable):
                self._tokens.add(record.read(text).get("withdraws", ""))
        return token in self._tokens


class LateSuccesses:
    """The handler of a replay's own jobs, which is there only to hear of a late success.

    The job may succeed before the replay has saved its letter or after, on another thread.
    Whichever comes second withdraws the letter.
    """

    def __init__(self, withdraw: Callable[[DeadLetter], object]) -> None:
        self._withdraw = withdraw
        self._first: dict[int | str, DeadLetter] = {}

    def __call__(self, letter: DeadLetter) -> None:
        """The replay saves the letter itself, when the job's ticket ends."""

    def saved(self, letter: DeadLetter) -> None:
        if self._first.setdefault(letter.id, letter) is not letter:
            self._withdraw(letter)

    def withdraw(self, letter: DeadLetter) -> None:
        if (saved := self._first.setdefault(letter.id, letter)) is not letter:
            self._withdraw(saved)
