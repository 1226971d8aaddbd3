"""What the pool screen asks of each of its tabs."""

from typing import NamedTuple

from rich.text import Text
from textual.message import Message
from textual.widget import Widget

from glasspool.attach.reader import Reader
from glasspool.attach.wire import Filter, ListedJob, States, Working
from glasspool_dashboard.palette import WARN
from glasspool_dashboard.reading import Scene
from glasspool_dashboard.widgets import Detail, Table


class Choice(NamedTuple):
    """The jobs that a key is to act on."""

    wanted: Filter
    origin: str = ""  # the one pool that has them in memory
    about: str = ""  # a label or an error, for the question

    @classmethod
    def of(cls, job: ListedJob | Working, states: States) -> "Choice":
        wanted = Filter(ids=(str(job.id),), task=job.task, states=states)
        return cls(wanted, job.origin, job.label or getattr(job, "error", None) or "")


class Pane(Widget):
    TITLE = ""

    table: Table | None = None  # takes the arrow keys and the filter
    detail: Detail | None = None  # fills the pane on Enter

    processes = 1  # how many the pool on the screen has

    class Stale(Message):
        """The pane wants `read` called now."""

    class Unfiltered(Message):
        """The pane shows other rows now, to which the filter does not apply."""

    async def read(self, pool: Reader) -> None:
        """Ask for what the pane needs beyond the snapshot, and show it."""

    def choice(self, states: States, every: bool) -> Choice | str | None:
        """Select the jobs in `states` under the cursor, or `every` one. A string is advice."""
        return None

    def show_refusal(self, reason: str) -> None:
        """Replace the rows, which may no longer be true, with why they cannot be read."""
        if self.table is not None:
            self.table.show_unknown(f"These cannot be read now: {reason}")
        if self.detail is not None:
            self.detail.show("Why", Text(reason, WARN))

    def show(self, scene: Scene) -> None:
        self.processes = len(scene.snapshot.members) or 1

    def show_lost(self, ended: bool = False) -> None:
        """Say that the pool cannot be read, unless the pane has its last rows to show."""
        if self.table is not None and not self.table.rows:
            over = "The pool has ended. Its history may have these: press [."
            self.table.show_unknown(over if ended else "Not known: the pool cannot be read.")

    def forget(self) -> None:
        """Drop what has been read, since the next reading is of another moment."""

    def show_selected(self) -> None:
        """Fill the detail from the row under the cursor."""

    def on_table_moved(self) -> None:
        self.show_selected()

    def filter(self, needle: str) -> None:
        if self.table is not None:
            self.table.filter(needle)
            self.show_selected()

    def take_focus(self) -> None:
        zoomed = self.has_class("zoomed")
        self.screen.set_focus(self.detail if zoomed else self.table)

    def drill(self) -> None:
        if self.detail is not None:
            self.add_class("zoomed")
            self.take_focus()

    def back(self) -> bool:
        """Back out of one level. Returns False if there is none."""
        if not self.has_class("zoomed"):
            return False
        self.remove_class("zoomed")
        self.take_focus()
        return True


class Listing(Pane):
    """A pane with a table, any `others` that may take its place, and the chosen row's detail."""

    table: Table
    detail: Detail

    def __init__(self, table: Table, detail: Detail, *others: Table, classes: str = "") -> None:
        super().__init__(table, *others, detail, classes=classes)
        self.table, self.detail = table, detail
