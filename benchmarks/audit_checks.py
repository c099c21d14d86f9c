"""The audit's false findings, its intervals, and a learned denoiser, on scans that played no part in its design."""

from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
from bench import CASES, LESIONS_MM, with_lesions
from geometry_checks import BRIEF, SCANNERS
from scipy import linalg
from subjects import HOUR_FRAMES, UNSEEN, maps_of, scanned, true_activity

import petlens
from petlens.core.regions import Regions
from petlens.imaging.balls import ball_means
from petlens.imaging.resampling import region_means, resample, sample, smooth
from petlens.io.images.nifti import read_nifti
from petlens.workflows.arguments.windows import parse_frames

PLANTED, APART_MM, NEAR_MM = 12, 38.0, 8.0


def _audited(folder, scan, image, **options):
    return petlens.audit(scan, image, poses=folder / "pose.tsv", **maps_of(folder), **options)


def _briefs(bench):
    return {name: scanned(bench, "brief_other", replace(BRIEF["brief_other"], scanner=name)) for name in SCANNERS}


def honest(bench, names=UNSEEN):
    """The true activity of subjects with a neck, chest and coil: three tracers, three heads and four scanners."""
    rows = []
    for name, (folder, scan) in ({name: scanned(bench, name) for name in names} | _briefs(bench)).items():
        result = _audited(folder, scan, true_activity(folder))
        z, (frame,) = result.z.data[result.z.data != 0], result.frames.to_dict("records")
        rows.append(
            {"scan": name, "spread": result.spread, "highest": np.abs(z).max(), "limit": result.threshold} | frame
        )
        print(pd.DataFrame(rows[-1:]).round(2).to_string(header=len(rows) == 1, index=False), flush=True)
    table = pd.DataFrame(rows)
    print(f"{(table['findings'] > 0).sum()} of {len(table)} have a finding", table.describe().round(2), sep="\n")


def honest_frames(bench, name="hour"):
    folder, scan = scanned(bench, name)
    frames = [true_activity(folder, *window) for window in parse_frames(HOUR_FRAMES, 0, 3600)]
    grid = petlens.Grid.centred((128, 128, 128), 2.0, np.zeros(3))
    image = petlens.Volume(np.stack([resample(frame, grid).data for frame in frames], -1), grid.affine)
    result = _audited(folder, scan, image, frames=HOUR_FRAMES)
    print(*result.verdicts, result.frames.round(2), result.findings.round(2), sep="\n")


def _places_mm(truth, regions, random):
    """Places in the brain, well apart, where a ball holds much activity."""
    candidates_mm = regions.labels.grid.to_mm(random.permutation(np.concatenate(regions.voxels))[:2000])
    levels = sample(ball_means(truth, 2), candidates_mm)
    chosen = []
    for point_mm in candidates_mm[levels > np.median(levels)]:
        if all(np.linalg.norm(point_mm - other) > APART_MM for other in chosen):
            chosen.append(point_mm)
    return np.array(chosen[:PLANTED])


def sizes(bench):
    """Balls of 2 ml are invented in the true image, or cut from it, at sizes about the threshold."""
    rows, random = [], np.random.default_rng(19)
    for (folder, scan), changes in product(_briefs(bench).values(), ((0.2, 0.3, -0.2), (0.45, -0.3, -0.15))):
        image = truth = true_activity(folder)
        places_mm = _places_mm(truth, Regions(read_nifti(folder / "labels.nii.gz")), random)
        for number, change in enumerate(changes):
            image = with_lesions(image, places_mm[number :: len(changes)], change)
        for finding in _audited(folder, scan, image).findings.to_dict("records"):
            apart_mm = np.linalg.norm(places_mm - [finding[axis] for axis in "xyz"], axis=1)
            true = 1 / (1 + changes[apart_mm.argmin() % len(changes)]) - 1
            rows.append(finding | {"true": true if apart_mm.min() < NEAR_MM else np.nan, "off_mm": apart_mm.min()})
    table = pd.DataFrame(rows)
    table["covered"] = table["true"].between(table["contrast_low"], table["contrast_high"])
    print(f"{len(table)} findings, of which {table['true'].isna().sum()} lie at no planted ball")
    print(
        f"{table['covered'].sum()} of {table['true'].count()} intervals cover; median {table['off_mm'].median():.1f} "
        "mm off"
    )
    print(table.groupby(table["true"].round(2)).agg({"covered": ["size", "sum"], "contrast": "median"}).round(2))


def _features(pet, regions):
    """(voxels, features): the PET at two scales, in and out of the labels; and its sharpened regional means."""
    inside = resample(smooth(regions.labels.holding(regions.labels.data > 0), 3), pet.grid).data
    features = [share * smooth(pet, fwhm_mm).data for share, fwhm_mm in product((inside, 1 - inside), (6, 14))]
    left = pet
    for _ in range(4):
        painted = resample(smooth(regions.paint(np.nan_to_num(region_means(left, regions))), 3), pet.grid)
        features.append(painted.data)
        left = left.holding(left.data - smooth(painted, 4).data)
    return np.column_stack([each.ravel() for each in features])


def denoiser(bench):
    """A linear denoiser, guided by the anatomy, is fitted to two lesion-free heads. Then it meets lesions of +25%."""

    def given(name):
        return {"mumap": bench.head(CASES[name].head) / "mumap.nii.gz", "align_mumap": False}

    def seen(name):
        pet, head = petlens.recon(bench.scan(name), **given(name)).image, CASES[name].head
        truth = smooth(read_nifti(bench.head(head) / f"{CASES[name].activity}.nii.gz"), 3)
        return _features(pet, bench.regions(head)) / pet.data.sum(), resample(truth, pet.grid)

    scans = {name: seen(name) for name in ("still100", "still100b", "lesions")}
    features, truths = zip(scans["still100"], scans["still100b"])
    weights = linalg.lstsq(
        np.vstack(features), np.concatenate([each.data.ravel() / each.data.sum() for each in truths])
    )[0]
    places_mm = np.array(list(LESIONS_MM.values()))
    for name in ("lesions", "still100"):
        features, truth = scans[name]
        clean = truth.holding((features @ weights * truth.data.sum()).reshape(truth.grid.shape).clip(0).astype("f4"))
        shown, true = (sample(ball_means(each, 2), places_mm) for each in (clean, truth))
        print(f"{name}: at the lesions' places, the truth exceeds the denoised image by {(true / shown - 1).round(2)}")
        findings = petlens.audit(bench.scan(name), clean, **given(name)).findings.iloc[:, :8]
        off_mm = np.linalg.norm(findings[["x", "y", "z"]].to_numpy()[:, None] - places_mm, axis=2).min(1)
        print(findings.assign(off_mm=off_mm).round(2).to_string())
