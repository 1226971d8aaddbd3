"""A replay: a bounded window of jobs between a file and a task.

It runs on a thread of its own, where no Ctrl-C can fall between starting a job and tracking it.
A job's record is erased by the thread that ends the job, so a crash repeats only what was running.
"""

import contextvars
import os
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from functools import partial
from queue import SimpleQueue
from typing import Any, Literal

from glasspool.engine.future import Job
from glasspool.events import ERROR, INFO, WARNING, Events
from glasspool.letterfile import record
from glasspool.letterfile.edit import Edit, Line
from glasspool.letterfile.report import ReplayReport, SkippedLine
from glasspool.letterfile.writer import ReplayedLetter, StrPath, absolute
from glasspool.records.errors import JobCancelled, JobTimeout, PoolClosed, PoolDeadlock, PoolError
from glasspool.records.text import clean, describe, format_traceback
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
    def __init__(self, task: Any, path: StrPath) -> None:
        self._task = task.options(on_dead_letter=None, submit_timeout=None)
        self._handler = task._route.policy.on_dead_letter
        self._events: Events = task._engine.events
        self._path = os.path.realpath(absolute(path))
        self._jobs: dict[Job[Any], Line] = {}
        self._bytes = 0
        self._overdue: list[int] = []  # jobs that were given up for dead, and still run
        self._ended: SimpleQueue[tuple[Job[Any], Outcome, bytes | None]] = SimpleQueue()
        self._counts: Counter[str] = Counter()
        self._others: Counter[str] = Counter()
        self._problems: list[SkippedLine] = []
        self._accepted = 0
        self._cut_short: BaseException | None = None  # by the pool
        self._interrupted = self._waited = self._erase_failed = False

    # The caller's thread.

    def run(self) -> ReplayReport:
        if not self._task._engine.may_wait():
            raise PoolDeadlock("replay_file() waits for its jobs: call it from outside the pool")
        answer = Waker()
        serve = partial(contextvars.copy_context().run, self._serve, answer)
        try:
            timer.soon(partial(_launch, serve, answer))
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
        if self._interrupted or self._task.pool.closed:
            raise PoolClosed(f"the pool closed while another replay had {self._path}")
        if not self._waited:
            self._waited = True
            self._emit("replay.waiting", WARNING, "waiting for another replay to end")
        time.sleep(0.05)

    def _feed(self, edit: Edit) -> None:
        lines = edit.lines()
        self._overdue = [job.id for job in self._task.pool.running() if job.overdue]
        for line in lines:
            while self._full() or not self._ended.empty():
                self._collect(edit)
            if self._interrupted or self._cut_short is not None:
                edit.keep(line.text)
                return
            try:
                if not self._start(edit, line):
                    edit.keep(line.text)
            except record.Unusable as why:
                edit.keep(line.text)
                self._counts["skipped"] += 1
                if len(self._problems) < MAX_PROBLEMS:
                    self._problems.append(SkippedLine(line.number, clean(str(why)), edit.kept))

    def _full(self) -> bool:
        over = len(self._jobs) >= WINDOW or self._bytes >= WINDOW_BYTES
        return over and len(self._jobs) >= 2 * self._task.pool._max_workers

    def _start(self, edit: Edit, line: Line) -> bool:
        """Whether the line became a job."""
        saved = record.read(line.text)
        if saved["task"] != self._task.name:
            self._others[clean(saved["task"])] += 1
            return False
        if saved.get("id") in self._overdue:
            raise record.Unusable(f"job {saved['id']} timed out, but is still running")
        args, kwargs = record.arguments(saved)
        try:
            job = self._task.submit(*args, **kwargs)
        except Exception as error:
            if not self._task.pool.closed:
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
        self._events.emit(name, level, task=self._task.name, detail=detail, **fields)

    # Whichever thread ends a job.

    def _settle(self, edit: Edit, line: Line, job: Job[Any]) -> None:
        outcome: Outcome = "cancelled"
        text: bytes | None = line.text
        try:
            if job.cancelled():
                return
            if (error := job.exception()) is None:
                outcome, text = "succeeded", None
            elif not (job.attempts or isinstance(error, JobTimeout)):
                self._cut_short = error  # a shutdown dropped it
            elif not isinstance(error, JobCancelled):
                outcome = "failed"
                text = self._save_again(line, job, error)
            if text is None:
                self._erase(edit, line)
        finally:
            self._ended.put((job, outcome, text))

    def _save_again(self, line: Line, job: Job[Any], error: BaseException) -> bytes | None:
        """The record's new text, or None if the task's handler moved it to another file."""
        saved = record.read(line.text)  # afresh, since the job may have changed its arguments
        letter = ReplayedLetter(
            *(job.id, self._task.name, *record.arguments(saved), error, job.attempts),
            *(format_traceback(error), describe(error), saved.get("label"), time.time()),
            origin=self._path,
        )
        try:
            if self._handler is not None:
                self._handler(letter)
        except BaseException as fault:
            self._events.fault("on_dead_letter", fault, job_id=job.id, task=letter.task)
        moved = letter.saved_to and self._path not in letter.saved_to
        return None if moved else record.renew(saved, letter)

    def _erase(self, edit: Edit, line: Line) -> None:
        try:
            edit.erase(line)
        except OSError as error:
            if not self._erase_failed:
                self._erase_failed = True
                detail = f"line {line.number} is done, but could not be erased"
                self._emit("replay.write_failed", ERROR, detail, error=describe(error))
