"""When a periodic task is due: at an interval, or by a cron expression."""

from dataclasses import dataclass
from datetime import datetime
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from glasspool.model import checks


@dataclass(frozen=True, slots=True)
class Cron:
    """A cron expression, read in the time zone `tz`. A daily job runs once on every day."""

    expression: str
    tz: str = "UTC"

    def __post_init__(self) -> None:
        checks.check_name("a cron expression", self.expression)
        checks.check_name("Cron tz", self.tz)
        try:
            ZoneInfo(self.tz)
        except (KeyError, ValueError, OSError):
            bound = "the name of a time zone, such as 'Europe/Paris'"
            raise checks.refuse(ValueError, "Cron tz", bound, self.tz) from None
        try:
            self.after(datetime.now().timestamp())
        except (CronSimError, StopIteration) as error:
            raise ValueError(
                f"{self.expression!r} is not a cron expression such as '30 2 * * *': "
                f"{str(error).lower() or 'no date matches it'}"
            ) from None

    def __str__(self) -> str:
        return " ".join([*self.expression.split(), self.tz])

    def after(self, time: float) -> float:
        """Return the first tick later than `time`, in seconds since the epoch."""
        ticks = CronSim(self.expression, datetime.fromtimestamp(time, ZoneInfo(self.tz)))
        # When clocks go back, an hour repeats, and cronsim may return a tick from its first
        # occurrence, which is already past.
        return next(when for tick in ticks if (when := tick.timestamp()) > time)


@dataclass(frozen=True, slots=True)
class Interval:
    """A tick at each multiple of `seconds` since the epoch, so that all processes agree."""

    seconds: float

    def __str__(self) -> str:
        return f"every {self.seconds:g} s"

    def after(self, time: float) -> float:
        return (time // self.seconds + 1) * self.seconds


Schedule = Cron | Interval


def check_schedule(value: object) -> Schedule:
    if isinstance(value, Cron | str):
        return Cron(value) if isinstance(value, str) else value
    if checks.plain_number(value) is None:
        raise checks.refuse(TypeError, "schedule", "seconds, a cron expression or a Cron", value)
    return Interval(checks.check_number("schedule", value, 0.05, 1e9, " of seconds"))
