"""From the path in ticks to the rows of a pose table."""

from dataclasses import replace

import numpy as np

from petlens.core.compute import Array
from petlens.core.poses import SURFACE_MM, Poses, spread_mm
from petlens.tracking.regression import during
from petlens.tracking.spans import edges_in_seconds

PER_SECOND = np.array([1, 3, 5, 10, 20])  # rows. With an odd number, one stays centred on the second
# Rows are short enough if they follow the path to this, or to this share of its own error, which they then widen by 3%.
TOLERANCE_MM, TOLERANCE_SHARE = 0.03, 0.25


def _linear(poses: Poses, times_s: Array) -> Array:
    return np.column_stack([np.interp(times_s, poses.middle_s, column) for column in poses.parameters.T])


def in_rows(path: Poses, edges_s: Array) -> Poses:
    """The mean pose between each two edges, with the ticks' mean covariance: their errors mostly go together."""
    rows = Poses(edges_s[:-1], np.diff(edges_s), np.zeros((len(edges_s) - 1, 6)))
    brief = rows.duration_s < 0.99 * np.interp(rows.middle_s, path.middle_s, path.duration_s)
    means = np.where(brief[:, None], _linear(path, rows.middle_s), during(path.edges_s, path.parameters, rows))
    if path.covariance is None or path.tracked is None:
        return replace(rows, parameters=means)
    rest = during(path.edges_s, np.column_stack([path.covariance.reshape(-1, 36), path.tracked]), rows)
    return Poses(rows.onset_s, rows.duration_s, means, rest[:, :-1].reshape(-1, 6, 6), rest[:, -1] > 1e-6)


def needed_edges_s(path: Poses) -> Array:
    """Whole seconds, in as few parts as let straight lines between the rows follow a path about the head's centre."""
    assert path.covariance is not None
    second, bare = path.middle_s.astype(int), replace(path, covariance=None)
    tolerance_mm = np.maximum(TOLERANCE_SHARE * spread_mm(path.covariance), TOLERANCE_MM)
    most, steps = np.bincount(second).clip(max=PER_SECOND[-1]), np.zeros(second[-1] + 1, int)
    while True:
        rows = in_rows(bare, edges_s := edges_in_seconds(PER_SECOND[steps], path.edges_s[-1]))
        apart_mm = np.linalg.norm((_linear(rows, path.middle_s) - path.parameters) * SURFACE_MM, axis=1)
        coarse = (np.bincount(second, apart_mm > tolerance_mm) > 0) & (PER_SECOND[steps] < most)
        if not coarse.any():
            return edges_s
        steps += coarse
