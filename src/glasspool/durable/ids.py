"""A stored job's id: the millisecond of its push and 52 random bits, as 24 hexadecimal digits."""

import random
from collections.abc import Iterator
from itertools import count

from glasspool.threads.hooks import after_fork
from glasspool.threads.wall import wall

_BITS = 52

#: This generator is its own, so the program's `random.seed` cannot make two processes agree.
_random = random.Random()
after_fork(_random.seed)


def new_id() -> str:
    return (int(wall() * 1000) << _BITS | _random.getrandbits(_BITS - 1)).to_bytes(12).hex()


def new_ids() -> Iterator[str]:
    """Make ids for the jobs that are pushed now. They rise, which keeps a store's index cheap."""
    return map("%024x".__mod__, count(int(new_id(), 16)))


def pushed_at(id: str) -> float | None:
    """When the job was pushed, in seconds since the epoch. A migrated job's id does not say."""
    return int(id[:11], 16) / 1000 if len(id) == 24 and not id.strip("0123456789abcdef") else None
