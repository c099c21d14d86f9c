"""Runs the manual's `sh` and `python` blocks as they are written."""

import re
import shlex
from pathlib import Path

from petlens.cli import main

DOCS = Path(__file__).parents[1] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)


def follow(page):
    """Returns the names that its Python leaves."""
    for command in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        assert main(shlex.split(command)[1:]) == 0
    names = {}
    for code in blocks(page, "python"):
        exec(code, names)
    return names
