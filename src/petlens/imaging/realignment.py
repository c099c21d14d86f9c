"""The head's pose in each volume of an MR series, relative to the first."""

import numpy as np
from scipy import ndimage

from petlens.core.compute import Array
from petlens.core.errors import InputError
from petlens.core.volume import Volume
from petlens.imaging.registration import correlation, register

DETAIL_MM = 3.0  # the standard deviation of the neighbourhood within which brightness and contrast are evened out
FLAT_SHARE = 0.05  # of the head's brightness: fainter detail is noise, and is not raised
SAME_DETAIL = 0.5  # the correlation below which two volumes' edges do not even run the same way


def _detail(volume: Volume) -> Volume:
    """(x − local mean) / local spread. Inflow and relaxation change a tissue's brightness, but not its edges."""
    data, sigma = volume.data.astype(np.float32), DETAIL_MM / volume.grid.voxel_mm
    detail = data - ndimage.gaussian_filter(data, sigma, mode="nearest")
    floor = np.float32(FLAT_SHARE * np.percentile(data, 95) + 1e-6 * np.abs(data).max()) ** 2 + np.float32(1e-30)
    return volume.holding(detail / np.sqrt(ndimage.gaussian_filter(detail**2, sigma, mode="nearest") + floor))


class Realigner:
    def __init__(self, first: Volume) -> None:
        self.first, self._detail = first, _detail(first)
        soft = ndimage.gaussian_filter(first.data.astype(np.float32), 3 / first.grid.voxel_mm)
        head = soft > soft.min() + 0.25 * (np.percentile(soft, 97) - soft.min())
        if head.sum() < 100:
            raise InputError("the first MR volume shows no head")
        self.mask = ndimage.distance_transform_edt(~head, sampling=first.grid.voxel_mm) <= 8
        self.mask &= ndimage.binary_erosion(np.ones(head.shape, bool))  # the outer slices lose anatomy as it moves
        if self.mask.sum() < 100:
            raise InputError("the MR volumes have too few slices to register")

    def pose(self, volume: Volume) -> Array:
        """By the correlation of local detail, or by mutual information where contrast is reversed, as in some M0s."""
        detail, rough = _detail(volume), register(self.first, volume, self.mask, (4.0,), True, samples=4000)
        matrix = register(self._detail, detail, self.mask, (1.5,), True, rough)
        if correlation(self._detail, detail, self.mask, matrix) < SAME_DETAIL:
            matrix = register(self.first, volume, self.mask, (5.0, 2.0), False)
        return matrix
