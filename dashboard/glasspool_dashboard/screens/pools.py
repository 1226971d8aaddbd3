"""The live list of pools."""

from dataclasses import dataclass
from typing import ClassVar

from rich.text import Text
from textual import work
from textual.app import ComposeResult
from textual.message import Message

from glasspool.control.client import RemotePool
from glasspool.control.discovery import Listed, Survey, survey
from glasspool.control.errors import ControlError, NotAnswering
from glasspool.control.folder import runtime_folder
from glasspool.records.text import clean
from glasspool.wording.words import plural, rate, seconds
from glasspool_dashboard import palette
from glasspool_dashboard.keys import Keys, key
from glasspool_dashboard.palette import ACCENT, BAD, GOOD, MUTED, WARN, count
from glasspool_dashboard.reader import PATIENCE, ask, rest
from glasspool_dashboard.screens.filtered import FilteredScreen
from glasspool_dashboard.widgets.bars import Bar, KeyBar
from glasspool_dashboard.widgets.detail import Detail
from glasspool_dashboard.widgets.table import Column, Row, Table

_COLUMNS = (
    *(Column("POOL"), Column("PID", True), Column("PROGRAM", spare=3), Column("STATE")),
    *(Column("BUSY", True), Column("QUEUED", True), Column("RATE", True, 1)),
    *(Column("DEAD", True, 1), Column("UP", True, 4), Column("FINDINGS")),
)
KEEP_ENDED = 20


@dataclass
class Open(Message):
    pool: RemotePool


class PoolsScreen(FilteredScreen):
    """With `waiting`, it opens the pool by itself if the first to appear is alone."""

    BINDINGS: ClassVar[Keys] = [key("enter", "open", "enter open"), key("escape", "back")]

    def __init__(self, target: str | None, waiting: bool) -> None:
        super().__init__()
        self._target = target
        self._waiting = waiting
        self._seen: dict[RemotePool, Listed] = {}
        self._heading = Bar(id="heading")
        self.table = Table("Pools", _COLUMNS)
        self._notes = Detail("")
        self._notes.display = False

    def compose(self) -> ComposeResult:
        yield from (self._heading, self.table, self._notes, KeyBar())

    def on_mount(self) -> None:
        self.table.focus()
        self._heading.show(Text.assemble((" glasspool", f"bold {ACCENT}")))
        self._follow()

    @work
    async def _follow(self) -> None:
        while True:
            try:
                self._show(await ask(survey, self._target, PATIENCE))
            except ControlError as error:
                self.table.show_unknown("They cannot be listed.")
                self._note("Cannot look for pools", Text(str(error), BAD))
            await rest(self.poked)

    def _show(self, found: Survey) -> None:
        if self._waiting and len(found.pools) == 1 and self.is_active:
            self.post_message(Open(found.pools[0].pool))
        self._waiting = self._waiting and not found.pools
        self.table.show(self._rows(found))
        total = Text.assemble((" glasspool  ", f"bold {ACCENT}"), plural(len(found.pools), "pool"))
        self._heading.show(total)
        wanted = "a pool" if self._target is None else f"the pool '{clean(self._target, 60)}'"
        self.table.empty = f"Waiting for {wanted} to start…"
        if found.silent:
            self._note("Cannot be read", Text("\n".join(str(e) for _, e in found.silent), WARN))
        elif not self._seen:
            hint = f"Looking in {clean(runtime_folder())} for this user's pools."
            self._note("", Text(f"{hint}\nTo see one at work, run: glasspool demo", MUTED))
        else:
            self._notes.display = False

    def _note(self, title: str, text: Text) -> None:
        self._notes.display = True
        self._notes.show(title, text)

    def _rows(self, found: Survey) -> list[Row]:
        """A pool that was seen and is now silent or gone stays listed, as such."""
        live = {listed.pool: listed for listed in found.pools}
        silent = {process for process, error in found.silent if isinstance(error, NotAnswering)}
        lost = [listed for pool, listed in self._seen.items() if pool not in live]
        lost.sort(key=lambda listed: listed.pool.process not in silent)
        lost = [one for n, one in enumerate(lost) if n < KEEP_ENDED or one.pool.process in silent]
        self._seen = live | {listed.pool: listed for listed in lost}
        rows = [Row(pool, _cells(listed), pool) for pool, listed in live.items()]
        for pool, shot in lost:
            mute = pool.process in silent
            fate = Text("? not answering", WARN) if mute else Text("■ ended", MUTED)
            known = (Text(text, MUTED) for text in (pool.name, str(pool.process.pid), shot.program))
            rows.append(Row(pool, (*known, fate, *[""] * 6), pool if mute else None))
        return rows

    def apply_filter(self, needle: str) -> None:
        self.table.filter(needle)

    def focus_content(self) -> None:
        self.table.focus()

    def action_back(self) -> None:
        self.clear_filter()

    def action_open(self) -> None:
        if pool := self.table.selected:
            self.post_message(Open(pool))


def _cells(listed: Listed) -> tuple[str | Text, ...]:
    pool, shot = listed
    now, worst = shot.stats, shot.findings[0] if shot.findings else None
    kinds = ", ".join(finding.kind.replace("_", " ") for finding in shot.findings)
    return (
        *(Text(pool.name, "bold"), str(pool.process.pid), Text(shot.program, MUTED)),
        *(palette.state(now.state), f"{now.in_flight}/{now.max_workers}", count(now.queued)),
        *(rate(shot.trend.succeeded), count(now.dead, BAD), Text(seconds(int(shot.uptime)), MUTED)),
        Text(f"▲ {kinds}", BAD if worst.severity == "error" else WARN)
        if worst
        else Text("✓", GOOD),
    )
