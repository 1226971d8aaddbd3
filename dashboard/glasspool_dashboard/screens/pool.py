"""A pool, the pools of one name, or a record: the tabs, and the worker that keeps them current."""

import asyncio
import time
from contextlib import suppress
from typing import ClassVar

from rich.text import Text
from textual import work
from textual.app import ComposeResult
from textual.containers import Container
from textual.content import Content
from textual.message import Message
from textual.widgets import Static, Tab, Tabs

from glasspool.attach.errors import ControlError, Gone, Refused
from glasspool.attach.reader import Reader
from glasspool_dashboard import reading
from glasspool_dashboard.panes.backlog import Dead, Waiting
from glasspool_dashboard.panes.events import Events
from glasspool_dashboard.panes.overview import Overview
from glasspool_dashboard.panes.pane import Pane
from glasspool_dashboard.panes.processes import Processes
from glasspool_dashboard.panes.profile import Profile
from glasspool_dashboard.panes.tasks import Tasks
from glasspool_dashboard.panes.workers import Workers
from glasspool_dashboard.reading import Scene, Timeline, ask, rest
from glasspool_dashboard.screens import heading
from glasspool_dashboard.screens.steering import Steering
from glasspool_dashboard.widgets import Bar, KeyBar, Keys, key

PANES = (Overview, Workers, Tasks, Waiting, Dead, Events, Profile, Processes)


class PoolScreen(Steering):
    BINDINGS: ClassVar[Keys] = [
        *(key(str(index + 1), f"tab({index})") for index in range(len(PANES))),
        key("tab,right", "turn(1)"),
        key("shift+tab,left", "turn(-1)"),
        key("left_square_bracket", "rewind(1)", "[] history"),
        key("right_square_bracket", "rewind(-1)"),
        key("left_curly_bracket", "rewind(10)"),
        key("right_curly_bracket", "rewind(-10)"),
        key("enter", "drill"),
        key("escape", "back", "esc back"),
    ]

    class Left(Message):
        """Esc, with nothing left to back out of."""

    class Ended(Message):
        pass

    def __init__(self, pool: Reader, read_only: bool) -> None:
        super().__init__(pool)
        self.pane = Overview()
        self._panes: dict[type[Pane], Pane] = {Overview: self.pane}  # each is made on first use
        self._read_only = read_only
        self._scene: Scene | None = None
        self._present: Scene | None = None  # the latest that was not history
        self._state = ""
        self._framed = asyncio.Event()  # The heading has something to show.
        self._lost = False  # nothing can be read now, and the panes keep what they had
        self._back = 0  # how many of the record's moments before the present the user wants
        self._heading, self._notice = Bar(id="heading"), Static(id="notice", markup=False)
        labels = (Content(f"{n + 1} {pane.TITLE}") for n, pane in enumerate(PANES))
        self._tabs = Tabs(*(Tab(label, id=f"tab{n}") for n, label in enumerate(labels)))
        self._tabs.can_focus = False
        self._body = Container(self.pane, id="body")

    def compose(self) -> ComposeResult:
        yield from (self._heading, self._tabs, self._notice, self._body, KeyBar())

    def on_mount(self) -> None:
        self._follow()

    async def on_screen_resume(self) -> None:
        """Give the pool a moment to answer, since Textual first draws when this returns.

        An empty screen costs as much to draw as a full one, and would delay the full one.
        """
        if self._framed.is_set():
            return self.poked.set()
        with suppress(TimeoutError):
            async with asyncio.timeout(reading.GLANCE):
                await self._framed.wait()
        if not self._framed.is_set():
            self._show_frame("connecting", [])

    # Reading.

    @work
    async def _follow(self) -> None:
        answered = time.monotonic()
        timeline = Timeline(self.pool)
        with self.pool:
            while True:
                try:
                    if self.is_current:
                        scene = await self._look(timeline)
                        answered, self._lost = time.monotonic(), False
                        await self._show(scene)
                except ControlError as error:
                    self._show_trouble(error, time.monotonic() - answered)
                await rest(self.poked)

    async def _look(self, timeline: Timeline) -> Scene:
        if self._back:
            try:
                scene = await ask(timeline.past, self._back)
                self._back = min(self._back, scene.moments)
                return scene
            except ControlError as error:
                self._back = 0
                self.notify(f"There is no history: {error}.", markup=False)
        self._present = await ask(timeline.present)
        return self._present

    async def _show(self, scene: Scene) -> None:
        self._adopt(scene)
        self._show_frame(heading.state(scene), heading.notices(scene, self.size.width), scene.live)
        if not (scene.live or scene.back):
            self.post_message(self.Ended())
        pane = self.pane
        try:
            await pane.read(scene.reader)
        except Refused as refusal:
            pane.show_refusal(str(refusal))
        except ControlError:  # the next snapshot will tell what is wrong
            pane.show_lost(ended=bool(scene.ending))

    def _show_trouble(self, error: ControlError, lasted: float) -> None:
        """Say why the pool cannot be read. One that is only slow to answer may still be steered."""
        self._lost, gone = True, isinstance(error, Gone)
        if self._present:
            self._adopt(self._present)
        state, why = heading.trouble(error, lasted)
        self._show_frame(state, [why], bool(self._present and self._present.live) and not gone)
        self.pane.show_lost()
        if gone:
            self.post_message(self.Ended())

    def _adopt(self, scene: Scene) -> None:
        """Show a scene, and clear the rows of another moment from panes that are not read now."""
        if self._scene and scene.reader is not self._scene.reader:
            for pane in self._panes.values():
                pane.forget()
                if pane.table is not None and (self._lost or scene.ending or not pane.display):
                    pane.table.show_unknown("Reading…")
        self._scene, self.snapshot = scene, scene.snapshot
        self.pane.show(scene)

    def _show_frame(self, state: str, notices: list[Text], live: bool = False) -> None:
        steerable = live and not (self._read_only or self._back)
        if (state, steerable) != (self._state, self.can_steer):
            self.refresh_bindings()
        self._state, self.can_steer = state, steerable
        title = heading.title(self.pool.name, state, self.snapshot)
        self._heading.show(title, heading.settings(self.snapshot, self._read_only))
        if notices:
            self._notice.update(Text("\n").join(notices))
        self._notice.display = bool(notices)
        self._framed.set()

    # Looking.

    async def action_tab(self, index: int) -> None:
        self.clear_filter()
        kind = PANES[index]
        if kind not in self._panes:
            self._panes[kind] = pane = kind()
            await self._body.mount(pane)
        self.pane.display = False
        self.pane = self._panes[kind]
        self.pane.display = True
        self._tabs.active = f"tab{index}"
        self.pane.take_focus()
        if self._scene:
            self.pane.show(self._scene)
        if self._lost:
            self.pane.show_lost()
        self.poked.set()

    async def action_turn(self, step: int) -> None:
        await self.action_tab((PANES.index(type(self.pane)) + step) % len(PANES))

    async def on_tabs_tab_activated(self) -> None:
        """Open the tab that was clicked. After a key, `action_tab` has opened it already."""
        if not isinstance(self.pane, PANES[index := int(self._tabs.active.removeprefix("tab"))]):
            await self.action_tab(index)

    def action_rewind(self, steps: int) -> None:
        self._back = max(0, self._back + steps)
        self.can_steer = False  # until the screen shows which moment that is
        self.poked.set()

    def action_drill(self) -> None:
        self.pane.drill()

    def action_back(self) -> None:
        if self.clear_filter() or self.pane.back():
            return
        if self._back:
            self.action_rewind(-self._back)
        else:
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
