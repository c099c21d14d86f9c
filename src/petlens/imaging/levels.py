"""Where an image's activity is, whatever its unit."""

import numpy as np
from scipy import ndimage

from petlens.core.compute import Array
from petlens.core.volume import Volume
from petlens.imaging.resampling import smooth

CROWN_MM = 70.0  # the top of a head, down to about its widest part


def activity_quantile(data: Array, share: float) -> float:
    """The value below which `share` of the activity lies. Neither a small hot spot nor a wide haze moves it far."""
    ranked = np.sort(data, axis=None)
    running = np.cumsum(ranked, dtype=float)
    return float(ranked[np.searchsorted(running, share * running[-1])])


def bright(pet: Volume, share: float) -> Array:
    """The voxels above a share of the typical level, which is the one that half of the activity exceeds."""
    return pet.data > share * activity_quantile(pet.data, 0.5)


def outline(pet: Volume, share: float) -> Volume:
    """The largest connected body of `bright` activity, with its holes filled."""
    parts = ndimage.label(bright(smooth(pet, 8), share))[0]
    body = parts == 1 + np.bincount(parts.ravel())[1:].argmax()
    return pet.holding(ndimage.binary_fill_holes(ndimage.binary_closing(body, iterations=3) | body))


def crown_mm(body: Volume) -> Array:
    """The middle of the top of a head or brain, which a mask shows however much of the body it holds."""
    points_mm = body.grid.to_mm(np.argwhere(body.data))
    return points_mm[points_mm[:, 2] > points_mm[:, 2].max() - CROWN_MM].mean(0)


def filled_by_slice(mask: Array) -> Array:
    """The mask with the holes in each transverse slice filled, even those that open upward or downward."""
    return ndimage.binary_fill_holes(mask, ndimage.generate_binary_structure(2, 1)[..., None])
