"""The lines at the top of a pool's screen."""

from rich.text import Text

from glasspool.control.client import RemotePool
from glasspool.control.errors import ControlError, NotAnswering
from glasspool.control.wire import Ending, Snapshot
from glasspool.observe.history import Progress
from glasspool.records.text import clip
from glasspool.wording import words
from glasspool_dashboard import palette
from glasspool_dashboard.palette import ACCENT, BAD, GOOD, MUTED, WARN


def title(pool: RemotePool, state: str, snapshot: Snapshot | None) -> Text:
    text = Text.assemble(palette.state(state, badge=True), (f" {clip(pool.name, 32)}", "bold"))
    text.append(f"  pid {pool.process.pid}", MUTED)
    if snapshot:
        text.append(
            f" · {clip(snapshot.program, 24)} · up {words.seconds(int(snapshot.uptime))}", MUTED
        )
    return text


def settings(snapshot: Snapshot | None, read_only: bool) -> Text:
    facts = []
    if snapshot:
        limit = snapshot.stats.rate_limit
        facts = [
            words.plural(snapshot.stats.max_workers, "worker"),
            f"limit {limit}" if limit else "",
        ]
    return Text(" · ".join(filter(None, [*facts, "read-only" if read_only else ""])))


def progress(of: Progress, width: int) -> Text:
    told = f" {of.share:.0%}  {words.progress(of)}"
    room = max(10, min(60, width - len(told) - 4))
    full = int(room * of.share)
    return Text.assemble(("█" * full, ACCENT), ("░" * (room - full), MUTED), told)


def silence(error: ControlError, lasted: float) -> Text:
    if not isinstance(error, NotAnswering):
        return Text(str(error), f"bold {WARN}")
    quiet = words.seconds(round(lasted))
    return Text(f"No answer for {quiet}. These are its last figures; still trying.", f"bold {WARN}")


def end(ending: Ending | None) -> Text:
    if ending is None:
        return Text("The pool is gone, with no final report. Esc lists the pools.", f"bold {BAD}")
    verb, colour = ("Drained", GOOD) if ending.complete else ("Stopped", BAD)
    return Text(f"{verb}: {ending}.", f"bold {colour}")
