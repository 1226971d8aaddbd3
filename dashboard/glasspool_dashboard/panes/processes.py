"""The pools behind the totals, and those of the same name that left a record."""

from typing import ClassVar

from textual.app import ComposeResult

from glasspool.attach.reader import Reader
from glasspool.attach.wire import Snapshot
from glasspool_dashboard.keys import Keys, key
from glasspool_dashboard.panes.pane import Pane
from glasspool_dashboard.panes.pool_table import PoolTable
from glasspool_dashboard.reading import ask
from glasspool_dashboard.timeline import Scene, on_record


class Processes(Pane):
    TITLE = "Procs"
    BINDINGS: ClassVar[Keys] = [key("enter", "screen.drill", "enter open")]
    table: PoolTable

    def __init__(self) -> None:
        super().__init__()
        self.table = PoolTable("Processes", named=False)
        self.table.empty = "No process runs this pool."
        self._members: list[Snapshot] = []
        self._known: object = None
        self._records: list[tuple[Reader, Snapshot]] = []

    def compose(self) -> ComposeResult:
        yield self.table

    def show(self, scene: Scene) -> None:
        self._members = [one for one in scene.snapshot.members or [scene.snapshot] if one.pid]

    async def read(self, pool: Reader) -> None:
        known = {one.origin for one in self._members}, set(pool.silent), pool.live
        if known != self._known:  # else no record can have ended
            self._records, self._known = await ask(on_record, pool), known
        members = [(pool.narrow(pool.name, one.origin), one) for one in self._members]
        self.table.update(sorted([*members, *self._records], key=lambda row: _calm(row[1])))

    def drill(self) -> None:
        if len(self.table.rows) > 1 or self.table.needle:  # a lone process is on the screen already
            self.table.open()


def _calm(shot: Snapshot) -> tuple[bool, ...]:
    """Sort the processes in trouble first, and those that have ended last."""
    return (True,) if shot.fate != "live" else (False, not shot.silent_for, not shot.findings)
