import inspect
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import petlens
from petlens.options import COMMANDS, OPTIONS, parser


def python(code, *arguments, **environment):
    return subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        capture_output=True,
        text=True,
        check=True,
        env=os.environ | environment,
    ).stdout


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "does not exist"), (b"", "is empty"), (b"%PDF-1.4 " * 99, "not a list-mode")]
)
def test_missing_empty_and_foreign_files(tmp_path, refused, content, cause):
    if content is not None:
        (tmp_path / "scan.l").write_bytes(content)
    assert cause in refused("info", tmp_path / "scan.l")
    assert cause in refused("motion", tmp_path / "scan.l", "-o", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("motion --method rbf", "needs --poses or --mr"),
        ("motion --method best", "unknown method"),
        ("motion --frame 0", "--frame"),
        ("motion --frame fast", "--frame"),
        ("motion --threads 0", "--threads"),
        ("recon --start 500", "holds none of the scan"),
        ("recon --voxel nan", "--voxel"),
        ("run --calibration 3", "needs --mumap"),
        ("run --names names.tsv", "needs --labels"),
    ],
)
def test_bad_options(moving, tmp_path, refused, options, cause):
    assert cause in refused(*options.split(), moving / "scan.l", "-o", tmp_path / "out")


@pytest.mark.parametrize("typed", ["3e7 --contrast 0.1", "30m --contrast 10%", "30,000,000 --contrast 10.0%"])
def test_numbers_as_people_type_them(typed):
    options = parser().parse_args(f"detect --labels a --scanner b -o c --events {typed}".split())
    assert (options.events, options.contrast) == (3e7, 0.1)


def test_every_option_reaches_a_parameter():
    taken = {
        name: set(inspect.signature(getattr(petlens, name)).parameters)
        for name in (
            "demo",
            "info",
            "motion",
            "recon",
            "calibrate",
            "export",
            "detect",
            "audit",
            "run",
            "simulate",
            "bids",
        )
    }
    taken["bids"] |= taken["run"] | {"use_mr"}
    own = {"output", "title", "json", "axes", "poses_format", "poses_image", "poses_times", "tr_s", "mr_start_s"}
    own |= set(inspect.signature(petlens.read_scan).parameters)
    for command, parameters in taken.items():
        flags = [word.rstrip("!") for word in COMMANDS[command][1].split()]
        assert {OPTIONS[flag].get("dest", flag.lstrip("-").replace("-", "_")) for flag in flags} <= parameters | own, (
            command
        )


def test_help_loads_nothing_heavy():
    code = (
        "import sys, contextlib; from petlens.cli import main\nwith contextlib.suppress(SystemExit): "
        "main(['--help'])\nprint(sorted({'numba', 'matplotlib', 'numpy'} & set(sys.modules)))"
    )
    printed = python(code)
    assert "detect" in printed
    assert printed.endswith("[]\n")


def test_a_second_run_compiles_nothing_though_the_package_cannot_be_written_to(moving, tmp_path):
    """A file in the place of each __pycache__ stops even the root user."""
    package = Path(petlens.__file__).parent
    copy = shutil.copytree(package, tmp_path / "petlens", ignore=shutil.ignore_patterns("__pycache__"))
    for marker in copy.rglob("__init__.py"):
        marker.with_name("__pycache__").touch()
    code = "import sys, petlens; petlens.motion(sys.argv[1], sys.argv[2], method='nearest')"
    places = {"PYTHONPATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / "cache"), "NUMBA_CACHE_DIR": ""}
    first, second = (
        python(code, moving / "scan.l", moving / "true_pose.tsv", NUMBA_DEBUG_CACHE="1", **places) for _ in range(2)
    )
    assert "data saved" in first
    assert "data loaded" in second
    assert "data saved" not in second
    nowhere = places | {"XDG_CACHE_HOME": str(copy / "__pycache__")}
    assert (
        python("import sys, petlens; print(petlens.info(sys.argv[1]).duration_s)", moving / "scan.l", **nowhere)
        == "30.0\n"
    )
