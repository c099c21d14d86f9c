"""From crystals given as boxes to detectors: which way each faces, and where and how often photons stop in it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from petlens.core.compute import Array
from petlens.core.errors import InputError

STOPPING_PER_MM = 0.087  # LSO at 511 keV. LYSO, GSO and BGO lie from 0.07 to 0.096, which moves a line's end by 0.8 mm
MOST_LAYERS = 16
LAYER_GAP_MM = 1.0  # for glue and a light guide


@dataclass(frozen=True, eq=False)
class Crystals:
    """Boxes: `centres_mm` and `normals` are (n, 3), `sizes_mm` is (n, 2) as in `Scanner`, and `depths_mm` is (n,)."""

    centres_mm: Array
    normals: Array
    sizes_mm: Array
    depths_mm: Array

    @classmethod
    def placed(cls, kinds: list[tuple[Array, Array, Array]]) -> "Crystals":
        """Each kind is copies of one box: its (8, 3) corners, (n, 3, 3) rotations and (n, 3) shifts.

        A box's depth is along whichever of its edges points best toward the middle of them all. A long barrel is first
        squeezed to a round shape, or its far ends would seem to face along the axis.
        """
        centres_mm = [turns @ corners_mm.mean(0) + shifts_mm for corners_mm, turns, shifts_mm in kinds]
        x, y, z = (all_mm := np.vstack(centres_mm)).T
        squeeze = min(np.hypot(x, y).mean() / (2 * z.std() + 1e-9), 1)
        faces = [
            _faces(corners_mm, turns, ((0, 0, z.mean()) - own_mm) * (1, 1, squeeze))
            for (corners_mm, turns, _), own_mm in zip(kinds, centres_mm)
        ]
        return cls(all_mm, *map(np.concatenate, zip(*faces)))

    def _at_depth(self, depths_mm: Array | float) -> Array:
        return self.centres_mm + self.normals * (self.depths_mm / 2 - depths_mm)[:, None]

    @property
    def interactions_mm(self) -> Array:
        """The mean point at which photons stop: 1/μ − d / (e^(μd) − 1) into a crystal of depth d, so 8.3 of 25 mm."""
        return self._at_depth(1 / STOPPING_PER_MM - self.depths_mm / np.expm1(STOPPING_PER_MM * self.depths_mm))

    @cached_property
    def shares(self) -> Array:
        """e^(−μa) (1 − e^(−μd)) for a crystal behind a depth a of others, over that of the deepest whole stack."""
        apart_mm, ahead = KDTree(self._at_depth(self.depths_mm)).query(self._at_depth(0.0), 2)
        nearer_mm = ((self.centres_mm[ahead] - self.centres_mm[:, None]) * self.normals[:, None]).sum(2)
        touching = apart_mm < np.hypot(np.linalg.norm(self.sizes_mm, axis=1) / 2, LAYER_GAP_MM)[:, None]
        behind = touching & (nearer_mm > self.depths_mm[:, None] / 2)
        ahead, covered_mm = ahead[np.arange(len(ahead)), behind.argmax(1)], np.zeros(len(ahead))
        for _ in range(MOST_LAYERS):
            covered_mm = (covered_mm + self.depths_mm)[ahead] * behind.any(1)
        stopped = np.exp(-STOPPING_PER_MM * covered_mm) * np.expm1(-STOPPING_PER_MM * self.depths_mm)
        return np.minimum(stopped / np.expm1(-STOPPING_PER_MM * (covered_mm + self.depths_mm).max()), 1)


def _faces(corners_mm: Array, turns: Array, inward_mm: Array) -> tuple[Array, Array, Array]:
    """The normals, sizes and depths of one kind of box."""
    lengths_mm = np.linalg.norm(edges_mm := _edges_mm(corners_mm), axis=1)
    if not (np.abs(inward_mm).max() < 2000 and lengths_mm.min() > 0 and lengths_mm.max() < 2000):
        raise InputError("the detectors have no size, or lie over 2 m from the centre: lengths must be in mm")
    axes = np.einsum("nij,kj->kni", turns, edges_mm / lengths_mm[:, None])
    facing = (axes * inward_mm).sum(2)
    depth = int(np.abs(facing).mean(1).argmax())
    across = sorted({0, 1, 2} - {depth}, key=lambda edge: np.abs(axes[edge, :, 2]).mean())
    normals = np.where(facing[depth, :, None] < 0, -1, 1) * axes[depth]
    return normals, np.tile(lengths_mm[across], (len(turns), 1)), np.full(len(turns), lengths_mm[depth])


def _edges_mm(corners_mm: Array) -> Array:
    """(3, 3): a box's three edges from its first corner, however its corners are ordered or it is turned."""
    rays_mm = corners_mm[1:] - corners_mm[0]
    rays_mm = rays_mm[np.argsort(np.linalg.norm(rays_mm, axis=1))]
    off_plane_mm3 = np.abs(rays_mm @ np.cross(rays_mm[0], rays_mm[1]))
    return rays_mm[[0, 1, int(np.argmax(off_plane_mm3 > off_plane_mm3.max() / 2))]]
