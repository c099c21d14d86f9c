import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from atlases import atlas
from hypothesis import settings

import petlens
from petlens.cli import main
from petlens.core.volume import Grid, Volume

REFERENCE = Path(__file__).parents[1] / "reference"
SHARED = Path(os.environ.get("PETLENS_SHARED", Path(__file__).parents[2] / "shared"))
settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def shared():
    if not (SHARED / "data").is_dir():
        pytest.skip("needs the real files in ../shared, which are not ours to publish")
    return SHARED


@pytest.fixture(scope="session")
def cases(shared):
    return shared / "cases"


@pytest.fixture
def sample(shared, tmp_path):
    """A copy of the real mMR sample that a test may edit: its header."""
    text = (shared / "data/mmr/PET_ACQ_small.l.hdr.STIR").read_text().replace("small_listmode_file.l", "scan.l")
    shutil.copyfile(shared / "data/mmr/small_listmode_file.l", tmp_path / "scan.l")
    (tmp_path / "scan.l.hdr").write_text(text)
    return tmp_path / "scan.l.hdr"


@pytest.fixture(scope="session")
def moving(tmp_path_factory):
    """The folder of a simulated scan of the restless synthetic head."""
    return petlens.simulate(duration_s=30, prompts_per_s=150e3, seed=1).save(tmp_path_factory.mktemp("moving"))


@pytest.fixture(scope="session")
def brief(tmp_path_factory):
    """The same head and motion, in a quarter of the counts."""
    return petlens.simulate(duration_s=10, prompts_per_s=110e3, seed=2).save(tmp_path_factory.mktemp("brief"))


@pytest.fixture(scope="session")
def still(tmp_path_factory):
    """The same head at rest, for 3 s."""
    return petlens.simulate(duration_s=3, prompts_per_s=170e3, still=True).save(tmp_path_factory.mktemp("still"))


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """Runs a script of the independent reference scanner in a folder that holds its head."""
    folder = tmp_path_factory.mktemp("reference")

    def call(script, *arguments):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(folder / "cache"), "PYTHONDONTWRITEBYTECODE": "1"}
        line = [sys.executable, REFERENCE / script, *map(str, arguments)]
        return subprocess.run(line, cwd=folder, env=environment, check=True, capture_output=True, text=True).stdout

    call("phantom.py", *atlas("neuromorphometrics"), "-o", ".")
    call.folder = folder
    return call


@pytest.fixture
def refused(capsys):
    """Runs the command line, checks for one line and status 2, and returns the line."""

    def call(*arguments):
        status, error = main(list(map(str, arguments))), capsys.readouterr().err
        assert (status, error.count("\n")) == (2, 1), error
        return error

    return call


@pytest.fixture(scope="session")
def ball_head():
    """A small ball of water that holds two unlike regions: (labels, activity, mumap)."""
    grid = Grid.centred((36, 38, 24), 2.0, np.array([3.0, -2.0, 1.0]))
    x, y, z = grid.coordinates_mm()
    body = ((x - 3) / 32) ** 2 + ((y + 2) / 34) ** 2 + ((z - 1) / 20) ** 2 < 1
    labels = 1 * ((x + 12) ** 2 + y**2 + z**2 < 100) + 2 * ((abs(x - 12) < 8) & (abs(y - 6) < 10) & (abs(z - 4) < 7))
    activity = body * (1 + 3 * (labels == 1) + (labels == 2) * (1 + y / 20))
    return tuple(
        Volume(data, grid.affine) for data in (labels.astype("i4"), activity.astype("f4"), (0.096 * body).astype("f4"))
    )
