"""The head's pose in each volume of an MR series, relative to the first."""

import numpy as np
from scipy import ndimage

from petlens.core.compute import Array
from petlens.core.errors import InputError
from petlens.core.volume import Volume
from petlens.imaging.registration import correlation, register

SAME_CONTRAST = 0.85


class Realigner:
    def __init__(self, first: Volume) -> None:
        self.first = first
        soft = ndimage.gaussian_filter(first.data.astype(np.float32), 3 / first.grid.voxel_mm)
        head = soft > soft.min() + 0.25 * (np.percentile(soft, 97) - soft.min())
        if head.sum() < 100:
            raise InputError("the first MR volume shows no head")
        self.mask = ndimage.distance_transform_edt(~head, sampling=first.grid.voxel_mm) <= 8
        self.mask &= ndimage.binary_erosion(np.ones(head.shape, bool))  # the outer slices lose anatomy as it moves
        if self.mask.sum() < 100:
            raise InputError("the MR volumes have too few slices to register")

    def pose(self, volume: Volume) -> Array:
        """By correlation, or by mutual information for a volume of another contrast, such as M0."""
        matrix = register(self.first, volume, self.mask, (5.0, 2.0), True)
        if correlation(self.first, volume, self.mask, matrix) < SAME_CONTRAST:
            matrix = register(self.first, volume, self.mask, (5.0, 2.0), False)
        return matrix
