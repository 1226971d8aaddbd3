"""A replay: the feeder of a dead-letter file. It ends when it has been through the file once."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import fields
from typing import Any

from glasspool.durable.codec import CallCodec, function_id
from glasspool.durable.feeder import MAX_BYTES, Feeder, Phase
from glasspool.durable.ids import new_ids
from glasspool.durable.letterfile import record
from glasspool.durable.letterfile.edit import Edit, FileLine
from glasspool.durable.letterfile.report import ReplayReport, SkippedLine
from glasspool.durable.letterfile.writer import DeadLetterFile, ReplayedLetter, StrPath, absolute
from glasspool.model.errors import JobCancelled, PoolClosed, PoolDeadlock
from glasspool.model.events import ERROR, INFO, WARNING
from glasspool.model.outcomes import DeadLetter
from glasspool.model.sourcing import Delivery, Port
from glasspool.model.text import clean, describe, mask
from glasspool.threads.timer import timer
from glasspool.threads.waker import Waker

MAX_PROBLEMS, MAX_LOGGED = 1000, 20
#: Only this many parked jobs leave room for others, once the records in hand take `MAX_BYTES`.
MAX_LARGE_PARKED = 100


class Replay(Feeder):
    """Feeds a file's records to a pool, and is the `on_dead_letter` handler of their jobs."""

    keeps_overdue = False  # The caller is waiting, and the file can be told of a late success.
    interval = 0.05

    def __init__(self, make_port: Callable[..., Port], path: StrPath, named: bool) -> None:
        """Prepare a replay through a task's `port` method.

        `named` says that the user chose the task's name, which then vouches for the function.
        """
        self._path = os.path.realpath(absolute(path))
        self._handler = make_port().policy.on_dead_letter
        self._port = make_port(on_dead_letter=self)
        super().__init__(self._port.host, "glasspool-replay")
        self._codec = CallCodec(self._port.function)
        self._function = None if named else function_id(self._port.function)
        self._edit: Edit | None = None
        self._lines: Iterator[FileLine] = iter(())
        #: The tokens of the late successes that the file has been told of.
        self._withdrawn: set[str] = set()
        #: By id, the new text of each record whose job died again, or None if it has moved.
        self._renewed: dict[int | str, bytes | None] = {}
        #: By id, the files that hold the record of each job that may yet succeed late.
        self._timed_out: dict[int | str, list[str]] = {}
        self._counts: Counter[str] = Counter()
        self._others: Counter[str] = Counter()
        self._problems: list[SkippedLine] = []
        self._accepted = 0
        self._result: ReplayReport | BaseException | None = None
        #: The caller waits on this. A Ctrl-C in `left.wait` could leave that event locked.
        self._caller = Waker()
        self._ids = new_ids()
        self._unstarted = self._read_all = self._waited = self._erase_failed = False

    # The caller's thread.

    def run(self) -> ReplayReport:
        if not self.host.may_wait():
            raise PoolDeadlock("replay_file() waits for its jobs: call it from outside the pool")
        try:
            timer.soon(self._launch)
            self._caller.get()
        except BaseException:  # After a Ctrl-C the file gets a moment to be tidied.
            self.advance(Phase.CANCELLING)
            self.finish(wait=False)
            self._caller.get(1.0)
            raise
        if isinstance(self._result, ReplayReport):
            return self._result
        raise self._result or RuntimeError("the replay's thread ended unexpectedly")

    def _launch(self) -> None:
        """Start from the timer, as a Ctrl-C in `Thread.start` can come out as a `RuntimeError`."""
        try:
            self.start()
        except Exception as error:
            self._result = error
            self._caller.put()

    # The pool's threads.

    def collect(self, delivery: Delivery) -> None:
        """Put off a dead job until the handler has saved it, which may be in another file."""
        if delivery.outcome is None or delivery.outcome.kind != "dead":
            super().collect(delivery)

    def __call__(self, letter: DeadLetter) -> None:
        if (delivery := self.held.get(str(letter.id))) is None:  # The job has succeeded late.
            return
        try:
            if not isinstance(letter.error, JobCancelled):
                self._save_again(delivery.record, letter)
        finally:
            super().collect(delivery)

    def _save_again(self, line: FileLine, letter: DeadLetter) -> None:
        """Pass a letter to the task's own handler, and then renew its record unless that moved."""
        saved = record.read(line.text)  # The job may have changed the arguments that it got.
        parts = {field.name: getattr(letter, field.name) for field in fields(letter)}
        parts["args"], parts["kwargs"] = record.arguments(saved, self._codec)
        parts["label"] = mask(label) if type(label := saved.get("label")) is str else None
        letter = ReplayedLetter(**parts, origin=self._path)
        if record.may_succeed_late(letter):
            self._timed_out[letter.id] = letter.saved_to
        try:
            if self._handler is not None:
                self._handler(letter)
        finally:
            moved = letter.saved_to and self._path not in letter.saved_to
            self._renewed[letter.id] = None if moved else record.renew(saved, letter)

    def withdraw(self, letter: DeadLetter) -> None:
        """Note that a job which timed out has succeeded, perhaps long after the replay ended."""
        if (paths := self._timed_out.pop(letter.id, None)) is None:
            return
        for path in set(paths) or {self._path}:
            DeadLetterFile(path).withdraw(letter)
        withdraw = getattr(self._handler, "withdraw", None)
        if withdraw is not None and not isinstance(self._handler, DeadLetterFile):
            withdraw(letter)

    # The feeder's thread.

    def width(self) -> int:
        """Take twice as many jobs as can run, since no other process could use one that waits."""
        return 2 * super().width()

    def parked(self) -> int:
        parked = super().parked()
        if parked > MAX_LARGE_PARKED and sum([d.size for d in self.held.values()]) > MAX_BYTES:
            return MAX_LARGE_PARKED
        return parked

    def _recall(self) -> None:
        """Keep the waiting jobs through a pause, and give them back only as the replay ends."""
        if self.phase >= Phase.RECALLING:
            super()._recall()

    def _shed(self) -> None:
        """Keep the jobs that were taken ahead, since nobody would take them again."""

    def heartbeat(self) -> None:
        if self._edit is None and self._result is None:
            self._edit = Edit(self._path, self._wait_for_file)
            self._lines = self._edit.lines()

    def _wait_for_file(self) -> None:
        if self.phase >= Phase.CLOSING or self.host.closed:
            raise PoolClosed(f"the pool closed while another replay had {self._path}")
        if not self._waited:
            self._waited = True
            self._emit("replay.waiting", WARNING, "waiting for another replay to end")
        time.sleep(0.05)

    def report(self, error: Exception | None) -> None:
        """End the replay at the first error, since a file does not come back as a server does."""
        if error is not None:
            self._result = error
            self.finish(wait=False)

    def exchange(self, room: int) -> list[Delivery]:
        if (edit := self._edit) is None:
            return []
        while self.unsettled:
            self._settle(edit, self.unsettled.pop(0))
        taken: list[Delivery] = []
        while len(taken) < room and not self.host.closed:
            if (line := next(self._lines, None)) is None:
                self._read_all = True
                break
            taken += self._read(edit, line)
        self._accepted += len(taken)
        if self._read_all or self.host.closed:
            self.finish(wait=False)
        return taken

    def _read(self, edit: Edit, line: FileLine) -> list[Delivery]:
        """Make a job of a line. Any other line is kept in the file, or is no longer needed."""
        try:
            saved = record.read(line.text)
            if self._is_withdrawn(edit, saved):
                self._erase(edit, line)
                return []
            if saved["task"] == self._port.name:
                return [self._prepare(line, saved)]
            self._others[clean(saved["task"])] += 1
            edit.keep(line.text)
        except record.Unusable as why:
            edit.keep(line.text)
            self._counts["skipped"] += 1
            if len(self._problems) < MAX_PROBLEMS:
                self._problems.append(SkippedLine(line.number, clean(str(why)), edit.kept))
        return []

    def _is_withdrawn(self, edit: Edit, saved: record.Record) -> bool:
        """Whether the line is a job that succeeded late, or the note that says so."""
        if "withdraws" in saved:
            return True
        if "timed_out" in saved:
            # A thread is overdue until it has written its note, so the pool is asked first.
            overdue = record.ran_here(saved) and any(
                job.overdue and job.id == saved.get("id") for job in self.host.running()
            )
            for text in edit.search(b'"withdraws"'):  # Some may have come during the replay.
                with suppress(record.Unusable):
                    self._withdrawn.add(record.read(text).get("withdraws", ""))
            if saved["timed_out"] in self._withdrawn:
                self._counts["withdrawn"] += 1
                return True
            if overdue and saved["task"] == self._port.name:
                raise record.Unusable(f"job {saved['id']} timed out, but is still running")
        return False

    def _prepare(self, line: FileLine, saved: record.Record) -> Delivery:
        if self._function not in (None, saved.get("function", self._function)):
            raise record.Unusable(
                f"it is a job of {saved['function']}, and this task runs {self._function}. "
                f"If that is the same work, give the task name={self._port.name!r}"
            )
        args, kwargs = record.arguments(saved, self._codec)
        try:
            delivery = self._port.prepare(self, next(self._ids), line, args, kwargs)
        except Exception as error:
            raise record.Unusable(f"the task's key raised {describe(error)}") from None
        delivery.size = len(line.text)
        return delivery

    def leave(self) -> None:
        if self._edit is None:
            return
        with closing(self._edit) as edit:
            report = self._finish(edit)
        if self._result is None and self.host.closed and (self._unstarted or not self._read_all):
            error = self._result = PoolClosed(f"pool {self.host.name!r} closed during the replay")
            error.accepted = self._accepted
        self._result = self._result or report

    def disconnect(self) -> None:
        self._caller.put()

    def _finish(self, edit: Edit) -> ReplayReport:
        rewritten = False
        try:
            # A file of lines that are no records may be the wrong file: leave its blanks alone.
            if edit.changed or (edit.blanks and not self._problems):
                edit.commit()
                rewritten = True
        except OSError as error:
            detail = "not rewritten, so it keeps blank lines and earlier errors"
            self._emit("replay.write_failed", ERROR, detail, error=describe(error))
        problems = [each if rewritten else each._replace(now=each.line) for each in self._problems]
        for problem in problems[:MAX_LOGGED]:
            self._emit("replay.skipped", WARNING, str(problem))
        report = ReplayReport(**self._counts, problems=tuple(problems), others=dict(self._others))
        counts = ", ".join(f"{count} {name}" for name, count in self._counts.items())
        level = ERROR if report.failed else INFO if report.complete else WARNING
        if report.others and self._read_all and not counts:  # The task may have been renamed.
            level, counts = WARNING, clean(f"no record of this task, only of {list(report.others)}")
        self._emit("replay.ended", level, counts or "nothing replayed", jobs=self._accepted)
        return report

    def _emit(self, name: str, level: int, detail: str, **more: Any) -> None:
        detail = f"{clean(self._path)}: {detail}"
        self.host.events.emit(name, level, task=self._port.name, detail=detail, **more)

    def _settle(self, edit: Edit, delivery: Delivery) -> None:
        line, outcome = delivery.record, delivery.outcome
        assert outcome is not None
        text = self._renewed.pop(delivery.id, line.text)
        if outcome.kind == "done":
            name, text = "succeeded", None
        elif outcome.failure is None or isinstance(outcome.failure.error, JobCancelled):
            name = "cancelled"  # The job has not failed, so its record keeps the real error.
            self._unstarted |= outcome.kind == "unrun" and not delivery.started
        else:
            name, edit.changed = "failed", True
        self._counts[name] += 1
        if text is None:
            self._erase(edit, line)
        else:
            edit.keep(text)

    def _erase(self, edit: Edit, line: FileLine) -> None:
        try:
            edit.erase(line)
        except OSError as error:
            if not self._erase_failed:
                self._erase_failed = True
                detail = f"line {line.number} is done, but could not be erased"
                self._emit("replay.write_failed", ERROR, detail, error=describe(error))
