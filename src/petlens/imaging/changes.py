"""Small changes to an image that fits allow for. `places` is (3, *shape): each voxel's position about the head."""

from collections.abc import Iterable
from itertools import combinations_with_replacement

import numpy as np
from scipy import ndimage

from petlens.core.compute import Array

HEAD_RADIUS_MM = np.float32(80)


def polynomials(places: Array) -> list[Array]:
    """The 19 products of one to three coordinates."""
    return [np.prod(axes, axis=0) for degree in (1, 2, 3) for axes in combinations_with_replacement(places, degree)]


def slopes_back(image: Array, step_mm: float) -> list[Array]:
    """Minus an image's gradient, to sixth order: how each voxel changes per mm that the object moves."""
    taps = np.array([1, -9, 45, 0, -45, 9, -1]) / (60 * step_mm)
    return [ndimage.correlate1d(image, taps, axis, mode="nearest") for axis in range(3)]


def rigid_motions(gradient: Iterable[Array], places: Array) -> list[Array]:
    """From an image's gradient, its change with each of the six pose parameters of the point where it is read."""
    (gx, gy, gz), (x, y, z) = gradient, places
    return [gx, gy, gz, y * gz - z * gy, z * gx - x * gz, x * gy - y * gx]
