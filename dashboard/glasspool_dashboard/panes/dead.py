"""Dead letters, grouped by error. Enter opens a group."""

import time
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult

from glasspool.control.client import RemotePool
from glasspool.control.wire import MAX_GROUPS, Ending, Group, Letter, Selection, Snapshot
from glasspool.observe.history import stored_letters, unlisted_letters
from glasspool.wording.words import plural, seconds
from glasspool_dashboard.keys import Keys, key
from glasspool_dashboard.palette import BAD, GOOD, MUTED
from glasspool_dashboard.panes.pane import Pane
from glasspool_dashboard.reader import ask
from glasspool_dashboard.widgets.detail import Detail, note, traceback_text
from glasspool_dashboard.widgets.table import Column, Row, Table

_GROUPS = (
    *(Column("COUNT", True), Column("TASK"), Column("LAST", True)),
    *(Column("REPLAYABLE", True, 3), Column("ERROR")),
)
_LETTERS = (
    *(Column("ID", True), Column("DIED", True), Column("TRIES", True)),
    *(Column("REPLAYABLE", spare=3), Column("LABEL"), Column("ERROR")),
)


class Dead(Pane):
    TITLE = "Dead letters"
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
        self._open: str | None = None
        self._subject: int | str | None = None
        self._wanted: Letter | None = None
        self._whole: Letter | None = None  # the last one fetched with its traceback

    def compose(self) -> ComposeResult:
        yield from (self._groups, self._letters, self.detail)

    def show(self, snapshot: Snapshot) -> None:
        self._stored, self._unlisted = (
            stored_letters(snapshot.stats),
            unlisted_letters(snapshot.stats),
        )

    async def read(self, pool: RemotePool) -> None:
        if (wanted := self._wanted) and not (self._whole and self._whole.id == wanted.id):
            whole = await ask(pool.dead_letters, Selection(ids=(str(wanted.id),)))
            self._whole = next(iter(whole), wanted)
        groups = await ask(pool.dead_groups)
        self._found = {group.key: group for group in groups}
        self._groups.show([Row(group.key, _group_cells(group), group) for group in groups])
        listed = sum(group.count for group in groups)
        partly = listed < self._stored and (self._unlisted or len(groups) == MAX_GROUPS)
        part = f" · only {listed:,} of the {self._stored:,} stored" if partly else ""
        self._groups.border_title = f"By error{part}"
        self._switch(self._open)

    def show_ending(self, ending: Ending) -> None:
        if not self._groups.rows:
            self._groups.show_unknown("The pool has ended, so its dead letters cannot be read.")
            self.show_selected()

    def _switch(self, opened: str | None) -> None:
        group = self._found.get(opened or "")
        if group:
            title = f"The newest {len(group.newest)} of {plural(group.count, 'letter')}"
            self._letters.border_title = title
            self._letters.show([Row(one.id, _letter_cells(one), one) for one in group.newest])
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
        subject = chosen.key if isinstance(chosen, Group) else chosen.id
        if self._wanted is None or subject != self._subject:
            self._wanted, self._subject = letter, subject
            self.post_message(self.Stale())
        if shown and shown.id == self._wanted.id:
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

    def chosen(self) -> tuple[Selection, str] | None:
        """The letter or group under the cursor, and how to name it in a question."""
        chosen: Group | Letter | None = self.table.selected
        if isinstance(chosen, Group):
            newest = chosen.newest[0]
            what = f"{plural(chosen.count, 'dead letter')} of {newest.task}, like {newest.summary}"
            if self._unlisted:
                what = f"At least {what}"
            return Selection(group=chosen.key, until=newest.time), what
        if chosen is None:
            return None
        return Selection(ids=(str(chosen.id),)), f"Dead letter #{chosen.id}: {chosen.summary}"


def _ago(letter: Letter) -> Text:
    return Text(f"{seconds(max(1, round(time.time() - letter.time)))} ago", MUTED)


def _error(letter: Letter) -> Text:
    kind, colon, message = letter.summary.partition(":")
    return Text.assemble((kind, BAD), colon, message)


def _group_cells(group: Group) -> tuple[str | Text, ...]:
    newest = group.newest[0]
    can = Text(f"{group.replayable:,}", GOOD if group.replayable else MUTED)
    return Text(f"{group.count:,}", "bold"), newest.task, _ago(newest), can, _error(newest)


def _letter_cells(letter: Letter) -> tuple[str | Text, ...]:
    can = Text("yes", GOOD) if letter.replayable else Text("no", MUTED)
    name, tries = Text(str(letter.id), MUTED), str(letter.attempts)
    return name, _ago(letter), tries, can, letter.label or "", _error(letter)
