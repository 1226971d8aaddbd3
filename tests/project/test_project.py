"""The project as a user gets it: its types, its wheel and the examples in its docs."""

import graphlib
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import grimp
import pytest

from benchmarks.llm_service import Day, llm_service
from tests.support import run_python

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PRINTS = {
    "README.md": "ARRIVED LATE",
    "api-batch.md": "".join(f"review number {n} -> REVIEW NUMBER {n}\n" for n in range(200)),
    "crawl.md": "visited 4 pages\n",
    "pipeline.md": "wrote 1000 pages\n",
    "web-apps.md": "welcoming user 7",
}


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```$", page.read_text("utf-8"), re.M | re.S))


@pytest.fixture(scope="module")
def openai_on_loopback():
    calm = Day(10**6, 10**6, latency=(0.001, 0.01), outage=(0, 0), hangs=0)
    with llm_service(calm) as service, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_BASE_URL", service.url)
        patch.setenv("OPENAI_API_KEY", "none")
        yield


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
@pytest.mark.usefixtures("openai_on_loopback")
def test_a_pages_examples_run(page, tmp_path):
    done = run_python(code_of(page), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert PRINTS.get(page.name, "") in done.stdout


def anchors_of(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)
    headings = re.findall(r"^#+ (.*)", prose.lower(), re.M)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for link, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
        target = page.parent / (link or page.name)
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), (link, anchor)


@pytest.mark.timeout(300)
def test_tasks_are_typed(tmp_path):
    sample = Path(__file__).with_name("typed_use.py")
    command = [sys.executable, "-m", "mypy", "--strict", f"--cache-dir={tmp_path}", sample]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_importing_the_library_loads_no_heavy_dependency():
    done = run_python("""
        import sys, glasspool
        heavy = {"asyncio", "click", "redis", "structlog", "textual", "glasspool.model.stats"}
        print(heavy & set(sys.modules))
        with glasspool.Pool() as pool:
            pool.task(abs, retries=1).push(1)
        features = {"durable", "rules.auto", "rules.breaker"}
        unused = {"pydantic", "sqlite3", *(f"glasspool.{name}" for name in features)}
        print(unused & set(sys.modules))
    """)
    assert done.stdout == "set()\nset()\n"


def test_no_modules_import_each_other_in_a_cycle_even_for_types():
    graph = grimp.build_graph("glasspool", "glasspool_dashboard", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 100


def test_one_wheel_holds_both_packages_and_works_outside_the_checkout(tmp_path):
    build = [
        sys.executable,
        "-m",
        "hatchling",
        "build",
        "--target=wheel",
        f"--directory={tmp_path}",
    ]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        archive.extractall(tmp_path / "site")
    assert "glasspool/py.typed" in names
    assert any(re.fullmatch(r"glasspool_dashboard/.*\.tcss", name) for name in names)
    done = run_python(
        """
        import sys
        sys.path.insert(0, "site")
        import glasspool, glasspool_dashboard.app
        with glasspool.Pool() as pool:
            print(pool.submit(abs, -1).result(), glasspool.__file__, glasspool_dashboard.__file__)
        """,
        cwd=tmp_path,
    )
    result, *paths = done.stdout.split()
    assert result == "1"
    assert all(Path(tmp_path, path).is_relative_to(tmp_path / "site") for path in paths)
