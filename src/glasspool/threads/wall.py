"""The time of day, by which processes that share a store agree on when a job is due."""

import sys
import time


def wall() -> float:
    """Read the real time even while a test has frozen it, or a stored backoff would never end."""
    if "time_machine" in sys.modules:
        hatch = getattr(sys.modules["time_machine"], "escape_hatch", None)
        if hatch is not None and hatch.is_travelling():
            return float(hatch.time.time())
    if "freezegun.api" in sys.modules:
        return float(getattr(sys.modules["freezegun.api"], "real_time", time.time)())
    return time.time()
