"""A scrolling panel of text: a stack, a traceback or the findings."""

import os
import re
from collections.abc import Sequence

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.content import Content
from textual.widgets import Static

from glasspool.model.profile import Frame
from glasspool_dashboard.palette import ACCENT, BAD, MUTED

_PLACE = re.compile(r'^([ |]*File ")(.*)(", line \d+)(?:, in (.*))?$')


class Detail(VerticalScroll):
    def __init__(self, title: str) -> None:
        super().__init__(classes="panel")
        self.border_title = title
        self.text = Text()
        self._body = Static(markup=False)
        self._subject: object = None

    def compose(self) -> ComposeResult:
        yield self._body

    def show(self, title: str, text: Text, subject: object = None, end: bool = False) -> None:
        """Show `text`. A new `subject` scrolls to its start, or to its `end`."""
        self.border_title = Content(title)
        if text != self.text:
            self.text = text
            self._body.update(Text.assemble(text))  # the theme reaches spans, not a base style
        if subject != self._subject:
            self._subject = subject
            (self.scroll_end if end else self.scroll_home)(animate=False)


def note(text: str) -> Text:
    return Text(text, f"italic {MUTED}")


def stack_text(frames: Sequence[Frame]) -> Text:
    """Format a stack. The program's own frames are marked, and show their source."""
    lines = []
    for index, frame in enumerate(reversed(frames)):
        place = f"  {os.sep.join(frame.file.split(os.sep)[-2:])}:{frame.line}" if frame.file else ""
        name = (f"  {frame.function}", "") if frame.library else (f"▸ {frame.function}", ACCENT)
        line = Text.assemble(name, (place, MUTED))
        if frame.source and not (frame.library and index):
            line.append(f"\n      {frame.source}", MUTED if frame.library else "bold")
        lines.append(line)
    return Text("\n").join(lines)


def traceback_text(traceback: str) -> Text:
    lines = []
    for line in traceback.rstrip().split("\n"):
        if place := _PLACE.match(line):
            text = Text.assemble((line, MUTED))
            if place[4]:
                text.stylize(ACCENT, place.start(4))
        elif line.startswith("Traceback") or not line.strip(" ^~"):
            text = Text.assemble((line, MUTED))
        else:
            text = Text.assemble((line, "" if line.startswith(" ") else f"bold {BAD}"))
        lines.append(text)
    return Text("\n").join(lines)
