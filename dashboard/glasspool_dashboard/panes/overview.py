"""The counts, the findings and the charts."""

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Horizontal

from glasspool.attach.wire import Snapshot
from glasspool.model.findings import Finding
from glasspool.observe.wording.words import clock, plural, rate, seconds, short
from glasspool_dashboard.charts import Chart, Charts, Tile
from glasspool_dashboard.palette import ACCENT, BAD, CALM, GOOD, MUTED, OTHER, WARN
from glasspool_dashboard.panes.pane import Pane
from glasspool_dashboard.reading import Scene
from glasspool_dashboard.tables import LIMITS, SOURCES, TASKS, spread
from glasspool_dashboard.widgets import Bar, Detail, SnapshotTable, note

_HEALTHY = Text.assemble(("✓ ", GOOD), ("Nothing looks wrong.", MUTED))
_CHARTS = (
    ("Throughput, jobs/s", GOOD, lambda point: point.succeeded, short, 2, ""),
    ("Queue depth", CALM, lambda point: point.queued + point.stored, short, 2, ""),
    ("Jobs in flight", ACCENT, lambda point: point.in_flight, short, 2, "third"),
    ("Failed attempts/s", BAD, lambda point: point.failed, short, 2, "fourth"),
    ("Wait p95", WARN, lambda point: point.wait_p95, seconds, 0.0001, "last"),
    ("Run p95", OTHER, lambda point: point.run_p95, seconds, 0.0001, "last"),
)


class Overview(Pane):
    TITLE = "Overview"
    detail: Detail

    def __init__(self) -> None:
        super().__init__()
        self.tiles = {
            "queued": Tile("Queued", CALM),
            "in_flight": Tile("In flight", ACCENT),
            "scheduled": Tile("Scheduled", OTHER),
            "succeeded": Tile("Succeeded", GOOD),
            "retries": Tile("Retries", WARN, "spare"),
            "dead": Tile("Dead", BAD),
        }
        self.detail = Detail("Findings")
        self._charts = [Chart(*chart) for chart in _CHARTS]
        self._strips = SnapshotTable(SOURCES, "sources"), SnapshotTable(LIMITS, "limits")
        for strip in self._strips:
            strip.display = False
        self._tasks = SnapshotTable(TASKS, "tasks")
        self._latency = Bar(id="latency")
        self._findings: tuple[Finding, ...] = ()
        self._verdict = Text()  # in place of findings

    def compose(self) -> ComposeResult:
        yield Horizontal(*self.tiles.values(), id="tiles")
        yield self.detail
        yield from self._strips
        yield Charts(*self._charts, id="charts")
        yield from (self._tasks, self._latency)

    def show(self, scene: Scene) -> None:
        snapshot = scene.snapshot
        self._show_tiles(snapshot)
        self._findings = snapshot.findings
        self._verdict = _HEALTHY if scene.live else note("There was no finding at that moment.")
        if not snapshot.has_process:
            self._verdict = note("No process runs this pool. Its jobs wait in the store.")
        elif snapshot.stats.state == "stopped":
            self._verdict = note("The pool has stopped.")
        self._show_findings()
        for chart in self._charts:
            chart.show(snapshot.points, "now" if scene.live else clock(snapshot.time))
        self._tasks.update(snapshot)
        for strip in self._strips:
            strip.update(snapshot)
            if strip.rows:  # It then stays, so that the charts do not jump.
                strip.display = True
        wait, run = spread(snapshot.trend.wait), spread(snapshot.trend.run)
        self._latency.show(
            Text.assemble(("wait ", "bold"), wait), Text.assemble(("run ", "bold"), run)
        )

    def show_lost(self, ended: bool = False) -> None:
        self._verdict = note("Not known: the pool cannot be read.")
        self._show_findings()

    def _show_tiles(self, snapshot: Snapshot) -> None:
        now, trend, tiles = snapshot.stats, snapshot.trend, self.tiles
        backlog = snapshot.backlog()
        rates = [rate(value) for value in (trend.succeeded, trend.retries, trend.dead)]
        if now.state == "stopped":
            rates = [""] * 3
        room = "unbounded" if now.max_queue is None else f"max {now.max_queue:,}"
        tiles["queued"].show(
            backlog.ready,
            f"oldest {seconds(backlog.oldest_ready_age)}" if backlog.ready else "",
            "" if now.stores else room,
            f"{now.rejected:,} rejected" if now.rejected else "",
        )
        tiles["in_flight"].show(
            now.in_flight,
            f"{now.overdue} overdue" if now.overdue else "",
            f"{now.in_handlers} in handler" if now.in_handlers else "",
            f"up to {now.max_workers}" if now.auto else plural(now.max_workers, "worker"),
        )
        retries = f"{short(now.retries)} retries"
        tiles["scheduled"].show(backlog.scheduled, "backoff or delay", retries)
        tiles["succeeded"].show(now.succeeded, rates[0], f"{now.submitted:,} submitted")
        tiles["retries"].show(now.retries, rates[1], plural(now.timeouts, "timeout"))
        if now.stores:  # An operator or an earlier process may have made the store's letters.
            tiles["dead"].show(backlog.dead, "in the store", rates[2])
        else:
            tiles["dead"].show(now.dead, f"{backlog.dead:,} stored", rates[2])

    def _show_findings(self) -> None:
        """Show the findings. Short of room, only the first is spelled out until Enter."""
        findings, detail = self._findings, self.detail
        roomy = self.has_class("zoomed") or {"-tall", "-wide"} <= self.screen.classes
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
