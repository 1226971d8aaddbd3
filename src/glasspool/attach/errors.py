"""Why a pool could not be reached or steered. Each message is fit to show a user."""


class ControlError(Exception):
    pass


class UnsafeFolder(ControlError):
    """The runtime folder is not the user's own."""


class Gone(ControlError):
    """The pool or its process has ended."""


class NotAnswering(ControlError):
    """The process is there, and did not answer in time."""


class VersionMismatch(ControlError):
    """The process speaks another version of the protocol."""


class Refused(ControlError):
    """The request was bad, or the pool would not do it."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
