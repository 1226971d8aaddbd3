"""One pool's use of the timer thread: for what falls due, for new workers and for chores."""

import math
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from glasspool.engine.endings import Ending, resolve, tell
from glasspool.engine.worker import Worker
from glasspool.threads.callbacks import couriers, heralds
from glasspool.threads.identity import here
from glasspool.threads.timer import timer

if TYPE_CHECKING:
    from glasspool.engine.scheduler import Scheduler


class Ticker:
    def __init__(self, scheduler: "Scheduler") -> None:
        self._scheduler = scheduler
        self.chores = 0  # given out and not finished
        self.on_first_use: Callable[[], object] | None = None
        self._errands: list[Callable[[], object]] = []
        self._alarm_at = math.inf
        self._ticking = False

    def poke(self) -> None:
        """Ask for a tick. Any thread."""
        crew = self._scheduler.crew
        if crew.poked:
            return
        if self.on_first_use is not None:
            self.on_first_use()
        try:
            crew.poked = True
            timer.visit(self)
        except BaseException:  # such as Ctrl-C. Another thread may have counted on this visit.
            crew.poked = False
            timer.visit(self)
            raise

    # Under the lock.

    def alarm(self, when: float) -> None:
        """Ask for a tick at `when`."""
        if when < self._alarm_at:
            self._alarm_at = when
            if not self._ticking:
                self.poke()

    def chore(self, fn: Callable[..., object], *args: Any) -> None:
        """Have a courier run user code. Waiting calls wait for it."""
        self.chores += 1
        self._errands.append(partial(fn, *args))
        self.poke()

    def announce(self, name: str, level: int, **fields: Any) -> None:
        """Emit an event, by courier."""
        events = self._scheduler.events
        event = events.record(name, level, **fields)
        if events.wanted(level):
            self.chore(events.deliver, event)

    # On the timer thread.

    def tick(self) -> float:
        """Do what is due. Returns when to come back."""
        scheduler, crew = self._scheduler, self._scheduler.crew
        crew.poked = False
        endings, errands, recruit, alarm_at = scheduler.serve(self._tick)
        if endings:
            heralds.send(partial(self._conclude, endings))
        for errand in errands:
            couriers.send(partial(self._run_chore, errand))
        if recruit is not None:  # one a tick, so that starting many threads delays no timer
            try:
                recruit.thread.start()
            except Exception as error:
                scheduler.serve(partial(crew.failed_to_start, recruit, error, monotonic()))
            else:
                crew.started()
        return alarm_at  # type: ignore[no-any-return]

    def _tick(self) -> tuple[list[Ending], list[Callable[[], object]], Worker | None, float]:
        scheduler, settler, now = self._scheduler, self._scheduler.settler, monotonic()
        self._alarm_at, self._ticking = math.inf, True
        scheduler.timeouts.tick(now)
        scheduler.backlog.gates.tick(now)
        scheduler.door.expire(now)
        scheduler.shutdown.tick(now)
        recruit = scheduler.crew.hire() if scheduler.may_start(now) else None
        scheduler.review(now)  # an alarm that it set only afterwards would ask for a tick at once
        self._ticking = False
        errands, self._errands = self._errands, []
        endings, settler.endings = settler.endings, []
        return endings, errands, recruit, self._alarm_at

    # On a herald, and then a courier.

    def _conclude(self, endings: list[Ending]) -> None:
        here.timer = True  # the timer may need what a herald holds, so no finalizer may wait here
        events, progress = self._scheduler.events, self._scheduler.shutdown.note_progress
        errand = partial(tell, events, resolve(events, endings), progress)
        couriers.send(partial(self._run_chore, errand))

    def _run_chore(self, errand: Callable[[], object]) -> None:
        here.scheduler = self._scheduler
        try:
            errand()
        finally:
            here.scheduler = None
            self._scheduler.send(self._chore_done)

    def _chore_done(self) -> None:
        self.chores -= 1
