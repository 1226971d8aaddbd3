"""The keys that change a pool. Those that cannot be undone ask first."""

import asyncio
import time
from collections.abc import Callable
from typing import ClassVar, Literal

from textual import work

from glasspool.attach.errors import ControlError
from glasspool.attach.rates import parse_rate
from glasspool.attach.reader import Reader
from glasspool.attach.wire import Outcome, Selection, Snapshot
from glasspool.model.stats import RunningJob, Stats
from glasspool.model.text import clean, clip
from glasspool.observe.wording.words import plural
from glasspool_dashboard.keys import Keys, key
from glasspool_dashboard.panes.dead import Dead
from glasspool_dashboard.panes.pane import Pane
from glasspool_dashboard.panes.tasks import Tasks
from glasspool_dashboard.panes.waiting import Waiting
from glasspool_dashboard.panes.workers import Workers
from glasspool_dashboard.reading import ask
from glasspool_dashboard.screens.dialogs import Confirm, Prompt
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
        key("w", "steer_size"),
        key("l", "steer_limit"),
        key("c", "steer_cancel"),
        key("r", "steer_letters('replay', False)"),
        key("R", "steer_letters('replay', True)"),
        key("u,delete", "steer_letters('purge', False)"),
        key("U", "steer_letters('purge', True)"),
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
        assert self.snapshot
        if self._now.auto:  # one step from its ceiling is never what was meant
            return self._ask_size(None)
        fresh = time.monotonic() - self._resized_at < RECENT
        self._workers = max(1, (self._workers if fresh else self.snapshot.size) + step)
        self._resized_at = time.monotonic()
        self._send(lambda: self.pool.resize(self._workers), self._in_turn)

    @property
    def _chosen_task(self) -> str | None:
        return self.pane.table.selected if isinstance(self.pane, Tasks) else None

    @property
    def _scope(self) -> str:
        count = len(self.snapshot.members) if self.snapshot else 0
        return f" in each of {count} processes" if count else ""

    def action_steer_size(self) -> None:
        self._ask_size(self._chosen_task)

    def _ask_size(self, task: str | None) -> None:
        assert self.snapshot
        title = f"Concurrency of {task}" if task else "Workers"
        value = "" if task else "auto" if self._now.auto else str(self.snapshot.size)

        def accept(typed: str) -> None:
            size = _parse_size(typed)
            self._send(lambda: self.pool.resize(size, task))

        hint = "A number, or auto to let it find the best."
        self.app.push_screen(Prompt(title + self._scope, value, hint, accept))

    def action_steer_limit(self) -> None:
        task = self._chosen_task
        title = f"Rate limit of {task or 'the pool'}{self._scope}"
        value = "" if task else str(self._now.rate_limit or "off")

        def accept(typed: str) -> None:
            limit = parse_rate(typed)
            self._send(lambda: self.pool.set_rate_limit(limit, task))

        hint = "Such as 10/s, 600/min or 5/30s, or off."
        self.app.push_screen(Prompt(title, value, hint, accept))

    def action_steer_shut_down(self, how: Literal["drain", "stop"]) -> None:
        def action() -> Outcome:
            with self.pool.shut_down(how):  # the screen follows it to its end
                return Outcome(f"asked to {how}")

        now = self._now
        if how == "drain":
            jobs = plural(now.unfinished, "accepted job")
            then = f"It will refuse new jobs, finish {jobs} with their retries, and stop for good."
        else:
            jobs = plural(now.queued + now.scheduled, "waiting job")
            then = f"It will drop {jobs}, ask {now.in_flight} running to cancel, and stop for good."
        if now.stores:
            then += " Stored jobs that it does not run stay stored."
        self._confirm(f"{how.capitalize()} {self.pool.name}{self._scope}?", then, action)

    def action_steer_cancel(self) -> None:
        if not (isinstance(self.pane, Workers | Waiting) and (jobs := self.pane.chosen)):
            return self.notify("Choose a job in Workers or Waiting, then press c.", timeout=2)
        if len(jobs) > 1:
            self.pane.drill()
            return self.notify("Choose one of these jobs, then press c.", timeout=2)
        job = jobs[0]
        then = "It will be withdrawn, and will not run."
        if isinstance(job, RunningJob):
            then = "It will be asked to cancel, and not be retried. Its thread is not killed."
        then = f"{job.label}\n{then}" if job.label else then
        self._confirm(
            f"Cancel {job.task} #{job.id}?",
            then,
            lambda: self.pool.member(job.origin).cancel(job.id),
        )

    def action_steer_letters(self, verb: Literal["replay", "purge"], every: bool) -> None:
        chosen = None
        if isinstance(self.pane, Dead) and not every:
            chosen = self.pane.chosen()
        elif stored := self._now.stored_letters:
            # Letters on a server carry its clock, so "those seen so far" has no bound.
            until = None if self._now.streams or self._now.stores else time.time()
            chosen = None, Selection(until=until), f"All of them: {plural(stored, 'dead letter')}."
        if not chosen:
            return self.notify(f"There is no dead letter to {verb}.", timeout=2)
        origin, letters, what = chosen

        def action() -> Outcome:
            pool = self.pool.member(origin) if origin else self.pool
            return pool.replay(letters) if verb == "replay" else pool.purge(letters)

        question = "Replay, as new jobs?" if verb == "replay" else "Purge, for good?"
        self._confirm(question, what, action)


def _parse_size(typed: str) -> int | Literal["auto"]:
    if (word := typed.strip().lower()) == "auto":
        return "auto"
    if not (word.isdecimal() and int(word)):
        raise ValueError(f"'{clean(typed, 40)}' is not a size: try a number from 1 up, or auto")
    return int(word)
