"""What an error says of the service that was called. This is the only place that judges one.

No client is imported. Clients wrap one another's errors and share no base class, so a kind is read
from the codes that an error and its causes carry, and only then from their classes and messages.
"""

import errno
import re
import time
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal, get_args

from glasspool.model.errors import JobTimeout, PoolError, RetryAfter
from glasspool.threads.hooks import no_fork

Kind = Literal["overloaded", "unreachable", "failed", "rejected", "unknown"]
KINDS: tuple[Kind, ...] = get_args(Kind)
#: The kinds that may pass with time. A failure of any other kind always spends a retry.
TRANSIENT = KINDS[:3]

LONGEST_RETRY_AFTER = 600.0
LONGEST_CHAIN = 12


def _table(**codes: tuple[object, ...]) -> dict[object, Kind]:
    return {code: kind for kind in KINDS for code in codes.get(kind, ())}


_STATUSES = _table(overloaded=(429, 529), unreachable=(502, 503), failed=(408,))
_ERRNOS = _table(
    overloaded=(errno.EMFILE, errno.ENFILE, errno.ENOBUFS),
    unreachable=(errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EADDRNOTAVAIL),
)
# The first two characters of a SQLSTATE name a whole class of errors.
_SQLSTATES = _table(
    overloaded=("53",),
    unreachable=("08001", "08004", "57P03"),
    failed=("08", "40", "55P03", "57", "58"),
)
_MYSQL_CODES = _table(
    overloaded=(1040, 1203, 1226),
    unreachable=(2002, 2003, 2005),
    failed=(1053, 1205, 1213, 2006, 2013, 3024),
)
_SQLITE_CODES = _table(overloaded=(5, 6), rejected=(19,))  # BUSY and LOCKED; CONSTRAINT

# Each pattern is tried on the names of an error's classes. The first kind that matches wins.
_NAMES: dict[Kind, str] = {
    "overloaded": "RateLimit|Throttl|TooManyRequests|PoolTimeout|EmptyPool|MaxConnections",
    "unreachable": "gaierror|ConnectionRefused|BusyLoading",
    "failed": "Timeout|Connection(Error|Closed)|ConnectError|Disconnected|NetworkError|SSLError"
    "|RemoteProtocolError|IncompleteRead|ClientPayloadError",
}
# Drivers and connection pools raise one class for many causes, so their messages must be read.
_VAGUE = "OperationalError|InterfaceError|PoolError|ConnectionError|TimeoutError|ResponseError"
_MESSAGES: dict[Kind, str] = {
    "overloaded": "too many (clients|connections)|connection slots|max number of clients"
    "|pool exhausted|QueuePool limit|No connection available",
    "unreachable": "Connection refused|Connect call failed|(translate|resolve) host"
    "|database system is|server running|is unreachable",
    "failed": "closed the connection|connection (is |already )?(closed|lost)|timeout expired"
    "|EOF detected",
}
# AWS sends most throttling codes with the status 400.
_THROTTLING = "Throttl|SlowDown|TooManyRequests|RequestLimitExceeded|ThroughputExceeded"
# One of these, raised while another error is being handled, is taken for a bug in the `except`
# block, and not for a wrapper of that error.
_BUGS = (ArithmeticError, AssertionError, AttributeError, LookupError, NameError, TypeError)
_BUILT_IN = frozenset({*_BUGS, Exception, KeyError, RuntimeError, ValueError, ZeroDivisionError})


def classify(error: BaseException) -> Kind:
    """Say what an error means for the service that was called.

    | "overloaded"  | The service asks for fewer calls, as with a 429.             |
    | "unreachable" | It is down, as with a refused connection or a 503.           |
    | "failed"      | It or the call may be to blame, as with a 500 or a timeout.  |
    | "rejected"    | It has answered that the call is wrong, as with a 400.       |
    | "unknown"     | The error says nothing of a service, as with a `KeyError`.   |
    """
    if isinstance(error, PoolError):  # A pool error's cause is from an earlier attempt.
        return "failed" if isinstance(error, JobTimeout) else "unknown"
    try:
        if type(error) in _BUILT_IN and not vars(error) and _wrapped(error) is None:
            return "unknown"  # Such an error has no code, and its class names no service.
        chain = _chain(error)
        # The innermost class says most: a client's "connection error" may wrap a failed lookup.
        for read, links in (_by_code, chain), (_by_message, chain), (_by_class, chain[::-1]):
            for link in links:
                if kind := read(link):
                    return kind
    except Exception:  # An error's attributes and text are user code.
        pass
    return "unknown"


def retry_after(error: BaseException) -> float:
    """Return the seconds that the `Retry-After` header of an error's reply asks for, or 0."""
    with suppress(Exception):  # The header is the server's text, and may be anything.
        for link in _chain(error):
            if text := {name.lower(): value for name, value in _headers(link)}.get("retry-after"):
                seconds = _seconds_until(text) if ":" in text else float(text)
                return min(seconds, LONGEST_RETRY_AFTER) if seconds > 0 else 0.0
    return 0.0


def _seconds_until(date: str) -> float:
    with no_fork():
        from email.utils import mktime_tz, parsedate_tz

    parts = parsedate_tz(date)
    return mktime_tz(parts) - time.time() if parts else 0.0


def _headers(error: BaseException) -> Any:
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        return response.get("ResponseMetadata", {}).get("HTTPHeaders", {}).items()
    return (getattr(error, "headers", None) or getattr(response, "headers", None) or {}).items()


def _chain(error: BaseException) -> list[BaseException]:
    """List the error and those that it wraps, outermost first."""
    chain = [error]
    while len(chain) < LONGEST_CHAIN and (inner := _wrapped(chain[-1])) is not None:
        chain.append(inner)
    return chain


def _wrapped(error: BaseException) -> BaseException | None:
    if error.__cause__ is not None:
        return error.__cause__
    if isinstance(error, BaseExceptionGroup):
        return error.exceptions[0]
    for argument in error.args:
        if isinstance(argument, BaseException):
            return argument
    return None if error.__suppress_context__ or isinstance(error, _BUGS) else error.__context__


def _by_code(error: BaseException) -> Kind | None:
    if isinstance(error, RetryAfter):
        return "overloaded"
    if status := _status(error):
        return _STATUSES.get(status) or ("rejected" if status < 500 else "failed")
    if isinstance(error, OSError):
        return _ERRNOS.get(error.errno)
    number = error.args[0] if error.args else None
    if type(number) is int and "DatabaseError" in _names(type(error).__mro__):
        return _MYSQL_CODES.get(number, "rejected" if number >= 1000 else None)
    if state := getattr(error, "sqlstate", None) or getattr(error, "pgcode", None):
        return _SQLSTATES.get(state) or _SQLSTATES.get(state[:2], "rejected")
    # The low byte of SQLite's extended code is its primary code.
    return _SQLITE_CODES.get(getattr(error, "sqlite_errorcode", 0) & 0xFF)


def _status(error: BaseException) -> int | None:
    """Find the HTTP status that an error carries, if that status is itself an error."""
    response = getattr(error, "response", None)
    if isinstance(response, dict) and "Error" in response:  # botocore
        if re.search(_THROTTLING, str(response["Error"])):
            return 429
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        return status if status >= 400 else None
    if type(error).__name__ == "ResponseError":  # urllib3, once its own retries are used up
        found = re.fullmatch(r"too many (\d+) error responses", str(error))
        return int(found[1]) if found else None
    if type(error).__module__ == "aiohttp.http_exceptions":  # aiohttp calls a cut reply a 400.
        return None
    for holder in (error,) if response is None else (error, response):
        for name in ("status_code", "status", "code"):
            if isinstance(status := getattr(holder, name, None), int):
                return status if 400 <= status < 600 else None
    return None


def _by_message(error: BaseException) -> Kind | None:
    # asyncio joins the refusals of a host's several addresses into the text of one OSError.
    vague = type(error) is OSError or _is_vague(type(error).__mro__)
    return _first_match(_MESSAGES, str(error)) if vague else None


def _by_class(error: BaseException) -> Kind | None:
    return _kind_of_class(type(error).__mro__)


@lru_cache(256)
def _kind_of_class(classes: tuple[type, ...]) -> Kind | None:
    if classes[0] is ConnectionError:  # Sockets raise only its subclasses, so a program chose it.
        return "unreachable"
    return _first_match(_NAMES, _names(classes))


@lru_cache(256)
def _is_vague(classes: tuple[type, ...]) -> bool:
    return re.search(_VAGUE, _names(classes)) is not None


def _first_match(patterns: dict[Kind, str], text: str) -> Kind | None:
    return next((kind for kind, pattern in patterns.items() if re.search(pattern, text)), None)


def _names(classes: tuple[type, ...]) -> str:
    return " ".join(each.__name__ for each in classes)
