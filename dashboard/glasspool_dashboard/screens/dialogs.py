"""The boxes that open over a screen: a question, a prompt and the help."""

from collections.abc import Callable
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Vertical, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Input, Static

from glasspool.model.text import clip
from glasspool_dashboard.palette import ACCENT, BAD, MUTED
from glasspool_dashboard.widgets import Keys, key

_LOOK = {
    "1-8  tab": "choose a tab",
    "↑ ↓  j k": "move; Home follows the top row again",
    "enter  esc": "drill down; go back, as far as the list of pools",
    "[ ]  { }": "step back and forward in history, by one or by ten",
    "/": "filter the rows on the screen",
    "f  n  b": "Waiting, Dead: find by task or label; next page; back",
    "v": "Events: every start and success too",
    "t": "light or dark theme",
    "q": "quit, and leave the pool running",
}
_STEER = {
    "p  P": "pause or resume the pool; in Tasks, the chosen task",
    "+  -": "one worker more, or fewer",
    "w  l": "set the workers or rate limit; in Tasks, the task's",
    "c  C": "cancel the chosen job; all that were found, or the task's",
    "r  u": "replay or purge the chosen dead letter or group",
    "R  U": "replay or purge all dead letters, or all that were found",
    "d": "drain: finish the accepted jobs, then stop",
    "x": "stop now, dropping the jobs that have not started",
}


class Confirm(ModalScreen[bool]):
    """Asks a question. Only `y` says yes, since Enter is too easy to press by habit."""

    BINDINGS: ClassVar[Keys] = [key("y,Y", "dismiss(True)"), key("n,N,escape,q", "dismiss(False)")]

    def __init__(self, question: str, consequence: str) -> None:
        super().__init__()
        self._text = Static(classes="dialog")
        self.show(question, consequence)

    def show(self, question: str, consequence: str) -> None:
        answers = Text.assemble(("y", f"bold {ACCENT}"), " yes  ", ("n", f"bold {ACCENT}"), " no")
        parts = ((clip(question, 240), "bold"), "\n\n", clip(consequence, 400), "\n\n", answers)
        self._text.update(Text.assemble(*parts))

    def compose(self) -> ComposeResult:
        yield self._text


class Prompt(ModalScreen[None]):
    """Asks for a value, and stays open with the reason while `accept` raises `ValueError`."""

    BINDINGS: ClassVar[Keys] = [key("escape", "dismiss")]

    def __init__(self, title: str, value: str, hint: str, accept: Callable[[str], object]) -> None:
        super().__init__()
        self._title = Static(Text(clip(title, 120), "bold"))
        self._input = Input(value, compact=True, max_length=120)
        self._hint = Static(Text.assemble((hint, MUTED)))
        self._accept = accept

    def compose(self) -> ComposeResult:
        yield Vertical(self._title, self._input, self._hint, classes="dialog")

    def on_input_submitted(self, event: Input.Submitted) -> None:
        try:
            self._accept(event.value)
        except ValueError as error:
            self._hint.update(Text.assemble((str(error), BAD)))
        else:
            self.dismiss()


class Help(ModalScreen[None]):
    BINDINGS: ClassVar[Keys] = [key("escape,enter,q,question_mark", "dismiss")]

    def __init__(self, read_only: bool) -> None:
        super().__init__()
        self._parts = {"Look": _LOOK} if read_only else {"Look": _LOOK, "Steer": _STEER}

    def compose(self) -> ComposeResult:
        lines = []
        for title, part in self._parts.items():
            lines.append(Text.assemble((title, f"bold {MUTED}")))
            for keys, does in part.items():
                lines.append(Text.assemble((f"  {keys:<12}", f"bold {ACCENT}"), does))
        with VerticalScroll(classes="dialog"):
            yield Static(Text("\n").join(lines))
