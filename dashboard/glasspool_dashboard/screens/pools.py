"""The live list of pools."""

from dataclasses import replace
from typing import ClassVar

from rich.text import Text
from textual import work
from textual.app import ComposeResult

from glasspool.attach import merge, records
from glasspool.attach.errors import ControlError
from glasspool.attach.host import HostReader
from glasspool.attach.reader import Reader
from glasspool.attach.wire import Snapshot
from glasspool.model.text import clean
from glasspool.observe.wording.words import plural
from glasspool_dashboard import reading
from glasspool_dashboard.palette import ACCENT, BAD, MUTED, WARN
from glasspool_dashboard.panes.processes import Open, PoolTable
from glasspool_dashboard.reading import ask, on_record
from glasspool_dashboard.screens.filtered import FilteredScreen
from glasspool_dashboard.widgets import Bar, Detail, KeyBar, Keys, key

KEEP_NAMES = 50


def only_pool(found: Reader) -> Reader | None:
    """Choose what to open with no question: the only name that was found, or a pid's record."""
    if not found.live:
        return found
    names = {one.name for one in found.members}
    if len(names) == 1 and (found.target in names or not found.silent):
        return found.narrow(names.pop())
    if names or not (isinstance(found, HostReader) and records.pid_in(found.target)):
        return None
    record = records.find(found.target, ended=True)
    return record.last() if len(record.names()) == 1 else None


class PoolsScreen(FilteredScreen):
    """Lists the pools. With `waiting`, it opens the first to appear, if that is alone."""

    BINDINGS: ClassVar[Keys] = [key("enter", "open", "enter open"), key("escape", "back")]

    def __init__(self, pools: Reader, waiting: bool) -> None:
        super().__init__()
        self._pools = pools
        self._waiting = waiting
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
        pools, known, ended = self._pools, None, []
        while True:
            try:
                await ask(pools.refresh, reading.ANSWER_TIMEOUT if known else reading.GLANCE)
                if self._waiting and pools.members:
                    self._waiting = False
                    if (only := only_pool(pools)) and self.is_active:
                        self.post_message(Open(only))
                now = {one.last.origin for one in pools.members}, set(pools.silent)
                if known != now:  # else no record can have ended
                    known, ended = now, await ask(on_record, pools)
                self._show(ended)
            except ControlError as error:
                self.table.show_unknown("They cannot be listed.")
                self._note("Cannot look for pools", Text(str(error), BAD))
            await reading.rest(self.poked)

    def _show(self, ended: list[tuple[Reader, Snapshot]]) -> None:
        """List the pools. A name that has gone and left no record stays, but cannot be opened."""
        pools = self._pools
        live = [(one, merge.snapshots([x.last for x in one.members])) for one in pools.split()]
        named = {one.name: total for one, total in live}
        self._names = dict([*(self._names | named).items()][-KEEP_NAMES:])
        listed = {*named, *(record.name for record, _ in ended)}
        gone = [replace(s, fate="ended") for name, s in self._names.items() if name not in listed]
        self.table.update([*live, *((None, shot) for shot in gone), *ended])
        where = "on this host" if isinstance(pools, HostReader) else f"in {pools.place}"
        total = f"{plural(len(named), 'pool')} {where}" + (
            f" · {len(ended)} on record" if ended else ""
        )
        self._heading.show(Text.assemble((" glasspool  ", f"bold {ACCENT}"), total))
        if pools.silent:
            self._note("Cannot be read", Text("\n".join(map(str, pools.silent.values())), WARN))
        elif not named:
            wanted = "a pool" if pools.target is None else f"the pool '{clean(pools.target, 60)}'"
            hint = f"Looking in {clean(pools.place)}. To see one at work, run: glasspool demo"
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
