"""A declared task: turns a call into a row for the store, a row into a job, and back."""

import os
import socket
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import lru_cache
from math import inf
from typing import Any

from glasspool.durable.backends.protocol import Change, NewJob, StoredJob
from glasspool.durable.codec import CallCodec, fingerprint
from glasspool.durable.store.notes import Notes, digest, read_notes, write_object
from glasspool.durable.store.rescue import suspicion_of
from glasspool.model.errors import JobCrashed
from glasspool.model.options import Backoff, Policy
from glasspool.model.schedules import Schedule
from glasspool.model.sourcing import Attempts, Collector, Delivery, Outcome, Port
from glasspool.rules.limits import Limits
from glasspool.threads.clock import clock
from glasspool.threads.wall import wall

#: The most that one job's arguments, or its kept result, may take as JSON.
MAX_ARGUMENTS = 1 << 20

#: A job that no process can run for this many seconds becomes a dead letter.
UNFIT_TIMEOUT = 600.0

#: A job that is retried for days keeps only its latest attempts in its history.
MAX_HISTORY = 20

#: These options of a view take effect in the producer, or are columns of the job.
_NOT_STORED = ("priority", "delay", "submit_timeout", "label", "connection")


class DeclaredTask:
    def __init__(
        self,
        port: Port,
        unique: Callable[..., Hashable] | None,
        schedule: Schedule | None,
        now: Callable[[], float],
    ) -> None:
        self.port, self.name, self.schedule, self._now = port, port.name, schedule, now
        self.limits: Limits = port.limits
        self.codec = CallCodec(port.function)
        self._policy, self._unique, self._pool_limits = port.policy, unique, port.host.limits
        self._rank = _rank(port.policy)
        self._view = lru_cache(256)(self._make_view)
        if schedule is not None and (misfit := self.codec.misfit((), None)):
            raise TypeError(f"{self.name} has a schedule, so it cannot need arguments: {misfit}")

    # A call becomes a row.

    def row(
        self, view: Port, id: str, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None
    ) -> NewJob:
        """Check a call as a push in memory would, and encode it."""
        policy, limits = view.policy, self.limits
        payload = _within_limit("its arguments take", self.codec.encode(args, kwargs))
        rank, key, unique, label = self._rank, "", "", ""
        notes: Notes = {"unbound": True} if self.codec.misfit(args, kwargs) else {}
        if limits.key or policy.label or limits.weighted or self._pool_limits.weighted:
            checked = view.check(args, kwargs)
            key, label = digest(checked.key) if limits.key else "", checked.label or ""
            if checked.costs:
                notes["costs"] = list(checked.costs.values())
        if self._unique is not None:
            unique = fingerprint(self._unique(*args, **kwargs or {}), "the result of unique").hex()
        if policy is not self._policy:
            rank = _rank(policy)
            if options := _options_to_store(policy, self._policy):
                notes["options"] = options
        if policy.total_timeout:
            notes["expires"] = self._now() + policy.total_timeout
        text = write_object(notes) if notes else ""
        return NewJob(id, self.name, key, rank, unique, label, text, payload, policy.delay)

    def costs(self, job: StoredJob) -> dict[Callable[..., float], float]:
        """What its producer worked out that a job costs, as far as its limits were the same."""
        functions = dict.fromkeys([*self.limits.costs, *self._pool_limits.costs])
        found = read_notes(job.notes).get("costs", ()) if functions else ()
        pairs = zip(functions, found, strict=False)
        return {function: cost for function, cost in pairs if isinstance(cost, int | float)}

    # A row becomes a job.

    def _make_view(self, rank: float, text: str) -> tuple[Port, Notes, Attempts]:
        """The task under a job's own options. Its delay has been spent in the store."""
        notes = read_notes(text)
        options = dict(notes.get("options", ()))
        if isinstance(options.get("backoff"), dict):
            options["backoff"] = Backoff(**options["backoff"])
        priority = self._policy.priority if self.limits.fifo else -rank
        port = self.port.options(**{**options, "delay": 0, "priority": priority})
        return port, notes, Attempts(notes.get("failed", 0), notes.get("excused", 0))

    def delivery(self, collector: Collector, job: StoredJob, ready_at: float) -> Delivery:
        """Rebuild a job for the pool. If this code cannot, it raises, or in the end condemns it."""
        call = None
        try:
            port, notes, attempts = self._view(job.rank, job.notes)
            args, kwargs = call = self.codec.decode(job.payload)
            if notes.get("poison"):
                raise JobCrashed(f"its process died {notes.get('crashes')} times while it had it")
            if (why := self.codec.misfit(args, kwargs)) and "unbound" not in notes:
                raise TypeError(f"its arguments do not fit the function: {why}")
            left = notes["expires"] - self._now() if "expires" in notes else None
            delivery = port.prepare(
                collector, job.id, job, args, kwargs, job.label, ready_at, attempts, left
            )
        except Exception as error:
            notes = read_notes(job.notes)
            if self._now() - notes.get("unfit_since", inf) < UNFIT_TIMEOUT and not notes.get(
                "poison"
            ):
                raise
            tries = notes.get("failed", 0) + notes.get("crashes", 0)
            return self.port.condemn(collector, job.id, job, call, job.label, error, tries)
        delivery.size = len(job.payload)
        if notes:
            delivery.suspicion = suspicion_of(notes)
        return delivery

    # A job becomes a row again.

    def unfit(self, job: StoredJob, why: str) -> Change:
        """Leave a job to processes whose code may be newer. That spends no retry."""
        notes = read_notes(job.notes)
        waited = self._now() - notes.setdefault("unfit_since", self._now())
        delay = min(max(waited / 4, 0.5), 30, UNFIT_TIMEOUT)
        return self.wait(job, write_object({**notes, "error": why}), delay)

    def keeps(self, job: StoredJob) -> float:
        """For how many seconds the job's success is to be kept."""
        if job.notes:
            with suppress(TypeError, ValueError):
                return self._view(job.rank, job.notes)[0].policy.keep
        return self._policy.keep

    def change(self, job: StoredJob, outcome: Outcome, started: float) -> Change:
        """What the store is to do about an outcome, given when the job's last attempt started."""
        kind, failure, keep = outcome.kind, outcome.failure, self.keeps(job)
        if kind == "unrun":
            back = Change(job, "ready", job.notes, in_place=True)
            return self.wait(job, job.notes, outcome.delay) if outcome.delay else back
        if kind == "cancelled" or (kind == "done" and not keep):
            return Change(job, None)
        # The job has been through an attempt without killing the process, so it is no suspect.
        notes = read_notes(job.notes)
        for name in ("crashes", "poison", "unfit_since", "error"):
            notes.pop(name, None)
        if keep and started:
            earlier = notes.get("history", [])[1 - MAX_HISTORY :]
            notes["history"] = [*earlier, _attempt(outcome, started)]
        if failure is None:
            return Change(job, "succeeded", write_object(notes | self._result(outcome.value)), keep)
        notes.update(outcome.attempts._asdict(), error=failure.summary)
        if kind == "dead":
            notes.update(traceback=failure.traceback, error_class=_class_path(failure.error))
            return Change(job, "dead", write_object(notes))
        left = max(notes["expires"] - self._now(), 0) if "expires" in notes else inf
        return self.wait(job, write_object(notes), min(outcome.delay, left))

    def wait(self, job: StoredJob, notes: str, delay: float) -> Change:
        """Send a job to the back of its line, unless the rest of its line must wait for it."""
        state: Any = "scheduled" if delay and not self.limits.fifo else "ready"
        return Change(job, state, notes, delay, in_place=self.limits.fifo)

    def _result(self, value: Any) -> Notes:
        """A result that cannot be kept is reported. Its job has succeeded all the same."""
        try:
            return {"result": _within_limit("its result takes", self.codec.encode_result(value))}
        except (TypeError, ValueError) as error:
            self.port.host.events.fault("keeping a result", error, task=self.name)
            return {"error": f"its result was not kept: {error}"}


def _rank(policy: Policy) -> float:
    """A job's priority, negated and cut to the digits that every store gives back."""
    return float(f"{-policy.priority:.15g}") + 0.0


def _within_limit(what: str, text: str) -> str:
    if len(text) > MAX_ARGUMENTS:
        raise ValueError(
            f"This job cannot be stored: {what} {len(text):,} bytes, and the limit is "
            f"{MAX_ARGUMENTS:,}. Save the data elsewhere, and pass its id or path."
        )
    return text


def _attempt(outcome: Outcome, started: float) -> list[Any]:
    """The fields of an `AttemptRecord`."""
    now = wall()
    fields: list[Any] = [now - (clock() - started), now, f"{socket.gethostname()}:{os.getpid()}"]
    if (failure := outcome.failure) is not None:
        fields += _class_path(failure.error), failure.traceback
    return fields


def _class_path(error: BaseException) -> str:
    return f"{type(error).__module__}.{type(error).__qualname__}"


def _options_to_store(view: Policy, task: Policy) -> dict[str, Any]:
    """The options that differ, as JSON's data."""
    options: dict[str, Any] = {}
    for name, value, declared in zip(view._fields, view, task, strict=True):
        if name in _NOT_STORED or value == declared:
            continue
        if not isinstance(value, Backoff | int | float | str | None):
            raise TypeError(
                f"This job cannot be stored: its {name} is code, and only data is stored. "
                f"Give {name} to pool.task(...) and not to options(...)."
            )
        options[name] = asdict(value) if isinstance(value, Backoff) else value
    return options
