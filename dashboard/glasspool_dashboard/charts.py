"""The overview's pictures: a count, large when there is room, and an area chart of one series."""

import math
import re
from collections.abc import Callable, Sequence

from rich.color import Color as RichColor
from rich.console import Group, RenderableType
from rich.text import Text
from textual.color import Color
from textual.containers import Grid
from textual.renderables.digits import Digits
from textual.widget import Widget

from glasspool.model.trends import Point
from glasspool.observe.history import KEPT
from glasspool.observe.wording.words import seconds, short
from glasspool_dashboard.palette import MUTED, RULE

BLOCKS = " ▁▂▃▄▅▆▇█"
FADE = 0.55  # how far the bottom row is blended into the background
LABEL = 6  # cells for a value on the vertical axis
SPANS = (20, 40, 60, 90, 120, 180, 240, 300, 600, 1800, 3600, 7200, 21600, 43200, 86400)  # seconds


def ceiling(value: float) -> float:
    """The next round number up, whose half is round too."""
    unit = 10.0 ** math.floor(math.log10(value))
    return unit * next(step for step in (1, 2, 3, 4, 6, 8, 10) if step * unit >= value * 0.999)


def resample(series: Sequence[tuple[float, float | None]], span: int, width: int) -> list[float]:
    """The mean in each column, the last of which is the newest point. NaN where there is none."""
    columns: list[list[float]] = [[] for _ in range(width)]
    scale, end = width / span, series[-1][0] if series else 0.0
    before = series[0][0] - 1 if series else 0.0
    for at, value in series:  # a point stands for the time since the one before
        first, last = (width - (end - moment) * scale for moment in (before, at))
        before = at
        if value is not None and last > 0:
            for column in range(max(0, round(first)), round(last)) or [math.ceil(last) - 1]:
                columns[column].append(value)
    return [sum(values) / len(values) if values else math.nan for values in columns]


class Charts(Grid):
    """Two rows of charts, one or none, as the panels above them leave room."""

    def on_resize(self) -> None:
        self.set_class(self.size.height < 12, "-one-row")
        self.set_class(self.size.height < 4, "-no-row")


class Chart(Widget):
    def __init__(
        self,
        title: str,
        colour: str,
        read: Callable[[Point], float | None],
        spell: Callable[[float], str],
        least: float,
        classes: str = "",
    ) -> None:
        super().__init__(classes=f"panel {classes}")
        self.border_title = title
        self._colour = colour
        self._read = read
        self._spell = spell
        self._least = least  # the smallest top of the scale
        self._end = "now"  # what the newest point's time is called
        self._series: list[tuple[float, float | None]] = []

    def show(self, points: Sequence[Point], end: str) -> None:
        self._end = end
        self._series = [(point.at, self._read(point)) for point in points]
        self.refresh()

    def render(self) -> Text:
        width, height = self.size.width - LABEL - 2, self.size.height - 1
        if width < 4 or height < 1:
            return Text()
        # A record's older points are further apart, and must not squeeze the newest ones.
        times = [at for at, _ in self._series] or [0.0]
        covered = min(times[-1] - times[0], KEPT * (times[-1] - times[-2:][0]))
        span = next((span for span in SPANS if span >= 0.9 * covered), SPANS[-1])
        values = resample(self._series, span, width)
        top = ceiling(max([self._least, *(value for value in values if value > 0)]))
        eighths = [max(1, round(v / top * height * 8)) if v > 0 else 0 for v in values]
        labels = {0: "0", height - 1: self._spell(top)}
        if height >= 5:
            labels[(height - 1) // 2] = self._spell(top / 2)
        text, shades = Text(no_wrap=True), self.app.ansi_theme
        hue = Color(*RichColor.parse(self._colour).get_truecolor(shades))
        ground = Color(*shades.background_color)
        for row in reversed(range(height)):
            text.append(f"{labels.get(row, ''):>{LABEL}} ", MUTED)
            text.append("┤" if row in labels else "│", RULE)
            shade = hue.blend(ground, FADE * (1 - (row + 1) / height)).hex
            cells = "".join(BLOCKS[max(0, min(8, filled - row * 8))] for filled in eighths)
            for run in re.findall(r" +|[^ ]+", cells):
                if run.strip():
                    text.append(run, shade)
                else:
                    text.append(run.replace(" ", "┈") if row in labels else run, RULE)
            text.append("\n")
        whole, half = (re.sub("00[sm]", "", seconds(part)) for part in (span, span / 2))
        middle = f"-{half}" if width > 24 else ""
        axis = f"{'-' + whole:<8}{middle:^{max(0, width - 16)}}{self._end:>8}"
        return text.append(" " * (LABEL + 2) + axis, MUTED)


class Tile(Widget):
    def __init__(self, title: str, colour: str, classes: str = "") -> None:
        super().__init__(classes=f"panel {classes}")
        self.border_title = title
        self.value = 0
        self._colour = colour
        self._notes: list[str] = []

    def show(self, value: int, *notes: str) -> None:
        """Show `value`, with as many of the `notes` as fit."""
        self.value, self._notes = value, list(filter(None, notes))
        self.refresh()

    def render(self) -> RenderableType:
        width, colour = self.size.width, self._colour if self.value else MUTED
        fitting: list[str] = []
        for one in self._notes:
            fitting += [one] * (len(" · ".join([*fitting, one])) <= width)
        note = Text(
            " · ".join(fitting or self._notes[:1]), MUTED, no_wrap=True, overflow="ellipsis"
        )
        exact, large = f"{self.value:,}", self.size.height >= 4
        fits = (Digits.get_width(exact) if large else len(exact)) <= width
        number = exact if fits else short(self.value)
        return Group(
            Digits(number, f"bold {colour}") if large else Text(number, f"bold {colour}"), note
        )
