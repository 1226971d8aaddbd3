"""What the Waiting and Dead tabs share: finding jobs by task and label, and turning pages."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from textual.content import Content

from glasspool.attach import verbs
from glasspool.attach.reader import Cursors, Reader
from glasspool.attach.wire import Filter, ListedJob, States
from glasspool.model.text import clean
from glasspool_dashboard.keys import Keys, key
from glasspool_dashboard.panes.pane import Choice, Pane
from glasspool_dashboard.reading import ask
from glasspool_dashboard.screens.dialogs import Prompt
from glasspool_dashboard.timeline import Scene
from glasspool_dashboard.widgets.table import Table


class Paged(Pane):
    BINDINGS: ClassVar[Keys] = [
        key("f", "find", "f find"),
        key("n", "turn_page(1)"),
        key("b", "turn_page(-1)"),
    ]

    wanted = Filter()
    found = ""  # what the user typed for `wanted`
    many = False  # there are several processes

    def __init__(self, classes: str = "") -> None:
        super().__init__(classes=classes)
        self.forget()

    def forget(self) -> None:
        #: Where each page up to this one begins, and the next. A page has cursors for each list.
        self._starts: list[list[Cursors]] = [[]]
        self._next: list[Cursors] | None = None

    def show(self, scene: Scene) -> None:
        self.many = bool(scene.snapshot.members)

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

    def one(self, job: ListedJob, states: States) -> Choice:
        wanted = Filter(ids=(str(job.id),), task=job.task, states=states)
        return Choice(wanted, job.origin, job.label or job.error or "")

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
        if self.table is not None:
            self.table.show_unknown("Reading…")
        self.post_message(self.Stale())

    def back(self) -> bool:
        if super().back():
            return True
        narrowed = bool(self.found) or len(self._starts) > 1
        if narrowed:
            self._find("")
        return narrowed
