"""An error with its text, and a copy of it that is cheap to keep."""

from glasspool.model.copies import light_copy
from glasspool.model.text import describe, format_traceback


class Failure:
    """An error with its text, made outside the scheduler's lock as `str(error)` is user code."""

    __slots__ = ("error", "kind", "summary", "traceback")

    def __init__(self, error: BaseException, summary: str, traceback: str) -> None:
        self.error, self.summary, self.traceback = error, summary, traceback
        self.kind: str | None = None  # what `classify` made of the error, once it has been asked

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        """Describe an error, and take glasspool's leading frames off it. This never raises."""
        text = format_traceback(error, own_frames=False)  # First, before another thread raises it.
        return cls(error, describe(error), text)

    def kept(self) -> "Failure":
        """Copy the failure for a waiting retry or a letter, so that it pins no frame or socket."""
        return Failure(light_copy(self.error), self.summary, self.traceback)
