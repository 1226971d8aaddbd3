"""The producer's side of admission: the one way in, for every verb. It takes no lock."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures.thread import ThreadPoolExecutor
from functools import partial
from math import inf
from typing import Any, Literal

from glasspool.engine.admission import Offer
from glasspool.engine.context import calling_pool, calling_worker
from glasspool.engine.entry import OFFERED, Details, Entry, Sink, TaskSpec
from glasspool.engine.instrumentation import STANDARD_SUBMIT, capture
from glasspool.engine.job import Job
from glasspool.engine.keys import inert
from glasspool.engine.scheduler import Scheduler
from glasspool.model import checks
from glasspool.model.errors import QueueFull
from glasspool.model.events import INFO, called_from_log
from glasspool.model.options import RateLimit
from glasspool.model.text import describe, redact
from glasspool.threads.clock import clock
from glasspool.threads.identity import has_gil, must_not_wait
from glasspool.threads.timer import timer
from glasspool.threads.waker import Waker

#: What a producer does about a full queue: wait, raise, or leave the verdict to a future.
Mode = Literal["block", "refuse", "defer"]

#: With every worker busy, the timer collects an inbox this long, so a snapshot never has to.
_LONG_INBOX = 1024

#: The longest that a producer stands aside while the timer starts a worker for its job.
_START_TIMEOUT = 0.02

#: Each open `glasspool.testing.inline()` adds a function here. The last runs every pool's jobs.
inline_runners: list[Callable[[Scheduler, Entry], None]] = []


class Intake:
    #: Whether jobs go through whatever has patched `ThreadPoolExecutor.submit`.
    follows_patch = True

    def __init__(self, scheduler: Scheduler, wake: Callable[[], None]) -> None:
        self.scheduler = scheduler  # A fork replaces the scheduler.
        self._events = scheduler.events
        self._wake = wake
        #: Every job must go through `_prepare`: the pool has yet to start, or the server may fork
        #: without telling Python, or the pool's own rate limits need each job's cost.
        self.must_prepare = True

    def admit(
        self,
        spec: TaskSpec,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None,
        sink: Sink | None = None,
        mode: Mode = "block",
        details: Details | None = None,
    ) -> Entry:
        """Make a job, put it in the inbox and see that a worker comes.

        Each call of a method costs a plain job a twentieth more, so its steps are written out here,
        and all that only some jobs need is in the methods below.
        """
        job = Entry()
        job.spec = spec
        job.fn = fn
        job.args = args
        job.kwargs = kwargs or None
        job.sink = sink
        job.state = OFFERED
        job.id = 0
        job.queued_at = clock()
        job.details = details
        job.scope = limits = spec.limits
        if limits.key is not None:
            job.scope = limits, inert(job.apply(limits.key), limits.permits is not None)
        if (
            spec.must_prepare
            or self.must_prepare
            or limits.weighted
            or self._events.check_submits
            or ThreadPoolExecutor.submit is not STANDARD_SUBMIT
        ):
            self._prepare(job)
            if spec.sourced:  # The job's source will store it, or `deliver` it with others.
                return job
        scheduler = self.scheduler
        admission = scheduler.admission
        if sink is not None and isinstance(sink, Job):
            sink._entry, sink._scheduler = job, scheduler
            sink.id = job.id = job.id or next(scheduler.ids)
        if inline_runners:
            return self._run_inline(job)
        if admission.closed:
            self._check_sender(job)
        try:
            admission.inbox.append(job)
            if admission.may_refuse and self._needs_verdict(job):
                return self._offer(job, mode)
            if (idle := scheduler.workers.next_idle) is not None:
                if not idle.rung:
                    idle.ring()
            elif not scheduler.alarm.poked:
                self._call_timer(spec)
        except BaseException:  # After a Ctrl-C the job is either in or out, and nobody is stuck.
            scheduler.lock.post(partial(admission.retract, job))
            raise
        return job if job.details is None else self._announce(job)

    def _prepare(self, job: Entry) -> None:
        """Run the user code that a job's options call for, and note the submitter's context."""
        if self.must_prepare:
            self._wake()
        spec, events, pool_limits = job.spec, self._events, self.scheduler.ready.pool.limits
        if spec.total_timeout and (details := job.detail()).deadline == inf:
            details.deadline = job.queued_at + spec.total_timeout
        if (label := spec.policy.label) is not None and job.label is None:
            try:
                job.detail().label = redact(str(job.apply(label)))
            except Exception as error:
                events.fault("label", error, task=spec.name)
        if spec.limits.weighted or pool_limits.weighted:
            job.detail().costs = _costs(job, (*spec.limits.rates, *pool_limits.rates))
        if spec.sourced:  # A job that is kept outside the process has no submitter here.
            # An error tracker still gives it a scope, or it would leave its user to the next job.
            if job.sink is not None and (carrier := capture(False, self.follows_patch)):
                job.detail().carrier = carrier
            return
        # A replayed job already has the context in which it was first submitted.
        if not (job.details and job.details.carrier) and (
            carrier := capture(spec.policy.copy_context, self.follows_patch)
        ):
            job.detail().carrier = carrier
        if events.check_submits and called_from_log():
            job.detail().from_log = True
        if events.verbose:
            job.id = next(self.scheduler.ids)
            job.detail().announcing = announcing = threading.Lock()
            announcing.acquire()

    def _announce(self, job: Entry) -> Entry:
        """Emit `job.submitted`, if anyone was listening when the job was made."""
        if job.details is not None and job.details.announcing is not None:
            try:
                job.trace(self._events, "job.submitted")
            finally:
                job.details.announcing.release()
        return job

    def _run_inline(self, job: Entry) -> Entry:
        inline_runners[-1](self.scheduler, self._announce(job))
        return job

    def _check_sender(self, job: Entry) -> None:
        """Raise unless the closed pool still takes jobs from this thread."""
        scheduler = self.scheduler
        if error := scheduler.admission.refusal(calling_pool()):
            scheduler.lock.post(partial(scheduler.count_rejected, job))
            raise self._rejected(job, error)

    def _needs_verdict(self, job: Entry) -> bool:
        """Whether the pool might refuse a job that has just been put in its inbox."""
        scheduler, admission = self.scheduler, self.scheduler.admission
        return (
            len(admission.inbox) + admission.pending + scheduler.unfinished > admission.limit
            or admission.closed
            or job in admission.undecided  # There is room now, but was none when it was collected.
        )

    def _call_timer(self, spec: TaskSpec) -> None:
        """No worker is idle, so ask the timer to start one or to collect the inbox."""
        scheduler = self.scheduler
        workers, unseen = scheduler.workers, len(scheduler.admission.inbox)
        if not (workers.vacancy or spec.timed or unseen > _LONG_INBOX):
            return
        scheduler.alarm.poke()
        # If this thread went on computing, each new worker would wait 10 ms or more for the GIL. So
        # it waits for the timer's tick, as a standard executor waits for `Thread.start`. It does
        # not while earlier jobs have no worker, since then something else holds the pool back.
        backlog = unseen + scheduler.ready.pool.waiting - workers.starting
        held = backlog > 1 or not workers.vacancy or scheduler.paused or spec.delay
        if not held and has_gil() and not must_not_wait():
            ticked = Waker()
            timer.soon(ticked.put)
            ticked.get(_START_TIMEOUT)

    def _offer(self, job: Entry, mode: Mode) -> Entry:
        """Wait for the pool's verdict on a job, or with "defer" have it sent to a future."""
        scheduler, sender = self.scheduler, calling_pool()
        loop, worker = job.spec.loop, calling_worker()
        own = worker if worker and worker.pool is scheduler else None
        timeout = 0 if mode == "refuse" else job.spec.policy.submit_timeout
        if mode == "defer":
            if job.sink is None:
                job.detail().admitted = Future()
            offer = Offer(job, partial(self._defer_verdict, job), timeout, sender, own)
            scheduler.lock.post(partial(scheduler.decide, offer))
            return job
        verdict = Waker()
        on_the_loop = timeout != 0 and loop.would_block()
        timeout = 0 if on_the_loop else timeout
        offer = Offer(
            job, lambda error: verdict.put([error]), timeout, sender, own, forced=must_not_wait()
        )
        scheduler.lock.send(partial(scheduler.decide, offer))
        if offer.forced:
            return self._announce(job)
        (error,) = verdict.get() if timeout == 0 else loop.sleep(verdict, None)
        if error is None:
            return self._announce(job)
        if on_the_loop and isinstance(error, QueueFull):
            error.add_note("To wait for room would block the pool's loop: use apush or acall.")
        raise self._rejected(job, error)

    def _defer_verdict(self, job: Entry, error: Exception | None) -> None:
        """Have a callback thread give a verdict to its future, as this runs under the lock."""
        if job.details is not None and job.details.admitted is not None:
            self.scheduler.outbox.call(self._answer_push, job, job.details.admitted, error)
        elif error is not None and job.sink is not None:
            self.scheduler.outbox.call(self._fail_future, job, job.sink, error)
        elif job.details is not None and job.details.announcing is not None:
            self.scheduler.outbox.call(self._announce, job)

    def _answer_push(self, job: Entry, admitted: Future[None], error: Exception | None) -> None:
        if error is None:
            self._announce(job)
            admitted.set_result(None)
        else:
            admitted.set_exception(self._rejected(job, error))

    def _fail_future(self, job: Entry, sink: Sink, error: Exception) -> None:
        sink._fail(job, self._rejected(job, error), None)
        sink._run_callbacks()

    def _rejected(self, job: Entry, error: Exception) -> Exception:
        return self.announce_refusal(job.spec.name, job.label, error, job.from_log)

    def announce_refusal(
        self, task: str, label: str | None, error: Exception, from_log: bool = False
    ) -> Exception:
        event = self._events.record(
            "job.rejected", INFO, task=task, label=label, error=describe(error)
        )
        self._events.deliver(event, None, from_log)
        return error


def _costs(job: Entry, rates: tuple[RateLimit, ...]) -> dict[Callable[..., float], float]:
    costs: dict[Callable[..., float], float] = {}
    for limit in rates:
        if limit.cost is not None:
            if limit.cost not in costs:
                costs[limit.cost] = job.apply(limit.cost)
            what = f"a job's cost under the rate limit of {limit}"
            costs[limit.cost] = checks.check_number(what, costs[limit.cost], 0, limit.n)
    return costs
