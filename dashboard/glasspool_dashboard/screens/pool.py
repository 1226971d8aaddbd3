"""One pool: its tabs, and the worker that keeps them up to date."""

import time
from contextlib import ExitStack, suppress
from typing import ClassVar

from rich.text import Text
from textual import work
from textual.app import ComposeResult
from textual.containers import Container
from textual.content import Content
from textual.message import Message
from textual.widgets import Tab, Tabs

from glasspool.control.client import RemotePool
from glasspool.control.errors import ControlError, Gone, NotAnswering, Refused
from glasspool.control.wire import Ending, Snapshot
from glasspool_dashboard import reader
from glasspool_dashboard.keys import Keys, key
from glasspool_dashboard.panes.dead import Dead
from glasspool_dashboard.panes.events import Events
from glasspool_dashboard.panes.overview import Overview
from glasspool_dashboard.panes.pane import Pane
from glasspool_dashboard.panes.tasks import Tasks
from glasspool_dashboard.panes.waiting import Waiting
from glasspool_dashboard.panes.workers import Workers
from glasspool_dashboard.reader import ask
from glasspool_dashboard.screens import heading
from glasspool_dashboard.screens.steering import Steering
from glasspool_dashboard.widgets.bars import Bar, KeyBar

PANES = (Overview, Workers, Tasks, Waiting, Dead, Events)


class PoolScreen(Steering):
    BINDINGS: ClassVar[Keys] = [
        *(key(str(index + 1), f"tab({index})") for index in range(len(PANES))),
        key("tab,right", "turn(1)"),
        key("shift+tab,left", "turn(-1)"),
        key("enter", "drill"),
        key("escape", "back", "esc back"),
    ]

    class Left(Message):
        """Esc, with nothing left to back out of."""

    class Ended(Message):
        pass

    def __init__(self, pool: RemotePool, read_only: bool) -> None:
        super().__init__()
        self.pool = pool
        self.pane = self.overview = Overview()
        self._panes: dict[type[Pane], Pane] = {Overview: self.overview}  # each made on first use
        self._read_only = read_only
        self._ending: Ending | None = None
        self._lost = False
        self._heading, self._notice = Bar(id="heading"), Bar(id="notice")
        labels = (Content(f"{n + 1} {pane.TITLE}") for n, pane in enumerate(PANES))
        self._tabs = Tabs(*(Tab(label, id=f"tab{n}") for n, label in enumerate(labels)))
        self._tabs.can_focus = False
        self._body = Container(self.overview, id="body")

    def compose(self) -> ComposeResult:
        yield from (self._heading, self._tabs, self._notice, self._body, KeyBar())

    def on_mount(self) -> None:
        self._show_frame("connecting")
        self.pane.take_focus()
        self._follow()

    @work
    async def _follow(self) -> None:
        follower, answered, slow = None, time.monotonic(), False
        with ExitStack() as held:
            while True:
                try:
                    # A process that is only very busy needs longer to get an answer out.
                    asked, patience = time.monotonic(), reader.PATIENCE * (4 if slow else 1)
                    snapshot = await ask(self.pool.snapshot, self.overview.newest, patience)
                    answered = time.monotonic()
                    slow = answered - asked > reader.PATIENCE / 2
                    follower = follower or held.enter_context(await ask(self.pool.follow))
                    self._show(snapshot)
                    await self._read(self.pane)
                except Gone:
                    break
                except ControlError as error:
                    slow, mute = True, isinstance(error, NotAnswering)
                    notice = heading.silence(error, time.monotonic() - answered)
                    self._show_frame("not answering" if mute else "unknown", notice, lost=True)
                await reader.rest(self.poked)
            with suppress(ControlError):
                self._ending = await ask(follower.wait, reader.PATIENCE) if follower else None
        self._show_end()

    async def _read(self, pane: Pane) -> None:
        try:
            await pane.read(self.pool)
        except Refused as refusal:
            pane.show_refusal(str(refusal))

    def _show(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.overview.points.extend(snapshot.points)
        self.pane.show(snapshot)
        progress = (
            heading.progress(snapshot.progress, self.size.width) if snapshot.progress else None
        )
        self._show_frame(snapshot.stats.state, progress)

    def _show_end(self) -> None:
        if ending := self._ending:
            self._show(ending.snapshot)
            for pane in self._panes.values():
                pane.show_ending(ending)
        self._show_frame("stopped" if ending else "ended", heading.end(ending), lost=not ending)
        self.post_message(self.Ended())

    def _show_frame(self, state: str, notice: Text | None = None, lost: bool = False) -> None:
        self._lost = lost
        if lost:
            self.pane.show_lost()
        title = heading.title(self.pool, state, self.snapshot)
        if title.plain[:5] != self._heading.left.plain[:5]:
            self.refresh_bindings()
        self._heading.show(title, heading.settings(self.snapshot, self._read_only))
        self._notice.display = bool(notice)
        self._notice.show(notice or Text())
        over = state in ("stopped", "ended")
        self.can_steer = bool(self.snapshot) and not (self._read_only or over)

    async def action_tab(self, index: int) -> None:
        self.clear_filter()
        kind = PANES[index]
        if kind not in self._panes:
            self._panes[kind] = pane = kind()
            await self._body.mount(pane)
            if self._ending:
                pane.show_ending(self._ending)
        self.pane.display = False
        self.pane = self._panes[kind]
        self.pane.display = True
        self._tabs.active = f"tab{index}"
        self.pane.take_focus()
        if self.snapshot:
            self.pane.show(self.snapshot)
        if self._lost:
            self.pane.show_lost()
        self.poked.set()

    async def action_turn(self, step: int) -> None:
        await self.action_tab((PANES.index(type(self.pane)) + step) % len(PANES))

    async def on_tabs_tab_activated(self) -> None:
        """A click on a tab. A key has done all this already, before the next key is looked at."""
        if not isinstance(self.pane, PANES[index := int(self._tabs.active.removeprefix("tab"))]):
            await self.action_tab(index)

    def action_drill(self) -> None:
        self.pane.drill()

    def action_back(self) -> None:
        if not (self.clear_filter() or self.pane.back()):
            self.post_message(self.Left())

    def apply_filter(self, needle: str) -> None:
        self.pane.filter(needle)

    def focus_content(self) -> None:
        self.pane.take_focus()

    def on_pane_stale(self) -> None:
        self.poked.set()

    def on_pane_unfiltered(self) -> None:
        self.clear_filter()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "filter" and self.pane.table is None:
            return False
        return super().check_action(action, parameters)
