"""A real Prometheus, and the dashboard's queries as Grafana would send them."""

import json
import math
import re
import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlencode

import yaml

from tests.metrics.helpers import fetch, server
from tests.support import free_port

GRAFANA = Path(__file__).parents[2] / "grafana"
BOARD = json.loads((GRAFANA / "dashboards" / "glasspool.json").read_text())
VARIABLES = {each["name"]: each for each in BOARD["templating"]["list"]}
POOL_PANELS = [panel for panel in BOARD["panels"] if panel["type"] != "row"]
FOLDED = {row["title"]: row["panels"] for row in BOARD["panels"] if row.get("collapsed")}
FOLDED_PANELS = [panel for panels in FOLDED.values() for panel in panels]


def load(name):
    return yaml.safe_load((GRAFANA / name).read_text())


def expand(expr, **chosen):
    """Fill in the variables. Those not chosen are on All."""
    values = {name: each.get("allValue") for name, each in VARIABLES.items()}
    values |= {"__rate_interval": "20s", **chosen}  # four of the shipped scrape intervals
    return re.sub(r"\$(\w+)", lambda found: values[found[1]], expr)


class Prometheus:
    def __init__(self, port):
        self.port = port

    def api(self, path, **params):
        status, text = fetch(self.port, f"/api/v1/{path}?{urlencode(params)}")
        assert status == 200, (params, text)
        return json.loads(text)["data"]

    def value(self, expr):
        """The one number that a query gives now, or None."""
        series = self.api("query", query=expr)["result"]
        assert len(series) <= 1, series
        return float(series[0]["value"][1]) if series else None

    def draw(self, target, **chosen):
        """The latest finite value of each series that a panel's query gives, by its legend."""
        query, now = expand(target["expr"], **chosen), time.time()
        if target["instant"]:
            found = self.api("query", query=query)["result"]
        else:
            found = self.api("query_range", query=query, start=now - 30, end=now, step=1)["result"]
        return {
            _legend(target["legendFormat"], series["metric"]): float(value)
            for series in found
            for _, value in series.get("values") or [series["value"]]
            if math.isfinite(float(value))
        }

    def panel(self, title, **chosen):
        [panel] = [each for each in POOL_PANELS + FOLDED_PANELS if each["title"] == title]
        drawn = [self.draw(target, **chosen) for target in panel["targets"]]
        return {legend: value for each in drawn for legend, value in each.items()}

    def empty(self, panels, **chosen):
        """The queries of `panels` that draw nothing."""
        return [
            (panel["title"], target["legendFormat"])
            for panel in panels
            for target in panel["targets"]
            if not self.draw(target, **chosen)
        ]

    def choices(self, variable, **chosen):
        found = re.fullmatch(r"label_values\((.+), (\w+)\)", VARIABLES[variable]["query"])
        return self.api(f"label/{found[2]}/values", **{"match[]": expand(found[1], **chosen)})


def _legend(template, labels):
    return re.sub(r"\{\{(\w+)\}\}", lambda found: labels[found[1]], template)


@contextmanager
def prometheus(folder, **ports):
    """Runs the shipped configuration and rules, with a scrape job for each port."""
    config = load("prometheus/prometheus.yml")
    config["global"]["scrape_interval"] = "1s"
    [shipped] = config["scrape_configs"]
    config["scrape_configs"] = [
        {**shipped, "job_name": job, "static_configs": [{"targets": [f"127.0.0.1:{port}"]}]}
        for job, port in ports.items()
    ]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    shutil.copy(GRAFANA / "prometheus" / "alerts.yml", folder)
    port = free_port()
    command = [
        "prometheus",
        f"--config.file={folder}/prometheus.yml",
        f"--storage.tsdb.path={folder}/data",
        f"--web.listen-address=127.0.0.1:{port}",
    ]
    with server(command, port, "/-/ready", stderr=subprocess.DEVNULL):
        yield Prometheus(port)
