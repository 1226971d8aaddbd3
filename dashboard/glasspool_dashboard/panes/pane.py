"""What the pool screen asks of each of its tabs."""

from rich.text import Text
from textual.message import Message
from textual.widget import Widget

from glasspool.attach.reader import Reader
from glasspool.attach.wire import Ending
from glasspool_dashboard.palette import WARN
from glasspool_dashboard.timeline import Scene
from glasspool_dashboard.widgets.detail import Detail
from glasspool_dashboard.widgets.table import Table


class Pane(Widget):
    TITLE = ""

    table: Table | None = None  # takes the arrow keys and the filter
    detail: Detail | None = None  # fills the pane on Enter

    class Stale(Message):
        """The pane wants `read` called now."""

    class Unfiltered(Message):
        """The pane shows other rows now, to which the filter does not apply."""

    async def read(self, pool: Reader) -> None:
        """Ask for what the pane needs beyond the snapshot, and show it."""

    def show_refusal(self, reason: str) -> None:
        """What was shown before may no longer be true."""
        if self.table is not None:
            self.table.show_unknown(f"These cannot be read now: {reason}")
        if self.detail is not None:
            self.detail.show("Why", Text(reason, WARN))

    def show(self, scene: Scene) -> None:
        pass

    def show_lost(self) -> None:
        """The pool is silent, or went without a word. The last rows stay."""
        if self.table is not None and not self.table.rows:
            self.table.show_unknown("Not known: the pool cannot be read.")

    def show_ending(self, ending: Ending) -> None:
        if self.table is not None and not self.table.rows:
            self.table.show_unknown("The pool has ended. Its history may have these: press [.")

    def forget(self) -> None:
        """What comes next is of another moment, and does not continue what was read so far."""

    def show_selected(self) -> None:
        pass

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
        """False if there is nothing left to back out of."""
        if not self.has_class("zoomed"):
            return False
        self.remove_class("zoomed")
        self.take_focus()
        return True
