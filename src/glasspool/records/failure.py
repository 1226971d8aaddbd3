"""An error with its text, and a copy of it that is cheap to keep."""

from typing import NamedTuple

from glasspool.records.text import describe, format_traceback


class Failure(NamedTuple):
    """It is made outside the scheduler's lock, since `str(error)` is user code."""

    error: BaseException
    summary: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        """This never raises, whatever the error's class overrides."""
        return cls(error, describe(error), format_traceback(error))

    def kept(self) -> "Failure":
        """The same failure, to keep for a waiting retry or a stored letter."""
        return self
