"""Dead letters, grouped by error. Enter opens a group."""

from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult

from glasspool.attach.reader import Reader
from glasspool.attach.wire import MAX_GROUPS, Group, Letter, Selection
from glasspool.observe.history import unlisted_letters
from glasspool.observe.wording.words import plural, seconds
from glasspool_dashboard.keys import Keys, key
from glasspool_dashboard.palette import BAD, GOOD, MUTED, pid
from glasspool_dashboard.panes.pane import Pane
from glasspool_dashboard.reading import ask
from glasspool_dashboard.timeline import Scene
from glasspool_dashboard.widgets.detail import Detail, note, traceback_text
from glasspool_dashboard.widgets.table import PID, Column, Row, Table

_GROUPS = (
    *(Column("COUNT", True), Column("TASK"), Column("LAST", True)),
    *(Column("REPLAYABLE", True, 3), Column("ERROR")),
)
_LETTERS = (
    *(PID, Column("ID", True), Column("DIED", True), Column("TRIES", True)),
    *(Column("REPLAYABLE", spare=3), Column("LABEL"), Column("ERROR")),
)


class Dead(Pane):
    TITLE = "Dead"
    BINDINGS: ClassVar[Keys] = [
        key("enter", "screen.drill", "enter open"),
        key("r", "screen.steer_letters('replay', False)", "r replay"),
        key("u", "screen.steer_letters('purge', False)", "u purge"),
        key("R", "screen.steer_letters('replay', True)", "R/U all"),
    ]
    table: Table
    detail: Detail

    def __init__(self) -> None:
        super().__init__(classes="split")
        self._groups = self.table = Table("By error", _GROUPS, "No dead letters.")
        self._letters = Table("Letters", _LETTERS)
        self._letters.display = False
        self.detail = Detail("Traceback")
        self._found: dict[str, Group] = {}
        self._stored = self._unlisted = 0
        self._now, self._many = 0.0, False
        self._open: str | None = None
        self._subject: object = None
        self._wanted: Letter | None = None
        self._whole: Letter | None = None  # the last one fetched with its traceback

    def compose(self) -> ComposeResult:
        yield from (self._groups, self._letters, self.detail)

    def show(self, scene: Scene) -> None:
        now = scene.snapshot.stats
        self._stored, self._unlisted = now.stored_letters, unlisted_letters(now)
        self._now, self._many = scene.snapshot.time, bool(scene.snapshot.members)

    async def read(self, pool: Reader) -> None:
        if (wanted := self._wanted) and _name(wanted) != _name(self._whole):
            whole = await ask(
                pool.member(wanted.origin).dead_letters, Selection(ids=(str(wanted.id),))
            )
            self._whole = next(iter(whole), wanted)
        groups = await ask(pool.dead_groups)
        self._found = {group.key: group for group in groups}
        self._groups.show(
            [Row(group.key, _group_cells(group, self._now), group) for group in groups]
        )
        listed = sum(group.count for group in groups)
        partly = listed < self._stored and (self._unlisted or len(groups) == MAX_GROUPS)
        part = f" · only {listed:,} of the {self._stored:,} stored" if partly else ""
        self._groups.border_title = f"By error{part}"
        self._switch(self._open)

    def _switch(self, opened: str | None) -> None:
        group = self._found.get(opened or "")
        if group:
            title = f"The newest {len(group.newest)} of {plural(group.count, 'letter')}"
            self._letters.border_title = title
            self._letters.show(
                [
                    Row(_name(one), _letter_cells(one, self._now, self._many), one)
                    for one in group.newest
                ]
            )
        if (opened := group.key if group else None) != self._open:
            self.filter("")
            self.post_message(self.Unfiltered())
            self._open, self.table = opened, self._letters if group else self._groups
            self._letters.display, self._groups.display = bool(group), not group
            self.remove_class("zoomed")
            if self.display:
                self.take_focus()
        self.show_selected()

    def show_selected(self) -> None:
        chosen: Group | Letter | None = self.table.selected
        if chosen is None:
            self._wanted = None
            return self.detail.show("Traceback", note("A dead letter's traceback shows here."))
        letter = chosen.newest[0] if isinstance(chosen, Group) else chosen
        shown = self._whole
        # Only a move of the cursor asks for a traceback: a group may keep growing.
        subject = chosen.key if isinstance(chosen, Group) else _name(chosen)
        if self._wanted is None or subject != self._subject:
            self._wanted, self._subject = letter, subject
            self.post_message(self.Stale())
        if shown and _name(shown) == _name(self._wanted):
            title = f"Traceback of {shown.task} #{shown.id}"
            text = traceback_text(shown.traceback or shown.summary)
            self.detail.show(title, text, subject, end=True)
        else:
            self.detail.show("Traceback", traceback_text(letter.summary))

    def drill(self) -> None:
        if isinstance(chosen := self.table.selected, Group):
            self._switch(chosen.key)
        elif chosen:
            super().drill()

    def back(self) -> bool:
        if super().back():
            return True
        was_open = self._open is not None
        self._switch(None)
        return was_open

    def chosen(self) -> tuple[str | None, Selection, str] | None:
        """What is under the cursor: its origin if it is one letter, how to select and name it."""
        chosen: Group | Letter | None = self.table.selected
        if isinstance(chosen, Group):
            newest = chosen.newest[0]
            what = f"{plural(chosen.count, 'dead letter')} of {newest.task}, like {newest.summary}"
            if self._unlisted:
                what = f"At least {what}"
            return None, Selection(group=chosen.key, until=newest.time), what
        if chosen is None:
            return None
        what = f"Dead letter #{chosen.id}: {chosen.summary}"
        return chosen.origin, Selection(ids=(str(chosen.id),)), what


def _name(letter: Letter | None) -> object:
    """Each process numbers its own letters."""
    return letter and (letter.origin, letter.id)


def _ago(letter: Letter, now: float) -> Text:
    return Text(f"{seconds(max(1, round(now - letter.time)))} ago", MUTED)


def _error(letter: Letter) -> Text:
    kind, colon, message = letter.summary.partition(":")
    return Text.assemble((kind, BAD), colon, message)


def _group_cells(group: Group, now: float) -> tuple[str | Text, ...]:
    newest = group.newest[0]
    can = Text(f"{group.replayable:,}", GOOD if group.replayable else MUTED)
    return Text(f"{group.count:,}", "bold"), newest.task, _ago(newest, now), can, _error(newest)


def _letter_cells(letter: Letter, now: float, many: bool) -> tuple[str | Text, ...]:
    can = Text("yes", GOOD) if letter.replayable else Text("no", MUTED)
    name, tries = Text(str(letter.id), MUTED), str(letter.attempts)
    where = pid(letter.origin, many)
    return where, name, _ago(letter, now), tries, can, letter.label or "", _error(letter)
