"""A rate as a person types it, in a program or in a command."""

import re

from glasspool.model.text import clean

_RATE = re.compile(r"(\d{1,12}(?:\.\d+)?)\s*(?:/|per)\s*(\d+(?:\.\d+)?)?\s*([a-z]+)", re.ASCII)
_UNITS = {
    name: seconds
    for names, seconds in {
        "ms": 0.001,
        "s sec secs second seconds": 1.0,
        "m min mins minute minutes": 60.0,
        "h hr hour hours": 3600.0,
        "d day days": 86400.0,
    }.items()
    for name in names.split()
}


def read_rate(text: str, examples: str = "10/s, 500/min or 5/30s") -> tuple[int, float]:
    """Read how many starts are allowed, and in how many seconds. Raises `ValueError`."""
    found = _RATE.fullmatch(text.strip().lower())
    if not found or found[3] not in _UNITS:
        raise ValueError(f"'{clean(text, 40)}' is not a rate: try {examples}")
    count, per = float(found[1]), float(found[2] or 1) * _UNITS[found[3]]
    if not count:
        raise ValueError("a rate must be above 0: pause the pool to start no jobs")
    if count < 1:
        return 1, per / count
    if "." in found[1]:
        raise ValueError(f"'{found[1]}' is not a whole number of starts: for 2.5/s write 5/2s")
    return int(count), per
