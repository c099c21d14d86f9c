"""Rigid poses: x(t) = Rz(rot_z) Ry(rot_y) Rx(rot_x) x + trans, in RAS mm about the isocentre."""

import warnings
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from petlens.core.compute import Array
from petlens.core.errors import InputError

PARAMETERS = ("trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z")
LEVERS_MM = np.array([1, 1, 1, 65.0, 65.0, 65.0])  # turns each parameter into mm at the surface of the brain
SURFACE_MM = LEVERS_MM * np.sqrt([1, 1, 1, 2 / 3, 2 / 3, 2 / 3])  # and into a root mean square over that surface
BRAIN_SEMI_AXES_MM = (60.0, 75.0, 55.0)  # of an adult's, to the middle of the cortex


def to_matrices(parameters: Array) -> Array:
    """(..., 6) parameters in mm and radians to (..., 4, 4) matrices."""
    parameters = np.moveaxis(np.asarray(parameters, float), -1, 0)
    (x, y, z), (cx, cy, cz), (sx, sy, sz), zero = (
        parameters[:3],
        np.cos(parameters[3:]),
        np.sin(parameters[3:]),
        0 * parameters[0],
    )
    rows = [
        [cz * cy, cz * sy * sx - sz * cx, cz * sy * cx + sz * sx, x],
        [sz * cy, sz * sy * sx + cz * cx, sz * sy * cx - cz * sx, y],
        [-sy, cy * sx, cy * cx, z],
        [zero, zero, zero, zero + 1],
    ]
    return np.ascontiguousarray(np.moveaxis(np.array(rows), (0, 1), (-2, -1)))


def to_parameters(matrices: Array) -> Array:
    """The inverse of `to_matrices`, for rotations under 90° about y."""
    m = np.asarray(matrices, float)
    rot_x = np.arctan2(m[..., 2, 1], m[..., 2, 2])
    rot_y = np.arctan2(-m[..., 2, 0], np.hypot(m[..., 0, 0], m[..., 1, 0]))
    rot_z = np.arctan2(m[..., 1, 0], m[..., 0, 0])
    return np.stack([m[..., 0, 3], m[..., 1, 3], m[..., 2, 3], rot_x, rot_y, rot_z], -1)


def translation(shift_mm: Array) -> Array:
    matrix = np.eye(4)
    matrix[:3, 3] = shift_mm
    return matrix


def about(matrices: Array, centre_mm: Array) -> Array:
    """The same turns and shifts, made about a centre and not about the origin."""
    return translation(centre_mm) @ matrices @ translation(-centre_mm)


def move(matrices: Array, points_mm: Array) -> Array:
    """Apply (..., 4, 4) matrices to (n, 3) points, giving (..., n, 3)."""
    return points_mm @ np.swapaxes(matrices[..., :3, :3], -1, -2) + matrices[..., None, :3, 3]


def brain_points_mm(centre_mm: Array) -> Array:
    """26 points on a brain-sized ellipsoid, which stand in for region centroids when there are no labels."""
    directions = np.delete(np.indices((3, 3, 3)).reshape(3, -1).T - 1.0, 13, axis=0)
    return centre_mm + directions / np.linalg.norm(directions, axis=1, keepdims=True) * BRAIN_SEMI_AXES_MM


def displacement_mm(one: Array, other: Array, points_mm: Array) -> Array:
    """The largest distance between where two sets of pose matrices put the same points."""
    return np.linalg.norm(move(one, points_mm) - move(other, points_mm), axis=-1).max(-1)


def spread_mm(covariance: Array) -> Array:
    """From (..., 6, 6) covariances, the root mean square error of a point 65 mm from the centre of rotation."""
    variances = np.einsum("...ii->...i", covariance)
    return np.sqrt(variances[..., :3].sum(-1) + variances[..., 3:].sum(-1) * LEVERS_MM[3] ** 2 * 2 / 3)


def clustered(parameters: Array, tolerance_mm: float = 0.5, most: int = 32) -> tuple[Array, Array]:
    """A few matrices that stand for many poses, to a root mean square error, and the share that each stands for."""
    from scipy.cluster.vq import kmeans2

    poses_mm = parameters * LEVERS_MM
    centres_mm, nearest = poses_mm.mean(0, keepdims=True), np.zeros(len(poses_mm), int)
    while len(centres_mm) < most:
        apart = ((poses_mm - centres_mm[nearest]) ** 2).sum(1)
        if apart.mean() < tolerance_mm**2:
            break
        with warnings.catch_warnings(action="ignore"):  # of an empty cluster, which is dropped below
            centres_mm, nearest = kmeans2(poses_mm, np.vstack([centres_mm, poses_mm[apart.argmax()]]), minit="matrix")
    shares = np.bincount(nearest, minlength=len(centres_mm)) / len(nearest)
    return to_matrices(centres_mm[shares > 0] / LEVERS_MM), shares[shares > 0]


@dataclass(frozen=True, eq=False)
class Poses:
    """The head's mean pose over each of a rising series of intervals, which may leave gaps.

    `parameters` is (n, 6), in the order of `PARAMETERS`. `covariance` is (n, 6, 6) where the method gives one, and
    `tracked` is false for an interval whose pose was carried over from its neighbours.
    """

    onset_s: Array
    duration_s: Array
    parameters: Array
    covariance: Array | None = None
    tracked: Array | None = None

    def __post_init__(self) -> None:
        if not len(self.onset_s) == len(self.duration_s) == len(self.parameters):
            raise InputError(f"there are {len(self.onset_s)} times for {len(self.parameters)} poses")

    @classmethod
    def still(cls, duration_s: float) -> "Poses":
        return cls(np.zeros(1), np.array([duration_s]), np.zeros((1, 6)))

    @classmethod
    def joined(cls, parts: list["Poses"]) -> "Poses":
        """One after another. All must have their covariance, and say what was tracked."""
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def __len__(self) -> int:
        return len(self.onset_s)

    def __getitem__(self, rows: Array | slice) -> "Poses":
        extras = [None if extra is None else extra[rows] for extra in (self.covariance, self.tracked)]
        return Poses(self.onset_s[rows], self.duration_s[rows], self.parameters[rows], *extras)

    @property
    def middle_s(self) -> Array:
        return self.onset_s + self.duration_s / 2

    @property
    def edges_s(self) -> Array:
        """For rows that adjoin."""
        return np.append(self.onset_s, self.onset_s[-1] + self.duration_s[-1])

    @property
    def matrices(self) -> Array:
        return to_matrices(self.parameters)

    @property
    def standard_errors(self) -> Array | None:
        return None if self.covariance is None else np.sqrt(np.einsum("nii->ni", self.covariance))

    def at(self, times_s: Array) -> Array:
        """Parameters at any times: a row holds until 1 s from its ends, or its middle, and blends linearly beyond."""
        knots_s, columns = self._knots
        return np.stack([np.interp(times_s, knots_s, column) for column in columns], -1)

    @cached_property
    def _knots(self) -> tuple[Array, Array]:
        hold_s = np.maximum(self.duration_s / 2 - 1, 0)
        knots_s = np.maximum.accumulate(np.column_stack([self.middle_s - hold_s, self.middle_s + hold_s]).ravel())
        return knots_s, np.repeat(self.parameters.T, 2, axis=1)

    def composed(self, left: Array, right: Array) -> "Poses":
        """The poses `left @ pose @ right`, with their covariance carried along. `left` may differ by row."""
        parameters = to_parameters(left @ self.matrices @ right)
        covariance = self.covariance
        if covariance is not None:
            nudged = to_parameters(
                left[..., None, :, :] @ to_matrices(self.parameters[:, None] + 1e-6 * np.eye(6)) @ right
            )
            slopes = (nudged - parameters[:, None]) / 1e-6
            covariance = np.swapaxes(slopes, 1, 2) @ covariance @ slopes
        return Poses(self.onset_s, self.duration_s, parameters, covariance, self.tracked)

    def mean_over(self, start_s: float, stop_s: float) -> Array:
        """The mean pose of a window as a matrix, from the tracked rows in it."""
        overlap_s = np.minimum(self.onset_s + self.duration_s, stop_s) - np.maximum(self.onset_s, start_s)
        weights = np.maximum(overlap_s, 0) * (1 if self.tracked is None else self.tracked)
        if not weights.any():
            raise InputError(f"no pose is known in the reference window {start_s:g}:{stop_s:g} s")
        return to_matrices(np.average(self.parameters, axis=0, weights=weights))

    def relative_to(self, start_s: float, stop_s: float) -> "Poses":
        """The same motion, with the mean position over a window as the reference."""
        return self.composed(np.eye(4), np.linalg.inv(self.mean_over(start_s, stop_s)))
