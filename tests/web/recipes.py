"""The tests run the manual's own recipes."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def recipe(function):
    """The block of docs/web-apps.md that defines this function."""
    page = (DOCS / "web-apps.md").read_text("utf-8")
    blocks = re.findall(r"^```\w+\n(.*?)^```$", page, re.M | re.S)
    [block] = [block for block in blocks if f"def {function}(" in block]
    return block
