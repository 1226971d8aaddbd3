"""The feeder of a store: each turn settles jobs, deals with the shared gates and takes more."""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from math import inf
from time import sleep

from glasspool.durable.backends.protocol import Backend, Change, Line, StoredJob, Turn, Want
from glasspool.durable.feeder import MAX_BYTES, Feeder, Phase
from glasspool.durable.store.backlog import Backlog
from glasspool.durable.store.gates import POOL, Gates
from glasspool.durable.store.orders import LAST_ORDER
from glasspool.durable.store.rescue import taken_by
from glasspool.durable.store.tasks import DeclaredTask
from glasspool.durable.store.upkeep import Upkeep
from glasspool.durable.store.wants import Hand
from glasspool.model.jobs import Home
from glasspool.model.sources import SourceStats
from glasspool.model.sourcing import Delivery, Host, Request
from glasspool.model.stats import Hold, LimitStats
from glasspool.model.text import describe
from glasspool.threads.clock import clock
from glasspool.threads.hooks import awaits_secret_fork
from glasspool.threads.timer import timer

#: A drain finishes the jobs that are due, or whose limits open, within this many seconds.
DRAIN_HORIZON = 60.0

_MAX_UNFIT = 100_000


class StoreFeeder(Feeder):
    """It implements `Source`. A forked child gets a new one."""

    is_store = True

    def __init__(
        self,
        host: Host,
        backend: Backend,
        tasks: Mapping[str, DeclaredTask],
        consuming: bool,
        home: Callable[[], Backlog],
    ) -> None:
        super().__init__(host, "glasspool-store")
        self.pid = os.getpid()
        self.backend = backend
        self.gates = Gates(host, backend.me, tasks, self._wake_for_gates)
        self.upkeep = Upkeep(self, backend, tasks, consuming)
        self._tasks, self._consuming, self._home = tasks, consuming, home
        self._unstarted = [True]
        self.begun = self._awaited = False
        self.exiting = self._draining = False

        self._changes: list[Change] = []  # These jobs never reached the pool.
        self._unfit: dict[str, str] = {}  # By id, the tasks of jobs that this code cannot run.
        self._poked = self._just_surveyed = self._survey_is_fresh = False
        self._take_at, self._step = -inf, 0.0

    # Any thread may call these.

    def begin(self, taking: bool = True) -> None:
        """Start the threads unless they run. With `taking`, take up stored jobs from now on."""
        if taking and self._consuming and not self.begun and self.phase < Phase.CLOSING:
            self.begun = True
            self.refresh()
        if self.begun:
            self.look_again()
            self._poked = True
            self.wake()
        # A thread in uWSGI's master can hang its workers, and a stored job needs none to be safe.
        if self._unstarted and self.host.state != "stopped" and not awaits_secret_fork():
            with suppress(IndexError):  # Another thread was first.
                self._unstarted.pop()
                try:
                    self.start()
                except RuntimeError as error:  # A push has stored its job, so it must not fail.
                    self._unstarted.append(True)
                    self.report(error)

    def _wake_for_gates(self) -> None:
        """This runs under the scheduler's lock, where no thread may be started."""
        if self._unstarted:
            timer.soon(lambda: self.begin(taking=False))
        self.wake()

    def notify(self, request: Request) -> None:
        if request in ("exit", "stop"):
            self.exiting |= request == "exit"
            self.advance(Phase.RECALLING)
        elif self.phase < Phase.CLOSING and not self.host.inline:
            self._awaited = True
            self._draining |= request == "drain"
            self.advance(Phase.DRAINING if self._draining else Phase.OPEN)
            self.begin()

    @property
    def may_have_jobs(self) -> bool:
        return self.begun and not self._unstarted and super().may_have_jobs

    @property
    def cut_short(self) -> bool:
        return (self._draining and self.may_have_jobs) or super().cut_short

    @property
    def taking(self) -> bool:
        return self.begun and super().taking

    @property
    def home(self) -> Home:
        return self._home()

    def stats(self) -> SourceStats:
        return self.upkeep.report.stats()

    def limits(self) -> tuple[Sequence[Hold], Sequence[LimitStats]]:
        return self.gates.describe(self.stats())

    # The lease's thread.

    def renew(self) -> None:
        began = clock()
        self.backend.renew(self.upkeep.declares, self.upkeep.about)
        self._note_renewal(began)

    def _note_renewal(self, began: float) -> None:
        """A lease that has run out stays so, and starts no job, until `_reconcile` has run."""
        if clock() <= self.lease_ends:
            self.lease_ends = began + self.backend.lease

    def listen(self, timeout: float) -> bool:
        if not (self.begun or self.gates.active):
            return super().listen(timeout)
        if heard := self.backend.listen(timeout):
            self._poked = self.gates.notified = True
        return heard

    def disconnect(self) -> None:
        self.backend.close()

    # The feeder's own thread.

    def heartbeat(self) -> None:
        if self.failing_since is not None:
            self.upkeep.rescuer.note_outage()
        if self.failing_since is not None or clock() > self.lease_ends:
            self._reconcile()
        if self.upkeep.run():
            self._poked = True
        self._just_surveyed = True
        self.host.recall(Hand(self.host, self.upkeep.tasks, self.held.values(), ()).surplus())

    def _reconcile(self) -> None:
        """Compare the jobs in hand with the store's, after a lost reply or a lapse of the lease."""
        if lapsed := (began := clock()) > self.lease_ends:
            self.renew()
        taken = taken_by(self.backend, self.backend.survey(), self.backend.me)
        mine = {job.id: job for job in taken}
        lost = [delivery for id, delivery in self.held.items() if mine.pop(id, None) is None]
        for id in [each.id for each in self.unsettled] + [each.job.id for each in self._changes]:
            mine.pop(id, None)
        self._changes += [Change(job, "ready", job.notes, in_place=True) for job in mine.values()]
        self.host.recall(lost)
        if lapsed:
            self.lease_ends = began + self.backend.lease
        if lost:
            detail = "this process was out of touch for so long that others got its jobs"
            self.upkeep.report.warn("lost", detail, jobs=len(lost))

    def exchange(self, room: int) -> list[Delivery]:
        gates, (done, changes, lines) = self.gates, self._settlements()
        looking = self._poked or self.unsettled or clock() >= self._take_at
        looking = looking and room > 0 and clock() >= gates.pool_opens
        if looking and self.host.limits.is_shared:
            lines.setdefault(POOL, 0)
        gates.claim(lines, self.held.values(), self._just_surveyed, self.round_trip)
        wants = self._wants(room) if looking else []
        claims = list(gates.claims)
        turn = Turn(done, changes, wants, room, MAX_BYTES // 2, claims, gates.decide, LAST_ORDER)
        # A paused pool wants no jobs, but only a turn can tell it at once that it has been resumed.
        needed = done or changes or looking or claims or self.upkeep.is_paused(None)
        jobs = self._take_turn(turn) if needed else []
        deliveries = self._deliveries(jobs)
        take_at = max(-inf if self._poked else self._take_at, gates.pool_opens)
        self.due_at = -inf if self._changes else min(gates.due_at, take_at if room > 0 else inf)
        self.upkeep.note_turn(idle=room > 0 and not (jobs or self.held))
        self._just_surveyed, self._survey_is_fresh = False, self._just_surveyed
        return deliveries

    def _take_turn(self, turn: Turn) -> list[StoredJob]:
        began, refused = clock(), False
        try:
            jobs, due_in, decided, last_order = self.backend.turn(turn)
            if last_order != self.upkeep.last_order:  # Obey before any of these jobs can start.
                self.upkeep.obey(self.upkeep.look())
                self.refresh()
        except BaseException:
            self.gates.abort()
            raise
        self._note_renewal(began)
        self._just_surveyed &= not (turn.done or turn.changes)
        self.unsettled, self._changes = [], []
        if turn.wants:
            self._take_at = min(self._take_at, clock() + due_in)
        # If the process was frozen past its lease just now, the store has taken its credit back.
        if decided and clock() <= self.lease_ends:
            refused = self.gates.commit()
        elif self.gates.abort():  # Another process was deciding.
            sleep(min(due_in, 0.01))
        if jobs or refused:
            self._poked = True
        unbounded = all(not want.limited and want.per_key == turn.limit for want in turn.wants)
        self.emptied = unbounded and len(jobs) < turn.limit
        return jobs

    def _settlements(self) -> tuple[list[StoredJob], list[Change], dict[Line, float]]:
        """The jobs to delete and to move, and the lines whose gates must hear, with their holds."""
        done, changes, tasks = [], list(self._changes), self._tasks
        lines = {(c.job.task, c.job.key): 0.0 for c in changes if c.job.task in tasks}
        for delivery in self.unsettled:
            job, outcome = delivery.record, delivery.outcome
            assert outcome is not None
            task = tasks[job.task]
            if outcome.kind == "done" and not task.keeps(job):
                done.append(job)
            else:
                changes.append(task.change(job, outcome, delivery.started))
            if outcome.hold or task.limits.fifo:
                line = job.task, job.key
                lines[line] = max(lines.get(line, 0), outcome.hold)
        return done, changes, lines

    def _wants(self, room: int) -> list[Want]:
        hand = Hand(self.host, self.upkeep.tasks, self.held.values(), self.unsettled)
        self._poked, self._take_at = False, clock() + 0.005 if hand.starting else inf
        claimed, shared = {task for task, _ in self.gates.claims}, self.host.limits.is_shared
        return [
            hand.want(task, room, shared or task.limits.is_shared or task.name in claimed)
            for task in self.upkeep.tasks
            if not self.upkeep.is_paused(task.name)
        ]

    def _deliveries(self, jobs: list[StoredJob]) -> list[Delivery]:
        deliveries, offset = [], self.upkeep.clock_offset
        # A store's times are too coarse to order its jobs, so each job comes just after the last.
        step = self._step = self._step if self.held else 0.0
        for job in jobs:
            task, step = self._tasks[job.task], step + 1e-9
            if job.id in self.held:  # It was lost and has come back, and it still runs here.
                self.held[job.id].record = job
            elif job.id in self.upkeep.cancelled:  # It waits where a heartbeat will withdraw it.
                self._changes.append(task.wait(job, job.notes, 2 * self.interval))
            else:
                try:
                    deliveries.append(task.delivery(self, job, job.at / 1000 - offset + step))
                except Exception as error:
                    self._leave_to_others(task, job, describe(error))
        self._step = step
        return deliveries

    def _leave_to_others(self, task: DeclaredTask, job: StoredJob, why: str) -> None:
        self._changes.append(task.unfit(job, why))
        if len(self._unfit) < _MAX_UNFIT:
            self._unfit[job.id] = job.task
        detail = "this process cannot run some of the task's jobs, and leaves them to others"
        self.upkeep.report.warn_once("unfit", detail, task.name, job_id=job.id, error=why)

    def exhausted(self) -> bool:
        """Whether every job of this pool's tasks is done, another process's, or far off."""
        if not self.begun:
            return True
        if self._changes or not (self._survey_is_fresh or self._awaited):
            return False
        survey = self.upkeep.survey if self._survey_is_fresh else self.upkeep.look()
        horizon, unfit = survey.now + 1000 * DRAIN_HORIZON, Counter(self._unfit.values())
        all_held = self.gates.pool_opens > clock() + DRAIN_HORIZON
        for name, count in survey.counts.items():
            if name not in self._tasks:
                continue
            if count.taken and self.upkeep.rescuer.watching:
                return False
            if self._draining and (all_held or self.upkeep.is_paused(name)):
                continue
            is_open = count.opens is None or count.opens <= survey.now
            soon = not self._draining or (count.opens or 0) < horizon
            if count.ready and (is_open or (soon and count.ready > unfit[name])):
                return False
            if count.scheduled > unfit[name] and (count.due or 0) < horizon:
                return False
        return True

    def report(self, error: Exception | None) -> None:
        if error is not None:
            self.upkeep.report.failed(error)
        else:
            self.upkeep.report.recovered(clock() - (self.failing_since or clock()))

    def leave(self) -> None:
        try:
            if self._changes:
                self.exchange(0)
            self.upkeep.leave()
        finally:
            self.upkeep.end(len(self.unsettled))
