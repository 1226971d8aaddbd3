"""The files in grafana/, against their schemas and each other."""

import json
import re
import subprocess
import sys
from itertools import product

import pytest
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.cog.plugins import register_default_plugins
from grafana_foundation_sdk.models.dashboard import Dashboard

from glasspool.observe.families import families
from grafana import build
from tests.grafana.helpers import BOARD, FOLDED_PANELS, GRAFANA, POOL_PANELS, VARIABLES, load
from tests.support import needs

PANELS = POOL_PANELS + FOLDED_PANELS
RULES = load("prometheus/alerts.yml")["groups"][0]["rules"]
SERVICES = load("compose.yaml")["services"]


def metrics_in(text):
    found = re.findall(r"glasspool_(?!exporter)\w+", text)
    return {re.sub(r"_(total|bucket|sum|count)$", "", name) for name in found}


def test_the_dashboard_is_what_its_builder_writes():
    assert build.OUTPUT.read_text() == build.render(), "run: python -m grafana.build"


def test_grafanas_models_know_every_field():
    register_default_plugins()
    again = json.loads(JSONEncoder().encode(Dashboard.from_json(BOARD)))
    assert {"id": None, **again} == BOARD


def test_it_suits_both_import_and_provisioning():
    assert (BOARD["id"], "__inputs" in BOARD) == (None, False)
    assert list(VARIABLES) == ["datasource", "job", "instance", "pool", "task"]
    ids = [panel["id"] for panel in BOARD["panels"] + FOLDED_PANELS]
    assert len(set(ids)) == len(ids)
    for panel in PANELS:
        assert panel["description"]
        assert panel["fieldConfig"]["defaults"]["unit"]
        assert {each["datasource"]["uid"] for each in (panel, *panel["targets"])} == {
            "${datasource}"
        }


def test_the_panels_tile_the_page():
    cells = [
        cell
        for box in (panel["gridPos"] for panel in BOARD["panels"] + FOLDED_PANELS)
        for cell in product(
            range(box["y"], box["y"] + box["h"]), range(box["x"], box["x"] + box["w"])
        )
    ]
    assert sorted(cells) == list(product(range(max(cells)[0] + 1), range(24)))


def test_every_metric_is_drawn_and_every_selector_obeys_the_variables():
    exported = {family.name for family in families([])}
    queries = " ".join(target["expr"] for panel in PANELS for target in panel["targets"])
    assert metrics_in(queries) == exported
    assert metrics_in(" ".join(rule["expr"] for rule in RULES)) <= exported
    assert queries.count("glasspool_") == queries.count("{" + build.POOLS)


@needs("promtool")
@pytest.mark.parametrize("command", ["check config prometheus.yml", "test rules alerts_test.yml"])
def test_promtool_passes(command):
    result = subprocess.run(
        ["promtool", *command.split()], cwd=GRAFANA / "prometheus", capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_each_alert_has_advice_a_place_in_the_manual_and_cases_that_fire_and_stay_quiet():
    tests = load("prometheus/alerts_test.yml")["tests"]
    cases = {(c["alertname"], bool(c["exp_alerts"])) for t in tests for c in t["alert_rule_test"]}
    assert cases == set(product((rule["alert"] for rule in RULES), (True, False)))
    manual = (GRAFANA.parent / "docs" / "grafana.md").read_text()
    for rule in RULES:
        assert rule["annotations"].keys() == {"summary", "description"}
        assert f"`{rule['alert']}`" in manual


def test_the_compose_file_meets_its_schema_and_publishes_on_loopback_only():
    check = [sys.executable, "-m", "check_jsonschema", "--builtin-schema=vendor.compose-spec"]
    subprocess.run([*check, GRAFANA / "compose.yaml"], check=True)
    ports = [port for service in SERVICES.values() for port in service.get("ports", ())]
    assert ports == ["127.0.0.1:9090:9090", "127.0.0.1:3000:3000"]


def test_the_containers_find_each_other_and_their_files():
    config, demo = load("prometheus/prometheus.yml"), SERVICES["demo"]["command"]
    [target] = config["scrape_configs"][0]["static_configs"][0]["targets"]
    assert target == f"demo:{demo[demo.index('--metrics-port') + 1]}"
    [source] = load("provisioning/datasources/prometheus.yml")["datasources"]
    assert source["url"] == "http://prometheus:9090"
    assert source["jsonData"]["timeInterval"] == config["global"]["scrape_interval"]
    volumes = [each.split(":") for s in SERVICES.values() for each in s.get("volumes", ())]
    mounts = {inside: GRAFANA / outside for outside, inside, _ in volumes}
    assert all(folder.is_dir() for folder in mounts.values())
    [provider] = load("provisioning/dashboards/glasspool.yml")["providers"]
    assert mounts[provider["options"]["path"]] == build.OUTPUT.parent
