"""The examples and tables of the pages on events and metrics."""

import re
from pathlib import Path

import pytest

from glasspool import Pool
from glasspool.model.events import Event
from tests.metrics.helpers import known_work
from tests.support import run_python

ROOT = Path(__file__).parents[2]
EVENTS = (ROOT / "docs" / "events.md").read_text()
METRICS = (ROOT / "docs" / "metrics.md").read_text()
ROWS = {
    name: (level, set(re.findall(r"`(\w+)`", fields)))
    for name, level, fields in re.findall(
        r"^\| `(\w+\.\w+)` \| ((?:debug|info|warning|error).*?)\|(.*?)\|", EVENTS, re.M
    )
}
SET_UPS = re.findall(r"### ([^\n]+)\n\n```python\n(.*?)```\n\n```text\n(.*?)```", EVENTS, re.S)


@pytest.mark.parametrize(("title", "source", "shown"), SET_UPS, ids=[each[0] for each in SET_UPS])
def test_a_logging_set_up_prints_what_the_page_shows(title, source, shown):
    result = run_python(source)
    printed = result.stdout + result.stderr
    assert result.returncode == 0, printed
    for line in shown.splitlines():
        assert line.removesuffix("...") in printed
    assert "job.started" not in printed


def test_every_set_up_is_run():
    assert len(SET_UPS) == EVENTS.count("```python")


def test_the_metrics_examples_run():
    serving, embedding = re.findall(r"```python\n(.*?)```", METRICS, re.S)
    assert run_python(serving.replace("9464", "0")).stdout == "hello\n"
    printed = run_python(f"{embedding}\nprint(healthy, body.decode())").stdout
    assert printed.startswith("True ")
    assert 'glasspool_workers_max{pool="mail"} 4.0' in printed


def test_the_page_lists_exactly_the_events_in_the_source():
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    kinds = "pool|job|replay|stream|store|finding|breaker|limit|letter|checkpoint"
    named = set(re.findall(rf'"((?:{kinds})\.(?!py"|db")[a-z_]+)"', source))
    named |= {f"stream.{name}" for name in re.findall(r'\.emit\(\s*"(\w+)"', source)}
    named |= {f"store.{name}" for name in re.findall(r'\.warn(?:_once)?\(\s*"(\w+)"', source)}
    assert ROWS.keys() == named


def test_the_page_lists_every_field():
    assert all(f"`{field}`" in EVENTS.partition("## The fields")[2] for field in Event._fields)


def test_real_events_have_the_level_and_fields_of_their_row(registry, monkeypatch):
    seen = []

    def subscribed(*args, **options):
        pool = Pool(*args, **options)
        pool.subscribe(seen.append)
        return pool

    monkeypatch.setattr("tests.metrics.helpers.Pool", subscribed)
    known_work(registry)
    assert len({event.name for event in seen}) == 11
    for event in seen:
        level, fields = ROWS[event.name]
        assert {10: "debug", 20: "info", 30: "warning", 40: "error"}[event.level] in level
        assert event.fields().keys() - {"pool", "task", "job_id"} == fields, event
