"""The clock by which a pool keeps time."""

import sys
import time
from collections.abc import Callable
from functools import partial

# Under freezegun a timeout or a backoff must still end. It replaces every module attribute that is
# `time.monotonic`, but cannot see into a partial. If it is active now, it has the real function.
clock: Callable[[], float] = partial(
    getattr(sys.modules.get("freezegun.api"), "real_monotonic", time.monotonic)
)
