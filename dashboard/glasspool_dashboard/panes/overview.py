"""The counts, the findings and the charts."""

from collections import deque

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Grid, Horizontal

from glasspool.control.wire import Snapshot
from glasspool.observe.findings import Finding
from glasspool.observe.history import KEPT, Percentiles, Point, stored_letters
from glasspool.wording.words import plural, rate, seconds, short
from glasspool_dashboard.palette import ACCENT, BAD, CALM, GOOD, MUTED, OTHER, WARN
from glasspool_dashboard.panes.pane import Pane
from glasspool_dashboard.panes.tables import HoldTable, LatencyTable, StreamTable, TaskTable
from glasspool_dashboard.widgets.bars import Bar
from glasspool_dashboard.widgets.chart import Chart
from glasspool_dashboard.widgets.detail import Detail, note
from glasspool_dashboard.widgets.tile import Tile

_HEALTHY = Text.assemble(("✓ ", GOOD), ("Nothing looks wrong.", MUTED))
_CHARTS = (
    ("Throughput, jobs/s", GOOD, lambda point: point.succeeded, short, 2, ""),
    ("Queue depth", CALM, lambda point: point.queued, short, 2, ""),
    ("Jobs in flight", ACCENT, lambda point: point.in_flight, short, 2, "second"),
    ("Failed attempts/s", BAD, lambda point: point.failed, short, 2, "second"),
    ("Wait p95", WARN, lambda point: point.wait_p95, seconds, 0.0001, "third"),
    ("Run p95", OTHER, lambda point: point.run_p95, seconds, 0.0001, "third"),
)


class Overview(Pane):
    TITLE = "Overview"
    detail: Detail

    def __init__(self) -> None:
        super().__init__()
        self.points: deque[Point] = deque(maxlen=KEPT)
        self.tiles = {
            "queued": Tile("Queued", CALM),
            "in_flight": Tile("In flight", ACCENT),
            "scheduled": Tile("Scheduled", OTHER, "spare"),
            "succeeded": Tile("Succeeded", GOOD),
            "retries": Tile("Retries", WARN),
            "dead": Tile("Dead", BAD),
        }
        self.detail = Detail("Findings")
        self._charts = [Chart(*chart) for chart in _CHARTS]
        self._streams = StreamTable()
        self._tables = (LatencyTable(), TaskTable(cursor=False), HoldTable())
        self._latency = Bar(id="latency")
        self._findings: tuple[Finding, ...] = ()
        self._verdict = Text()  # in place of findings

    def compose(self) -> ComposeResult:
        yield Horizontal(*self.tiles.values(), id="tiles")
        yield self.detail
        yield self._streams
        yield Grid(*self._charts, id="charts")
        yield Horizontal(*self._tables, id="tables")
        yield self._latency

    def show(self, snapshot: Snapshot) -> None:
        self._show_tiles(snapshot)
        self._findings = snapshot.findings
        stopped = snapshot.stats.state == "stopped"
        self._verdict = note("The pool has stopped.") if stopped else _HEALTHY
        self._show_findings()
        for chart in self._charts:
            chart.show(self.points)
        self._streams.update(snapshot)
        for table in self._tables:
            table.update(snapshot)
        trend = snapshot.trend
        self._latency.show(_spread("wait", trend.wait), _spread("run", trend.run))

    @property
    def newest(self) -> float:
        return self.points[-1].at if self.points else 0.0

    def show_lost(self) -> None:
        self._verdict = note("Not known: the pool cannot be read.")
        self._show_findings()

    def _show_tiles(self, snapshot: Snapshot) -> None:
        now, trend, tiles = snapshot.stats, snapshot.trend, self.tiles
        tiles["queued"].show(
            now.queued,
            f"oldest {seconds(now.oldest_queued_age)}" if now.queued else "",
            "unbounded" if now.max_queue is None else f"max {now.max_queue:,}",
            f"{now.rejected:,} rejected" if now.rejected else "",
        )
        overdue = f"{now.overdue} overdue" if now.overdue else ""
        tiles["in_flight"].show(now.in_flight, overdue, plural(now.max_workers, "worker"))
        tiles["scheduled"].show(now.scheduled, "backoff or delay")
        tiles["succeeded"].show(
            now.succeeded, rate(trend.succeeded), f"{now.submitted:,} submitted"
        )
        tiles["retries"].show(now.retries, rate(trend.retries), plural(now.timeouts, "timeout"))
        tiles["dead"].show(now.dead, f"{stored_letters(now):,} stored", rate(trend.dead))

    def _show_findings(self) -> None:
        """Short of room, only the worst is spelled out until Enter is pressed."""
        findings, detail = self._findings, self.detail
        roomy = self.has_class("zoomed") or self.screen.has_class("-tall", "-wide")
        width = max(20, self.screen.size.width - 7)  # less the borders, a scrollbar and the indent
        lines = []
        for index, finding in enumerate(findings):
            colour = BAD if finding.severity == "error" else WARN
            head = Text.assemble((finding.title, f"bold {colour}"))
            parts = [head]
            if roomy or not index:
                head.append(f"  {finding.evidence}")
                parts.append(Text.assemble((f"→ {finding.remedy}", ACCENT)))
            wrapped = [line for part in parts for line in part.wrap(self.app.console, width)]
            lines.append(Text.assemble(("▲ ", colour), Text("\n  ").join(wrapped)))
        detail.show("Findings", Text("\n").join(lines) if lines else self._verdict)
        more = len(findings) > 1 and not roomy
        detail.border_subtitle = f"Enter shows all {len(findings)}" if more else ""
        detail.set_class(bool(findings), "warning")
        detail.set_class(any(finding.severity == "error" for finding in findings), "error")

    def take_focus(self) -> None:
        super().take_focus()
        self._show_findings()


def _spread(name: str, of: Percentiles) -> Text:
    text = Text.assemble((name, "bold"))
    for label, value in (("p50", of.p50), ("p95", of.p95), ("p99", of.p99)):
        text.append(f" {label} ", MUTED).append(seconds(value))
    return text
