"""What benchmarks and validations share: folders, reference scans made on demand, and timing."""

import argparse
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from petlens.core.poses import Poses
from petlens.core.regions import Regions
from petlens.imaging.balls import ball_radius_mm
from petlens.io.images.nifti import read_nifti, write_nifti
from petlens.io.images.volumes import as_labels, read_image
from petlens.io.poses.pose_table import write_pose_table

ROOT = Path(__file__).resolve().parents[1]
REFERENCE = ROOT / "reference"
sys.path.append(str(REFERENCE))
HEADS = {"head": ["neuromorphometrics"], "head2": ["desikan_killiany", "--offset", "-8", "5", "-10"]}
TRACES = {
    "40001": "head",
    "40088": "head2",
    "40073": "head",
    "40085": "head",
    "40010": "head2",
    "40095": "head",
    "40051": "head",
    "40076": "head",
}
# Seconds, then mm and degrees.
MADE_UP = {
    "lasting": [
        [0, 0, 0, 0, 0, 0, 0],
        [30, 0, 0, 0, 0, 0, 0],
        [30.5, 7, -4, 8, 4, -2, 5],
        [65, 7, -4, 8, 4, -2, 5],
        [65.5, -5, 3, 11, -3, 3, -4],
        [100, -5, 3, 11, -3, 3, -4],
    ],
    "far": [
        [0, 0, 0, 0, 0, 0, 0],
        [30, 0, 0, 0, 0, 0, 0],
        [30.3, 20, -10, 20, 0, 0, 15],
        [45, 20, -10, 20, 0, 0, 15],
        [45.3, 0, 0, 0, 0, 0, 0],
        [60, 0, 0, 0, 0, 0, 0],
        [60.3, -10, 8, -26, 15, 5, 0],
        [80, -10, 8, -26, 15, 5, 0],
    ],
}
LESIONS_MM = {"deep": np.array([-5.75, -12.75, 8.25]), "cortex": np.array([39.25, 47.25, 30.75])}
HOT_SPOT_MM = np.array([-30.0, 10.0, 30.0])


@dataclass(frozen=True)
class Case:
    """A scan from the reference scanner. Activities are named by their file in the head's folder."""

    seed: int
    duration_s: float = 300
    trace: str | None = None
    head: str = "head"
    hardware: bool = True
    rate: float = 300e3
    activity: str = "activity"
    activity_end: str | None = None


CASES = {
    name: Case(seed, trace=name, head=head) for seed, (name, head) in zip((1, 7, 8, 12, 13, 14, 15, 16), TRACES.items())
} | {
    "still100": Case(2, 100, hardware=False),
    "jerks": Case(3, trace="jerks"),
    "low": Case(4, trace="40073", rate=30e3),
    "drift": Case(5, activity_end="activity_end"),
    "far": Case(6, 80, "far"),
    "lasting": Case(9, 100, "lasting", hardware=False),
    "hot": Case(10, 20, hardware=False, activity="activity_hot"),
    "still": Case(11),
    "still100b": Case(17, 100, head="head2", hardware=False),
    "early": Case(18, 120, "jerks", activity="activity_early", activity_end="activity"),
    **{f"seed{seed}": Case(100 + seed, 100, hardware=False) for seed in range(10)},
    "lesions": Case(19, 100, hardware=False, activity="activity_lesions"),
    "faint": Case(20, 100, hardware=False, activity="activity_faint"),
    "hippocampus": Case(21, 167, "40010", "head2", hardware=False, activity="activity_hippocampus"),
    "symmetric": Case(22, 334, head="head2", hardware=False, activity="activity_symmetric"),
}


class NeedsData(Exception):
    """A check needs a real file that no package holds."""


def atlas(name):
    import atlases

    return atlases.atlas(name)


@dataclass(frozen=True)
class Bench:
    shared: Path
    work: Path

    @classmethod
    def from_arguments(cls, description, names):
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("work", type=Path, help="a folder outside the checkout, for scans and peers")
        parser.add_argument("names", nargs="*", help=f"any of {', '.join(names)}; all by default")
        parser.add_argument(
            "--shared", type=Path, default=ROOT.parent / "shared", help="a folder with real files in data/"
        )
        given = parser.parse_args()
        (given.work / "scans").mkdir(parents=True, exist_ok=True)
        return cls(given.shared.resolve(), given.work.resolve()), given.names or list(names)

    def data(self, name):
        if not (path := self.shared / "data" / name).exists():
            raise NeedsData(f"it needs the real file data/{name}; docs/validation.md says where that comes from")
        return path

    @property
    def peers(self):
        prefix = self.work / "peers"
        if not (prefix / "bin/lm_to_projdata").exists():
            packages = ["stir=6.3.1=cpu*", "libparallelproj=1.10.2=cpu*", "niftyreg"]
            subprocess.run(["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", *packages], check=True)
        return prefix

    def reference(self, script, *arguments):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(self.work / "nbref"), "PYTHONDONTWRITEBYTECODE": "1"}
        line = [sys.executable, REFERENCE / script, *map(str, arguments)]
        return subprocess.run(line, check=True, capture_output=True, text=True, env=environment).stdout

    def head(self, name="head"):
        folder = self.work / name
        if not (folder / "labels.nii.gz").exists():
            self.reference("phantom.py", *atlas(HEADS[name][0]), *HEADS[name][1:], "-o", folder)
        if not (folder / "activity_faint.nii.gz").exists():
            _write_variants(folder)
        if not (folder / "activity_hippocampus.nii.gz").exists():
            _write_symmetric(folder)
        return folder

    def regions(self, head="head"):
        return Regions(as_labels(read_image(self.head(head) / "labels.nii.gz")))

    def trace(self, name):
        if name in TRACES:
            return self.data(f"motion/cobre_00{name}.pose.tsv")
        if name == "jerks":
            return REFERENCE / "jerks.pose.tsv"
        keys = np.array(MADE_UP.get(name, [[0] * 7, [1] + [0] * 6]), float) * [1, 1, 1, 1, *[np.pi / 180] * 3]
        onset_s = np.arange(0, keys[-1, 0], 0.1)
        parameters = np.column_stack([np.interp(onset_s + 0.05, keys[:, 0], column) for column in keys.T[1:]])
        path = self.work / f"{name or 'still'}.pose.tsv"
        write_pose_table(path, Poses(onset_s, np.full(len(onset_s), 0.1), parameters))
        return path

    def scan(self, name):
        case, prefix = CASES[name], self.work / "scans" / name
        if not prefix.with_suffix(".truth.json").exists():
            head = self.head(case.head)
            options = ["--activity", head / f"{case.activity}.nii.gz", "--mumap", head / "mumap.nii.gz"]
            options += ["--seed", case.seed, "--duration", case.duration_s, "--rate", case.rate]
            options += ["--hardware"] if case.hardware else []
            options += ["--poses", self.trace(case.trace)] if case.trace else []
            options += ["--activity-end", head / f"{case.activity_end}.nii.gz"] if case.activity_end else []
            self.reference("scanner.py", *options, "-o", prefix)
        return prefix.with_suffix(".l.hdr")

    def joined(self, name, parts, words=-1):
        """The first words of several scans, one after another, with a running clock."""
        path = self.work / "scans" / f"{name}.l"
        if not (header := path.with_suffix(".l.hdr")).exists():
            with path.open("wb") as file:
                elapsed_ms = 0
                for source in map(self.scan, parts):
                    data = np.fromfile(source.with_suffix(""), "<u4", words)
                    tags = np.flatnonzero(data >> 29 == 0b100)
                    data[tags] += elapsed_ms
                    elapsed_ms += len(tags)
                    data.tofile(file)
            header.write_text(source.read_text().replace(source.stem, path.name))
        return header

    def repeated(self, name, words, copies):
        return self.joined(f"{name}-{words}x{copies}", [name] * copies, words)

    def score(self, poses, name, frame_s=1.0):
        case = CASES[name]
        write_pose_table(path := self.work / f"scored-{os.getpid()}.tsv", poses)
        labels = self.head(case.head) / "labels.nii.gz"
        options = ["--duration", case.duration_s, "--frame", frame_s]
        return json.loads(self.reference("score.py", path, self.trace(case.trace), labels, *options))


def with_lesions(activity, centres_mm, contrast):
    """The activity, changed by a share in balls of 2 ml."""
    places_mm = activity.grid.coordinates_mm()
    inside = sum(np.linalg.norm(places_mm - at[:, None, None, None], axis=0) < ball_radius_mm(2) for at in centres_mm)
    return activity.holding((activity.data * (1 + contrast * inside)).astype("f4"))


def _write_variants(folder):
    """Uptake that drifts by ±20% from back to front and ±25% from white to grey; a hot spot; lesions; a blood pool."""
    activity = read_nifti(folder / "activity.nii.gz")
    data, places_mm = activity.data, activity.grid.coordinates_mm()
    grey = np.clip(data / np.percentile(data[data > 0], 95), 0, 1)
    hot = np.linalg.norm(places_mm - HOT_SPOT_MM[:, None, None, None], axis=0) < 5
    x, y, z = places_mm - activity.centroid_mm()[:, None, None, None]
    vessels = ((np.hypot(np.abs(x) - 25, y) < 4) & (z < -15)) | ((np.abs(x) < 4) & (y < -60) & (grey > 0.5))
    variants = {
        "end": data * (1 + 0.2 * np.clip(places_mm[1] / 70, -1, 1)) * (0.75 + 0.5 * grey),
        "lesions": with_lesions(activity, LESIONS_MM.values(), 0.25).data,
        "faint": with_lesions(activity, LESIONS_MM.values(), 0.15).data,
        "hot": data + 10 * data.max() * hot,
        "early": (data > 0) * (0.8 + 0.8 * grey + 12 * vessels),
    }
    for name, values in variants.items():
        write_nifti(folder / f"activity_{name}.nii.gz", activity.holding(values.astype("f4")))


def _write_symmetric(folder):
    """Each region at the mean uptake of its two sides; and the same with the left hippocampus 15% lower."""
    activity, labels = (read_nifti(folder / f"{name}.nii.gz") for name in ("activity", "labels"))
    table = pd.read_csv(folder / "uptake.tsv", sep="\t")
    even = table.groupby(table["name"].str.replace("Left|Right|-[lr]h-", "", regex=True))["uptake"].transform("mean")
    lowered = even.where(~table["name"].str.match("Left.Hippocampus"), 0.85 * even)
    for name, uptakes in {"symmetric": even, "hippocampus": lowered}.items():
        painted = uptakes.to_numpy()[np.searchsorted(table["index"], labels.data)]
        data = np.where(labels.data > 0, painted, activity.data).astype("f4")
        write_nifti(folder / f"activity_{name}.nii.gz", activity.holding(data))


def timed(work, repeats=1):
    """The shortest of a few runs in seconds, and the last result."""
    times_s = []
    for _ in range(repeats):
        started = time.perf_counter()
        result = work()
        times_s.append(time.perf_counter() - started)
    return min(times_s), result


def measured_process(line, **options):
    """Seconds and peak resident memory in GB of a command. GNU time leaves this process's own memory out."""
    line = ["/usr/bin/time", "-f", "%M", *map(str, line)]
    seconds, done = timed(lambda: subprocess.run(line, check=True, capture_output=True, text=True, **options))
    return seconds, int(done.stderr.split()[-1]) / 1e6


def petlens_process(*arguments):
    return measured_process([sys.executable, "-m", "petlens", *arguments])
