"""A regression that is safe as a default.

It is a Gaussian process: pose = weights · signals + a slow wander in time + noise. The prior on the weights
regularises it, and the sizes of the three parts are averaged over by their marginal likelihood, so it falls back to
interpolation where the signals explain nothing. Predictions stay within the training range, widened on each side by
itself and 1 mm.
"""

from itertools import product

import numpy as np
from scipy import linalg, special

from petlens.core.compute import Array
from petlens.core.poses import LEVERS_MM
from petlens.tracking.regression import Samples
from petlens.tracking.sinograms import COMPONENTS, ShortFrames, principal_scores

TREND_S = 150.0  # the trend is a polynomial in log(t + this), about the time that a bolus takes to spread
WANDER_S = 200.0  # over which a resting head forgets its place
MOST_POSES = 200  # that the sizes are weighed on, since the cost goes as their cube


def steady_components(frames: ShortFrames) -> Array:
    """Principal components that follow motion and not uptake, each shrunk by its share of noise.

    Their patterns come from the frames less their slow trend. The trend then counts only as far as it lies along those
    patterns: a slow slide of the head does, and a redistribution of the tracer does not.
    """
    rows, times_s = frames.stabilised(), frames.middle_s[frames.filled]
    rows -= rows.mean(0)
    degree = (2 + int(np.ptp(times_s) / 900)) * (len(rows) > 10)
    clock = np.log(times_s - times_s[0] + TREND_S)  # uptake changes fastest at the start
    courses = np.linalg.qr(np.vander(clock - clock.mean(), degree + 1, increasing=True))[0][:, 1:].astype(np.float32)
    trends = courses.T @ rows
    rows -= courses @ trends
    scores = principal_scores(rows, COMPONENTS + 1)
    power = (scores**2).mean(0) + 1e-12
    kept = np.maximum(1 - 1.1 * power[-1] / power, 0)
    patterns = rows.T @ scores.astype(np.float32) / (power * len(rows))
    along = trends @ patterns[:, kept > 0.2] if (kept > 0.2).any() else trends[:, :0]
    noise = 1.3 * degree * np.median((rows**2).sum(1))
    aside = max(float((trends**2).sum() - (along**2).sum() - noise), 0)
    scores = scores + courses @ trends @ patterns * np.clip(1.5 - aside / ((along**2).sum() + 1e-9), 0, 1)
    shrunk = (scores * kept)[:, : max(len(power) - 1, 1)]
    return frames.spread(shrunk * 100 / np.sqrt(frames.totals[frames.filled].mean()))


def safe(known: Samples, poses: Array, wanted: Samples) -> Array:
    """k(wanted, known) (K + noise²)⁻¹ poses, as (n, 6), averaged over a grid of sizes for the kernel's three parts.

    The sizes are the mm per unit of signal, the mm of wander and the mm of noise. Each parameter weights them by its
    own marginal likelihood, with the overall scale integrated out.
    """
    every = slice(None, None, -(-len(poses) // MOST_POSES))
    few, targets_mm = known[every], (poses[every] - poses.mean(0)) * LEVERS_MM
    sizes = list(product((0, 0.03, 0.1, 0.3, 1.0), (0.08, 0.25, 0.8, 2.5, 8.0), (0.04, 0.12)))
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
    margin = np.ptp(poses, axis=0) + 1 / LEVERS_MM
    return np.clip(result + poses.mean(0), poses.min(0) - margin, poses.max(0) + margin)


def _covariance(one: Samples, other: Samples, slope_mm: float, wander_mm: float) -> Array:
    wander = np.exp(-np.abs(one.times_s[:, None] - other.times_s) / WANDER_S)
    return slope_mm**2 * one.signals @ other.signals.T + wander_mm**2 * wander + 100
