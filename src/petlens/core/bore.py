"""The space that a scanner's detectors enclose."""

from dataclasses import dataclass

import numpy as np

from petlens.core.compute import Array, each
from petlens.core.volume import Grid

FACETS = 5  # normals are merged on a grid this fine per unit, which leaves a cylinder 40 sides, and 0.3% too wide
RAYS_AT_ONCE = 1024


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
        return cls(outward, np.array([(positions_mm @ normal).max() for normal in outward]))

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

    def exits(self, starts_mm: Array, headings: Array, furthest_mm: float) -> Array:
        """For rays from inside, all (n, 3): the point at which each leaves, or is `furthest_mm` on."""
        starts_mm, headings = np.broadcast_arrays(starts_mm.astype(np.float32), headings.astype(np.float32))
        outward, distances_mm = self.outward.astype(np.float32), self.distances_mm.astype(np.float32)[:, None]

        def nearness(first: int) -> Array:
            gaps_mm = distances_mm - outward @ starts_mm[first : first + RAYS_AT_ONCE].T
            return (outward @ headings[first : first + RAYS_AT_ONCE].T / gaps_mm.clip(1e-3)).max(0)

        per_mm = np.concatenate(each(nearness, range(0, len(headings), RAYS_AT_ONCE)))
        return starts_mm + headings / per_mm.clip(1 / furthest_mm)[:, None]

    def normals(self, points_mm: Array) -> Array:
        """The outward normal of the wall nearest to each of (n, 3) points."""
        return self.outward[(points_mm @ self.outward.T - self.distances_mm).argmax(1)]
