"""The boxes that open over a screen: a question, a prompt and the help."""

from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Vertical, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Input, Static

from glasspool.control.rates import parse_rate
from glasspool.records.options import RateLimit
from glasspool.records.text import clip
from glasspool_dashboard.keys import Keys, key
from glasspool_dashboard.palette import ACCENT, BAD, MUTED

_LOOK = {
    "1-6  tab": "choose a tab",
    "↑ ↓  j k": "move; Home follows the top row again",
    "enter  esc": "drill down; go back, as far as the list of pools",
    "/": "filter the rows",
    "v": "Events: every start and success too",
    "t": "light or dark theme",
    "q": "quit, and leave the pool running",
}
_STEER = {
    "p": "pause or resume",
    "+  -": "one worker more, or fewer",
    "l": "set the pool's rate limit",
    "c": "cancel the chosen job",
    "r  u": "replay or purge the chosen dead letter or group",
    "R  U": "replay or purge all dead letters",
    "d": "drain: finish the accepted jobs, then stop",
    "x": "stop now, dropping the jobs that have not started",
}


class Confirm(ModalScreen[bool]):
    """Only `y` says yes: Enter is too easy to press by habit."""

    BINDINGS: ClassVar[Keys] = [key("y,Y", "dismiss(True)"), key("n,N,escape,q", "dismiss(False)")]

    def __init__(self, question: str, consequence: str) -> None:
        super().__init__()
        answers = Text.assemble(("y", f"bold {ACCENT}"), " yes  ", ("n", f"bold {ACCENT}"), " no")
        parts = ((clip(question, 120), "bold"), "\n\n", clip(consequence, 300), "\n\n", answers)
        self._text = Text.assemble(*parts)

    def compose(self) -> ComposeResult:
        yield Static(self._text, classes="dialog")


class RatePrompt(ModalScreen[tuple[RateLimit | None] | None]):
    BINDINGS: ClassVar[Keys] = [key("escape", "dismiss(None)")]

    def __init__(self, current: RateLimit | None) -> None:
        super().__init__()
        self._current = current
        self._hint = Static(Text("Such as 10/s, 600/min or 5/30s, or off.", MUTED))

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog"):
            yield Static(Text("The pool's rate limit", "bold"))
            yield Input(str(self._current or "off"), compact=True, max_length=40)
            yield self._hint

    def on_input_submitted(self, event: Input.Submitted) -> None:
        try:
            self.dismiss((parse_rate(event.value),))
        except ValueError as error:
            self._hint.update(Text(str(error), BAD))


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
