"""The tracker on subjects with kinetics, a neck and quick moves, scored every 50 ms. None was used in its design."""

import io
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import integrate, optimize
from subjects import HOUR_FRAMES, SUBJECTS, scanned

import petlens
from petlens.core.poses import displacement_mm, to_matrices, to_parameters
from petlens.io.images.volumes import as_labels, read_image
from petlens.io.poses.pose_table import write_pose_table

COUNTED_TRUES = 2000  # per second. Times with fewer are not scored, as in the reference scanner's own scorer
PHASES_S = (20, 100, 600)  # after the first counts: the bolus, the first passes, uptake and washout


def _scored(folder, scanner, poses):
    """Times with counts; the largest error over the centroids after a constant offset; and the coverage."""
    trues = np.loadtxt(folder / f"{scanner}.counts.tsv", skiprows=1)[:, 0]
    times_s = np.arange(0.025, len(trues), 0.05)
    times_s = times_s[trues[times_s.astype(int)] >= COUNTED_TRUES]
    truth, found = petlens.PoseFile(folder / "pose.tsv").read().at(times_s), poses.at(times_s)
    offset = to_matrices(to_parameters(np.linalg.inv(to_matrices(found)) @ to_matrices(truth)).mean(0))
    points_mm = petlens.Regions(as_labels(read_image(folder / "labels.nii.gz"))).centroids_mm
    apart = found - truth - np.median(found - truth, axis=0)
    errors = replace(poses, parameters=poses.standard_errors).at(times_s)
    errors_mm = displacement_mm(to_matrices(found) @ offset, to_matrices(truth), points_mm)
    return times_s, errors_mm, (np.abs(apart) < 1.96 * errors).mean(1)


def _report(bench, name, scanner="mmr", timed=True):
    folder, path = scanned(bench, name, replace(SUBJECTS[name], scanner=scanner))
    scan = petlens.read_scan(path)
    scan.scanner = scan.scanner if timed else replace(scan.scanner, tof_fwhm_ps=None)
    result = petlens.motion(scan)
    write_pose_table(saved := bench.work / "scored.tsv", result.poses)
    score = pd.read_json(
        io.StringIO(bench.reference("score_subject.py", saved, folder, folder / f"{scanner}.counts.tsv")), typ="series"
    )
    times_s, errors_mm, covered = _scored(folder, scanner, result.poses)
    cuts = np.searchsorted(times_s - times_s[0], PHASES_S)
    print(
        f"{name} on {scanner}{'' if timed else ' without TOF'}: {score.round(3).to_dict()};",
        f"first 20 s {errors_mm[: cuts[0]].mean():.2f}; coverage {covered.mean():.3f}, by phase",
        [round(float(each.mean()), 3) for each in np.split(covered, cuts) if len(each)],
        f"; {len(result.poses)} rows, {len(result.movements.table())} movements,",
        f"largest displacement {result.movements.displacement_mm.max():.2f}",
        flush=True,
    )
    return folder, result.poses


def brief(bench):
    for scanner in ("mmr", "signa", "vision", "hrrt"):
        _report(bench, "brief_unseen", scanner)
    for scanner in ("signa", "vision"):
        _report(bench, "brief_unseen", scanner, timed=False)
    folder, poses = _report(bench, "tremor_unseen")
    times_s = np.arange(0.025, poses.edges_s[-1], 0.05)
    wave = np.hanning(len(times_s)) * np.exp(2j * np.pi * 4.2 * times_s)
    points_mm = petlens.Regions(as_labels(read_image(folder / "labels.nii.gz"))).centroids_mm
    true, found = (
        np.einsum("t,tij,pj->pi", wave, to_matrices(each.at(times_s))[:, :3], np.c_[points_mm, np.ones(len(points_mm))])
        for each in (petlens.PoseFile(folder / "pose.tsv").read(), poses)
    )
    print(f"tremor removed: {1 - np.linalg.norm(found - true) / np.linalg.norm(true):.0%} of its amplitude")


def _curves(folder, poses, frames):
    inputs = {name: folder / f"{name}.nii.gz" for name in ("mumap", "hardware", "labels")}
    result = petlens.recon(
        folder / "mmr.l.hdr", poses, names=folder / "names.tsv", frames=frames, trust=["poses"], **inputs
    )
    return result.tacs


def arrival(bench):
    for name in ("arrival_unseen", "arrival_amyloid", "arrival_fdg"):
        _report(bench, name)
    folder, poses = _report(bench, "arrival_still")
    corrected, plain = (_curves(folder, each, "30:60,60:120,120:300").iloc[:, 2:] for each in (poses, None))
    print(f"largest change in a regional curve: {np.nanmax(np.abs(corrected / plain - 1)):.2%}")


def hour(bench):
    _report(bench, "hour_unseen")


def _binding_potential(curves, region):
    """Of the simplified reference tissue model, C = R₁ Cᵣ + (k₂ − R₁ k₂ₐ) Cᵣ ⊗ exp(−k₂ₐ t), against the cerebellum."""
    middles_s, lengths_s = (
        (curves["frame_start"] + curves["frame_end"]) / 2,
        curves["frame_end"] - curves["frame_start"],
    )
    target, reference = (curves.filter(regex=f"(?i){name}").mean(axis=1) for name in (region, "cerebellum.cortex"))
    times_s = np.arange(curves["frame_end"].max())
    course, roots = (
        np.interp(times_s, middles_s, reference),
        np.sqrt(lengths_s.to_numpy() * 0.5 ** (middles_s.to_numpy() / 1222)),
    )

    def fitted(rate):
        taken = integrate.cumulative_trapezoid(course * np.exp(rate * times_s), initial=0) * np.exp(-rate * times_s)
        design = np.column_stack([reference, np.interp(middles_s, times_s, taken)]) * roots[:, None]
        (delivery, rest), left = np.linalg.lstsq(design, target * roots)[:2]
        return left[0], (rest + delivery * rate) / rate - 1

    return fitted(
        optimize.minimize_scalar(lambda rate: fitted(rate)[0], bounds=(2e-4, 1e-2), options={"xatol": 1e-8}).x
    )[1]


def binding(bench):
    folder, scan = scanned(bench, "hour_unseen")
    poses = {"true": petlens.PoseFile(folder / "pose.tsv").read(), "tracked": petlens.motion(scan).poses, "no": None}
    for name, each in poses.items():
        curves = _curves(folder, each, HOUR_FRAMES)
        print(
            f"{name} poses:",
            {region: round(_binding_potential(curves, region), 4) for region in ("putamen", "caudate")},
        )
