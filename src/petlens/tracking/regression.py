"""Dense poses from sparse ones: the four estimators of Gillman et al. 2020, exactly as published."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist

from petlens.core.compute import Array
from petlens.core.poses import Poses, displacement_mm, to_matrices


@dataclass(frozen=True, eq=False)
class Samples:
    """Times and surrogate signals, (n, k)."""

    times_s: Array
    signals: Array

    def __getitem__(self, rows: Array | slice) -> "Samples":
        return Samples(self.times_s[rows], self.signals[rows])


Estimator = Callable[[Samples, Array, Samples], Array]  # training samples, their (n, 6) poses, wanted samples


def during(edges_s: Array, values: Array, intervals: Poses) -> Array:
    """The mean of per-frame rows over each interval. An instant takes the frame that holds it."""
    running = np.vstack([np.zeros(values.shape[1]), np.cumsum(values * np.diff(edges_s)[:, None], axis=0)])
    start_s = np.clip(intervals.onset_s, edges_s[0], edges_s[-1] - 1e-3)
    stop_s = np.clip(intervals.onset_s + intervals.duration_s, start_s + 1e-3, edges_s[-1])
    sums = [np.interp(stop_s, edges_s, column) - np.interp(start_s, edges_s, column) for column in running.T]
    return np.column_stack(sums) / (stop_s - start_s)[:, None]


def nearest(known: Samples, poses: Array, wanted: Samples) -> Array:
    return poses[np.searchsorted((known.times_s[1:] + known.times_s[:-1]) / 2, wanted.times_s)]


def interpolate(known: Samples, poses: Array, wanted: Samples) -> Array:
    return np.column_stack([np.interp(wanted.times_s, known.times_s, column) for column in poses.T])


def linear(known: Samples, poses: Array, wanted: Samples) -> Array:
    """Least squares with an intercept; of the exact fits that few poses allow, the one with the smallest slopes."""
    middle = known.signals.mean(0)
    slopes = np.linalg.lstsq(known.signals - middle, poses - poses.mean(0), 1e-9)[0]
    return poses.mean(0) + (wanted.signals - middle) @ slopes


def rbf(known: Samples, poses: Array, wanted: Samples) -> Array:
    """Gaussians as wide as the mean distance to the nearest training point, through the uncentred poses."""
    distances = cdist(known.signals, known.signals)
    width = max(float(np.sort(distances, axis=1)[:, 1].mean()), 1e-12)
    weights = np.linalg.lstsq(np.exp(-((distances / width) ** 2) / 2), poses)[0]
    return np.exp(-((cdist(wanted.signals, known.signals) / width) ** 2) / 2) @ weights


PUBLISHED: dict[str, Estimator] = {"nearest": nearest, "interpolate": interpolate, "linear": linear, "rbf": rbf}


def mmd_mm(one: Array, other: Array, points_mm: Array) -> float:
    """The mean over time of the largest displacement, among the points, between two (n, 6) series of poses."""
    return float(displacement_mm(to_matrices(one), to_matrices(other), points_mm).mean())


def leave_one_out_mm(estimator: Estimator, known: Samples, poses: Array, points_mm: Array) -> float | None:
    """The MMD at training poses, up to 40 of them, each predicted from all the others."""
    if len(poses) < 3:
        return None
    rows = np.arange(len(poses))
    left_out = rows[:: -(-len(rows) // 40)]
    guesses = [estimator(known[rows != row], poses[rows != row], known[row : row + 1])[0] for row in left_out]
    return mmd_mm(np.array(guesses), poses[left_out], points_mm)
