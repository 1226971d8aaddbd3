"""The pools behind the totals, and those of the same name that left a record."""

from typing import ClassVar

from textual.app import ComposeResult

from glasspool.attach.reader import Reader
from glasspool.attach.wire import Ending, Snapshot
from glasspool_dashboard.keys import Keys, key
from glasspool_dashboard.panes.pane import Pane
from glasspool_dashboard.panes.pool_table import PoolTable
from glasspool_dashboard.reading import ask
from glasspool_dashboard.timeline import Scene, records


class Processes(Pane):
    TITLE = "Procs"
    BINDINGS: ClassVar[Keys] = [key("enter", "screen.drill", "enter open")]
    table: PoolTable

    def __init__(self) -> None:
        super().__init__()
        self.table = PoolTable("Processes", named=False)
        self._members: list[Snapshot] = []
        self._unread: tuple[int, ...] = ()  # these have only their records to show
        self._known: object = None
        self._records: list[tuple[Reader, Snapshot]] = []

    def compose(self) -> ComposeResult:
        yield self.table

    def show(self, scene: Scene) -> None:
        members, self._unread = scene.snapshot.members or [scene.snapshot], scene.snapshot.unread
        self._members = list(members)

    async def read(self, pool: Reader) -> None:
        known = {one.origin for one in self._members}, self._unread, pool.live
        if known != self._known:  # else no record can have ended
            self._records = await ask(records, pool.name, self._unread) if pool.live else []
            self._known = known
        members = [(pool.member(one.origin), one) for one in self._members]
        rows = [*members, *self._records]
        self.table.update(sorted(rows, key=lambda row: _calm(row[1])))

    def show_ending(self, ending: Ending) -> None:
        self.table.update([(None, one) for one in self._members])

    def drill(self) -> None:
        if len(self.table.rows) > 1 or self.table.needle:  # a lone process is on the screen already
            self.table.open()


def _calm(shot: Snapshot) -> tuple[bool, ...]:
    """Those in trouble come first, and those that have ended last, in the order given."""
    return (True,) if shot.fate != "live" else (False, not shot.silent_for, not shot.findings)
