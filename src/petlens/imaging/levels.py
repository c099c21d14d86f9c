"""Where an image's activity is, whatever its unit."""

import numpy as np
from scipy import ndimage

from petlens.core.compute import Array
from petlens.core.volume import Volume
from petlens.imaging.resampling import smooth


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
