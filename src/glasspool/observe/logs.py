"""Events to structlog or to a standard logger.

Only the application imports structlog. Here that would fall to the first worker with something to
log: it takes seconds among busy threads, and a fork half-way through leaves the child stuck.
"""

import logging
import sys
from typing import Any

from glasspool.events import Event

_STANDARD = logging.getLogger("glasspool")
_STANDARD_KINDS = (logging.Logger, logging.LoggerAdapter)
_METHODS = {
    logging.DEBUG: "debug",
    logging.INFO: "info",
    logging.WARNING: "warning",
    logging.ERROR: "error",
}


class EventLog:
    """Writes to `logger`, else to the application's structlog, else to the logger `glasspool`.

    The choice is made again for each event, since logging is often configured after a pool is made.
    """

    def __init__(self, logger: Any = None) -> None:
        if logger is not None and not all(hasattr(logger, name) for name in _METHODS.values()):
            raise TypeError(f"logger must be a structlog or standard logger, got {logger!r}")
        self._logger = logger

    def _target(self) -> Any:
        if self._logger is not None:
            return self._logger
        structlog = sys.modules.get("structlog")
        # `is_configured` is missing while another thread is half-way through the import.
        if structlog is not None and getattr(structlog, "is_configured", bool)():
            return structlog.get_logger("glasspool")
        return _STANDARD

    def enabled(self, level: int) -> bool:
        target = self._target()
        if isinstance(target, _STANDARD_KINDS):
            return target.isEnabledFor(level)
        bound = target.bind() if hasattr(target, "bind") else target
        wrapped = getattr(bound, "_logger", None)
        if isinstance(wrapped, logging.Logger) and not wrapped.isEnabledFor(level):
            return False
        return not hasattr(type(bound), "is_enabled_for") or bool(bound.is_enabled_for(level))

    def write(self, event: Event, error: BaseException | None = None) -> None:
        target, fields = self._target(), event.fields()
        log, traceback = getattr(target, _METHODS[event.level]), fields.pop("traceback", None)
        if isinstance(target, _STANDARD_KINDS):
            # One line of text for a plain handler, and the fields as `extra` for a JSON one.
            line = " ".join(f"{key}={_logfmt(str(value))}" for key, value in fields.items())
            log(f"{event.name} {line}\n{traceback or ''}".rstrip(), extra=fields)
        elif traceback is None:
            log(event.name, **fields)
        else:
            log(event.name, **fields, exception=traceback)  # structlog's key for one that is text


def _logfmt(value: str) -> str:
    """As structlog's `LogfmtRenderer` writes a value."""
    if " " in value or "=" in value or '"' in value:
        value = '"{}"'.format(value.replace("\\", "\\\\").replace('"', '\\"'))
    return value.replace("\n", "\\n")
