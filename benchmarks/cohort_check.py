"""Eight simulated subjects on a Dask scheduler of its own, against the same subjects one by one."""

import json
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import nibabel as nib
import numpy as np

import petlens

SUBJECTS, CORRUPT = 8, 5
QUICK = ["--voxel", "4", "--iterations", "1", "--directions", "28", "--threads", "1"]
TOOLS = Path(sys.executable).parent


def _dataset(root):
    for number in range(1, SUBJECTS + 1):
        simulation = petlens.simulate(duration_s=8, prompts_per_s=200e3, seed=number, still=number % 2 == 0)
        simulation.save(root / f"sourcedata/sub-{number:02}/pet")
        (folder := root / f"derivatives/freesurfer/sub-{number:02}/mri").mkdir(parents=True)
        labels = simulation.regions.labels
        nib.save(nib.MGHImage(labels.data, labels.affine), folder / "aparc+aseg.mgz")
    (root / f"sourcedata/sub-{CORRUPT:02}/pet/scan.l").write_bytes(np.random.default_rng(0).bytes(4000))


def _wait_for(folder, pattern):
    deadline = time.monotonic() + 300
    while not any(folder.glob(pattern)):
        assert time.monotonic() < deadline, f"no {pattern} appeared"
        time.sleep(0.2)


def _on_scheduler(line, folder, out):
    """One of the two workers is killed once a scan is part done, and another is started, as a queue would."""
    with ExitStack() as stack:

        def start(*words):
            local = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
            command = [TOOLS / "dask", *words, *local, "--scheduler-file", folder / "scheduler.json"]
            process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
            stack.callback(process.terminate)
            return process

        start("scheduler", "--port", "0")
        workers = [start("worker", "--nthreads", "1", "--no-nanny") for _ in range(2)]
        _wait_for(folder, "scheduler.json")
        time.sleep(3)
        address = json.loads((folder / "scheduler.json").read_text())["address"]
        client = subprocess.Popen([*line, "--scheduler", address], stderr=subprocess.PIPE, text=True)
        _wait_for(out, "logs/*/.stages/motion.npz")
        workers[0].kill()
        start("worker", "--nthreads", "1", "--no-nanny")
        message = client.communicate()[1]
        return client.returncode, message


def _published(out):
    paths = (path for path in out.glob("sub-*/pet/*") if path.is_file())
    return {
        path.name: nib.load(path).get_fdata().tobytes() if path.suffix == ".gz" else path.read_bytes() for path in paths
    }


def cohort(bench):
    shutil.rmtree(folder := bench.work / "cohort", ignore_errors=True)
    _dataset(root := folder / "study")
    lines = {
        out: [TOOLS / "petlens", "bids", root, folder / out, "participant", *QUICK] for out in ("cluster", "alone")
    }
    print("on the scheduler:", *_on_scheduler(lines["cluster"], folder, folder / "cluster"))
    print("one by one:", subprocess.run([*lines["alone"], "--workers", "1"], check=False).returncode)
    clustered, alone = _published(folder / "cluster"), _published(folder / "alone")
    print(f"{len({name[:6] for name in clustered})} subjects complete, with {len(clustered)} files")
    print("files that differ:", [name for name in clustered | alone if clustered.get(name) != alone.get(name)])
    subprocess.run([TOOLS / "petlens", "bids", root, folder / "cluster", "group"], check=True)
    report = subprocess.run(
        [TOOLS / "bids-validator-deno", folder / "cluster", "--json"], capture_output=True, check=False
    )
    issues = json.loads(report.stdout)["issues"]["issues"]
    print("errors from the BIDS validator:", [issue for issue in issues if issue["severity"] == "error"])
