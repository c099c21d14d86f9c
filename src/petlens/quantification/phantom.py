"""The level of an image: that of a uniform phantom, or its ratio to another image of the same scan."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from petlens.core.errors import InputError
from petlens.core.volume import Volume
from petlens.imaging.levels import outline
from petlens.imaging.resampling import resample, smooth

DEPTH_MM = 20.0  # from the wall and from the scanner's ends, where the blur and the noise have no part
LEAST_ML = 100.0
EVEN_FWHM_MM = 20.0  # at which the spread is judged
MOST_SPREAD = 0.06  # that a phantom may have by its corrections' errors. A brain has 0.12 or more
NOISE_SPREAD = 100.0  # and this over the root of the prompts
SLABS = 8
AROUND_MM = 10.0  # two images are summed this far beyond the bright part, so that their resolutions do not matter


@dataclass(frozen=True, eq=False)
class Level:
    """The `mean` of the `interior`. Its `error` and the `spread` of the smoothed image are shares of it."""

    interior: Volume
    mean: float
    error: float
    spread: float


def uniform_level(image: Volume, axial_range_mm: tuple[float, float], prompts: int) -> Level:
    """The error is from the means of slabs along the axis, so it holds both noise and any trend."""
    heights_mm = image.grid.coordinates_mm()[2]
    body = outline(image, 0.5).data & (heights_mm > axial_range_mm[0]) & (heights_mm < axial_range_mm[1])
    interior = (
        ndimage.distance_transform_edt(np.pad(body, 1), sampling=image.grid.voxel_mm)[1:-1, 1:-1, 1:-1] > DEPTH_MM
    )
    if interior.sum() * image.grid.voxel_ml < LEAST_ML:
        raise InputError(
            f"under {LEAST_ML:g} ml of the activity lies {DEPTH_MM:g} mm deep: use a large, uniform phantom"
        )
    values = image.data[interior][np.argsort(heights_mm[interior], kind="stable")].astype(float)
    spread = float(smooth(image, EVEN_FWHM_MM).data[interior].std() / values.mean())
    if spread > np.hypot(MOST_SPREAD, NOISE_SPREAD / np.sqrt(prompts)):
        raise InputError(
            f"the activity varies by {spread:.0%}, so this is no uniform phantom; or else its attenuation map, "
            "`hardware` or `norm` is wrong or missing"
        )
    slabs = [part.mean() for part in np.array_split(values, SLABS)]
    error = np.std(slabs, ddof=1) / np.sqrt(SLABS) / values.mean()
    return Level(image.holding(interior), float(values.mean()), float(error), spread)


def relative_level(image: Volume, axial_range_mm: tuple[float, float], other: Volume) -> Level:
    """The ratio of two images' sums over the bright part and its surroundings, away from the ends of either.

    The error is from that ratio in slabs along the axis.
    """
    theirs, heights_mm = resample(other, image.grid), image.grid.coordinates_mm()[2]
    body, voxel_mm = outline(theirs, 0.5).data, image.grid.voxel_mm
    covered = resample(other.holding(np.ones_like(other.data)), image.grid).data > 0.999
    covered &= (heights_mm > axial_range_mm[0] + DEPTH_MM) & (heights_mm < axial_range_mm[1] - DEPTH_MM)
    near = covered & (ndimage.distance_transform_edt(~body, sampling=voxel_mm) < AROUND_MM)
    if (covered & body).sum() * image.grid.voxel_ml < LEAST_ML:
        raise InputError(f"under {LEAST_ML:g} ml of the activity lies in both images, away from the scanner's ends")
    pairs = np.column_stack([image.data[near], theirs.data[near]])[np.argsort(heights_mm[near], kind="stable")]
    own, other_sums = np.array([slab.sum(0, dtype=float) for slab in np.array_split(pairs, SLABS)]).T
    ratio = own.sum() / other_sums.sum()
    error = np.sqrt(SLABS) * np.std(own - ratio * other_sums, ddof=1) / own.sum()
    soft, soft_other = (smooth(each, EVEN_FWHM_MM).data[covered & body] for each in (image, theirs))
    return Level(
        image.holding(near), float(ratio), float(error), float((soft - ratio * soft_other).std() / soft.mean())
    )
