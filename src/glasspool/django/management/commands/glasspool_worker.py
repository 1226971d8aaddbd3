import os
from argparse import ArgumentParser
from typing import Any

import click
from django.core.management import BaseCommand, CommandError
from django.tasks import DEFAULT_TASK_BACKEND_ALIAS, task_backends

from glasspool.cli.consume import run_stored
from glasspool.django import Backend


class Command(BaseCommand):
    help = (
        "Runs the stored tasks of a glasspool backend. SIGTERM or Ctrl-C finishes the running "
        "ones, and a second one leaves them stored."
    )

    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_argument
        add("--backend", default=DEFAULT_TASK_BACKEND_ALIAS, choices=list(task_backends))
        add("--workers", type=int, metavar="N", help="Tasks at once.")
        add("--metrics-port", type=int, metavar="PORT", help="Serve /metrics and /healthz.")
        add("--metrics-host", default="127.0.0.1", metavar="ADDRESS")
        log_format = os.environ.get("GLASSPOOL_LOG_FORMAT")
        add("--log-format", choices=["console", "json"], default=log_format)

    def handle(self, *_: Any, **options: Any) -> None:
        backend = task_backends[options["backend"]]
        if not (isinstance(backend, Backend) and backend.supports_get_result):
            raise CommandError(
                f"TASKS[{backend.alias!r}] must be a glasspool.django.Backend with a DATABASE or "
                "a 'store', which is where a separate worker finds the tasks."
            )
        serving = options["metrics_port"], options["metrics_host"], options["log_format"]
        pool = backend.prepare(produce_only=False, shutdown_timeout=None)
        try:
            run_stored(pool, options["workers"], *serving)
        except (click.ClickException, ValueError) as error:
            raise CommandError(str(error)) from None
