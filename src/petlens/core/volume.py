"""An image that knows where it is."""

from dataclasses import dataclass

import numpy as np

from petlens.core.compute import Array
from petlens.core.poses import move

WATER_PER_CM = 0.096  # linear attenuation at 511 keV
MM_PER_CM = 10.0
MATTER_PER_CM = 0.02  # a fifth of water's attenuation: less is air, or the blur at the skin
FWHM_PER_SIGMA = 2.354820045  # of a Gaussian: √(8 ln 2)
SIGMA_PER_MAD = 1.4826  # its standard deviation over its median absolute deviation
MM3_PER_ML = 1000
LPS_SIGNS = np.array([-1, -1, 1])  # of DICOM's axes against RAS
LPS = np.diag([*LPS_SIGNS, 1.0])


@dataclass(frozen=True, eq=False)
class Grid:
    """`affine` maps voxel indices to RAS mm about the isocentre."""

    shape: tuple[int, ...]
    affine: Array

    @classmethod
    def centred(cls, shape: tuple[int, ...], voxel_mm: float, centre_mm: Array) -> "Grid":
        affine = np.diag([voxel_mm, voxel_mm, voxel_mm, 1.0])
        affine[:3, 3] = centre_mm - voxel_mm * (np.array(shape) - 1) / 2
        return cls(tuple(int(size) for size in shape), affine)

    @classmethod
    def covering(cls, low_mm: Array, high_mm: Array, voxel_mm: float) -> "Grid":
        """The smallest grid of cubes along the RAS axes that covers a box."""
        shape = np.maximum(np.ceil((high_mm - low_mm) / voxel_mm - 1e-4), 1).astype(int)
        return cls.centred(tuple(shape), voxel_mm, (low_mm + high_mm) / 2)

    def with_voxels(self, voxel_mm: float) -> "Grid":
        """For a grid along the RAS axes: the smallest one of such cubes that covers it, about the same centre."""
        return Grid.centred(tuple(np.ceil(self.voxel_mm * self.shape / voxel_mm - 1e-6)), voxel_mm, self.centre_mm)

    @property
    def voxel_mm(self) -> Array:
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def voxel_ml(self) -> float:
        return abs(float(np.linalg.det(self.affine[:3, :3]))) / MM3_PER_ML

    @property
    def centre_mm(self) -> Array:
        return self.to_mm((np.array([self.shape]) - 1) / 2)[0]

    def to_mm(self, indices: Array) -> Array:
        return move(self.affine, indices)

    def to_indices(self, points_mm: Array) -> Array:
        return move(np.linalg.inv(self.affine), points_mm)

    def coordinates_mm(self) -> Array:
        """(3, *shape): x, y and z of every voxel."""
        (i, j, k), m = np.ix_(*map(np.arange, self.shape)), self.affine[:3, :, None, None, None]
        return (m[:, 3] + m[:, 0] * i + m[:, 1] * j).astype(np.float32) + (m[:, 2] * k).astype(np.float32)


@dataclass(frozen=True, eq=False)
class Volume:
    """A 3-D array placed by an affine, in any axis order, voxel size or obliquity."""

    data: Array
    affine: Array

    @property
    def grid(self) -> Grid:
        return Grid(self.data.shape[:3], self.affine)

    def holding(self, data: Array) -> "Volume":
        return Volume(data, self.affine)

    def moved(self, matrix: Array) -> "Volume":
        return Volume(self.data, matrix @ self.affine)

    def bounds_mm(self, margin_mm: float = 0.0) -> tuple[Array, Array]:
        """Low and high RAS corners of the box around the voxels that are not zero."""
        filled = self.data != 0
        columns = filled.any(2)
        used = [np.flatnonzero(each) for each in (columns.any(1), columns.any(0), filled.any(0).any(0))]
        ends = [(along[0] - 0.5, along[-1] + 0.5) for along in used]
        corners_mm = self.grid.to_mm(np.array(np.meshgrid(*ends)).reshape(3, -1).T)
        return corners_mm.min(0) - margin_mm, corners_mm.max(0) + margin_mm

    def centroid_mm(self) -> Array:
        sums = [self.data.sum(axis=others, dtype=float) for others in ((1, 2), (0, 2), (0, 1))]
        return self.grid.to_mm(np.array([[np.arange(len(along)) @ along / along.sum() for along in sums]]))[0]
