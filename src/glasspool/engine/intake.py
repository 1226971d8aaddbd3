"""The producer's side of admission: the one way in, for every verb. It takes no lock."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures.thread import ThreadPoolExecutor
from functools import partial
from math import inf
from typing import Any, Literal

from glasspool.engine.admission import Offer
from glasspool.engine.context import calling_worker
from glasspool.engine.future import Job
from glasspool.engine.instrumentation import STANDARD_SUBMIT, capture
from glasspool.engine.job import OFFERED, Details, Entry, Sink, TaskSpec
from glasspool.engine.keys import inert
from glasspool.engine.scheduler import Scheduler
from glasspool.engine.workers import current
from glasspool.model import checks
from glasspool.model.errors import QueueFull
from glasspool.model.events import INFO, called_from_log
from glasspool.model.options import RateLimit
from glasspool.model.text import describe, redact
from glasspool.threads.clock import clock
from glasspool.threads.identity import must_not_wait
from glasspool.threads.waker import Waker

#: What a producer does about a full queue: wait, raise, or leave the verdict to a future.
Mode = Literal["block", "refuse", "defer"]

#: With every worker busy, the timer collects an inbox this long, so a snapshot never has to.
_LONG_INBOX = 1024

#: While this holds a function, the last one gets every pool's jobs: see `glasspool.testing`.
detours: list[Callable[[Scheduler, Entry], None]] = []


class Intake:
    #: Whether jobs go through whatever has patched `ThreadPoolExecutor.submit`.
    follows_patch = True

    def __init__(self, scheduler: Scheduler, wake: Callable[[], None]) -> None:
        self.scheduler = scheduler  # A fork replaces it.
        self._events = scheduler.events
        self._wake = wake
        #: The pool is asleep or may have been forked in secret, or its own rate limits have costs.
        self.careful = True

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
        job = Entry()  # It is filled in here, since an `__init__` would cost a tenth of the job.
        job.spec = spec
        job.fn = fn
        job.args = args
        job.kwargs = kwargs or None
        job.sink = sink
        job.state = OFFERED
        job.id = 0
        job.queued_at = clock()
        job.scope = spec.limits
        job.details = details
        if spec.limits.key is not None:
            job.scope = (
                spec.limits,
                inert(job.apply(spec.limits.key), spec.limits.permits is not None),
            )
        if (
            self.careful
            or spec.detailed
            or spec.limits.weighted
            or self._events.watchful
            or ThreadPoolExecutor.submit is not STANDARD_SUBMIT
        ):
            if spec.sourced:  # Its source hands it over later, with others, or stores it.
                return (
                    self._apply_options(job)
                    if spec.has_options or self.careful or spec.limits.weighted
                    else job
                )
            self._prepare(job)
        scheduler = self.scheduler
        admission, workers = scheduler.admission, scheduler.workers
        if sink is not None and isinstance(sink, Job):
            sink._entry, sink._scheduler = job, scheduler
            sink.id = job.id = next(scheduler.ids)
        elif job.details is not None and job.details.announcing is not None:
            job.id = next(scheduler.ids)
        if detours:
            self._announce(job)
            detours[-1](scheduler, job)
            return job
        if admission.closed and (error := admission.refusal(_sender())):
            scheduler.lock.post(partial(scheduler.count_rejected, job))
            raise self._rejected(job, error)
        inbox = admission.inbox
        try:
            inbox.append(job)
            if admission.guarded and (
                len(inbox) + admission.pending + scheduler.unfinished > admission.limit
                or admission.closed
                or job in admission.undecided  # Room came only after it was collected.
            ):
                if not self._offer(job, mode):
                    return job
            elif (idle := workers.next_idle) is not None:
                if not idle.rung:
                    idle.ring()
            elif not scheduler.alarm.poked and (
                workers.vacancy or spec.timed or len(inbox) > _LONG_INBOX
            ):
                scheduler.alarm.poke()
        except BaseException:  # After a Ctrl-C the job is either in or out, and nobody is stuck.
            scheduler.lock.post(partial(admission.retract, job))
            raise
        if job.details is not None and job.details.announcing is not None:
            self._announce(job)
        return job

    def _apply_options(self, job: Entry) -> Entry:
        """All the user code that a job's options call for runs here, on the producer's thread."""
        if self.careful:
            self._wake()
        spec, events, pool_limits = job.spec, self._events, self.scheduler.ready.pool.limits
        if spec.total_timeout and job.detail().deadline == inf:
            job.detail().deadline = job.queued_at + spec.total_timeout
        if (label := spec.policy.label) is not None and job.label is None:
            try:
                job.detail().label = redact(str(job.apply(label)))
            except Exception as error:
                events.fault("label", error, task=spec.name)
        if spec.limits.weighted or pool_limits.weighted:
            job.detail().costs = _costs(job, (*spec.limits.rates, *pool_limits.rates))
        return job

    def _prepare(self, job: Entry) -> None:
        """Apply a job's options, and note the context in which it is being submitted."""
        spec, events = self._apply_options(job).spec, self._events
        # A replay brings its job's own context.
        if not (job.details and job.details.carrier) and (
            carrier := capture(spec.policy.copy_context, self.follows_patch)
        ):
            job.detail().carrier = carrier
        if events.watchful and called_from_log():
            job.detail().from_log = True
        if events.verbose:
            job.detail().announcing = announcing = threading.Lock()
            announcing.acquire()

    def _announce(self, job: Entry) -> None:
        if job.details is not None and job.details.announcing is not None:
            try:
                job.trace(self._events, "job.submitted")
            finally:
                job.details.announcing.release()

    def _offer(self, job: Entry, mode: Mode) -> bool:
        """Wait for the verdict. False if it will go to the job's future, or to `admitted`."""
        scheduler, sender = self.scheduler, _sender()
        loop, worker = job.spec.loop, calling_worker()
        own = worker if worker and worker.pool is scheduler else None
        patience = 0 if mode == "refuse" else job.spec.policy.submit_timeout
        if mode == "defer":
            if job.sink is None:
                job.detail().admitted = Future()
            offer = Offer(job, partial(self._defer_verdict, job), patience, sender, own)
            scheduler.lock.post(partial(scheduler.decide, offer))
            return False
        verdict = Waker()
        on_the_loop = patience != 0 and loop.would_block()
        patience = 0 if on_the_loop else patience
        offer = Offer(
            job, lambda error: verdict.put([error]), patience, sender, own, forced=must_not_wait()
        )
        scheduler.lock.send(partial(scheduler.decide, offer))
        if offer.forced:
            return True
        (error,) = verdict.get() if patience == 0 else loop.sleep(verdict, None)
        if error is None:
            return True
        if on_the_loop and isinstance(error, QueueFull):
            error.add_note("To wait for room would block the pool's loop: use apush or acall.")
        raise self._rejected(job, error)

    def _defer_verdict(self, job: Entry, error: Exception | None) -> None:
        """This runs under the lock, so it leaves the telling to a callback thread."""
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


def _sender() -> object:
    """The pool for which this thread or coroutine is working, if any."""
    worker = calling_worker()
    return current.pool or (worker and worker.pool)


def _costs(job: Entry, rates: tuple[RateLimit, ...]) -> dict[Callable[..., float], float]:
    costs: dict[Callable[..., float], float] = {}
    for limit in rates:
        if limit.cost is not None:
            if limit.cost not in costs:
                costs[limit.cost] = job.apply(limit.cost)
            what = f"a job's cost under the rate limit of {limit}"
            costs[limit.cost] = checks.check_number(what, costs[limit.cost], 0, limit.n)
    return costs
