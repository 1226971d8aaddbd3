"""Checks of option values. Each error names the option, its bound and the value given."""

import reprlib

#: The longest time an option may hold: thirty years, which every platform's waits accept.
MAX_SECONDS = 1e9


def refuse(kind: type[Exception], option: str, bound: str, value: object) -> Exception:
    return kind(f"{option} must be {bound}, got {reprlib.repr(value)}")


def check_count(option: str, value: object, least: int = 0) -> None:
    bound = f"a whole number of at least {least}"
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise refuse(TypeError, option, bound, value)
    if value.__index__() < least:
        raise refuse(ValueError, option, bound, value)


def check_number(option: str, value: object, least: float, most: float, unit: str = "") -> None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        kind: type[Exception] = TypeError
    elif not least <= value <= most:  # also refuses NaN
        kind = ValueError
    else:
        return
    raise refuse(kind, option, f"a number{unit} from {least:g} to {most:g}", value)


def check_seconds(option: str, value: object) -> None:
    check_number(option, value, 0, MAX_SECONDS, " of seconds")


def check_period(option: str, value: object) -> None:
    if value == 0:
        raise refuse(ValueError, option, "a number of seconds greater than 0", value)
    check_seconds(option, value)


def check_flag(option: str, value: object) -> None:
    if not isinstance(value, bool):
        raise refuse(TypeError, option, "True or False", value)


def check_callable(option: str, value: object) -> None:
    if not callable(value):
        raise refuse(TypeError, option, "a callable", value)


def check_name(option: str, value: object) -> None:
    if not isinstance(value, str):
        raise refuse(TypeError, option, "a string", value)
    if not value:
        raise refuse(ValueError, option, "a string of at least 1 character", value)
