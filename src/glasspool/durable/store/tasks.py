"""A declared task: turns a call into a row for the store, and a row back into a job."""

from collections.abc import Mapping
from typing import Any

from glasspool.durable.codec import CallCodec
from glasspool.durable.store.notes import (
    NO_NOTES,
    Notes,
    label_of,
    line_of,
    options_to_apply,
    options_to_store,
)
from glasspool.durable.store.protocol import NewJob
from glasspool.model.options import Policy
from glasspool.model.protocols import Attempts, Port, Ticket
from glasspool.threads.wall import wall

#: The most that one job's arguments may take, as JSON.
MAX_ARGUMENTS = 1 << 20

_MAX_VIEWS = 256


class StoredTask:
    def __init__(self, port: Port) -> None:
        self.port = port
        self.name = port.name
        self.codec = CallCodec(port.function)
        self._policy = port.policy
        self._key = port.key
        self._views: dict[float, Port] = {}

    def row(self, view: Policy, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None) -> NewJob:
        payload = self.codec.encode(args, kwargs)
        if len(payload) > MAX_ARGUMENTS:
            raise ValueError(
                f"This job cannot be stored: its arguments take {len(payload):,} bytes, and the "
                f"limit is {MAX_ARGUMENTS:,}. Save the data elsewhere, and pass its id or path."
            )
        key = "" if self._key is None else line_of(self._key(*args, **kwargs or {}))
        notes = ""
        if view is not self._policy or view.total_timeout:
            options = options_to_store(view, self._policy)
            if "label" in options:
                options["label"] = label_of(view, args, kwargs)
            expires = view.total_timeout and wall() + view.total_timeout
            notes = Notes(expires=expires, options=options or None).text()
        return NewJob(self.name, key, float(view.priority), view.delay, payload, notes)

    def view(self, priority: float, notes: Notes) -> Port:
        """The task under a job's own options. Its delay has been spent in the store."""
        if notes.options:
            return self.port.options(delay=0, priority=priority, **options_to_apply(notes.options))
        if (view := self._views.get(priority)) is None:
            if len(self._views) >= _MAX_VIEWS:
                self._views.clear()
            view = self._views[priority] = self.port.options(delay=0, priority=priority)
        return view

    def submit(self, priority: float, notes: Notes, job_id: int, args: Any, kwargs: Any) -> Ticket:
        """Every retry is handed back, so that a backoff costs no memory and survives a kill."""
        if notes is NO_NOTES and (view := self._views.get(priority)):
            return view.submit(args, kwargs, hand_back_after=0)
        view = self.view(priority, notes)
        attempts = Attempts(notes.failed, notes.excused)
        left = None if notes.expires is None else notes.expires - wall()
        return view.submit(
            args, kwargs, attempts=attempts, hand_back_after=0, time_left=left, job_id=job_id
        )
