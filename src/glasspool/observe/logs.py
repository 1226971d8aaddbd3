"""Events to structlog or to a standard logger.

This module never imports structlog. The import would fall to the first worker with something to
log, where it takes seconds among busy threads.
"""

import logging
import sys
from typing import Any

from glasspool.model.copies import loggable_copy
from glasspool.model.events import Event

_STANDARD = logging.getLogger("glasspool")
_STANDARD_KINDS = (logging.Logger, logging.LoggerAdapter)
_METHODS = {
    logging.DEBUG: "debug",
    logging.INFO: "info",
    logging.WARNING: "warning",
    logging.ERROR: "error",
}

# By default `dictConfig` and `fileConfig` disable every logger that they do not name. Nobody
# disables this one on purpose, so it tells such a sweep from a wish to silence glasspool.
_CANARY = logging.getLogger("glasspool_canary")
_swept = False


class EventLog:
    """Writes to `logger`, else to the application's structlog, else to the logger `glasspool`.

    The choice is made again for each event, since logging is often configured after a pool is made.
    """

    def __init__(self, logger: Any = None) -> None:
        if logger is not None and not all(hasattr(logger, name) for name in _METHODS.values()):
            raise TypeError(f"logger must be a structlog or standard logger, got {logger!r}")
        self._logger = logger

    def enabled(self, level: int) -> bool:
        target = self._target()
        standard = _standard_logger(target)
        if standard is not None and not standard.isEnabledFor(level):
            return False
        if not hasattr(type(target), "is_enabled_for"):
            return True
        try:
            return bool(target.is_enabled_for(level))
        except AttributeError:  # structlog's `stdlib.BoundLogger` asked a logger with no levels.
            return True

    def write(self, event: Event, error: BaseException | None = None) -> None:
        """Log the event. Trackers get a copy of `error`, whose own frames hold the job's locals."""
        target, fields = self._target(), event.fields()
        traceback = fields.pop("traceback", None)
        shown = None if error is None or traceback is None else loggable_copy(error)
        if isinstance(target, _STANDARD_KINDS):
            _write_record(target, event, fields, traceback, shown)
            return
        if traceback is not None:
            fields["exception"] = traceback  # This is structlog's key for one that is text.
        if shown is not None:
            fields["exc_info"] = shown
        getattr(target, _METHODS[event.level])(event.name, **fields)

    def _target(self) -> Any:
        global _swept
        if _CANARY.disabled:
            _swept, _STANDARD.disabled, _CANARY.disabled = True, False, False
        if self._logger is not None:
            target = _bound(self._logger)
            if not (_swept and getattr(_standard_logger(target), "disabled", False)):
                return target
        structlog = sys.modules.get("structlog")
        # `is_configured` is missing while another thread is half-way through the import.
        if structlog is not None and getattr(structlog, "is_configured", bool)():
            return _bound(structlog.get_logger("glasspool"))
        return _STANDARD


def _bound(logger: Any) -> Any:
    """Return what a lazy structlog logger stands for now, with methods that need no `await`."""
    if not hasattr(type(logger), "bind"):
        return logger
    bound = logger.bind()
    return bound.sync_bl if type(bound).__name__ == "AsyncBoundLogger" else bound


def _standard_logger(target: Any) -> logging.Logger | None:
    """Find the standard logger that `target` is, adapts or wraps."""
    while isinstance(target, logging.LoggerAdapter):
        target = target.logger
    inner = target if isinstance(target, logging.Logger) else getattr(target, "_logger", None)
    return inner if isinstance(inner, logging.Logger) else None


def _write_record(
    logger: Any,
    event: Event,
    fields: dict[str, Any],
    traceback: str | None,
    error: BaseException | None,
) -> None:
    """Log a record: a line for plain handlers, attributes for JSON, `exc_info` for trackers.

    Trackers group by the template, so it names the pool and the task, and the rest are arguments.
    """
    template, args = event.name, []
    for key, value in fields.items():
        text = _logfmt(str(value))
        if key in ("pool", "task") and "%" not in text:
            template += f" {key}={text}"
        else:
            template += f" {key}=%s"
            args.append(text)
    if traceback and error is None:
        template += "\n%s"
        args.append(traceback.rstrip())
    options: Any = {"extra": {}}
    while isinstance(logger, logging.LoggerAdapter):
        template, options = logger.process(template, options)
        logger = logger.logger
    exc_info = None if error is None else (type(error), error, error.__traceback__)
    record = logger.makeRecord(
        logger.name, event.level, __file__, 0, template, tuple(args), exc_info, "write"
    )
    if traceback and exc_info:
        record.exc_text = traceback.rstrip()  # `Formatter` prints this in place of `exc_info`.
    # Passed as `extra`, a name that the application's record factory also sets would raise.
    for key, value in {**fields, **(options.get("extra") or {})}.items():
        vars(record).setdefault(key, value)
    logger.handle(record)


def _logfmt(value: str) -> str:
    """Quote a value as structlog's `LogfmtRenderer` does."""
    if " " in value or "=" in value or '"' in value:
        value = '"{}"'.format(value.replace("\\", "\\\\").replace('"', '\\"'))
    return value.replace("\n", "\\n")
