"""The live list of pools."""

import time
from dataclasses import replace
from typing import ClassVar

from rich.text import Text
from textual import work
from textual.app import ComposeResult

from glasspool.attach import sums
from glasspool.attach.client import RemotePool
from glasspool.attach.discovery import Survey, survey
from glasspool.attach.errors import ControlError
from glasspool.attach.folder import runtime_folder
from glasspool.attach.named import NamedPools
from glasspool.attach.opening import open_target
from glasspool.attach.reader import Reader
from glasspool.attach.wire import Snapshot
from glasspool.model.text import clean
from glasspool.observe.wording.words import plural
from glasspool_dashboard import reading
from glasspool_dashboard.keys import Keys, key
from glasspool_dashboard.palette import ACCENT, BAD, MUTED, WARN
from glasspool_dashboard.panes.pool_table import Open, PoolTable
from glasspool_dashboard.reading import ask
from glasspool_dashboard.screens.filtered import FilteredScreen
from glasspool_dashboard.timeline import records
from glasspool_dashboard.widgets.bars import Bar, KeyBar
from glasspool_dashboard.widgets.detail import Detail

KEEP_NAMES = 50


class PoolsScreen(FilteredScreen):
    """With `waiting`, it opens the pool by itself if the first to appear is alone."""

    BINDINGS: ClassVar[Keys] = [key("enter", "open", "enter open"), key("escape", "back")]

    def __init__(self, target: str | None, waiting: bool) -> None:
        super().__init__()
        self._target = target
        self._waiting = waiting
        self._seen: dict[RemotePool, Snapshot] = {}
        self._names: dict[str, Snapshot] = {}
        self._heading = Bar(id="heading")
        self.table = PoolTable("Pools", named=True)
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
        patience, known, ended = reading.GLANCE, None, []
        while True:
            try:
                found = await ask(survey, self._target, patience)
                if self._waiting and found.pools:
                    self._waiting = False
                    if (only := await ask(open_target, self._target, patience)) and self.is_active:
                        self.post_message(Open(only))
                named = self._by_name(found)
                unseen = {one.pid for one, _ in found.silent} - {one.pid for one in self._seen}
                if known != (now := (set(self._seen), unseen)):  # else no record can have ended
                    known, ended = now, await ask(records, self._target, unseen)
                self._show(found, named, ended)
            except ControlError as error:
                self.table.show_unknown("They cannot be listed.")
                self._note("Cannot look for pools", Text(str(error), BAD))
            patience = reading.PATIENCE
            await reading.rest(self.poked)

    def _by_name(self, found: Survey) -> dict[str, Snapshot]:
        """A pool that was seen and is now silent still counts, with its last figures."""
        silent = {process for process, _ in found.silent}
        self._seen = {
            pool: replace(shot, silent_for=time.time() - shot.time)
            for pool, shot in self._seen.items()
            if pool.process in silent
        } | dict(found.pools)
        return {
            name: sums.snapshots([s for pool, s in self._seen.items() if pool.name == name], None)
            for name in sorted({pool.name for pool in self._seen})
        }

    def _show(
        self, found: Survey, named: dict[str, Snapshot], ended: list[tuple[Reader, Snapshot]]
    ) -> None:
        """A name that has gone and left no record stays listed too, but cannot be opened."""
        self._names = dict([*(self._names | named).items()][-KEEP_NAMES:])
        listed = {*named, *(record.name for record, _ in ended)}
        gone = [replace(s, fate="ended") for name, s in self._names.items() if name not in listed]
        live = [(NamedPools(name), total) for name, total in named.items()]
        self.table.update([*live, *((None, shot) for shot in gone), *ended])
        total = plural(len(named), "pool") + (f" · {len(ended)} on record" if ended else "")
        self._heading.show(Text.assemble((" glasspool  ", f"bold {ACCENT}"), total))
        if found.silent:
            self._note("Cannot be read", Text("\n".join(str(e) for _, e in found.silent), WARN))
        elif not named:
            wanted = "a pool" if self._target is None else f"the pool '{clean(self._target, 60)}'"
            hint = f"Looking in {clean(runtime_folder())}. To see one at work, run: glasspool demo"
            self._note("", Text.assemble(f"Waiting for {wanted} to start…\n", (hint, MUTED)))
        else:
            self._notes.display = False

    def _note(self, title: str, text: Text) -> None:
        self._notes.display = True
        self._notes.show(title, text)

    def apply_filter(self, needle: str) -> None:
        self.table.filter(needle)

    def focus_content(self) -> None:
        self.table.focus()

    def action_back(self) -> None:
        self.clear_filter()

    def action_open(self) -> None:
        self.table.open()
