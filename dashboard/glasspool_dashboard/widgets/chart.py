"""An area chart of one series, with a scale on each axis."""

import math
import re
from collections.abc import Callable, Sequence

from rich.color import Color as RichColor
from rich.text import Text
from textual.color import Color
from textual.widget import Widget

from glasspool.observe.history import KEPT, Point
from glasspool.wording.words import seconds
from glasspool_dashboard.palette import MUTED, RULE

BLOCKS = " ▁▂▃▄▅▆▇█"
FADE = 0.55  # how far the bottom row is blended into the background
LABEL = 6  # cells for a value on the vertical axis
SPANS = (20, 40, 60, 90, 120, 180, 240, KEPT)  # seconds across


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
        self._series: list[tuple[float, float | None]] = []

    def show(self, points: Sequence[Point]) -> None:
        self._series = [(point.at, self._read(point)) for point in points]
        self.refresh()

    def render(self) -> Text:
        width, height = self.size.width - LABEL - 2, self.size.height - 1
        if width < 4 or height < 1:
            return Text()
        covered = self._series[-1][0] - self._series[0][0] if self._series else 0
        span = next((span for span in SPANS if span >= covered), KEPT)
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
            shade = hue.blend(ground, FADE * (1 - row / height)).hex
            cells = "".join(BLOCKS[max(0, min(8, filled - row * 8))] for filled in eighths)
            for run in re.findall(r" +|[^ ]+", cells):
                if run.strip():
                    text.append(run, shade)
                else:
                    text.append(run.replace(" ", "┈") if row in labels else run, RULE)
            text.append("\n")
        whole, half = (seconds(part).replace("00s", "") for part in (span, span / 2))
        middle = f"-{half}".center(width - 12) if width > 20 else " " * (width - 12)
        return text.append(f"{'':{LABEL + 2}}{'-' + whole:<6}{middle}   now", MUTED)
