"""Checks of option values. Each error names the option, its bound and the value given.

A check of a number or a flag returns it as Python's own type. Store that: NumPy's types wrap
around, lose a clock's precision, and are refused by the waits of `threading`.
"""

import reprlib
from numbers import Integral, Real

#: The longest time an option may hold: thirty years, which every platform's waits accept.
MAX_SECONDS = 1e9


def refuse(kind: type[Exception], option: str, bound: str, value: object) -> Exception:
    return kind(f"{option} must be {bound}, got {reprlib.repr(value)}")


def check_count(option: str, value: object, least: int = 0) -> int:
    bound = f"a whole number of at least {least}"
    if not isinstance(count := plain_number(value), int):
        raise refuse(TypeError, option, bound, value)
    if count < least:
        raise refuse(ValueError, option, bound, value)
    return count


def check_number(option: str, value: object, least: float, most: float, unit: str = "") -> float:
    number = plain_number(value)
    if number is None or not least <= number <= most:  # This also refuses NaN.
        kind = TypeError if number is None else ValueError
        raise refuse(kind, option, f"a number{unit} from {least:g} to {most:g}", value)
    return number


def plain_number(value: object) -> float | None:
    """Convert a real number of any library to an `int` or a `float`, and anything else to None."""
    if type(value) is int or type(value) is float:
        return value
    # NumPy's timedelta64 calls itself an integer, but counts in a unit of its own.
    if _is_flag(value) or not isinstance(value, Real) or _dtype_kind(value) == "m":
        return None
    return int(value) if isinstance(value, Integral) else float(value)


def check_seconds(option: str, value: object) -> float:
    return check_number(option, value, 0, MAX_SECONDS, " of seconds")


def check_period(option: str, value: object) -> float:
    if plain_number(value) == 0:
        raise refuse(ValueError, option, "a number of seconds greater than 0", value)
    return check_seconds(option, value)


def check_flag(option: str, value: object) -> bool:
    if not _is_flag(value):
        raise refuse(TypeError, option, "True or False", value)
    return bool(value)


def _is_flag(value: object) -> bool:
    return isinstance(value, bool) or (_dtype_kind(value) == "b" and not hasattr(value, "__len__"))


def _dtype_kind(value: object) -> str | None:
    return getattr(getattr(value, "dtype", None), "kind", None)


def check_callable(option: str, value: object) -> None:
    if not callable(value):
        raise refuse(TypeError, option, "a callable", value)


def check_name(option: str, value: object) -> None:
    if not isinstance(value, str):
        raise refuse(TypeError, option, "a string", value)
    if not value:
        raise refuse(ValueError, option, "a string of at least 1 character", value)
