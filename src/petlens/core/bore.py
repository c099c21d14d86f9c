"""The space that a scanner's detectors enclose."""

from dataclasses import dataclass

import numpy as np

from petlens.core.compute import Array, kernel
from petlens.core.volume import Grid

FACETS = 8  # normals are merged on a grid this fine per unit, which leaves a cylinder about 64 sides


@dataclass(frozen=True, eq=False)
class Bore:
    """The convex region of points x with `outward` @ x ≤ `distances_mm`: (planes, 3) and (planes,).

    It has a plane for each direction in which detectors face, so it runs on past the ends of a ring scanner.
    """

    outward: Array
    distances_mm: Array

    @classmethod
    def around(cls, positions_mm: Array, normals: Array) -> "Bore":
        outward = -normals[np.unique(np.round(FACETS * normals) @ (1, 100, 10_000), return_index=True)[1]].astype(float)
        return cls(outward, np.array([(positions_mm @ each).max() for each in outward]))

    def seen_through(self, matrix: Array) -> "Bore":
        """The same region in the coordinates that a 4 × 4 matrix takes into the scanner's."""
        return Bore(self.outward @ matrix[:3, :3], self.distances_mm - self.outward @ matrix[:3, 3])

    def shrunk(self, by_mm: float) -> "Bore":
        return Bore(self.outward, self.distances_mm - by_mm)

    def mask(self, grid: Grid) -> Array:
        """The voxels inside."""
        planes, (i, j, k) = self.seen_through(grid.affine), np.indices(grid.shape, sparse=True)
        low, high = np.full((2, *grid.shape[:2], 1), np.inf) * np.reshape([-1, 1], (2, 1, 1, 1))
        for (per_i, per_j, per_k), distance in zip(planes.outward, planes.distances_mm):
            bound = (distance - per_i * i - per_j * j) / (per_k or 1e-12)
            low, high = (np.maximum(low, bound), high) if per_k < 0 else (low, np.minimum(high, bound))
        return (low <= k) & (k <= high)

    def exits(self, starts_mm: Array, headings: Array, furthest_mm: float) -> tuple[Array, Array]:
        """For rays from inside, all (n, 3): where each leaves, or is `furthest_mm` on, and the outward normal there."""
        starts_mm, headings = (np.ascontiguousarray(each, float) for each in np.broadcast_arrays(starts_mm, headings))
        return _exits(starts_mm, headings, self.outward, self.distances_mm, float(furthest_mm))


@kernel
def _exits(starts: Array, headings: Array, outward: Array, distances: Array, furthest: float) -> tuple[Array, Array]:
    points, normals = starts.copy(), headings.copy()
    for n in range(len(starts)):
        nearest, left_by = furthest, -1
        for plane in range(len(distances)):
            x, y, z = outward[plane, 0], outward[plane, 1], outward[plane, 2]
            closing = x * headings[n, 0] + y * headings[n, 1] + z * headings[n, 2]
            gap = max(distances[plane] - x * starts[n, 0] - y * starts[n, 1] - z * starts[n, 2], 0.0)
            if gap < nearest * closing:
                nearest, left_by = gap / closing, plane
        for axis in range(3):
            points[n, axis] += nearest * headings[n, axis]
            if left_by >= 0:
                normals[n, axis] = outward[left_by, axis]
    return points, normals
