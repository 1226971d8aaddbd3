"""Dead letters in a file of JSON lines, and their replay. docs/dead-letters.md has the format.

`writer` appends, `replay` runs the jobs, and `edit` takes their records out. `record` is the
format, and `disk` the locking. Those that need other modules load on first use.
"""

import os
from collections.abc import Callable

from glasspool.durable.letterfile.report import ReplayReport, SkippedLine
from glasspool.durable.letterfile.writer import DeadLetterFile, StrPath, absolute
from glasspool.model.sourcing import Port
from glasspool.threads.hooks import no_fork

__all__ = ["DeadLetterFile", "ReplayReport", "SkippedLine", "replay_file"]


def replay_file(
    make_port: Callable[..., Port], path: StrPath, *, named: bool = False
) -> ReplayReport:
    """Run again the jobs that a `DeadLetterFile` saved for a task, and wait for them.

    `make_port` is the task's `port` method. `named` says that the user chose the task's name, which
    then vouches for the function.
    """
    path = os.path.realpath(absolute(path))  # This refuses Windows before `fcntl` is imported.
    with no_fork():
        from glasspool.durable.letterfile.replay import Replay

    return Replay(make_port, path, named).run()
