"""Registration of real ASL volumes moved by known poses, beside NiftyReg's reg_aladin."""

import subprocess
import time

import numpy as np
from scipy import ndimage

from petlens.core.compute import each, threads
from petlens.core.poses import about, brain_points_mm, displacement_mm, to_matrices
from petlens.imaging.realignment import Realigner
from petlens.io.images.mr import read_mr
from petlens.io.images.nifti import write_nifti

REPEATS = 20


def moved_series(path):
    """Volume 0 stays. Each other case is a volume moved by up to 10 mm and 8°, with 2% noise."""
    volumes = read_mr([path], 2.54).volumes
    first, random = volumes[0], np.random.default_rng(1)
    centre_mm = first.centroid_mm()
    cases = []
    for case in range(REPEATS):
        shift, turn = (part / np.linalg.norm(part) * (case + 1) / REPEATS for part in random.normal(size=(2, 3)))
        pose = about(to_matrices([*10 * shift, *np.radians(8) * turn]), centre_mm)
        source = volumes[case % len(volumes)].data.astype("f4")
        data = ndimage.affine_transform(source, np.linalg.inv(pose @ first.affine) @ first.affine)
        data += random.normal(0, 0.02 * np.percentile(source, 99), data.shape).astype("f4")
        cases.append((first.holding(data), pose))
    return first.holding(first.data.astype("f4")), cases, brain_points_mm(centre_mm)


def measure(bench):
    first, cases, points_mm = moved_series(bench.data("mr/pcasl.nii.gz"))
    truth = np.array([pose for _, pose in cases])
    started = time.perf_counter()
    ours = each(Realigner(first).pose, [volume for volume, _ in cases])
    ours_s = (time.perf_counter() - started) / len(cases)
    fixed, moving, result = (bench.work / name for name in ("fixed.nii", "moving.nii", "aladin.txt"))
    write_nifti(fixed, first)
    theirs, theirs_s = [], 0.0
    for volume, _ in cases:
        write_nifti(moving, volume)
        options = ["-ref", fixed, "-flo", moving, "-aff", result]
        options += ["-res", bench.work / "moved.nii", "-omp", str(threads())]
        started = time.perf_counter()
        subprocess.run([bench.peers / "bin/reg_aladin", "-rigOnly", "-voff", *options], check=True, capture_output=True)
        theirs_s += (time.perf_counter() - started) / len(cases)
        theirs.append(np.loadtxt(result))
    ours_mm, theirs_mm = (displacement_mm(np.array(found), truth, points_mm).mean() for found in (ours, theirs))
    yield "MR registration, per volume", f"{ours_s:.2f} s", f"reg_aladin {theirs_s:.2f} s", theirs_s / ours_s
    yield (
        "MR registration, mean largest error",
        f"{ours_mm:.2f} mm",
        f"reg_aladin {theirs_mm:.2f} mm",
        theirs_mm / ours_mm,
    )
