"""Each task's rates, failures and latency, and the spread of the chosen one's times."""

from typing import ClassVar

from rich.text import Text

from glasspool.attach.wire import UNFINISHED, Filter, States
from glasspool.model.histogram import BOUNDS
from glasspool.model.stats import TaskStats
from glasspool.observe.wording.words import seconds, short
from glasspool_dashboard.palette import MUTED, OTHER, WARN
from glasspool_dashboard.panes.pane import Choice, Listing
from glasspool_dashboard.reading import Scene
from glasspool_dashboard.tables import TASKS
from glasspool_dashboard.widgets import Detail, Keys, SnapshotTable, key, note


class Tasks(Listing):
    TITLE = "Tasks"
    BINDINGS: ClassVar[Keys] = [
        key("enter", "screen.drill", "enter times"),
        key("P", "screen.steer_pause_task", "P pause it"),
        key("C", "screen.steer_jobs('cancel', True)", "C cancel"),
        key("w", "screen.steer_size", "w/l its limits"),
    ]
    table: SnapshotTable

    def __init__(self) -> None:
        super().__init__(SnapshotTable(TASKS, "tasks", cursor=True), Detail("Times"))
        self._tasks: dict[str, TaskStats] = {}

    def choice(self, states: States, every: bool) -> Choice | None:
        if states != UNFINISHED or (task := self.table.selected) is None:
            return None
        return Choice(Filter(task=task, states=states))

    def show(self, scene: Scene) -> None:
        self._tasks = dict(scene.snapshot.stats.tasks)
        self.table.update(scene.snapshot)
        self.show_selected()

    def on_resize(self) -> None:
        self.show_selected()

    def show_selected(self) -> None:
        name: str | None = self.table.selected
        task = self._tasks.get(name or "", TaskStats())
        if not task.wait.count + task.run.count:
            return self.detail.show("Times", note("No attempt has been timed yet."))
        bars = _histograms(task, max(4, (self.size.width - 32) // 2))
        self.detail.show(f"Times of {name}, since the pool started", bars, name)


def _histograms(task: TaskStats, width: int) -> Text:
    pairs = list(zip(task.run.counts, task.wait.counts, strict=True))
    used = [index for index, pair in enumerate(pairs) if any(pair)]
    text = Text.assemble((f"{'UP TO':>8}  {'RUN':<{width + 8}}WAIT", f"bold {MUTED}"))
    for index in used:
        text.append(f"\n{seconds(BOUNDS[index]) if index < len(BOUNDS) else 'longer':>8}  ", MUTED)
        for histogram, colour in ((task.run, OTHER), (task.wait, WARN)):
            number = histogram.counts[index]
            bar = "━" * max(1, round(width * number / max(histogram.counts))) if number else ""
            text.append(bar, colour)
            text.append(f" {short(number) if number else ''}".ljust(width + 8 - len(bar)))
    return text
