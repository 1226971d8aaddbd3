"""A suspect is a job whose processes keep dying. A process has one at a time, among all its stores
and streams, since two would each be blamed for what the other does.
"""

import os

#: The source that may have a suspect, by process, so that a forked child starts with none.
_holders: dict[int, object] = {}


def reserve(source: object) -> bool:
    """Whether this source may have a suspect. If so, no other may until `release`."""
    return _holders.setdefault(os.getpid(), source) is source


def release(source: object) -> None:
    if _holders.get(os.getpid()) is source:
        del _holders[os.getpid()]
