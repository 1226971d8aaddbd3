"""Dead letters, a page at a time, grouped by error. Enter opens a group."""

from dataclasses import replace
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult

from glasspool.attach import merge, verbs
from glasspool.attach.reader import Reader
from glasspool.attach.wire import DEAD, PAGE, ListedJob, States
from glasspool.observe.wording.words import plural, seconds
from glasspool_dashboard.keys import Keys, key
from glasspool_dashboard.palette import BAD, GOOD, MUTED, job_id, pid
from glasspool_dashboard.panes.paged import Paged
from glasspool_dashboard.panes.pane import Choice
from glasspool_dashboard.reading import ask
from glasspool_dashboard.tables import PID, Column, Row
from glasspool_dashboard.timeline import Scene
from glasspool_dashboard.widgets.detail import Detail, note, traceback_text
from glasspool_dashboard.widgets.table import Table

_GROUPS = (
    *(Column("COUNT", True), Column("TASK"), Column("LAST", True)),
    *(Column("REPLAYABLE", spare=3), Column("ERROR")),
)
_LETTERS = (
    *(PID, Column("ID", True), Column("DIED", True), Column("TRIES", True)),
    *(Column("REPLAYABLE", spare=3), Column("LABEL"), Column("ERROR")),
)


class Dead(Paged):
    TITLE = "Dead"
    BINDINGS: ClassVar[Keys] = [
        key("enter", "screen.drill", "enter open"),
        key("r", "screen.steer_jobs('replay', False)", "r replay"),
        key("u", "screen.steer_jobs('purge', False)", "u purge"),
        key("R", "screen.steer_jobs('replay', True)", "R/U all"),
    ]
    table: Table
    detail: Detail

    def __init__(self) -> None:
        super().__init__(classes="split")
        self._groups = self.table = Table("By error", _GROUPS, "No dead letters.")
        self._letters = Table("Letters", _LETTERS)
        self._letters.display = False
        self.detail = Detail("Traceback")
        self._stored = 0
        self._open: ListedJob | None = None  # the group whose letters are listed
        self._traceback_of: object = None  # the key of the row whose traceback has been read

    def compose(self) -> ComposeResult:
        yield from (self._groups, self._letters, self.detail)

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
                [Row((x.origin, x.id), _letter_cells(x, self.many), x) for x in found]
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
            wanted = replace(self.one(letter, DEAD).wanted, tracebacks=True)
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
            return self.one(letter, DEAD)
        like = f"Those with an error like {letter.error}"
        return Choice(replace(wanted, task=letter.task, group=letter.group), about=like)


def _cells(letter: ListedJob) -> tuple[Text, Text, Text]:
    """When it died, whether it can be replayed, and its error."""
    kind, colon, message = (letter.error or "").partition(":")
    return (
        Text(f"{seconds(max(1, round(letter.age)))} ago", MUTED),
        Text("yes", GOOD) if letter.replayable else Text("no", MUTED),
        Text.assemble((kind, BAD), colon, message),
    )


def _group_cells(newest: ListedJob) -> tuple[str | Text, ...]:
    return Text(f"{newest.count:,}", "bold"), newest.task, *_cells(newest)


def _letter_cells(letter: ListedJob, many: bool) -> tuple[str | Text, ...]:
    (ago, can, error), name = _cells(letter), job_id(letter.id)
    return pid(letter.origin, many), name, ago, str(letter.attempts), can, letter.label or "", error
