"""The keys that change a pool. Those that cannot be undone ask first."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from textual.message import Message
from textual.screen import Screen

from glasspool.control.client import RemotePool
from glasspool.control.errors import ControlError
from glasspool.control.wire import Outcome, Selection
from glasspool.observe.history import unfinished
from glasspool.observe.words import plural
from glasspool.records.options import RateLimit
from glasspool.records.stats import RunningJob, Stats, WaitingJob
from glasspool_dashboard.reader import in_background
from glasspool_dashboard.screens.dialogs import Confirm, RatePrompt

#: For this many seconds a key builds on the press before it, which no snapshot may show yet.
RECENT = 1.5


@dataclass
class Steered(Message):
    outcome: Outcome


class Steering:
    def __init__(self, screen: Screen[None], pool: RemotePool) -> None:
        self._screen = screen
        self._pool = pool
        self._in_turn = threading.Lock()
        self._workers = self._paused = 0
        self._resized_at = self._toggled_at = -RECENT

    def _send(self, action: Callable[[], Outcome]) -> None:
        def run() -> None:
            try:
                outcome = action()
            except ControlError as error:
                outcome = Outcome(str(error), complete=False)
            self._screen.post_message(Steered(outcome))

        in_background(run)

    def _send_in_turn(self, action: Callable[[], Outcome]) -> None:
        """`action` reads the latest wish when its turn comes, so quick presses cannot cross."""

        def run() -> Outcome:
            with self._in_turn:
                return action()

        self._send(run)

    def _ask(self, question: str, consequence: str, action: Callable[[], Outcome]) -> None:
        def answered(yes: bool | None) -> None:
            if yes:
                self._send(action)

        self._screen.app.push_screen(Confirm(question, consequence), answered)

    def pause(self, now: Stats) -> None:
        fresh = time.monotonic() - self._toggled_at < RECENT
        self._paused = not (self._paused if fresh else now.state == "paused")
        self._toggled_at = time.monotonic()
        self._send_in_turn(lambda: self._pool.pause() if self._paused else self._pool.resume())

    def resize(self, now: Stats, step: int) -> None:
        fresh = time.monotonic() - self._resized_at < RECENT
        self._workers = max(1, (self._workers if fresh else now.max_workers) + step)
        self._resized_at = time.monotonic()
        self._send_in_turn(lambda: self._pool.resize(self._workers))

    def limit(self, now: Stats) -> None:
        def answered(typed: tuple[RateLimit | None] | None) -> None:
            if typed:
                self._send(lambda: self._pool.set_rate_limit(typed[0]))

        self._screen.app.push_screen(RatePrompt(now.rate_limit), answered)

    def shut_down(self, now: Stats, how: Literal["drain", "stop"]) -> None:
        def action() -> Outcome:
            with self._pool.shut_down(how):  # the reader follows it to its end
                return Outcome(f"asked to {how}")

        if how == "drain":
            jobs = plural(unfinished(now), "accepted job")
            then = f"It will refuse new jobs, finish {jobs} with their retries, and stop for good."
        else:
            jobs = plural(now.queued + now.scheduled, "waiting job")
            then = f"It will drop {jobs}, ask {now.in_flight} running to cancel, and stop for good."
        self._ask(f"{how.capitalize()} {self._pool.name}?", then, action)

    def cancel(self, job: RunningJob | WaitingJob) -> None:
        then = "It will be withdrawn, and will not run."
        if isinstance(job, RunningJob):
            then = "It will be asked to cancel, and not be retried. Its thread is not killed."
        label = f"{job.label}\n" if job.label else ""
        self._ask(f"Cancel {job.task} #{job.id}?", label + then, lambda: self._pool.cancel(job.id))

    def letters(self, verb: Literal["replay", "purge"], chosen: Selection, what: str) -> None:
        act = self._pool.replay if verb == "replay" else self._pool.purge
        question = "Replay, as new jobs?" if verb == "replay" else "Purge, for good?"
        self._ask(question, what, lambda: act(chosen))
