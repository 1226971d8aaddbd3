"""The log of a program that glasspool itself runs, rendered by structlog on stderr."""

import logging
import os
import sys
from datetime import UTC, datetime

from structlog.dev import ConsoleRenderer
from structlog.processors import JSONRenderer
from structlog.typing import Processor

from glasspool.model.events import Event

_FIELDS = ("pool", *Event._fields[Event._fields.index("job_id") :])


def show_events(log_format: str | None = None) -> str:
    """Log the pools' events to stderr, and return the format that it has chosen.

    `log_format` defaults to GLASSPOOL_LOG_FORMAT. With neither, the format is "console", and a
    program that sets logging up in its own way, now or later, keeps that.
    """
    asked = log_format or os.environ.get("GLASSPOOL_LOG_FORMAT")
    if asked and asked not in ("console", "json"):
        raise ValueError(f"the log format must be console or json, got {asked!r}")
    # A handler on the root would repeat the lines of each logger that has its own, as Django's has.
    logger = logging.getLogger("glasspool")
    if asked:
        logger.handlers, logger.propagate = [], False
    if not logger.hasHandlers():
        console = ConsoleRenderer(colors=sys.stderr.isatty(), sort_keys=False)
        handler = logging.StreamHandler()
        handler.setFormatter(_Formatter(JSONRenderer() if asked == "json" else console))
        # A job may give the root a handler later, as its first `logging.warning` does.
        handler.addFilter(lambda _: not (logger.propagate and logging.root.handlers))
        logger.addHandler(handler)
        logger.setLevel(logger.level or logging.INFO)
    return asked or "console"


class _Formatter(logging.Formatter):
    """Renders the records that `EventLog` writes. Error trackers still see them as records."""

    def __init__(self, render: Processor) -> None:
        super().__init__()
        self._render = render

    def format(self, record: logging.LogRecord) -> str:
        line, _, traceback = record.getMessage().partition("\n")
        fields = {name: value for name, value in vars(record).items() if name in _FIELDS}
        moment = datetime.fromtimestamp(record.created, UTC).astimezone()
        entry = {
            "timestamp": moment.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": line.partition(" ")[0] if fields else line,
            **fields,
        }
        if exception := record.exc_text or traceback:
            entry["exception"] = exception
        return str(self._render(None, record.levelname.lower(), entry))
