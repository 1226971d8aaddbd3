"""What an operator has told a pool's name. Each order is a value in the store."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from glasspool.durable.ids import new_id
from glasspool.durable.store.notes import read_object, write_object
from glasspool.model import checks
from glasspool.model.errors import PoolClosed
from glasspool.model.events import WARNING
from glasspool.model.options import RateLimit, check_concurrency
from glasspool.model.sourcing import Host
from glasspool.model.text import clean
from glasspool.observe.wording import words
from glasspool.threads.wall import wall

_PREFIX = "order:"
#: The name of a value that changes with every order, so that a turn need watch only this one.
LAST_ORDER = "last_order"

#: The settings that stand until they are lifted, each with the value that lifts it. A `rate` is a
#: `RateLimit` or None. A `shutdown` never stands: only the processes that are alive obey it.
_LIFTED: dict[str, object] = {"paused": False, "size": "default", "rate": "default"}

#: These say in words what an operator has done to the stored jobs, for live processes to log.
_NOTICES = ("cancel", "replay", "purge")


class Order(NamedTuple):
    setting: str
    task: str | None  # None for the whole pool
    value: Any
    by: str | None
    time: float

    def __str__(self) -> str:
        user = (self.by or "the program").partition(" (")[0]
        return clean(f"{words.setting(self.setting, self.value, self.task)} by {user}")


def values_for(task: str | None, by: str | None, given: Mapping[str, Any]) -> dict[str, str | None]:
    """Check some settings, and encode them. A lifted order stays, to say who lifted it."""
    values: dict[str, str | None] = {LAST_ORDER: new_id()}
    for setting, value in given.items():
        if setting == "rate" and isinstance(value, RateLimit):
            value = [value.n, value.per]
        _decode(setting, value)
        fields = {"value": value, "by": by and clean(by), "time": wall()}
        values[f"{_PREFIX}{setting}:{task or ''}"] = write_object(fields)
    return values


def _decode(setting: str, value: Any) -> Any:
    if setting in _NOTICES:
        return clean(str(value))
    if setting == "shutdown":
        if value not in ("drain", "stop"):
            raise checks.refuse(ValueError, "shutdown", "'drain' or 'stop'", value)
        return value
    if value == _LIFTED[setting]:
        return value
    if setting == "rate":
        return None if value is None else RateLimit(*value)
    if setting == "size":
        return check_concurrency("size", value)
    return checks.check_flag("paused", value)


def _read(values: Mapping[str, str]) -> list[Order]:
    found = []
    for name, text in values.items():
        if name.startswith(_PREFIX):
            with suppress(KeyError, TypeError, ValueError):  # Newer code may have written it.
                (setting, task), fields = name.split(":", 2)[1:], read_object(text)
                value, by = _decode(setting, fields["value"]), fields["by"]
                found.append(Order(setting, task or None, value, by, fields["time"]))
    return found


def _stands(order: Order) -> bool:
    return order.setting in _LIFTED and order.value != _LIFTED[order.setting]


def standing(values: Mapping[str, str]) -> list[Order]:
    return list(filter(_stands, _read(values)))


def paused_in(values: Mapping[str, str]) -> set[str | None]:
    """The names of the paused tasks, and None if the whole pool is paused."""
    return {order.task for order in standing(values) if order.setting == "paused"}


class Obedience:
    """Applies each order to one process's pool, once."""

    def __init__(self, host: Host, declares: Callable[[str], bool]) -> None:
        self._host = host
        self._declares = declares
        self._obeyed: dict[tuple[str, str | None], Order] | None = None

    def obey(self, values: Mapping[str, str]) -> None:
        orders = _read(values)
        if self._obeyed is None:  # What was lifted or over before this process began is no news.
            self._obeyed = {order[:2]: order for order in orders if not _stands(order)}
        for order in orders:
            known = order.task is None or self._declares(order.task)
            if known and self._obeyed.get(order[:2]) != order:
                self._obeyed[order[:2]] = order
                self._log(order)
                with suppress(PoolClosed):
                    self._apply(order)

    def _log(self, order: Order) -> None:
        setting, task, value, by, _ = order
        verbs = {"paused": "pause" if value else "resume", "size": "resize", "shutdown": value}
        kind = verbs.get(setting, setting)
        what = f"asked to {value}" if setting == "shutdown" else words.setting(setting, value, task)
        detail = value if setting in _NOTICES else f"{what}, in every process of this name"
        self._host.events.emit("pool.steered", WARNING, task=task, kind=kind, by=by, detail=detail)

    def _apply(self, order: Order) -> None:
        host, (setting, task, value) = self._host, order[:3]
        if setting == "paused":
            (host.pause if value else host.resume)(task)
        elif setting == "size":
            host.resize(value, task)
        elif setting == "rate":
            host.set_rate_limit(value, task)
        elif setting == "shutdown":
            (host.drain if value == "drain" else host.stop)(wait=False)
