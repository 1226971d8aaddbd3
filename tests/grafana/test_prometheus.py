"""Every query of the dashboard, on a real Prometheus that scrapes real pools."""

import subprocess
import threading
import time
from contextlib import ExitStack, suppress
from functools import partial

import pytest
import redis
from prometheus_client import CollectorRegistry

from glasspool import Pool, serve_metrics
from glasspool.streams import Consumer
from tests.grafana.helpers import FOLDED, POOL_PANELS, load, prometheus
from tests.metrics import helpers
from tests.metrics.helpers import GLASSPOOL, KNOWN, known_work, process
from tests.support import free_port, needs, until

pytestmark = needs("prometheus")

SHARING = ("store1", "store2")


@pytest.fixture(scope="module")
def ports():
    return {
        job: free_port()
        for job in ("demo", "known", "consumer1", "consumer2", "exporter", *SHARING)
    }


@pytest.fixture(scope="module")
def server(tmp_path_factory, ports):
    with prometheus(tmp_path_factory.mktemp("prometheus"), **ports) as running:
        yield running


def poll(condition, **options):
    """As `until`, at a pace that leaves the processor to what is being measured."""
    return until(lambda: condition() or time.sleep(0.3), **options)


def test_the_demo_fills_every_pool_panel_within_20_seconds(server, ports):
    command = [GLASSPOOL, "demo", "--no-ui", "--duration=60", f"--metrics-port={ports['demo']}"]
    demo = {"job": "demo"}
    lively = ("Queued jobs", "Jobs in and out", "Wait time spread", "Retries", "Dead letters")

    def missing():
        flat = [title for title in lively if not any(server.panel(title, **demo).values())]
        always = [panel for panel in POOL_PANELS if panel["title"] != "Findings"]
        return flat or server.empty(always, **demo)

    with process(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        poll(lambda: not missing(), timeout=20, what=missing)
    assert "demo" in server.choices("job")
    assert server.choices("instance", **demo) == [f"127.0.0.1:{ports['demo']}"]
    assert server.choices("pool", **demo)
    assert server.choices("task", **demo)


def test_the_panels_show_the_counts_of_a_known_workload(server, ports):
    registry = CollectorRegistry()
    pools = [known_work(registry), known_work(registry), known_work(registry, "apart")]
    chosen = {"job": "known", "pool": "known"}
    with serve_metrics(ports["known"], registry=registry):
        poll(lambda: server.panel("Totals", **chosen))
        stored = {name: server.value(f'sum(glasspool_{name}{{pool="apart"}})') for name in KNOWN}
        assert stored == KNOWN
        assert server.panel("Totals", **chosen, task="send") == {
            "Submitted": 104,
            "Succeeded": 80,
            "Dead": 12,
            "Cancelled": 4,
            "Discarded": 8,
            "Rejected": 6,
            "Retries": 44,
            "Timeouts": 0,
        }
        assert server.panel("Totals", **chosen, task="hang")["Timeouts"] == 2
        assert server.panel("Pools", job="known") == {"stopped": 2}
        assert server.panel("Dead letters held", job="known", pool="apart") == {
            "Dead letters held": len(pools[2].dead_letters())
        }
        assert server.choices("pool", job="known") == ["apart", "known"]
        assert server.choices("task", **chosen) == ["hang", "send"]
        for rule in load("prometheus/alerts.yml")["groups"][0]["rules"]:
            firing = server.api("query", query=rule["expr"])["result"]
            assert not [each for each in firing if each["metric"].get("job") == "known"]


def firing(server, alert, **labels):
    """How many series meet an alert's condition now. Its `for` is left to promtool."""
    rules = load("prometheus/alerts.yml")["groups"][0]["rules"]
    [expr] = [rule["expr"] for rule in rules if rule["alert"] == alert]
    found = server.api("query", query=expr)["result"]
    return sum(labels.items() <= each["metric"].items() for each in found)


def test_a_shared_store_counts_once_and_an_outage_shows(server, ports, tmp_path):
    def send(n):
        raise ConnectionError("down")

    shared, gate = {"job": "store.", "pool": "shared"}, threading.Event()
    with ExitStack() as stack:
        for job in SHARING:
            registry = CollectorRegistry()
            stack.enter_context(serve_metrics(ports[job], registry=registry))
            store = {"store": tmp_path / "jobs.db", "produce_only": True}
            producer = Pool(1, name="shared", registry=registry, **store)
            stack.callback(producer.stop)
            producer.task(send, name="send").push_many(range(20))
            producer.task(send, name="later", delay=3600).push_many(range(3))
        outage = Pool(4, name="outage", registry=registry)
        wedged = Pool(1, name="wedged", registry=registry)
        for step in (outage.stop, wedged.stop, gate.set):
            stack.callback(step)
        limits = {"breaker": True, "max_concurrency": "auto"}
        outage.task(send, name="send", retries=3, **limits).push_many(range(50))
        wedged.task(gate.wait, attempt_timeout=0.01).push_many([60, 60])

        def seen():
            return {
                "queued": server.panel("Queued jobs", **shared).get("shared"),
                "scheduled": server.panel("Stored backlog", **shared).get("scheduled"),
                "connected": sum(server.panel("Store connected", **shared).values()),
                "breaker": firing(server, "GlasspoolBreakerOpen", pool="outage", task="send"),
                "stuck": firing(server, "GlasspoolStuck", pool="wedged"),
            }

        expected = {"queued": 40, "scheduled": 6, "connected": 2, "breaker": 1, "stuck": 1}
        poll(lambda: seen() == expected, what=seen)
        by_task = {"shared / send": 40, "shared / later": 0}
        poll(lambda: server.panel("Ready, by task", **shared) == by_task)
        assert server.panel("Stored tasks", **shared, task="later")["Scheduled"] == 6
        panels = FOLDED["Stored jobs"] + FOLDED["Limits that adapt"]
        poll(lambda: not server.empty(panels, job="store."))
        assert server.panel("Stuck pools", job="store.")["wedged"] == 1
        poll(lambda: server.panel("Findings", job="store.", pool="wedged"))


@pytest.fixture
def redis_server(tmp_path):
    port = free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""]
    with (
        process(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as child,
        redis.Redis.from_url(url := f"redis://127.0.0.1:{port}") as client,
    ):

        def answers():
            with suppress(redis.ConnectionError):
                return client.ping()

        until(answers)
        yield child, url, client


@needs("redis-server")
def test_the_stream_panels_agree_with_redis_scraped_directly_or_through_the_exporter(
    server, ports, redis_server
):
    child, url, client = redis_server
    sources = ("consumer.", "exporter")
    name = "graphed-reader"  # the exporter also sees the pools of earlier tests

    def add(values):
        for value in values:
            client.xadd("jobs", {"n": value})

    def abandon(count):
        client.xreadgroup("g", "vanished", {"jobs": ">"}, count=count)

    def counters(job):
        names = ("read", "claimed", "acknowledged", "dead_letters")
        chosen = f'{{job=~"{job}", pool="{name}"}}'
        return [server.value(f"sum(glasspool_stream_{n}_total{chosen})") for n in names]

    def gauges(job):
        titles = ("Lag", "Pending", "Dead entries held", "Connected")
        return [server.panel(title, job=job, pool=name).get("jobs / g") for title in titles]

    add([*range(57), "x", "y", "z"])
    client.xgroup_create("jobs", "g", id="0")
    abandon(5)
    with ExitStack() as stack:
        command = [GLASSPOOL, "exporter", "--port", ports["exporter"]]
        stack.enter_context(helpers.server(command, ports["exporter"], "/metrics"))
        pools = []
        for job in ("consumer1", "consumer2"):
            registry = CollectorRegistry()
            stack.enter_context(serve_metrics(ports[job], registry=registry))
            pools.append(stack.enter_context(Pool(2, name=name, registry=registry)))
            task = pools[-1].task(lambda message: int(message.fields["n"]), name="parse")
            stack.enter_context(Consumer(task, url, stream="jobs", group="g", claim_after=2))
        for job in sources:
            poll(lambda job=job: counters(job) == [55, 5, 57, 3], what=partial(counters, job))

        for pool in pools:
            pool.pause()
        poll(lambda: server.panel("Pools", job="consumer.") == {"paused": 2})
        add(range(20))
        abandon(4)
        for job, targets in zip(sources, (2, 1), strict=True):
            expected = [16, 4, 3, targets]
            poll(lambda job=job, e=expected: gauges(job) == e, what=partial(gauges, job))
            poll(lambda job=job: not server.empty(FOLDED["Redis Streams"], job=job))

        child.kill()
        poll(lambda: server.value("sum(glasspool_stream_connected)") == 0)
        assert server.value("max(glasspool_stream_lag)") is None


def test_schedules_and_a_paused_task_show_once_directly_or_through_the_exporter(
    server, ports, tmp_path
):
    name, pools = "periodic", []
    rules = load("prometheus/alerts.yml")["groups"][0]["rules"]
    [overdue] = [rule["expr"] for rule in rules if rule["alert"] == "GlasspoolScheduleOverdue"]

    def overdue_in(seconds):
        """The tasks for which the alert's condition will hold, if nothing changes."""
        found = server.api("query", query=overdue, time=time.time() + seconds)["result"]
        return [each["metric"]["task"] for each in found if each["metric"]["pool"] == name]

    with ExitStack() as stack:
        command = [GLASSPOOL, "exporter", "--port", ports["exporter"]]
        stack.enter_context(helpers.server(command, ports["exporter"], "/metrics"))
        for job in SHARING:
            registry = CollectorRegistry()
            stack.enter_context(serve_metrics(ports[job], registry=registry))
            pools.append(Pool(1, name=name, store=tmp_path / "jobs.db", registry=registry))
            stack.callback(pools[-1].stop)
            pools[-1].task(lambda: None, name="sweep", schedule=1)
            pools[-1].task(lambda: None, name="daily", schedule=86400)
            send = pools[-1].task(lambda n: None, name="send")
            pools[-1].start()
        send.pause()
        paused = f'sum(glasspool_task_paused{{job=~"store.", pool="{name}"}})'
        poll(lambda: server.value(paused) == 2)
        send.push_many(range(30))

        def seen(job):
            chosen = {"job": job, "pool": name}
            row = server.panel("Stored tasks", **chosen, task="send")
            since = server.panel("Since the last run", **chosen)
            return row.get("Ready"), row.get("Paused"), since.get(f"{name} / sweep", 99) < 10

        for job in ("store.", "exporter"):
            poll(lambda job=job: seen(job) == (30, 1, True), what=partial(seen, job))
            poll(lambda job=job: not server.empty(FOLDED["Periodic jobs"], job=job))
        assert firing(server, "GlasspoolTaskPaused", pool=name, task="send") == 1
        assert (overdue_in(0), overdue_in(90)) == ([], ["sweep"])
