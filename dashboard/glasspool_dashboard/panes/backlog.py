"""The Waiting and Dead tabs, which page through jobs in memory, in a store or in a stream."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from rich.text import Text
from textual.content import Content

from glasspool.attach import merge, verbs
from glasspool.attach.reader import Cursors, Reader
from glasspool.attach.wire import DEAD, PAGE, UNFINISHED, WAITING, Filter, ListedJob, States
from glasspool.model.text import clean
from glasspool.observe.wording.words import plural, seconds
from glasspool_dashboard.palette import BAD, CALM, GOOD, MUTED, OTHER, WARN, job_id, pid
from glasspool_dashboard.panes.pane import Choice, Listing
from glasspool_dashboard.reading import Scene, ask
from glasspool_dashboard.screens.dialogs import Prompt
from glasspool_dashboard.tables import LIMITS, PID, Column, Row
from glasspool_dashboard.widgets import (
    Detail,
    Keys,
    SnapshotTable,
    Table,
    key,
    note,
    traceback_text,
)


class Paged(Listing):
    """A pane that finds jobs by task and label, and turns their pages."""

    BINDINGS: ClassVar[Keys] = [
        key("f", "find", "f find"),
        key("n", "turn_page(1)"),
        key("b", "turn_page(-1)"),
    ]

    wanted = Filter()
    found = ""  # what the user typed for `wanted`

    def forget(self) -> None:
        #: Where each page up to this one begins, and the next. A page has cursors for each list.
        self._starts: list[list[Cursors]] = [[]]
        self._next: list[Cursors] | None = None

    async def read_pages(self, pool: Reader, lists: list[Filter]) -> list[Sequence[ListedJob]]:
        """Read the present page of each of the `lists`."""
        start = self._starts[-1]
        cursors = [dict(one) for one in start] or [{} for _ in lists]
        pairs = zip(lists, cursors, strict=False)
        pages = [await ask(pool.ask, verbs.JOBS, wanted, cursor) for wanted, cursor in pairs]
        if start is self._starts[-1]:  # else the user has turned the page meanwhile
            self._next = cursors if any(page.cursor for page in pages) else None
        return [page.jobs for page in pages]

    def retitle(self, table: Table, title: str) -> None:
        paged = len(self._starts) > 1 or self._next is not None
        page = paged and f"page {len(self._starts)}" + ", n for more" * (self._next is not None)
        table.border_title = Content(" · ".join(filter(None, [title, self.found, page or ""])))
        table.no_match = (
            "Nothing on this page matches: f finds in all." if paged else Table.no_match
        )

    def action_turn_page(self, step: int) -> None:
        if step > 0 and self._next is not None:
            self._starts.append(self._next)
        elif step < 0 and len(self._starts) > 1:
            self._starts.pop()
        self._next = None
        self.post_message(self.Stale())

    def action_find(self) -> None:
        hint = 'A part of the label or "the whole", task:NAME, or both. Empty lists all.'
        self.app.push_screen(Prompt("Find jobs", self.found, hint, self._find))

    def _find(self, typed: str) -> None:
        self.found = clean(typed.strip())
        parts = self.found.split(" ")
        task = next((one for one in parts if one.startswith("task:")), None)
        label = " ".join(one for one in parts if one is not task)
        self.wanted = Filter(task=task and (task.removeprefix("task:") or None))
        if len(label) > 2 and label[0] == label[-1] == '"':
            self.wanted = replace(self.wanted, label=label[1:-1])
        elif label:
            self.wanted = replace(self.wanted, text=label)
        self.forget()
        self.table.show_unknown("Reading…")
        self.post_message(self.Stale())

    def back(self) -> bool:
        if super().back():
            return True
        narrowed = bool(self.found) or len(self._starts) > 1
        if narrowed:
            self._find("")
        return narrowed


WAITING_PAGE = 50  # jobs of each kind
_COLOURS = {"queued": CALM, "limit": WARN, "delay": OTHER, "backoff": BAD}
_JOBS = (
    *(PID, Column("JOB", True), Column("TASK"), Column("WHY"), Column("WAITED", True)),
    *(Column("STARTS", True), Column("TRIES", True, 3), Column("PRIORITY", True, 4)),
    *(Column("LABEL"), Column("LAST ERROR", spare=1)),
)


class Waiting(Paged):
    """What starts next, what is in backoff or delay, and the limits that hold jobs back."""

    TITLE = "Waiting"
    BINDINGS: ClassVar[Keys] = [
        key("enter", "screen.drill", "enter limits"),
        key("c", "screen.steer_jobs('cancel', False)", "c/C cancel"),
    ]

    def __init__(self) -> None:
        self._jobs = Table("Waiting", _JOBS, "No job is waiting.")
        self._limits = SnapshotTable(LIMITS, "limits")
        super().__init__(self._jobs, Detail("Why"), self._limits)
        self.forget()

    def choice(self, states: States, every: bool) -> Choice | str | None:
        if states != UNFINISHED or self.table is not self._jobs or not self._jobs.rows:
            return None
        if every and not self.found:
            return "Find some jobs with f, then press C to cancel them all."
        if every:
            return Choice(replace(self.wanted, states=WAITING))
        return Choice.of(self._jobs.selected, states)

    async def read(self, pool: Reader) -> None:
        limit = max(5, WAITING_PAGE // (len(pool.members) or 1))
        kinds = [replace(self.wanted, states=(state,), limit=limit) for state in WAITING]
        queued, scheduled = await self.read_pages(pool, kinds)
        # A few of each kind come first, so that a long queue does not hide what is in backoff.
        some = max(3, (self._jobs.size.height - 1) // 2)
        jobs = [*queued[:some], *scheduled[:some], *queued[some:], *scheduled[some:]]
        many = self.processes > 1
        self._jobs.show([Row((job.origin, job.id), _job_cells(job, many), job) for job in jobs])

    def show(self, scene: Scene) -> None:
        super().show(scene)
        backlog = scene.snapshot.backlog(self.wanted.task)
        counts = f"Next of {backlog.ready:,} queued and {backlog.scheduled:,} scheduled"
        self.retitle(self._jobs, "Waiting" if self.wanted.text or self.wanted.label else counts)
        self._limits.update(scene.snapshot)
        self.show_selected()

    def show_selected(self) -> None:
        limit = self._limits.selected
        self.detail.show("Why", Text(limit.detail if limit else ""))

    def drill(self) -> None:
        self.filter("")
        self.post_message(self.Unfiltered())
        super().drill()

    def take_focus(self) -> None:
        """Give the cursor and the filter to the limits while they fill the pane, else the jobs."""
        self._limits.can_focus = zoomed = self.has_class("zoomed")
        self.table = self._limits if zoomed else self._jobs
        self.screen.set_focus(self.table)


def _job_cells(job: ListedJob, many: bool) -> tuple[str | Text, ...]:
    return (
        pid(job.origin, many),
        job_id(job.id),
        job.task,
        Text(job.reason, _COLOURS.get(job.reason, "")),
        seconds(job.age),
        "" if job.starts_in is None else f"in {seconds(job.starts_in)}",
        Text(str(job.attempts), WARN if job.attempts else MUTED),
        Text(f"{job.priority:g}", "" if job.priority else MUTED),
        job.label or "",
        Text(job.error or "", MUTED),
    )


_GROUPS = (
    *(Column("COUNT", True), Column("TASK"), Column("LAST", True)),
    *(Column("REPLAYABLE", spare=3), Column("ERROR")),
)
_LETTERS = (
    *(PID, Column("ID", True), Column("DIED", True), Column("TRIES", True)),
    *(Column("REPLAYABLE", spare=3), Column("LABEL"), Column("ERROR")),
)


class Dead(Paged):
    """Dead letters, grouped by error. Enter opens a group."""

    TITLE = "Dead"
    BINDINGS: ClassVar[Keys] = [
        key("enter", "screen.drill", "enter open"),
        key("r", "screen.steer_jobs('replay', False)", "r replay"),
        key("u", "screen.steer_jobs('purge', False)", "u purge"),
        key("R", "screen.steer_jobs('replay', True)", "R/U all"),
    ]

    def __init__(self) -> None:
        self._groups = Table("By error", _GROUPS, "No dead letters.")
        self._letters = Table("Letters", _LETTERS)
        self._letters.display = False
        super().__init__(self._groups, Detail("Traceback"), self._letters, classes="split")
        self.forget()
        self._stored = 0
        self._open: ListedJob | None = None  # the group whose letters are listed
        self._traceback_of: object = None  # the key of the row whose traceback has been read

    def show(self, scene: Scene) -> None:
        super().show(scene)
        self._stored = scene.snapshot.stats.stored_letters

    async def read(self, pool: Reader) -> None:
        opened, wanted = self._open, replace(self.wanted, states=DEAD, limit=PAGE)
        wanted = replace(wanted, group=opened.group) if opened else replace(wanted, grouped=True)
        (found,) = await self.read_pages(pool, [wanted])
        if opened is not self._open:  # the user has left these rows meanwhile
            return
        if opened:
            self.retitle(
                self._letters, f"The newest {len(found)} of {plural(opened.count, 'letter')}"
            )
            self._letters.show(
                [Row((x.origin, x.id), _letter_cells(x, self.processes > 1), x) for x in found]
            )
            if not found:
                return self._switch(None)
        else:
            groups = merge.groups(found)
            listed = sum(group.count for group in groups)
            part = f" · {listed:,} of the {self._stored:,} stored" * (listed < self._stored)
            self.retitle(self._groups, f"By error{part}")
            self._groups.show([Row(one.group, _group_cells(one), one) for one in groups])
        await self._read_traceback(pool)

    async def _read_traceback(self, pool: Reader) -> None:
        """Read the chosen row's traceback. Only a move of the cursor does, as a group may grow."""
        letter: ListedJob | None = self.table.selected
        subject = letter and (letter.group or (letter.origin, letter.id))
        if letter is None:
            self.detail.show("Traceback", note("A dead letter's traceback shows here."))
        elif subject != self._traceback_of:
            home = pool.narrow(pool.name, letter.origin) if letter.origin else pool
            wanted = replace(Choice.of(letter, DEAD).wanted, tracebacks=True)
            whole = next(iter((await ask(home.ask, verbs.JOBS, wanted)).jobs), letter)
            text = traceback_text(whole.traceback or whole.error or "")
            self.detail.show(f"Traceback of {whole.task} #{whole.id}", text, subject, end=True)
        self._traceback_of = subject

    def show_refusal(self, reason: str) -> None:
        self._traceback_of = None
        super().show_refusal(reason)

    def show_selected(self) -> None:
        self.post_message(self.Stale())

    def _switch(self, group: ListedJob | None) -> None:
        self.filter("")
        self.post_message(self.Unfiltered())
        self._open, self.table = group, self._letters if group else self._groups
        self._letters.show_unknown("Reading…")
        self._letters.display, self._groups.display = bool(group), not group
        self.remove_class("zoomed")
        if self.display:
            self.take_focus()

    def drill(self) -> None:
        if self._open is None and self.table.selected:
            self._switch(self.table.selected)
        elif self.table.selected:
            super().drill()

    def back(self) -> bool:
        if self._open is None or self.has_class("zoomed"):
            return super().back()
        self._switch(None)
        return True

    def choice(self, states: States, every: bool) -> Choice | None:
        letter: ListedJob | None = self.table.selected
        if states != DEAD or not (letter or every):
            return None
        wanted = replace(self.wanted, states=DEAD)
        if letter is None or every:
            return Choice(wanted)
        if self._open:
            return Choice.of(letter, DEAD)
        like = f"Those with an error like {letter.error}"
        return Choice(replace(wanted, task=letter.task, group=letter.group), about=like)


def _death_cells(letter: ListedJob) -> tuple[Text, Text, Text]:
    """When it died, whether it can be replayed, and its error."""
    kind, colon, message = (letter.error or "").partition(":")
    return (
        Text(f"{seconds(max(1, round(letter.age)))} ago", MUTED),
        Text("yes", GOOD) if letter.replayable else Text("no", MUTED),
        Text.assemble((kind, BAD), colon, message),
    )


def _group_cells(newest: ListedJob) -> tuple[str | Text, ...]:
    return Text(f"{newest.count:,}", "bold"), newest.task, *_death_cells(newest)


def _letter_cells(letter: ListedJob, many: bool) -> tuple[str | Text, ...]:
    (ago, can, error), name = _death_cells(letter), job_id(letter.id)
    return pid(letter.origin, many), name, ago, str(letter.attempts), can, letter.label or "", error
