"""Rates and sizes as a person types them."""

import re
from typing import Literal

from glasspool.model.options import RateLimit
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


def parse_size(text: str) -> int | Literal["auto", "default"]:
    """Read a number of workers, `auto`, or `default` for the program's. Raises `ValueError`."""
    if (typed := text.strip().lower()) in ("auto", "default"):
        return "auto" if typed == "auto" else "default"
    if not (typed.isdecimal() and len(typed) < 19 and int(typed)):
        raise ValueError(f"'{clean(text, 40)}' is not a size: try a number from 1, auto or default")
    return int(typed)


def parse_rate(text: str) -> RateLimit | Literal["default"] | None:
    """Read `10/s`, `600/min`, `5/30s`, `off`, or `default` for the program's own limit."""
    if (typed := text.strip().lower()) == "default":
        return "default"
    if typed in ("off", "none"):
        return None
    found = _RATE.fullmatch(typed)
    if not found or found[3] not in _UNITS:
        raise ValueError(f"'{clean(text, 40)}' is not a rate: try 10/s, 5/30s, off or default")
    count, per = float(found[1]), float(found[2] or 1) * _UNITS[found[3]]
    if not count:
        raise ValueError("a rate must be above 0: pause the pool to start no jobs")
    if count < 1:
        return RateLimit(1, per / count)
    if "." in found[1]:
        raise ValueError(f"'{found[1]}' is not a whole number of starts: for 2.5/s write 5/2s")
    return RateLimit(int(count), per)
