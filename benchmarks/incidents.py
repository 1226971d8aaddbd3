"""Stages incidents and healthy loads as real programs, and checks what their findings say.

In an incident the first finding that the pool logs, with nobody watching, must name the true cause
within 15 s, and following its remedy must help. A healthy load must raise none. It needs
redis-server, and exits with 1 if any of that fails.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import mean

from benchmarks.incident_programs import HEALTHY, INCIDENTS, MEND

ROOT = Path(__file__).parent.parent
NAMED_WITHIN = 15  # seconds
HELPED_WITHIN = 20
HEALTHY_FOR = 30
BETTER = 1.3  # times, on average over two seconds
AT_ONCE = 10
ALONE = ("cpu_bound",)  # it takes a core from the others


class Missed(Exception):
    pass


class Program:
    def __init__(self, process):
        self.process, self.figures = process, []

    def lines(self, seconds):
        """What it prints in the next `seconds`. It prints its figures each second."""
        until = time.monotonic() + seconds
        for text in self.process.stdout:
            line = json.loads(text)
            if line["at"] > until:
                return
            if "succeeded" in line:
                self.figures.append(line)
            yield line
        raise Missed("the program ended")

    def figure(self, name):
        return mean(line[name] for line in self.figures[-2:] or [{name: 0}])

    def follow(self, step, finding):
        if step.follow is MEND:
            print(file=self.process.stdin, flush=True)
            return "mended the cause"
        commands = re.findall(r"`(glasspool .*?)`", finding["detail"])
        if len(commands) <= step.follow:
            raise Missed(f"no command in: {finding['detail']}")
        command = commands[step.follow].replace("RATE", "100/s")
        run = [sys.executable, "-m", *shlex.split(command)]
        if (done := subprocess.run(run, capture_output=True, text=True)).returncode:
            raise Missed(f"{command} failed: {done.stderr.strip()}")
        return command


@contextmanager
def running(name):
    command = [sys.executable, "-m", "benchmarks.incident_programs", name]
    with subprocess.Popen(
        command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield Program(process)
        finally:
            process.communicate()  # it ends when its input does


def check_incident(name, verbose):
    story = []
    with running(name) as program:
        for line in program.lines(60):
            if "kind" in line:
                raise Missed(f"before the trouble: {line['detail']}")
            if "trouble" in line:
                break
        began, early = line["at"], []
        for step in INCIDENTS[name][1]:
            later = (line for line in program.lines(NAMED_WITHIN) if "kind" in line)
            found = early[0] if early else next(later, None)
            if not found or found["kind"] != step.kind or step.names not in found["detail"]:
                raise Missed(f"expected {step.kind}, got {found and found['detail']}")
            if (took := found["at"] - began) > NAMED_WITHIN:
                raise Missed(f"{step.kind} took {took:.0f} s")
            before = program.figure(step.figure)
            did, began, early = program.follow(step, found), time.monotonic(), []
            for line in program.lines(HELPED_WITHIN):
                early += [line] * ("kind" in line)
                after = program.figure(step.figure)
                low, high = (before, after) if step.figure == "succeeded" else (after, before)
                if high > BETTER * low and line["at"] > began + 4:
                    break
            else:
                raise Missed(f"{did} did not help: {step.figure} {before:.3g} to {after:.3g}")
            story.append(
                f"{step.kind} in {took:.0f} s; {did}; {step.figure} {before:.3g} to {after:.3g}"
            )
            if verbose:
                story.append(found["detail"])
    return f"\n{'':39}".join(story)


def check_healthy(name):
    with running(name) as program:
        for line in program.lines(HEALTHY_FOR):
            if "kind" in line:
                raise Missed(line["detail"])
    return f"no finding in {HEALTHY_FOR} s"


def check(name, verbose):
    try:
        story = check_healthy(name) if name in HEALTHY else check_incident(name, verbose)
        verdict = "ok"
    except Missed as why:
        verdict, story = "MISS", why
    print(f"{verdict:5}{name:34}{story}\n", end="", flush=True)
    return verdict == "ok"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run those whose name holds one of these words")
    parser.add_argument("--verbose", action="store_true", help="print each finding in full")
    options = parser.parse_args()
    run = partial(check, verbose=options.verbose)
    names = [n for n in (*HEALTHY, *INCIDENTS) if any(word in n for word in options.only or [""])]
    with tempfile.TemporaryDirectory() as os.environ["GLASSPOOL_RUNTIME_DIR"]:
        with ThreadPoolExecutor(AT_ONCE) as threads:
            passed = list(threads.map(run, [name for name in names if name not in ALONE]))
        passed += [run(name) for name in names if name in ALONE]
    print(f"\n{sum(passed)} of {len(passed)} as they should be")
    sys.exit(not all(passed))
