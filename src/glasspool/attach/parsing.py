"""Rates and sizes as a person types them."""

from typing import Literal

from glasspool.model.options import RateLimit
from glasspool.model.rates import read_rate
from glasspool.model.text import clean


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
    return RateLimit(*read_rate(text, "10/s, 5/30s, off or default"))
