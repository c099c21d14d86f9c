"""The operators as scipy's `LinearOperator`, on flattened images. Each has an exact adjoint."""

import math
from collections.abc import Callable

import numpy as np
from scipy.sparse.linalg import LinearOperator

from petlens.core.compute import Array
from petlens.core.errors import InputError
from petlens.core.volume import Grid, Volume
from petlens.imaging.resampling import smooth
from petlens.operators.joseph import Projector

Map = Callable[[Array], Array]


def as_operator(forward: Map, adjoint: Map, takes: tuple[int, ...], gives: tuple[int, ...]) -> LinearOperator:
    """From a map between arrays of two shapes, and its transpose. Both work in single precision."""
    return LinearOperator(
        (math.prod(gives), math.prod(takes)),
        matvec=lambda flat: forward(np.asarray(flat, np.float32).reshape(takes)).astype(float).ravel(),
        rmatvec=lambda flat: adjoint(np.asarray(flat, np.float32).reshape(gives)).astype(float).ravel(),
        dtype=float,
    )


def line_projector(
    grid: Grid, starts_mm: Array, ends_mm: Array, tof_mm: Array | None = None, tof_sigma_mm: float | None = None
) -> LinearOperator:
    """Line integrals by Joseph's method, in the image's unit times mm. With time of flight they are per mm of line.

    Args:
        grid: the image's grid, in any orientation.
        starts_mm: (n, 3): one end of each line.
        ends_mm: (n, 3): the other.
        tof_mm: (n,): each event's distance from the middle of its line, toward the end.
        tof_sigma_mm: the standard deviation of that distance, as in `Scanner.tof_sigma_mm`.
    """
    if np.ndim(starts_mm) != 2 or not np.shape(starts_mm) == np.shape(ends_mm) == (len(starts_mm), 3):
        raise InputError("`starts_mm` and `ends_mm` must both have the shape (n, 3)")
    if (tof_mm is None) != (tof_sigma_mm is None) or (tof_mm is not None and np.shape(tof_mm) != (len(starts_mm),)):
        raise InputError("`tof_mm` needs a value for each line, and goes with `tof_sigma_mm`")
    if not (np.isfinite([starts_mm, ends_mm]).all() and (tof_mm is None or np.isfinite(tof_mm).all())):
        raise InputError("`starts_mm`, `ends_mm` and `tof_mm` must not hold NaN")
    projector, lines = Projector(grid, tof_sigma_mm), (np.transpose(starts_mm), np.transpose(ends_mm), tof_mm)
    return as_operator(
        lambda image: projector.forward(image, *lines),
        lambda values: projector.back(values, *lines),
        grid.shape,
        (len(starts_mm),),
    )


def gaussian_blur(grid: Grid, fwhm_mm: float) -> LinearOperator:
    """An even Gaussian, with zero beyond the grid. It is its own adjoint."""

    def blurred(image: Array) -> Array:
        return smooth(Volume(image, grid.affine), fwhm_mm).data

    return as_operator(blurred, blurred, grid.shape, grid.shape)


def transferred(image: Array, source: Grid, target: Grid) -> Array:
    """Between grids of cubes along RAS, by a tent as wide as the coarser voxel: interpolation, or its own average.

    The transpose is the transfer back, times the volume of a voxel of `source` over that of one of `target`.
    """
    own_mm, new_mm = source.voxel_mm[0], target.voxel_mm[0]
    for axis, size in enumerate(target.shape):
        shift_mm = source.affine[axis, 3] - target.affine[axis, 3]
        apart_mm = np.abs(own_mm * np.arange(len(image))[:, None] - new_mm * np.arange(size) + shift_mm)
        weights = np.maximum(1 - apart_mm / max(own_mm, new_mm), 0).round(6) * min(own_mm / new_mm, 1)
        image = np.tensordot(image, weights.astype(np.float32), (0, 0))
    return image
