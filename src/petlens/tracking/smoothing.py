"""Smoothing over time that averages rest and keeps jerks sharp.

The pose is a random walk. Each step is Gaussian, with one shape for the scan and a size from a ladder that runs from
microns to centimetres; sizes follow a Markov chain, because restless seconds come together. Shape and chain are
learned from the scan. Sizes are drawn by Gibbs sampling with the poses integrated out (Gerlach, Carter and Kohn
2000), and the result is the posterior mean and covariance.
"""

import numpy as np
from scipy import linalg

from petlens.core.compute import Array, kernel
from petlens.core.poses import LEVERS_MM

VARIANCES_MM2 = (0.002 * 2.5 ** np.arange(11)) ** 2
UNKNOWN_MM2 = 1e5  # the variance of a frame that was not measured: anywhere in the scanner
LEARNING_ROWS = 600  # beyond this many, the model is learned in fewer sweeps
SHAPE_PRIOR_STEPS, ROUNDNESS = 3, 0.06  # the pull toward a round shape, in steps of data and as a share


@kernel
def _invert(matrix: Array) -> float:
    """Invert a positive definite 6 × 6 matrix in place, and return its determinant."""
    determinant = 1.0
    for k in range(6):
        pivot = 1 / matrix[k, k]
        determinant *= matrix[k, k]
        matrix[k, k] = 1.0
        for j in range(6):
            matrix[k, j] *= pivot
        for i in range(6):
            if i != k:
                factor = matrix[i, k]
                matrix[i, k] = 0.0
                for j in range(6):
                    matrix[i, j] -= factor * matrix[k, j]
    return determinant


@kernel
def _fuse(one: Array, other: Array, step: Array, size: float, result: Array) -> None:
    """The product of two Gaussians, the first widened by `size * step`. Row 6 is the mean, rows 0-5 the covariance."""
    work, gain = np.empty((6, 6)), np.zeros((6, 6))
    for i in range(6):
        for j in range(6):
            work[i, j] = one[i, j] + size * step[i, j] + other[i, j]
    _invert(work)
    for i in range(6):
        for k in range(6):
            for j in range(6):
                gain[i, j] += (one[i, k] + size * step[i, k]) * work[k, j]
    for i in range(6):
        result[6, i] = one[6, i]
        for j in range(6):
            result[6, i] += gain[i, j] * (other[6, j] - one[6, j])
            work[i, j] = 0.0
            for k in range(6):
                work[i, j] += gain[i, k] * other[k, j]
    for i in range(6):
        for j in range(6):
            result[i, j] = (work[i, j] + work[j, i]) / 2


@kernel
def _sweep(measured: Array, shape: Array, chain: Array, levels: Array, draws: Array) -> tuple[Array, Array]:
    """Redraw every step's level. Returns each pose's posterior, and the two sums that update the shape."""
    count, ladder = len(measured), len(VARIANCES_MM2)
    future, past, posterior = measured.copy(), measured.copy(), measured.copy()
    for t in range(count - 2, -1, -1):
        _fuse(future[t + 1], measured[t], shape, VARIANCES_MM2[levels[t + 1]], future[t])
    for i in range(7):
        for j in range(6):
            posterior[0, i, j] = future[0, i, j]
    inverses, pulls, odds, sums = np.empty((ladder, 6, 6)), np.empty((ladder, 6)), np.empty(ladder), np.zeros((2, 6, 6))
    for t in range(1, count):
        best = -1e300
        for level in range(ladder):
            for i in range(6):
                for j in range(6):
                    inverses[level, i, j] = past[t - 1, i, j] + future[t, i, j] + VARIANCES_MM2[level] * shape[i, j]
            cost = np.log(_invert(inverses[level]))
            for i in range(6):
                pulls[level, i] = 0.0
                for j in range(6):
                    pulls[level, i] += inverses[level, i, j] * (future[t, 6, j] - past[t - 1, 6, j])
                cost += pulls[level, i] * (future[t, 6, i] - past[t - 1, 6, i])
            after = chain[level, levels[t + 1]] if t + 1 < count else 1.0
            odds[level] = np.log(chain[levels[t - 1], level] * after) - cost / 2
            best = max(best, odds[level])
        running = 0.0
        for level in range(ladder):
            running += np.exp(odds[level] - best)
            odds[level] = running
        level = 0
        while level < ladder - 1 and odds[level] < draws[t] * running:
            level += 1
        levels[t], size = level, VARIANCES_MM2[level]
        for i in range(6):
            for j in range(6):
                sums[0, i, j] += size * pulls[level, i] * pulls[level, j]
                sums[1, i, j] += size * inverses[level, i, j]
        _fuse(past[t - 1], future[t], shape, size, posterior[t])
        _fuse(past[t - 1], measured[t], shape, size, past[t])
    return posterior, sums


def _power(matrix: Array, exponent: float) -> Array:
    values, vectors = linalg.eigh(matrix)
    return (vectors * np.maximum(values, 1e-12) ** exponent) @ vectors.T


def _better_shape(shape: Array, sums: Array) -> Array:
    """A step that raises the marginal likelihood (Zhou et al. 2019), drawn a little toward a round shape."""
    seen = shape @ sums[0] @ shape + SHAPE_PRIOR_STEPS * np.eye(6) * np.trace(shape) / 6
    expected = sums[1] + SHAPE_PRIOR_STEPS * linalg.inv(shape)
    root, inverse_root = _power(expected, 0.5), _power(expected, -0.5)
    shape = inverse_root @ _power(root @ seen @ root, 0.5) @ inverse_root
    shape = (1 - ROUNDNESS) * shape + ROUNDNESS * np.trace(shape) / 6 * np.eye(6)
    return shape * np.clip(np.trace(shape), 2, 18) / np.trace(shape)


def smooth(parameters: Array, covariance: Array, known: Array, sweeps: int = 120) -> tuple[Array, Array]:
    """Posterior means and covariances from measured ones, about the head's centre. Rows not `known` are filled in.

    The result is the mean of `sweeps` sweeps. Up to as many come before them, to learn the model.
    """
    measured = np.concatenate([covariance * np.outer(LEVERS_MM, LEVERS_MM), (parameters * LEVERS_MM)[:, None]], axis=1)
    measured[~known] = np.vstack([UNKNOWN_MM2 * np.eye(6), measured[known, 6].mean(0)])
    random, ladder = np.random.default_rng(0), np.arange(len(VARIANCES_MM2))
    prior = 0.02 + 0.5 * 0.5 ** np.abs(ladder[:, None] - ladder)
    shape, levels, moves = np.eye(6), np.zeros(len(measured), np.int64), np.zeros_like(prior)
    first, second = np.zeros((len(measured), 6)), np.zeros((len(measured), 6, 6))
    learning = round(sweeps * np.clip(LEARNING_ROWS / len(measured), 0.25, 1))
    for sweep in range(learning + sweeps):
        chain = (prior + moves) / (prior + moves).sum(1, keepdims=True)
        posterior, sums = _sweep(measured, shape, chain, levels, random.random(len(levels)))
        levels[0] = levels[min(1, len(levels) - 1)]
        moves = np.bincount(levels[:-1] * len(ladder) + levels[1:], minlength=prior.size).reshape(prior.shape)
        shape = _better_shape(shape, sums)
        if sweep >= learning:
            first += posterior[:, 6] / sweeps
            second += (posterior[:, :6] + posterior[:, 6, :, None] * posterior[:, 6, None]) / sweeps
    return first / LEVERS_MM, (second - first[:, :, None] * first[:, None]) / np.outer(LEVERS_MM, LEVERS_MM)
