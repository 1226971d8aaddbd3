"""Telling what is wrong with a pool from its recent past.

To add a finding, write a function under `@detector` in one of the modules below. It reads a `Case`
and returns a `Finding`, words and all, or None. The log, the commands, the dashboard and the
metrics then show it with no other edit.

Detectors run, and their findings are shown, in the order in which they are written. So put a cause
before what it leads to.
"""

from glasspool.observe.findings import backlog, halts, jobs, speed
from glasspool.observe.findings.case import Detector

DETECTORS = tuple(
    each
    for module in (halts, jobs, speed, backlog)
    for each in vars(module).values()
    if isinstance(each, Detector)
)

#: Every kind of finding, in the order shown.
KINDS = tuple(kind for detector in DETECTORS for kind in detector.kinds)
