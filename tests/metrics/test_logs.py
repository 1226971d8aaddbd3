"""Every ordinary set-up hears of a dead job, with no secret and no local."""

import io
import json
import logging
import re

import pytest
import structlog

from glasspool.model.events import Event
from glasspool.model.failure import Failure
from glasspool.observe.logs import EventLog
from tests.support import run_python

SECRET, LOCAL = "s3" + "cr3t", "a lo" + "cal"


def fetch(url, private):
    try:
        raise OSError(f"no route to {url}")
    except OSError as error:
        raise ValueError(f"cannot fetch {url}") from error


def die(log, job_id=1):
    try:
        fetch(f"https://ada:{SECRET}@example.com/{job_id}", LOCAL)
    except ValueError as error:
        failure = Failure.of(error)
    fields = {"task": "fetch", "error": failure.summary, "traceback": failure.traceback}
    assert log.enabled(logging.ERROR)
    log.write(Event("job.dead", logging.ERROR, "feeds", 0.0, 1, job_id, **fields), failure.error)


def assert_told_safely(text):
    text = re.sub(r"\x1b\[[0-9;]*m", "", text)  # An older structlog styles it in any case.
    assert all(part in text for part in ("job.dead", "fetch", "no route to https://ada:***@"))
    assert SECRET not in text
    assert LOCAL not in text


def standard(handler, formatter=None):
    logger = logging.Logger("mine")
    handler.setFormatter(formatter)
    logger.addHandler(handler)
    return logger


class Json(logging.Formatter):
    def format(self, record):
        stack = self.formatException(record.exc_info)
        return json.dumps({**vars(record), "text": record.getMessage(), "at": stack}, default=repr)


def rich(out):
    from rich.console import Console
    from rich.logging import RichHandler

    console = Console(file=out, width=300)
    return standard(RichHandler(console=console, rich_tracebacks=True, tracebacks_show_locals=True))


def wrapped(out, *processors, **options):
    return structlog.wrap_logger(structlog.PrintLogger(out), list(processors), **options)


JSON = structlog.processors.JSONRenderer()
WITH_LOCALS = structlog.processors.ExceptionRenderer(
    structlog.tracebacks.ExceptionDictTransformer(show_locals=True)
)
LOGGERS = {
    "plain": lambda out: standard(logging.StreamHandler(out)),
    "adapter": lambda out: logging.LoggerAdapter(standard(logging.StreamHandler(out)), {"a": 1}),
    "json": lambda out: standard(logging.StreamHandler(out), Json()),
    "rich": rich,
    "processor formatter": lambda out: standard(
        logging.StreamHandler(out),
        structlog.stdlib.ProcessorFormatter(processors=[WITH_LOCALS, JSON]),
    ),
    "console": lambda out: wrapped(out, structlog.dev.ConsoleRenderer(colors=False)),
    "dict tracebacks": lambda out: wrapped(out, WITH_LOCALS, JSON),
    "no levels": lambda out: wrapped(out, JSON, wrapper_class=structlog.stdlib.BoundLogger),
    "generic": lambda out: wrapped(out, JSON, wrapper_class=structlog.BoundLogger),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", LOGGERS)
def test_a_log_gets_the_failure_with_no_secret_and_no_local(kind, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    monkeypatch.setenv("NO_COLOR", "1")
    out = io.StringIO()
    die(EventLog(LOGGERS[kind](out)))
    assert_told_safely(out.getvalue())


def test_sentry_gets_the_exception_and_one_template():
    pytest.importorskip("sentry_sdk")
    done = run_python("""
        import json, sentry_sdk
        from sentry_sdk.integrations.logging import LoggingIntegration
        from tests.metrics.test_logs import EventLog, die

        class Printed(sentry_sdk.Transport):
            def capture_envelope(self, envelope):
                if event := envelope.get_event():
                    print(json.dumps(event))

        errors = LoggingIntegration(event_level=40)
        sentry_sdk.init("http://key@127.0.0.1/1", transport=Printed, integrations=[errors])
        die(EventLog(), 1)
        die(EventLog(), 2)
    """)
    assert_told_safely(done.stdout)
    first, second = map(json.loads, done.stdout.splitlines())
    assert first["logentry"]["message"] == second["logentry"]["message"]
    cause, error = first["exception"]["values"]
    assert (cause["type"], error["type"]) == ("OSError", "ValueError")
    frame = error["stacktrace"]["frames"][-1]
    assert (frame["function"], frame["module"]) == ("fetch", "tests.metrics.test_logs")
    assert "raise ValueError" in frame["context_line"]


SWEEP = "logging.config.dictConfig({'version': 1})"
OVER_LOGGING = "structlog.configure(logger_factory=structlog.stdlib.LoggerFactory()"
HEARD = {
    "a record factory": """
        make = logging.getLogRecordFactory()
        def factory(*args):
            record = make(*args)
            record.job_id = record.task = "-"
            return record
        logging.setLogRecordFactory(factory)
    """,
    "dictConfig": SWEEP,
    "dictConfig after a level": f"logging.getLogger('glasspool').setLevel('WARNING'); {SWEEP}",
    "dictConfig and the pool's own logger": f"logger = logging.getLogger('app'); {SWEEP}",
    "an async wrapper": f"{OVER_LOGGING}, wrapper_class=structlog.stdlib.AsyncBoundLogger)",
    "dictConfig and structlog": f"{OVER_LOGGING}); {SWEEP}",
}
SILENT = {
    "disabled": "logging.getLogger('glasspool').disabled = True",
    "a level": "logging.getLogger('glasspool').setLevel('CRITICAL')",
    "all logging": "logging.disable()",
    "dictConfig": """
        logging.config.dictConfig({"version": 1, "loggers": {"glasspool": {"level": "CRITICAL"}}})
    """,
}


def told(set_up):
    source = "\n".join(
        [
            "import logging.config, structlog, textwrap, glasspool",
            "logger = None",
            f"exec(textwrap.dedent({set_up!r}))",
            "with glasspool.Pool(1, logger=logger, attach=False, registry=None) as pool:",
            "    pool.task(int).push('x')",
        ]
    )
    done = run_python(source)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("set_up", HEARD)
def test_a_dead_job_is_logged_once(set_up):
    assert told(HEARD[set_up]).count("job.dead") == 1


@pytest.mark.parametrize("set_up", SILENT)
def test_deliberate_silence_is_respected(set_up):
    assert told(SILENT[set_up]) == ""
