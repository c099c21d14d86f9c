"""A regression that is safe as a default.

It is a Gaussian process: pose = weights · signals + a slow wander in time + noise. The prior on the weights
regularises it, and the sizes of the three parts are averaged over by their evidence, so it falls back to
interpolation where the signals explain nothing. The signals are freed of slow trends first, which is where tracer
redistribution lies, and predictions are bounded.
"""

from itertools import product

import numpy as np
from scipy import linalg, special

from petlens.core.compute import Array
from petlens.core.poses import LEVERS_MM
from petlens.tracking.regression import Samples
from petlens.tracking.sinograms import COMPONENTS, Frames, principal_scores

TREND_S = 150.0
WANDER_S = 200.0
MOST_POSES = 200
import os

E = lambda k, d: float(os.environ.get(k, d))


def steady_components(frames: Frames) -> Array:
    """Principal components of the frames less their slow trend, each shrunk by its share of noise."""
    rows, times_s = frames.stabilised(), frames.middle_s[frames.filled]
    span_s = float(np.ptp(times_s))
    if len(rows) > 10 and span_s > 0:
        clock = np.log(times_s - times_s[0] + E("TS", TREND_S))  # uptake changes fastest at the start
        trend = np.polynomial.legendre.legvander(
            2 * (clock - clock[0]) / np.ptp(clock) - 1, int(E("DG", 2) + span_s / 900)
        )
        basis = linalg.orth(trend).astype(np.float32)
        rows -= basis @ (basis.T @ rows)
    scores = principal_scores(rows, COMPONENTS + 1).astype(float)
    power = (scores**2).mean(0)
    kept = np.maximum(1 - 1.1 * power[-1] / np.maximum(power, 1e-12), 0)
    return frames.spread(
        (scores * kept / np.sqrt(frames.totals[frames.filled].mean()) * 100)[:, : max(len(power) - 1, 1)]
    )


def safe(known: Samples, poses: Array, wanted: Samples) -> Array:
    every = slice(None, None, -(-len(poses) // MOST_POSES))
    few, targets_mm = known[every], (poses[every] - poses.mean(0)) * LEVERS_MM
    sizes = list(product(E("A", 0.3) * 2.0 ** np.arange(-2, 3), 0.3 * 2.0 ** np.arange(-2, 3), (0.04, 0.08, 0.16)))
    costs = []
    for size in sizes:
        factor = linalg.cho_factor(_covariance(few, few, *size[:2]) + size[2] ** 2 * np.eye(len(targets_mm)))
        misfit = (targets_mm * linalg.cho_solve(factor, targets_mm)).sum(0)
        costs.append(np.log(np.diag(factor[0])).sum() + (len(targets_mm) + 4) / 2 * np.log(1 + misfit / 4))
    weights = special.softmax(-np.array(costs), axis=0)
    result = np.zeros((len(wanted.times_s), 6))
    for size, weight in zip(sizes, weights):
        if weight.max() > 1e-3:
            matrix = _covariance(known, known, *size[:2]) + size[2] ** 2 * np.eye(len(poses))
            result += weight * (
                _covariance(wanted, known, *size[:2]) @ linalg.solve(matrix, poses - poses.mean(0), assume_a="pos")
            )
    margin = E("M", 1) * np.ptp(poses, axis=0) + E("M2", 1) / LEVERS_MM
    return np.clip(result + poses.mean(0), poses.min(0) - margin, poses.max(0) + margin)


def _covariance(one: Samples, other: Samples, slope_mm: float, wander_mm: float) -> Array:
    wander = np.exp(-np.abs(one.times_s[:, None] - other.times_s) / WANDER_S)
    return slope_mm**2 * one.signals @ other.signals.T + wander_mm**2 * wander + 100
