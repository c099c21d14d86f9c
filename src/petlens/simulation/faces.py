"""Which detector a photon reaches, in any arrangement of them."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from petlens.core.compute import Array, kernel
from petlens.core.scanner import Scanner

ELEVATIONS = 192  # of the map of directions, which has twice as many azimuths
NEIGHBOURS = 25  # per depth layer: the faces that are tried around a first guess
GUESSES = 3


@dataclass(frozen=True, eq=False)
class Faces:
    """`toward` maps a direction from the isocentre to the nearest detector, and `around` lists each one's neighbours.

    `frames` is (n, 4, 3): a face's middle, its normal, and its two axes over half of its size along each.
    """

    toward: Array
    around: Array
    frames: Array
    shares: Array

    @classmethod
    def of(cls, scanner: Scanner) -> "Faces":
        tree = KDTree(scanner.positions_mm / np.linalg.norm(scanner.positions_mm, axis=1, keepdims=True))
        turn, rise = np.pi * (np.indices((2 * ELEVATIONS, ELEVATIONS)) + 0.5) / ELEVATIONS - [[[np.pi]], [[np.pi / 2]]]
        directions = np.stack([np.cos(turn) * np.cos(rise), np.sin(turn) * np.cos(rise), np.sin(rise)], -1)
        layers = min(round(1 / scanner.shares[scanner.live].mean()), 4)
        around = tree.query(tree.data, min(NEIGHBOURS * layers, len(scanner)))[1].astype(np.int32)
        axes = [axis / (size_mm[:, None] / 2) for axis, size_mm in zip(scanner.face_axes, scanner.sizes_mm.T)]
        frames = np.stack([scanner.positions_mm, scanner.normals, *axes], 1).astype(np.float32)
        toward = tree.query(directions, distance_upper_bound=0.2)[1]  # a search of the open ends would be slow
        filled = ndimage.distance_transform_edt(toward == len(scanner), return_distances=False, return_indices=True)
        return cls(toward[tuple(filled)], around, frames, scanner.shares)

    def hit(self, starts_mm: Array, headings: Array, random: np.random.Generator) -> tuple[Array, Array]:
        """For (3, n) rays, the detector that counts each, or -1, and the distance to it in mm."""
        rays = np.ascontiguousarray(np.vstack([starts_mm, headings]).T, float)
        return _hit(rays, random.random(len(rays)), self.toward, self.around, self.frames, self.shares)


@kernel
def _crossing(ray: Array, frames: Array, detector: int) -> tuple[float, float, float]:
    """How far a ray goes to the plane of a face, or -1; and where it meets it, in half-sizes from the middle."""
    gap = closing = across = along = 0.0
    for axis in range(3):
        gap += (ray[axis] - frames[detector, 0, axis]) * frames[detector, 1, axis]
        closing -= ray[3 + axis] * frames[detector, 1, axis]
    distance = gap / closing if closing > 1e-3 else -1.0
    for axis in range(3):
        apart = ray[axis] + distance * ray[3 + axis] - frames[detector, 0, axis]
        across, along = across + apart * frames[detector, 2, axis], along + apart * frames[detector, 3, axis]
    return distance, across, along


@kernel
def _hit(rays: Array, draws: Array, toward: Array, around: Array, frames: Array, shares: Array) -> tuple[Array, Array]:
    detectors, distances = np.full(len(rays), -1, np.int64), np.zeros(len(rays))
    for n in range(len(rays)):
        ray, distance, guess = rays[n], 300.0, 0
        for _ in range(GUESSES):
            x, y, z = ray[0] + distance * ray[3], ray[1] + distance * ray[4], ray[2] + distance * ray[5]
            turn, rise = np.arctan2(y, x) / np.pi + 1, np.arctan2(z, np.hypot(x, y)) / np.pi + 0.5
            guess = toward[int(turn * (ELEVATIONS - 1e-6)), int(rise * (ELEVATIONS - 1e-6))]
            distance = abs(_crossing(ray, frames, guess)[0])
        left = draws[n]
        for detector in around[guess]:
            distance, across, along = _crossing(ray, frames, detector)
            if distance > 0 and abs(across) <= 1 and abs(along) <= 1:
                left -= shares[detector]
                if left < 0:
                    detectors[n], distances[n] = detector, distance
                    break
    return detectors, distances
