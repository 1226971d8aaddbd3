"""The lines at the top of a pool's screen."""

import time

from rich.text import Text

from glasspool.attach import messages
from glasspool.attach.errors import ControlError, Gone, NotAnswering
from glasspool.attach.wire import Snapshot
from glasspool.model.text import clip
from glasspool.model.trends import Estimate
from glasspool.observe.wording import words
from glasspool_dashboard import palette
from glasspool_dashboard.palette import ACCENT, BAD, GOOD, MUTED, OTHER, WARN
from glasspool_dashboard.reading import Scene

BATCHES = 3  # progress bars at most


def state(scene: Scene) -> str:
    if scene.back:
        return "history"
    if scene.snapshot.fate == "live" and not scene.reader.live:
        return "record"
    return messages.status(scene.snapshot)


def title(name: str, state: str, snapshot: Snapshot | None) -> Text:
    text = Text.assemble(palette.state(state, badge=True), (f" {clip(name, 32)}", "bold"))
    if snapshot and (every := [one for one in snapshot.members or [snapshot] if one.pid]):
        count, hosts = len({one.process for one in every}), {one.host for one in every}
        where = f"pid {snapshot.pid}" if snapshot.pid else f"{count} process{'es' * (count > 1)}"
        if snapshot.stats.stores:  # Its other processes may be on other hosts.
            host = clip(every[0].host or "this host", 24)
            where += f" on {host if len(hosts) == 1 else f'{len(hosts)} hosts'}"
        up = words.seconds(int(snapshot.uptime))
        text.append(f"  {where} · {clip(snapshot.program, 24)} · up {up}", MUTED)
    return text


def settings(snapshot: Snapshot | None, read_only: bool) -> Text:
    facts = ["read-only" * read_only]
    if snapshot and snapshot.has_process:
        now, each = snapshot.stats, " each" * bool(snapshot.members and not snapshot.stats.stores)
        size = "auto-sized" if now.auto else words.plural(now.max_workers, "worker")
        facts[:0] = size, f"limit {now.rate_limit}{each}" if now.rate_limit else ""
    return Text(" · ".join(filter(None, facts)))


def notices(scene: Scene, width: int) -> list[Text]:
    snapshot = scene.snapshot
    if ending := scene.ending:
        verb, colour = ("Drained", GOOD) if ending.complete else ("Stopped", BAD)
        return [Text(f"{verb}: {messages.ending(ending)}.", f"bold {colour}")]
    lines = [] if scene.live else [_not_live(scene, width)]
    if snapshot.fate != "live":
        it, colour = ("It was", BAD) if snapshot.fate == "killed" else ("It", MUTED)
        lines.append(Text(f"{it} {messages.fate(snapshot)}.", f"bold {colour}"))
    if last := scene.killed:
        told = f"{words.clock(last.time)} Pid {last.pid} was {messages.fate(last)}."
        lines.append(Text(told, BAD))
    if silent := [x.process for x in snapshot.members if x.silent_for] + [*snapshot.unread]:
        pids = clip(", ".join(sorted(set(map(str, silent)))), 22)
        lines.append(Text(f"No answer from pid {pids}: the totals may be out of date.", WARN))
    if snapshot.orders:
        lines.append(
            Text(clip(f"Kept in the store: {'; '.join(snapshot.orders)}.", 2 * width - 9), WARN)
        )
    under_way = [snapshot.progress] if snapshot.progress else snapshot.batches[:BATCHES]
    return lines + [_progress(one, width) for one in under_way]


def _not_live(scene: Scene, width: int) -> Text:
    then = scene.snapshot.time
    age = time.time() - then
    day = time.strftime("%b %d ", time.localtime(then)) if age > 12 * 3600 else ""
    told = f"Not live: as at {day}{words.clock(then)}, {words.seconds(max(1, round(age)))} ago"
    if not scene.back:
        return Text(f"{told}. A record cannot be steered.", f"bold {OTHER}")
    was = scene.snapshot.stats.state
    told += "  " if was == "running" else f", {was}  "
    room = max(5, min(60, width - len(told) - 17))
    before = (room - 1) * (scene.moments - scene.back) // scene.moments
    slider = ("━" * before + "●", OTHER), ("─" * (room - 1 - before), MUTED)
    return Text.assemble((told, f"bold {OTHER}"), *slider, ("  Esc returns", MUTED))


def _progress(of: Estimate, width: int) -> Text:
    told = (f"{clip(of.task, 16)}: " if of.task else "") + words.progress(of)
    if of.left is None:
        return Text(told)
    room = max(8, min(60, width - 70))
    full = int(room * of.share)
    bar = ("█" * full, ACCENT), ("░" * (room - full), MUTED)
    return Text.assemble(*bar, f" {int(100 * of.share):>2}%  {told}")


def trouble(error: ControlError, lasted: float) -> tuple[str, Text]:
    """The state to show for a pool that cannot be read, and why."""
    if isinstance(error, Gone):
        return "ended", Text("The pool is gone, with no final report or record.", f"bold {BAD}")
    if not isinstance(error, NotAnswering):
        return "unknown", Text(str(error), f"bold {WARN}")
    told = (
        f"No answer for {words.seconds(round(lasted))}. These are its last figures; still trying."
    )
    return "not answering", Text(told, f"bold {WARN}")
