"""The keys that change a pool. Those that cannot be undone ask first."""

import asyncio
import time
from collections.abc import Callable
from typing import ClassVar, Literal

from textual import work

from glasspool.control.client import RemotePool
from glasspool.control.errors import ControlError
from glasspool.control.wire import Outcome, Selection, Snapshot
from glasspool.observe.history import stored_letters, unfinished
from glasspool.records.options import RateLimit
from glasspool.records.stats import RunningJob, Stats
from glasspool.records.text import clip
from glasspool.wording.words import plural
from glasspool_dashboard.keys import Keys, key
from glasspool_dashboard.panes.dead import Dead
from glasspool_dashboard.panes.pane import Pane
from glasspool_dashboard.panes.waiting import Waiting
from glasspool_dashboard.panes.workers import Workers
from glasspool_dashboard.reader import ask
from glasspool_dashboard.screens.dialogs import Confirm, RatePrompt
from glasspool_dashboard.screens.filtered import FilteredScreen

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
        key("l", "steer_limit", "l limit"),
        key("c", "steer_cancel"),
        key("r", "steer_letters('replay', False)"),
        key("R", "steer_letters('replay', True)"),
        key("u,delete", "steer_letters('purge', False)"),
        key("U", "steer_letters('purge', True)"),
    ]

    pool: RemotePool
    pane: Pane
    snapshot: Snapshot | None = None
    can_steer = False

    def __init__(self) -> None:
        super().__init__()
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
    async def _send(self, action: Callable[[], Outcome], turn: asyncio.Lock | None = None) -> None:
        """Actions that share a `turn` go one at a time, so that quick presses cannot cross."""
        try:
            async with turn or asyncio.Lock():
                outcome = await ask(action)
        except ControlError as error:
            outcome = Outcome(str(error), complete=False)
        self.app.clear_notifications()
        self.notify(
            clip(outcome.message[:1].upper() + outcome.message[1:], 300),
            severity="information" if outcome.complete else "error",
            timeout=2 if outcome.complete else 8,
            markup=False,
        )
        self.poked.set()

    def _confirm(self, question: str, consequence: str, action: Callable[[], Outcome]) -> None:
        def answered(yes: bool | None) -> None:
            if yes:
                self._send(action)

        self.app.push_screen(Confirm(question, consequence), answered)

    def action_steer_pause(self, state: str) -> None:
        fresh = time.monotonic() - self._toggled_at < RECENT
        self._paused = not (self._paused if fresh else state == "paused")
        self._toggled_at = time.monotonic()
        self._send(lambda: self.pool.pause() if self._paused else self.pool.resume(), self._in_turn)

    def action_steer_resize(self, step: int) -> None:
        fresh = time.monotonic() - self._resized_at < RECENT
        self._workers = max(1, (self._workers if fresh else self._now.max_workers) + step)
        self._resized_at = time.monotonic()
        self._send(lambda: self.pool.resize(self._workers), self._in_turn)

    def action_steer_limit(self) -> None:
        def answered(typed: tuple[RateLimit | None] | None) -> None:
            if typed:
                self._send(lambda: self.pool.set_rate_limit(typed[0]))

        self.app.push_screen(RatePrompt(self._now.rate_limit), answered)

    def action_steer_shut_down(self, how: Literal["drain", "stop"]) -> None:
        def action() -> Outcome:
            with self.pool.shut_down(how):  # the screen follows it to its end
                return Outcome(f"asked to {how}")

        now = self._now
        if how == "drain":
            jobs = plural(unfinished(now), "accepted job")
            then = f"It will refuse new jobs, finish {jobs} with their retries, and stop for good."
        else:
            jobs = plural(now.queued + now.scheduled, "waiting job")
            then = f"It will drop {jobs}, ask {now.in_flight} running to cancel, and stop for good."
        self._confirm(f"{how.capitalize()} {self.pool.name}?", then, action)

    def action_steer_cancel(self) -> None:
        if not (isinstance(self.pane, Workers | Waiting) and (job := self.pane.table.selected)):
            return self.notify("Choose a job in Workers or Waiting, then press c.", timeout=2)
        then = "It will be withdrawn, and will not run."
        if isinstance(job, RunningJob):
            then = "It will be asked to cancel, and not be retried. Its thread is not killed."
        then = f"{job.label}\n{then}" if job.label else then
        self._confirm(f"Cancel {job.task} #{job.id}?", then, lambda: self.pool.cancel(job.id))

    def action_steer_letters(self, verb: Literal["replay", "purge"], every: bool) -> None:
        chosen = None
        if isinstance(self.pane, Dead) and not every:
            chosen = self.pane.chosen()
        elif stored := stored_letters(self._now):
            # A stream's letters carry its server's clock, so "those seen so far" has no bound.
            until = None if self._now.streams else time.time()
            chosen = Selection(until=until), f"All of them: {plural(stored, 'dead letter')}."
        if not chosen:
            return self.notify(f"There is no dead letter to {verb}.", timeout=2)
        letters, what = chosen
        act = self.pool.replay if verb == "replay" else self.pool.purge
        question = "Replay, as new jobs?" if verb == "replay" else "Purge, for good?"
        self._confirm(question, what, lambda: act(letters))
