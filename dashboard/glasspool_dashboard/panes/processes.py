"""The pools behind the totals, and those of the same name that left a record."""

from typing import ClassVar

from textual.app import ComposeResult

from glasspool.control.reader import Reader
from glasspool.control.wire import Ending, Snapshot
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
        self._origins: set[str] = set()
        self._ended: list[tuple[Reader, Snapshot]] = []

    def compose(self) -> ComposeResult:
        yield self.table

    def show(self, scene: Scene) -> None:
        """Those in trouble come first."""
        members = scene.snapshot.members or [scene.snapshot]
        self._members = sorted(members, key=lambda one: (not one.silent_for, not one.findings))

    async def read(self, pool: Reader) -> None:
        origins = {one.origin for one in self._members}
        if origins != self._origins:  # only then can another record have ended
            self._origins, self._ended = origins, await ask(records, pool.name) if pool.live else []
        members = [(pool.member(one.origin), one) for one in self._members]
        self.table.update([*members, *self._ended])

    def show_ending(self, ending: Ending) -> None:
        self.table.update([(None, one) for one in self._members])

    def drill(self) -> None:
        if len(self.table.rows) > 1 or self.table.needle:  # a lone process is on the screen already
            self.table.open()
