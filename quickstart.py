"""Installs petlens into .venv beside this file, then runs a job.

python3 quickstart.py demo | test | validate FOLDER [NAME ...] | speed FOLDER [NAME ...]
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
JOBS = {
    "demo": (".", ["-m", "petlens", "demo"]),
    "test": (".[test]", ["-m", "pytest"]),
    **{name: (".[test]", [f"benchmarks/{name}.py"]) for name in ("validate", "speed")},
}

if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036  (this runs before anything is installed)
        sys.exit("petlens needs Python 3.11 or later")
    if len(sys.argv) < 2 or sys.argv[1] not in JOBS:
        sys.exit(__doc__)
    package, line = JOBS[sys.argv[1]]
    python = ROOT / ".venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        venv.create(ROOT / ".venv", with_pip=True)
    print("Installing into .venv …", flush=True)
    install = subprocess.call(
        [python, "-m", "pip", "install", "-q", "--disable-pip-version-check", "-e", package], cwd=ROOT
    )
    sys.exit(install or subprocess.call([python, *line, *sys.argv[2:]], cwd=ROOT))
