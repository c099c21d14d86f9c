"""Small balls, the shape of change that maps and audits look for."""

import numpy as np
from scipy import fft

from petlens.core.compute import Array
from petlens.core.volume import Volume


def ball_radius_mm(volume_ml: float) -> float:
    return float((750 * volume_ml / np.pi) ** (1 / 3))


def ball(volume_ml: float, voxel_mm: float) -> Array:
    """A cube of odd size that holds the share of each voxel inside the ball."""
    radius = ball_radius_mm(volume_ml) / voxel_mm
    reach = int(radius) + 1
    shares = np.clip(radius + 0.5 - np.linalg.norm(np.indices((2 * reach + 1,) * 3) - reach, axis=0), 0, 1)
    return (shares * (1000 * volume_ml / voxel_mm**3 / shares.sum())).astype(np.float32)


def convolve(data: Array, pattern: Array) -> Array:
    """The full convolution, perhaps with zeros after it."""
    size = [fft.next_fast_len(a + b - 1, True) for a, b in zip(data.shape, pattern.shape)]
    return fft.irfftn(fft.rfftn(data, size) * fft.rfftn(pattern, size), size)


def filtered(volume: Volume, pattern: Array) -> Volume:
    """The convolution with a pattern of odd size, on the volume's own grid."""
    middle = tuple(slice(reach // 2, reach // 2 + size) for reach, size in zip(pattern.shape, volume.data.shape))
    return volume.holding(convolve(volume.data, pattern)[middle].astype(np.float32))


def ball_means(volume: Volume, volume_ml: float) -> Volume:
    """The mean over a ball about each voxel. The voxels must be cubes."""
    shares = ball(volume_ml, volume.grid.voxel_mm[0])
    return filtered(volume, shares / shares.sum())
