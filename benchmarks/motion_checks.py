"""Poses, against the traces that drove the reference scanner."""

from dataclasses import replace

import numpy as np
import pandas as pd
from bench import TRACES
from scipy import ndimage

import petlens
from petlens.core.volume import Grid
from petlens.detectability.counts import CountModel
from petlens.detectability.fisher import Patterns
from petlens.detectability.fisher import information as fisher_pass
from petlens.imaging.changes import rigid_motions, slopes_back
from petlens.imaging.resampling import smooth
from petlens.io.images.mr import read_mr
from petlens.io.images.nifti import read_nifti, write_nifti
from petlens.tracking.regression import mmd_mm
from petlens.tracking.tracker import track


def regression(bench):
    scan, truth = petlens.read_scan(bench.scan("40001")), petlens.PoseFile(bench.trace("40001")).read()
    for method in ("nearest", "rbf", "safe"):
        found = [petlens.motion(scan, truth[phase::28], method=method, frame_s=2).poses for phase in range(0, 28, 2)]
        scores = [bench.score(poses, "40001", 2)["raw_mmd"] for poses in found]
        print(f"{method}: raw MMD over phases {np.mean(scores):.2f}")


def tracker(bench, names=(*TRACES, "jerks", "low", "still", "drift", "far", "early")):
    for name in names:
        poses = petlens.motion(bench.scan(name), method="track", frame_s=1).poses
        scores = {key: round(value, 3) for key, value in bench.score(poses, name).items()}
        print(name, scores, "untracked", (~poses.tracked).sum())


def bound(bench):
    """The Cramér–Rao bound on one frame of 300,000 prompts, for a known head, beside the tracker before smoothing."""
    activity, mumap = (read_nifti(bench.head() / f"{name}.nii.gz") for name in ("activity", "mumap"))
    changes = rigid_motions(slopes_back(activity.data, 1.5), activity.grid.coordinates_mm())
    patterns = Patterns(
        activity.grid, [np.argwhere(each) for each in changes], [each[each != 0] for each in changes], np.zeros(6), 6
    )
    scan, points_mm = petlens.read_scan(bench.scan("still")), bench.regions().centroids_mm
    planned = petlens.SystemModel.planned(scan.scanner)
    model = CountModel.of(planned, activity, mumap, activity.bounds_mm(12), petlens.Plan(1, 0.25, directions=56))
    covariance = np.linalg.inv(3e5 * fisher_pass(model, patterns, np.empty((0, 3)), 1.0).fisher)
    errors = np.random.default_rng(0).multivariate_normal(np.zeros(6), covariance, 5000)
    measured = track(petlens.SystemModel.of(scan)).measured
    per_second = np.linalg.inv(np.linalg.inv(measured.covariance).sum(0) / scan.duration_s)
    ours = np.random.default_rng(0).multivariate_normal(np.zeros(6), per_second, 5000)
    noise_mm = mmd_mm(ours, 0 * ours, points_mm - points_mm.mean(0))
    print(f"MMD in 1 s: bound {mmd_mm(errors, 0 * errors, points_mm):.3f}, tracker's noise {noise_mm:.3f}")
    print(
        "the still head's ticks over their standard errors:",
        (measured.parameters / measured.standard_errors).std(0).round(2),
    )


def mr_series(bench):
    """An MR series that is the root of the head's activity, moved by the trace, over the first 200 s."""
    head, truth = bench.head(), petlens.PoseFile(bench.trace("40001")).read()
    anatomy = read_nifti(head / "activity.nii.gz")
    grid = Grid((64, 80, 48), np.array([[3, 0, 0, -90], [0, 3, 0, -130], [0, 0, 3.5, -70], [0, 0, 0, 1.0]]))
    soft, random = smooth(anatomy.holding(np.sqrt(anatomy.data)), 3), np.random.default_rng(0)
    volumes = [
        ndimage.affine_transform(
            soft.data, np.linalg.inv(matrix @ soft.affine) @ grid.affine, output_shape=grid.shape, order=1
        )
        for matrix in truth.matrices[:100]
    ]
    series = np.stack(volumes, -1) + random.normal(0, 0.04, (*grid.shape, 100))
    write_nifti(path := bench.work / "bold.nii", petlens.Volume(series.astype("f4"), grid.affine))
    assert len(read_mr([path], 2.0).volumes) == 100
    return path


def mr(bench):
    path, truth = mr_series(bench), petlens.PoseFile(bench.trace("40001")).read()
    found = petlens.motion(bench.scan("40001"), mr=path, mr_start_s=0, tr_s=2).poses
    print("raw MMD with MR:", round(bench.score(found.composed(np.eye(4), truth.matrices[0]), "40001")["raw_mmd"], 3))
    for wrong_s in (10, 3600):
        try:
            petlens.motion(bench.scan("40001"), replace(truth[:100], onset_s=truth.onset_s[:100] + wrong_s))
            print(f"a clock wrong by {wrong_s} s was NOT caught")
        except petlens.InputError as error:
            print(error)


def study(bench):
    scans, traces = [bench.scan(name) for name in TRACES], [bench.trace(name) for name in TRACES]
    result = petlens.study("motion", scans=scans, traces=traces, labels=bench.head() / "labels.nii.gz", tr_s=2.86)
    tests = pd.read_csv(result.save(bench.work / "study") / "wilcoxon.tsv", sep="\t")
    print(result.summary.round(2).to_string(), tests[tests["against"].isin(["rbf", "safe"])].to_string(), sep="\n")
