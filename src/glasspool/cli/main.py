"""The `glasspool` command. A subcommand's module is imported only when it is run."""

import sys
from importlib import import_module

import click

#: Each section of the help, and in it each command's module and summary.
_COMMANDS = {
    "Look": {
        "top": ("top", "Open the live dashboard."),
        "ls": ("ls", "List the pools on this machine, in a store, or on record."),
        "stats": ("stats", "Show a pool's counts, latencies and findings."),
        "jobs": ("jobs", "List the running or waiting jobs, or find some."),
        "profile": ("profile", "Show where each task's time goes."),
        "events": ("events", "Show recent events, or follow them."),
        "dead": ("jobs", "List the dead letters."),
        "dump": ("top", "Print a pool's flight record as JSON."),
    },
    "Steer": {
        "pause": ("steer", "Start no more jobs, of the pool or of one task."),
        "resume": ("steer", "Start jobs again."),
        "resize": ("steer", "Set the number of workers."),
        "rate": ("steer", "Set or remove a rate limit."),
        "cancel": ("steer", "Cancel a job, or all that match."),
        "replay": ("steer", "Run dead letters again."),
        "purge": ("steer", "Delete dead letters."),
        "drain": ("shutdown", "Finish the accepted jobs, then stop."),
        "stop": ("shutdown", "Stop now, dropping the jobs that have not started."),
    },
    "Run": {
        "demo": ("demo", "Watch a pool do real work against a flaky local server."),
        "run": ("run", "Run an unchanged program with its thread pools made visible."),
        "consume": ("consume", "Run a pool's stored jobs, or the entries of a Redis stream."),
        "exporter": ("exporter", "Serve the metrics of all your pools from one port."),
    },
}
_MODULES = {name: module for part in _COMMANDS.values() for name, (module, _) in part.items()}
_WITHOUT_SOCKETS = ("run", "consume")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        if sys.platform == "win32" and cmd_name not in _WITHOUT_SOCKETS:
            raise click.ClickException(
                f"`glasspool {cmd_name}` needs Unix sockets, as on Linux, macOS or WSL. "
                "Pools work on Windows without it"
            )
        module = import_module(f"glasspool.cli.{_MODULES[cmd_name]}")
        command: click.Command = getattr(module, cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, part in _COMMANDS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(8), about) for name, (_, about) in part.items()])


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="glasspool", prog_name="glasspool")
def main() -> None:
    """See into and steer the thread pools of running Python programs.

    TARGET is a pool's name, a pid or pid/name. Leave it out when there is one pool.
    A pid also names the record of a process that has ended.
    With --store, a command covers every host that uses that store.
    """
