"""A replay: a bounded window of jobs between a file and a task.

It runs on a thread of its own, where no Ctrl-C can fall between starting a job and tracking it.
A job's record is erased by the thread that ends the job, so a crash repeats only what was running.
"""

import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import Any, Literal

from glasspool.durable.codec import CallCodec, function_id
from glasspool.durable.letterfile import record
from glasspool.durable.letterfile.edit import Edit, Line
from glasspool.durable.letterfile.late import LateSuccesses, Withdrawals
from glasspool.durable.letterfile.report import ReplayReport, SkippedLine
from glasspool.durable.letterfile.writer import DeadLetterFile, ReplayedLetter
from glasspool.model.errors import JobCancelled, JobTimeout, PoolClosed, PoolDeadlock, PoolError
from glasspool.model.events import ERROR, INFO, WARNING
from glasspool.model.outcomes import DeadLetter
from glasspool.model.protocols import Port, Ticket
from glasspool.model.text import clean, describe, format_traceback, mask
from glasspool.threads.identity import PoolThread
from glasspool.threads.timer import timer
from glasspool.threads.waker import Waker

#: The most jobs, and bytes of their records, in the pool at once, unless workers would go idle.
WINDOW, WINDOW_BYTES = 2048, 16 << 20
MAX_PROBLEMS, MAX_LOGGED = 1000, 20

Outcome = Literal["succeeded", "failed", "cancelled"]


def _launch(serve: Callable[[], object], answer: Waker) -> None:
    """On the timer, since a Ctrl-C inside `Thread.start` can come out as a `RuntimeError`."""
    try:
        PoolThread("glasspool-replay", serve).start()
    except Exception as error:
        answer.put(error)


class Replay:
    def __init__(self, make_port: Callable[..., Port], path: str, named: bool) -> None:
        self._handler = make_port().policy.on_dead_letter
        self._late = LateSuccesses(self._withdraw)
        self._port = make_port(on_dead_letter=self._late)
        self._host = self._port.host
        self._codec = CallCodec(self._port.function)
        self._function = None if named else function_id(self._port.function)
        self._path = path
        self._jobs: dict[Ticket, Line] = {}
        self._bytes = 0
        self._ended: SimpleQueue[tuple[Ticket, Outcome, bytes | None]] = SimpleQueue()
        self._counts: Counter[str] = Counter()
        self._others: Counter[str] = Counter()
        self._problems: list[SkippedLine] = []
        self._accepted = 0
        self._cut_short: BaseException | None = None  # by the pool
        self._interrupted = self._waited = self._erase_failed = False

    # The caller's thread.

    def run(self) -> ReplayReport:
        if not self._host.may_wait():
            raise PoolDeadlock("replay_file() waits for its jobs: call it from outside the pool")
        answer = Waker()
        try:
            timer.soon(partial(_launch, partial(self._serve, answer), answer))
            result = answer.get()
        except BaseException:  # such as Ctrl-C
            self._interrupt()
            answer.get(1.0)  # a moment to tidy the file. Longer jobs are still seen to.
            raise
        if isinstance(result, ReplayReport):
            return result
        raise result

    def _interrupt(self) -> None:
        self._interrupted = True
        for job in reversed(list(self._jobs)):
            job.cancel()

    # The replay's thread.

    def _serve(self, answer: Waker) -> None:
        try:
            with closing(Edit(self._path, self._wait_for_file)) as edit:
                try:
                    self._feed(edit)
                finally:
                    while self._jobs:
                        self._collect(edit)
                report = self._finish(edit)
            if isinstance(self._cut_short, PoolError):
                self._cut_short.accepted = self._accepted
            answer.put(self._cut_short or report)
        except BaseException as error:
            answer.put(error)

    def _wait_for_file(self) -> None:
        if self._interrupted or self._host.closed:
            raise PoolClosed(f"the pool closed while another replay had {self._path}")
        if not self._waited:
            self._waited = True
            self._emit("replay.waiting", WARNING, "waiting for another replay to end")
        time.sleep(0.05)

    def _feed(self, edit: Edit) -> None:
        withdrawals = Withdrawals(edit)
        for line in edit.lines():
            while self._full() or not self._ended.empty():
                self._collect(edit)
            if self._interrupted or self._cut_short is not None:
                edit.keep(line.text)
                return
            try:
                saved = record.read(line.text)
                if self._is_withdrawn(saved, withdrawals):
                    self._erase(edit, line)
                elif not self._start(edit, line, saved):
                    edit.keep(line.text)
            except record.Unusable as why:
                edit.keep(line.text)
                self._counts["skipped"] += 1
                if len(self._problems) < MAX_PROBLEMS:
                    self._problems.append(SkippedLine(line.number, clean(str(why)), edit.kept))

    def _full(self) -> bool:
        over = len(self._jobs) >= WINDOW or self._bytes >= WINDOW_BYTES
        return over and len(self._jobs) >= 2 * self._host.max_workers

    def _is_withdrawn(self, saved: record.Record, withdrawals: Withdrawals) -> bool:
        """Whether the line is a job that succeeded late, or the note that says so."""
        if "withdraws" in saved:
            return True
        if "timed_out" in saved:
            # A thread is overdue until it has written its note, so the pool is asked first.
            overdue = record.ran_here(saved) and any(
                job.overdue and job.id == saved.get("id") for job in self._host.running()
            )
            if saved["timed_out"] in withdrawals:
                self._counts["withdrawn"] += 1
                return True
            if overdue and saved["task"] == self._port.name:
                raise record.Unusable(f"job {saved['id']} timed out, but is still running")
        return False

    def _start(self, edit: Edit, line: Line, saved: record.Record) -> bool:
        """Whether the line became a job."""
        if saved["task"] != self._port.name:
            self._others[clean(saved["task"])] += 1
            return False
        if self._function not in (None, saved.get("function", self._function)):
            raise record.Unusable(
                f"it is a job of {saved['function']}, and this task runs {self._function}. "
                f"If that is the same work, give the task name={self._port.name!r}"
            )
        args, kwargs = record.arguments(saved, self._codec)
        try:
            job = self._port.submit(args, kwargs)
        except Exception as error:
            if not self._host.closed:
                raise record.Unusable(f"the task's key raised {describe(error)}") from None
            self._cut_short = error
            return False
        self._jobs[job] = line
        self._bytes += len(line.text)
        self._accepted += 1
        job.add_done_callback(partial(self._settle, edit, line))
        if self._interrupted:
            job.cancel()
        return True

    def _collect(self, edit: Edit) -> None:
        job, outcome, text = self._ended.get()
        self._bytes -= len(self._jobs.pop(job).text)
        self._counts[outcome] += 1
        if text is not None:
            edit.keep(text)
        if outcome == "failed":
            edit.changed = True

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
        if report.others and not (counts or self._cut_short):  # it may have been renamed
            level, counts = WARNING, clean(f"no record of this task, only of {list(report.others)}")
        self._emit("replay.ended", level, counts or "nothing replayed", jobs=self._accepted)
        return report

    def _emit(self, name: str, level: int, detail: str, **fields: Any) -> None:
        detail = f"{clean(self._path)}: {detail}"
        self._host.events.emit(name, level, task=self._port.name, detail=detail, **fields)

    # Whichever thread ends a job.

    def _settle(self, edit: Edit, line: Line, job: Ticket) -> None:
        outcome: Outcome = "cancelled"
        text: bytes | None = line.text
        try:
            if job.cancelled():
                return
            if (error := job.exception()) is None:
                outcome, text = "succeeded", None
            elif not (job.attempts or isinstance(error, JobTimeout | JobCancelled)):
                self._cut_short = error  # a shutdown dropped it
            elif not self._was_stopped(error):
                outcome = "failed"
                text = self._save_again(line, job, error)
            if text is None:
                self._erase(edit, line)
        finally:
            self._ended.put((job, outcome, text))

    def _was_stopped(self, error: BaseException) -> bool:
        """A job that a shutdown breaks off has not failed, and its record keeps the real error."""
        return isinstance(error, JobCancelled) or (type(error) is PoolClosed and self._host.closed)

    def _save_again(self, line: Line, job: Ticket, error: BaseException) -> bytes | None:
        """The record's new text, or None if the task's handler moved it to another file."""
        saved = record.read(line.text)  # afresh, since the job may have changed its arguments
        args, kwargs = record.arguments(saved, self._codec)
        letter = ReplayedLetter(
            id=job.id,
            task=self._port.name,
            args=args,
            kwargs=kwargs,
            error=error,
            attempts=job.attempts,
            traceback=format_traceback(error),
            summary=describe(error),
            label=mask(label) if type(label := saved.get("label")) is str else None,
            time=time.time(),
            function=self._port.function,
            still_running=job.late is not None,
            origin=self._path,
        )
        try:
            if self._handler is not None:
                self._handler(letter)
        except BaseException as fault:
            self._host.events.fault("on_dead_letter", fault, job_id=job.id, task=letter.task)
        if letter.still_running:
            self._late.saved(replace(letter, args=None, kwargs=None, error=None))
        moved = letter.saved_to and self._path not in letter.saved_to
        return None if moved else record.renew(saved, letter)

    def _withdraw(self, letter: DeadLetter) -> None:
        """A replayed job timed out and has now succeeded, perhaps long after the replay ended."""
        assert isinstance(letter, ReplayedLetter)
        for path in set(letter.saved_to) or {self._path}:
            DeadLetterFile(path).withdraw(letter)
        withdraw = getattr(self._handler, "withdraw", None)
        if withdraw is not None and not isinstance(self._handler, DeadLetterFile):
            withdraw(letter)

    def _erase(self, edit: Edit, line: Line) -> None:
        try:
            edit.erase(line)
        except OSError as error:
            if not self._erase_failed:
                self._erase_failed = True
                detail = f"line {line.number} is done, but could not be erased"
                self._emit("replay.write_failed", ERROR, detail, error=describe(error))
