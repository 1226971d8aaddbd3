"""What `glasspool consume` writes to stderr."""

import json
import os
import subprocess
import sys
from datetime import datetime

import pytest

APP = """
import os
from glasspool import Pool
{setup}
pool = Pool(
    1,
    name="mail",
    store="jobs.db",
    produce_only=__name__ == "__main__",
    on_dead_letter=lambda letter: os.kill(os.getpid(), 15),
)

@pool.task(name="send", label=str)
def send(to):
    raise OSError(f"no route to {{to}} with pass" + "word=hunter" + "2")

if __name__ == "__main__":
    send.push("ada\\x1b[31m")
"""


def consume(folder, *options, setup="", **env):
    (folder / "app.py").write_text(APP.format(setup=setup))
    subprocess.run([sys.executable, "app.py"], cwd=folder, check=True, capture_output=True)
    command = [sys.executable, "-m", "glasspool", "consume", "app:pool", *options]
    return subprocess.run(
        command, cwd=folder, env=os.environ | env, capture_output=True, text=True, timeout=40
    )


@pytest.mark.parametrize(
    "setup",
    [
        "",
        "import logging; logging.basicConfig()",
        "with Pool(name='early') as p: p.task(int).push('x')",
    ],
)
def test_every_line_is_json_when_that_is_asked_for(tmp_path, setup):
    done = consume(tmp_path, "--log-format", "json", setup=setup)
    lines = [json.loads(line) for line in done.stderr.splitlines()]
    assert "consume.status" in {line["event"] for line in lines}
    assert all(datetime.fromisoformat(line["timestamp"]).tzinfo for line in lines)
    (dead,) = [line for line in lines if line["level"] == "error" and line["pool"] == "mail"]
    assert (dead["pool"], dead["task"], dead["label"]) == ("mail", "send", "ada\\x1b[31m")
    assert dead["event"].endswith("dead")
    assert dead["exception"].startswith("Traceback")
    assert dead["error"].endswith("password=***")


def test_the_console_gets_plain_text_once(tmp_path):
    text = consume(tmp_path).stderr
    assert text.count("Traceback") == 1
    assert "[error" in text
    assert "task=send" in text
    assert "\x1b" not in text
    assert "hunter2" not in text


def test_an_unknown_format_is_named(tmp_path):
    done = consume(tmp_path, GLASSPOOL_LOG_FORMAT="xml")
    assert done.returncode == 2
    assert "'xml' is not one of" in done.stderr
