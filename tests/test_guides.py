"""The manual's `sh` and `python` blocks, run as written."""

import re
import shlex
from pathlib import Path

import pytest

from petlens.cli import main
from petlens.io.scanner_file import read_scanner

DOCS = Path(__file__).parents[1] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)


def follow(page):
    for command in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        assert main(shlex.split(command)[1:]) == 0
    for code in blocks(page, "python"):
        exec(code, {})


@pytest.fixture(scope="module")
def practice(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("guides"))
        follow("index.md")
        yield folder


@pytest.mark.parametrize(
    ("page", "made"),
    [("plan.md", "plan/regions.tsv"), ("correct.md", "corrected/pet.nii.gz"), ("audit.md", "audited/spots.tsv")],
)
def test_guide(practice, page, made):
    follow(page)
    assert (practice / made).exists()


def test_the_example_scanner(tmp_path):
    (tmp_path / "mine.toml").write_text(blocks("scanners.md", "toml")[0], encoding="utf-8")
    assert read_scanner(tmp_path / "mine.toml").live.sum() == 38 * 288
