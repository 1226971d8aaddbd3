"""The keys that change a pool. Those that cannot be undone ask first."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar, Literal

from textual import work

from glasspool.attach import messages, verbs
from glasspool.attach.errors import ControlError
from glasspool.attach.orders import parse_rate, parse_size
from glasspool.attach.reader import Reader
from glasspool.attach.wire import DEAD, UNFINISHED, Filter, Order, Reply, Snapshot
from glasspool.model.stats import Stats
from glasspool.model.text import clip
from glasspool_dashboard.panes.backlog import Dead
from glasspool_dashboard.panes.pane import Choice, Pane
from glasspool_dashboard.panes.tasks import Tasks
from glasspool_dashboard.reading import ask
from glasspool_dashboard.screens.dialogs import Confirm, Prompt
from glasspool_dashboard.screens.filtered import FilteredScreen
from glasspool_dashboard.widgets import Keys, key

#: For this many seconds a key builds on the press before it, which no snapshot may show yet.
RECENT = 1.5


class Steering(FilteredScreen):
    BINDINGS: ClassVar[Keys] = [
        key("d", "steer_shut_down('drain')", "d drain"),
        key("x", "steer_shut_down('stop')", "x stop"),
        key("p", "steer_pause('running')", "p pause"),
        key("p", "steer_pause('paused')", "p resume"),
        key("plus,equals_sign", "steer_resize(1)", "+/- resize"),
        key("minus", "steer_resize(-1)"),
        key("w", "steer_size"),
        key("l", "steer_limit"),
        key("P", "steer_pause_task"),
        key("c", "steer_jobs('cancel', False)"),
        key("C", "steer_jobs('cancel', True)"),
        key("r", "steer_jobs('replay', False)"),
        key("R", "steer_jobs('replay', True)"),
        key("u,delete", "steer_jobs('purge', False)"),
        key("U", "steer_jobs('purge', True)"),
    ]

    pane: Pane
    snapshot: Snapshot | None = None
    can_steer = False

    def __init__(self, pool: Reader) -> None:
        super().__init__()
        self.pool = pool
        self._in_turn = asyncio.Lock()
        self._workers = self._paused = 0
        self._resized_at = self._toggled_at = -RECENT

    @property
    def _now(self) -> Stats:
        assert self.snapshot
        return self.snapshot.stats

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action.startswith("steer_") and not self.can_steer:
            return False
        if action == "steer_pause" and ("paused" in parameters) != (self._now.state == "paused"):
            return False  # the footer names the one of its two bindings that applies
        return super().check_action(action, parameters)

    @work
    async def _send(self, action: Callable[[], Reply], turn: asyncio.Lock | None = None) -> None:
        """Act and show the reply. Actions that share a `turn` go in the order of their keys."""
        working = self.set_interval(1, lambda: self.notify("Working…", timeout=1))
        try:
            async with turn or asyncio.Lock():
                reply = await ask(action)
        except ControlError as error:
            reply = Reply(str(error), complete=False)
        working.stop()
        self.app.clear_notifications()
        self.notify(
            clip(reply.message[:1].upper() + reply.message[1:], 300),
            severity="information" if reply.complete else "error",
            timeout=2 if reply.complete else 8,
            markup=False,
        )
        self.poked.set()

    def _order(self, order: Order) -> None:
        self._send(lambda: self.pool.steer(replace(order, hold=True)), self._in_turn)

    def action_steer_pause(self, state: str) -> None:
        fresh = time.monotonic() - self._toggled_at < RECENT
        self._paused = not (self._paused if fresh else state == "paused")
        self._toggled_at = time.monotonic()
        self._order(Order("pause" if self._paused else "resume"))

    def action_steer_pause_task(self) -> None:
        if not (self.snapshot and (task := self._chosen_task)):
            return self.notify("Choose a task in Tasks, then press P.", timeout=2)
        self._order(Order("resume" if self.snapshot.backlog(task).paused else "pause", task=task))

    def action_steer_resize(self, step: int) -> None:
        assert self.snapshot
        if self._now.auto or not self.snapshot.has_process:  # There is no size to step from.
            return self._ask_size(None)
        fresh = time.monotonic() - self._resized_at < RECENT
        self._workers = max(1, (self._workers if fresh else self.snapshot.size) + step)
        self._resized_at = time.monotonic()
        self._order(Order("resize", self._workers))

    @property
    def _chosen_task(self) -> str | None:
        return self.pane.table.selected if isinstance(self.pane, Tasks) else None

    @property
    def _scope(self) -> str:
        return messages.in_each(self.snapshot) if self.snapshot else ""

    def action_steer_size(self) -> None:
        self._ask_size(self._chosen_task)

    def _ask_size(self, task: str | None) -> None:
        assert self.snapshot
        title = f"Concurrency of {task}" if task else "Workers"
        value = "" if task else "auto" if self._now.auto else str(self.snapshot.size)

        def accept(typed: str) -> None:
            self._order(Order("resize", parse_size(typed), task=task))

        hint = "A number, auto to find the best, or default."
        self.app.push_screen(Prompt(title + self._scope, value, hint, accept))

    def action_steer_limit(self) -> None:
        task = self._chosen_task
        title = f"Rate limit of {task or 'the pool'}{'' if self._now.stores else self._scope}"
        value = "" if task else str(self._now.rate_limit or "off")

        def accept(typed: str) -> None:
            self._order(Order("rate", rate_limit=parse_rate(typed), task=task))

        hint = "Such as 10/s, 600/min or 5/30s, or off, or default."
        self.app.push_screen(Prompt(title, value, hint, accept))

    def action_steer_shut_down(self, how: Literal["drain", "stop"]) -> None:
        assert self.snapshot
        question = f"{how.title()} {self.pool.name}{self._scope}?"
        then = messages.consequences(how, self.snapshot)

        def answered(yes: bool | None) -> None:
            if yes:
                self._send(lambda: self.pool.shut_down(how))

        self.app.push_screen(Confirm(question, then), answered)

    def action_steer_jobs(self, verb: str, every: bool) -> None:
        """Cancel, replay or purge the row under the cursor, or `every` job that the tab selects."""
        states = UNFINISHED if verb == "cancel" else DEAD
        choice = self.pane.choice(states, every)
        if choice is None and states == DEAD and not isinstance(self.pane, Dead):
            choice = Choice(Filter(states=DEAD))
        if isinstance(choice, Choice):
            pool = self.pool.narrow(self.pool.name, choice.origin) if choice.origin else self.pool
            self._count_and_confirm(verb, pool, choice)
        else:
            nothing = "Choose a job in Workers or Waiting, or a task in Tasks."
            self.notify(
                choice or (f"There is no dead letter to {verb}." if states == DEAD else nothing),
                timeout=2,
            )

    def _count_and_confirm(self, verb: str, pool: Reader, choice: Choice) -> None:
        """Ask at once, and fill in the count when it comes. A yes acts on what was counted."""
        dialog = Confirm(*messages.question(verb, None, choice.wanted, pool.name, choice.about))
        counted = self.run_worker(self._count(verb, pool, choice, dialog))

        def answered(yes: bool | None) -> None:
            if yes:
                self.run_worker(act())

        async def act() -> None:
            wanted = await counted.wait()
            self._send(lambda: pool.act(verbs.ACTIONS[verb], wanted))

        self.app.push_screen(dialog, answered)

    async def _count(self, verb: str, pool: Reader, choice: Choice, dialog: Confirm) -> Filter:
        try:
            count, wanted = await ask(pool.count, choice.wanted)
        except ControlError as error:
            dialog.show(f"They cannot be counted. {verb.title()} them anyway?", str(error))
            return choice.wanted
        dialog.show(*messages.question(verb, count, wanted, pool.name, choice.about))
        return wanted
