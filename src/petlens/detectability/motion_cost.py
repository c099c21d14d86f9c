"""What ignoring the motion costs. It averages the expected counts over the poses, which can only lose information."""

from dataclasses import replace

import numpy as np

from petlens.core.compute import Array
from petlens.core.poses import to_matrices, to_parameters
from petlens.core.volume import Grid, Volume
from petlens.detectability.analysis import SPAN_MARGIN_MM, Analysis
from petlens.detectability.counts import CountModel
from petlens.detectability.fisher import Patterns, information
from petlens.imaging.resampling import resample

DIRECTIONS = 84  # a ratio converges sooner than its two parts
AVERAGED_MM = 4.0  # the rest of the head only sets the noise, so it need not be sharp


def _span_mm(volume: Volume, matrices: Array, margin_mm: float) -> tuple[Array, Array]:
    corners_mm = np.array([corner for matrix in matrices for corner in volume.moved(matrix).bounds_mm(margin_mm)])
    return corners_mm.min(0), corners_mm.max(0)


def _averaged(volume: Volume, matrices: Array, shares: Array) -> Volume:
    coarse = resample(volume, Grid.covering(*volume.bounds_mm(AVERAGED_MM), AVERAGED_MM))
    grid = Grid.covering(*_span_mm(coarse, matrices, 0), AVERAGED_MM)
    moved = [share * resample(coarse.moved(matrix), grid).data for matrix, share in zip(matrices, shares)]
    return Volume(np.array(moved, np.float32).sum(0), grid.affine)


def dose_kept(analysis: Analysis, matrices: Array, shares: Array) -> Array:
    """For each region's subregion: its information with the poses ignored, over that of a head still at their mean."""
    head, plan, whole = analysis.head, analysis.plan, analysis.patterns
    if len(matrices) == 1 or len(analysis.parents) == 0:
        return analysis.by_parent(np.ones(len(analysis.parents)))
    parts = slice(whole.regions, None)
    patterns = Patterns(whole.grid, whole.voxels[parts], whole.shapes[parts], whole.uptakes[parts], 0)
    activity = head.activity.holding(head.activity.data / head.activity.data.max())
    found, scatter = [], None  # which is too smooth to differ between the two
    for poses in ((matrices, shares), (to_matrices(shares @ to_parameters(matrices))[None], np.ones(1))):
        volumes = _averaged(activity, *poses), _averaged(head.mumap, *poses)
        span_mm = _span_mm(head.regions.labels, poses[0], SPAN_MARGIN_MM)
        model = CountModel.of(analysis.model, *volumes, span_mm, replace(plan, directions=DIRECTIONS), scatter)
        scatter = model.model.scatter
        found.append(np.diag(information(model, replace(patterns, poses=poses), np.empty((0, 3)), 1.0).fisher))
    return analysis.by_parent(np.minimum(found[0] / np.where(found[1] > 0, found[1], np.nan), 1))
