"""Detectability, against counted events and against its paper."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
from bench import REFERENCE, atlas
from geometry_checks import BRIEF
from subjects import maps_of, scanned, true_activity

import petlens
from petlens.core.poses import Poses, move, to_matrices
from petlens.imaging.balls import ball_radius_mm
from petlens.io.images.nifti import read_nifti, write_nifti

BALLS_MM = np.array(
    [[-25.0, 20, -5], [42, 50, 20], [30, -48, -38]]
)  # from the head's centre: putamen, cortex, cerebellum
BRIGHTER = 200


def information(bench):
    head, folder = bench.head(), REFERENCE / "information"
    counted = pd.read_csv(folder / "information.tsv", sep="\t").set_index("index")["information"]
    options = {
        "activity": head / "activity.nii.gz",
        "mumap": head / "mumap.nii.gz",
        "scanner": "mmr",
        "events": 1e7,
        "scatter_fraction": 0.25,
    }
    found = petlens.detect(folder / "balls.nii.gz", **options).table.set_index("index")["information"]
    print("information over counted:", (found / counted).round(3).to_dict())
    one, other = (petlens.detect(head / "labels.nii.gz", directions=count, **options).table for count in (224, 448))
    change = (other[["information", "sub_information"]] / one[["information", "sub_information"]] - 1).abs().max()
    print("largest change with twice the directions:", change.round(4).to_dict())


def paper(bench):
    """The detectability paper's findings, and what it would take to reach its 30% in the vermis."""
    head, names = bench.head(), atlas("neuromorphometrics")[1]
    options = {"names": names, "activity": head / "activity.nii.gz", "mumap": head / "mumap.nii.gz", "directions": 112}
    result = petlens.study("detectability", labels=head / "labels.nii.gz", **options)
    vermis = result.table[result.table["name"].str.contains("Verm")]
    print(*result.verdicts, vermis[["name", "uptake", "hidden_contrast", "hidden_contrast_taylor"]])
    regions, activity = bench.regions(), read_nifti(options["activity"])
    colder = activity.holding(activity.data * np.where(np.isin(regions.labels.data, (71, 72, 73)), 0.6, 1).astype("f4"))
    changes = (
        {"scanner": "mmr"},
        {"randoms_fraction": 0.5},
        {"scatter_fraction": 0.45},
        {"fwhm_mm": 7},
        {"activity": colder},
    )
    for change in (*changes, {key: value for each in changes[1:] for key, value in each.items()}):
        table = petlens.detect(
            regions, **{"scanner": "truepoint", "events": 3e6, **options, "regions": ["71", "72", "73"], **change}
        ).table
        print(list(change), table["hidden_contrast"].round(3).tolist())


def _binned_about(path, poses, centre_mm):
    """The prompts near a point, by their direction, their line's distance from it, and their time of flight."""
    scan, total = petlens.read_scan(path), 0
    edges = np.linspace(0, np.pi, 7), [-1, -0.08, 0.08, 1], np.arange(0, 16, 1.5), np.arange(-2.8, 3, 0.7)
    for blocks in np.array_split(scan.blocks(), 200):
        events, place_mm = scan.read(blocks), move(to_matrices(poses.at(scan.times_s(blocks)).mean(0)), centre_mm[None])
        first_mm, second_mm = (scan.scanner.positions_mm[ends] - place_mm for ends in (events.first, events.second))
        along = (second_mm - first_mm) / np.linalg.norm(second_mm - first_mm, axis=1, keepdims=True)
        late = (((first_mm + second_mm) / 2 * along).sum(1) + events.tof_mm) / scan.scanner.tof_sigma_mm
        side = np.where(along[:, 1] < 0, -1, 1)
        aside_mm, angle = np.linalg.norm(np.cross(first_mm, along), axis=1), np.arctan2(*(side * along.T[1::-1]))
        total += np.histogramdd([angle, side * along[:, 2], aside_mm, side * late], edges)[0]
    return total


def _ball_alone(bench, folder, ball, name, scanner):
    """One second of a still subject in which only the ball is active, and `BRIGHTER` times as much."""
    own, tissues = folder / name, read_nifti(folder / "tissues.nii.gz")
    if not (own / f"{scanner}.counts.tsv").exists():
        own.mkdir(exist_ok=True)
        for file in ("mumap.nii.gz", "hardware.nii.gz"):
            shutil.copy(folder / file, own)
        write_nifti(own / "tissues.nii.gz", tissues.holding(tissues.data * ball))
        (pd.read_csv(folder / "curves.tsv", sep="\t") * BRIGHTER).to_csv(own / "curves.tsv", sep="\t", index=False)
        facts = json.loads((folder / "subject.json").read_text())
        (own / "subject.json").write_text(json.dumps(facts | {"dose_bq": 0, "duration_s": 1}))
        bench.reference("acquire.py", own, "--scanner", scanner, "--poses", bench.trace(None), "-o", own / scanner)
    return own / f"{scanner}.petsird"


def timed_information(bench):
    """Σ δλ²/λ with time of flight, where both are counted: λ in a whole scan, and δλ in one of a ball alone."""
    for scanner in ("signa", "vision"):
        folder, scan = scanned(bench, "brief_other", subject := replace(BRIEF["brief_other"], scanner=scanner))
        activity, poses = true_activity(folder), petlens.PoseFile(folder / "pose.tsv").read()
        balls, counted = np.zeros(activity.grid.shape, "i2"), []
        for number, centre_mm in enumerate(np.array(subject.offset_mm) + BALLS_MM, 1):
            apart_mm = np.linalg.norm(activity.grid.coordinates_mm() - centre_mm[:, None, None, None], axis=0)
            balls[ball := apart_mm < ball_radius_mm(2)] = number
            alone = _binned_about(_ball_alone(bench, folder, ball, f"ball{number}", scanner), Poses.still(1), centre_mm)
            whole = _binned_about(scan, poses, centre_mm)
            counted.append((alone * (alone - 1) / (whole + 1)).sum() * (subject.duration_s / BRIGHTER) ** 2)
        trues, scatter, randoms, _ = pd.read_csv(folder / f"{scanner}.counts.tsv", sep="\t").sum()
        given = {"activity": activity, **maps_of(folder), "events": trues + scatter + randoms}
        given |= {"scatter_fraction": scatter / (trues + scatter), "randoms_fraction": randoms / given["events"]}
        found = petlens.detect(activity.holding(balls), scanner=scanner, **given).table["information"]
        print(f"{scanner}: information over counted:", (found / counted).round(3).tolist(), flush=True)
