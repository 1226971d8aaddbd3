"""One pool: its tabs, and the routing of what the reader posts and what the user presses."""

import time
from typing import ClassVar, Literal

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Container
from textual.message import Message

from glasspool.control.client import RemotePool
from glasspool.control.errors import NotAnswering
from glasspool.control.wire import Selection, Snapshot
from glasspool.observe.history import stored_letters
from glasspool.observe.words import plural
from glasspool.records.stats import Stats
from glasspool.records.text import clip
from glasspool_dashboard.keys import keys
from glasspool_dashboard.panes.dead import Dead
from glasspool_dashboard.panes.events import Events
from glasspool_dashboard.panes.overview import Overview
from glasspool_dashboard.panes.pane import Pane
from glasspool_dashboard.panes.tasks import Tasks
from glasspool_dashboard.panes.waiting import Waiting
from glasspool_dashboard.panes.workers import Workers
from glasspool_dashboard.reader import (
    Ended,
    Fetched,
    PoolReader,
    Read,
    Silent,
    Unread,
    in_background,
)
from glasspool_dashboard.screens import heading
from glasspool_dashboard.screens.filtered import FilteredScreen
from glasspool_dashboard.screens.steering import Steered, Steering
from glasspool_dashboard.widgets.bars import Bar, KeyBar, TabBar

PANES = (Overview, Workers, Tasks, Waiting, Dead, Events)


class PoolScreen(FilteredScreen):
    BINDINGS: ClassVar[list[BindingType]] = keys(
        {
            **{str(index + 1): f"tab({index})" for index in range(len(PANES))},
            "tab,right": "turn(1)",
            "shift+tab,left": "turn(-1)",
            "enter": "drill",
            "escape": "back",
            "d": "steer_shut_down('drain')",
            "x": "steer_shut_down('stop')",
            "p": "steer_pause",
            "plus,equals_sign": "steer_resize(1)",
            "minus": "steer_resize(-1)",
            "l": "steer_limit",
            "c": "steer_cancel",
            "r": "steer_letters('replay', False)",
            "R": "steer_letters('replay', True)",
            "u,delete": "steer_letters('purge', False)",
            "U": "steer_letters('purge', True)",
        }
    )

    class Left(Message):
        """Esc, with nothing left to back out of."""

    def __init__(self, pool: RemotePool, read_only: bool) -> None:
        super().__init__()
        self.pool = pool
        self.snapshot: Snapshot | None = None
        self.overview = Overview()
        self.pane: Pane = self.overview
        self._panes: dict[type[Pane], Pane] = {Overview: self.overview}  # each made on first use
        self._read_only = read_only
        self._trouble: Silent | Ended | None = None
        self._reader = PoolReader(pool, self.post_message)
        self._steering = Steering(self, pool)
        self._heading, self._notice = Bar(id="heading"), Bar(id="notice")
        self._tabs, self._keys = TabBar(), KeyBar()
        self._body = Container(self.overview, id="body")

    def compose(self) -> ComposeResult:
        yield from (self._heading, self._tabs, self._notice, self._body, self._keys)

    def on_mount(self) -> None:
        self._show_frame()
        in_background(self._reader.run)

    def on_unmount(self) -> None:
        self._reader.stop()

    # What the reader posts.

    def on_read(self, message: Read) -> None:
        self.snapshot, self._trouble = message.snapshot, None
        self.overview.points.extend(message.snapshot.points)
        self.pane.show(message.snapshot)
        self._show_frame()

    def on_fetched(self, message: Fetched) -> None:
        assert isinstance(message.fetcher, Pane)
        message.fetcher.show_fetched(message.data)

    def on_unread(self, message: Unread) -> None:
        assert isinstance(message.fetcher, Pane)
        message.fetcher.show_refusal(str(message.error))

    def on_silent(self, message: Silent) -> None:
        self._trouble = message
        self._show_frame()

    def on_ended(self, message: Ended) -> None:
        self._trouble = message
        if message.ending:
            self.snapshot = message.ending.snapshot
            self.pane.show(self.snapshot)
            for pane in self._panes.values():
                pane.show_ending(message.ending)
        self._show_frame()

    def on_steered(self, message: Steered) -> None:
        outcome = message.outcome
        self.app.clear_notifications()
        text = clip(outcome.message[:1].upper() + outcome.message[1:], 300)
        severity: Literal["information", "error"] = "information" if outcome.complete else "error"
        self.notify(text, severity=severity, timeout=2 if outcome.complete else 8, markup=False)
        self._reader.poke()

    def on_pane_stale(self) -> None:
        self._reader.poke()

    def _show_frame(self) -> None:
        snapshot, trouble = self.snapshot, self._trouble
        state: str = snapshot.stats.state if snapshot else "connecting"
        notice = None
        if isinstance(trouble, Ended):
            state, notice = "stopped" if trouble.ending else "ended", heading.end(trouble.ending)
        elif trouble:
            mute = isinstance(trouble.error, NotAnswering)
            state, notice = "not answering" if mute else state, heading.silence(trouble)
        elif snapshot and snapshot.progress:
            notice = heading.progress(snapshot.progress, self.size.width)
        if trouble and not (isinstance(trouble, Ended) and trouble.ending):
            self.pane.show_lost()
        self._heading.show(
            heading.title(self.pool, state, snapshot), heading.settings(snapshot, self._read_only)
        )
        self._notice.display = notice is not None
        if notice is not None:
            self._notice.show(notice)
        self._tabs.show([pane.TITLE for pane in PANES], PANES.index(type(self.pane)))
        shown = [*self.pane.KEYS, ("esc", "back")]
        if self._can_steer():
            pause = "resume" if state == "paused" else "pause"
            always = [("d", "drain"), ("x", "stop"), ("p", pause), ("+/-", "resize")]
            shown = [*always, *self.pane.ACTIONS, *shown]
            if isinstance(self.pane, Dead):
                shown = [*self.pane.ACTIONS, *self.pane.KEYS, *always]
        self._keys.show(shown)

    # Looking.

    async def action_tab(self, index: int) -> None:
        self.clear_filter()
        kind = PANES[index]
        self.pane.display = False
        if kind not in self._panes:
            self._panes[kind] = pane = kind()
            await self._body.mount(pane)
            if isinstance(self._trouble, Ended) and self._trouble.ending:
                pane.show_ending(self._trouble.ending)
        self._reader.fetcher = self.pane = self._panes[kind]
        self.pane.display = True
        self.pane.take_focus()
        if self.snapshot:
            self.pane.show(self.snapshot)
        self._reader.poke()
        self._show_frame()

    async def action_turn(self, step: int) -> None:
        await self.action_tab((PANES.index(type(self.pane)) + step) % len(PANES))

    async def on_tab_bar_chosen(self, message: TabBar.Chosen) -> None:
        await self.action_tab(message.index)

    def action_drill(self) -> None:
        self.pane.drill()

    def action_back(self) -> None:
        if not (self.clear_filter() or self.pane.back()):
            self.post_message(self.Left())

    def apply_filter(self, needle: str) -> None:
        self.pane.filter(needle)

    def focus_content(self) -> None:
        self.pane.take_focus()

    def on_pane_unfiltered(self) -> None:
        self.clear_filter()

    # Steering.

    def _can_steer(self) -> bool:
        return bool(self.snapshot) and not (self._read_only or isinstance(self._trouble, Ended))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if not super().check_action(action, parameters):
            return False
        if action == "filter":
            return self.pane.table is not None
        return self._can_steer() or not action.startswith("steer_")

    @property
    def _now(self) -> Stats:
        assert self.snapshot
        return self.snapshot.stats

    def action_steer_shut_down(self, how: Literal["drain", "stop"]) -> None:
        self._steering.shut_down(self._now, how)

    def action_steer_pause(self) -> None:
        self._steering.pause(self._now)

    def action_steer_resize(self, step: int) -> None:
        self._steering.resize(self._now, step)

    def action_steer_limit(self) -> None:
        self._steering.limit(self._now)

    async def action_steer_cancel(self) -> None:
        if not isinstance(self.pane, Workers | Waiting):
            await self.action_tab(PANES.index(Workers))
            self.notify("Choose a job, then press c.", timeout=2)
        elif job := self.pane.table.selected:
            self._steering.cancel(job)

    def action_steer_letters(self, verb: Literal["replay", "purge"], every: bool) -> None:
        if isinstance(self.pane, Dead) and not every:
            chosen = self.pane.chosen()
        elif stored := stored_letters(self._now):
            # A stream's letters carry its server's clock, so "those seen so far" has no bound.
            until = None if self._now.streams else time.time()
            chosen = Selection(until=until), f"All of them: {plural(stored, 'dead letter')}."
        else:
            chosen = None
        if chosen:
            self._steering.letters(verb, *chosen)
        else:
            self.notify(f"There is no dead letter to {verb}.", timeout=2)
