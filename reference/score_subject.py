#!/usr/bin/env python
"""Score poses, and time-activity curves, against the subject that `acquire.py` scanned.

Poses are scored every 50 ms, so motion within a frame counts: the estimate is taken as linear between its rows'
middles. The error is the largest over the regions' centroids, in mm, after removing one constant rigid offset. `mmd`
and `p99` are over the times that hold at least 2,000 trues per second; `worst_minute` is the largest mean over 60 s
of them.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from scanner import pose_matrices
from score import aligned_errors, centroids


def pose_errors(estimate_path, subject, counts_path):
    """Times, the estimate's errors, and those of assuming a still head."""
    estimate, truth = (
        np.genfromtxt(path, names=True, delimiter="\t", ndmin=1) for path in (estimate_path, subject / "pose.tsv")
    )
    trues = np.loadtxt(counts_path, skiprows=1, ndmin=2)[:, 0]
    times = np.arange(0.025, len(trues), 0.05)
    times, points = times[trues[times.astype(int)] >= 2000], centroids(subject / "labels.nii.gz")
    positions = pose_matrices(truth, times) @ points
    still = np.tile(np.eye(3, 4), (len(times), 1, 1))
    return (
        times,
        aligned_errors(pose_matrices(estimate, times), positions, points),
        aligned_errors(still, positions, points),
    )


def score_poses(estimate_path, subject, counts_path):
    times, errors, uncorrected = pose_errors(estimate_path, subject, counts_path)
    minute = ((times - times[0]) // 60).astype(int)
    by_minute = np.bincount(minute, errors) / np.maximum(np.bincount(minute), 1)
    return {
        "mmd": errors.mean(),
        "p99": np.percentile(errors, 99),
        "worst_minute": by_minute.max(),
        "uncorrected": uncorrected.mean(),
    }


def true_curves(subject, starts_s, stops_s):
    """By name, each region's mean Bq/mL over frames on the scan's clock, decay-corrected to the injection."""
    facts = json.loads((subject / "subject.json").read_text())
    columns = (subject / "curves.tsv").read_text().split("\n", 1)[0].split("\t")
    curves = np.loadtxt(subject / "curves.tsv", skiprows=1)
    means = []
    for start, stop in zip(starts_s, stops_s):
        since = np.linspace(start, stop, 201)[:-1] + (stop - start) / 400 + facts["start_s"]
        weights = 0.5 ** (since / facts["half_life_s"])
        means.append([np.average(np.interp(since, curves[:, 0], curve, left=0), weights=weights) for curve in curves.T])
    names = dict(line.split("\t") for line in (subject / "names.tsv").read_text().splitlines()[1:])
    return {names[index]: column for index, column in zip(columns, np.transpose(means)) if index in names}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("estimate", help="a pose table")
    parser.add_argument("subject", type=Path)
    parser.add_argument("counts", help="the scan's .counts.tsv")
    args = parser.parse_args()
    print(json.dumps(score_poses(args.estimate, args.subject, args.counts)))
