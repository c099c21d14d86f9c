"""The part of a region, of a given volume, that lies nearest its deepest point."""

import numpy as np
from scipy import ndimage

from petlens.core.compute import Array
from petlens.core.volume import Grid


def subregion(grid: Grid, voxels: Array, volume_ml: float) -> Array | None:
    """Which of a region's voxels belong to it, or None if the region is smaller.

    Ties are broken by position in space, so the order in which an image stores its axes makes no difference.
    """
    count = max(round(volume_ml / grid.voxel_ml), 1)
    if count > len(voxels):
        return None
    local = tuple((voxels - voxels.min(0) + 1).T)
    mask = np.zeros(np.ptp(voxels, axis=0) + 3, bool)
    mask[local] = True
    depth_mm = ndimage.distance_transform_edt(mask, sampling=grid.voxel_mm)[local]
    points_mm = grid.to_mm(voxels)
    deepest_mm = points_mm[depth_mm > depth_mm.max() - 1e-3]
    centre_mm = deepest_mm[_nearest_first(deepest_mm, points_mm.mean(0))[0]]
    return np.sort(_nearest_first(points_mm, centre_mm)[:count])


def _nearest_first(points_mm: Array, centre_mm: Array) -> Array:
    away_mm = points_mm - centre_mm
    keys = np.round(np.column_stack([away_mm, np.linalg.norm(away_mm, axis=1)]) * 500 + 0.137)
    return np.lexsort(keys.T)
