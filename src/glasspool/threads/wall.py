"""The time of day, by which processes that share a store agree on when a job is due."""

import sys
import time


def wall() -> float:
    """Read the real time even while a test has frozen it, or a stored backoff would never end."""
    hatch = getattr(sys.modules.get("time_machine"), "escape_hatch", None)
    if hatch is not None and hatch.is_travelling():
        return float(hatch.time.time())
    return float(getattr(sys.modules.get("freezegun.api"), "real_time", time.time)())
