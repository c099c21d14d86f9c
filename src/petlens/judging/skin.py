"""Where the events put the skin, against where an attenuation map puts it.

In an image without attenuation correction, the skin is a bright rim with a steep fall outside it, whatever the tracer:
lines that graze the head are hardly attenuated. The fall is too faint to see voxel by voxel, so the image is averaged
over patches of the map's surface, by the distance from that surface.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage
from scipy.cluster.vq import vq

from petlens.core.compute import Array
from petlens.core.volume import WATER_PER_CM, Grid, Volume
from petlens.imaging.levels import filled_by_slice
from petlens.imaging.resampling import resample, sample, smooth
from petlens.model.em import Schedule, osem
from petlens.model.field import image_grid
from petlens.model.likelihood import Likelihood
from petlens.model.system import SystemModel

VOXEL_MM, EMISSION_PROMPTS = 3.0, 4e6
TRUSTED_SHARE = 0.2  # of the highest sensitivity: about 2 cm from the scanner's ends
STEP_MM, REACH_MM = 1.5, 27.0  # of a profile across the surface
BAND_MM = 4.5  # a fall is between the means over this much of a profile on either side
LEAST_FALL = 0.35  # as a natural logarithm; scatter and the image's own haze fall more gently than this
NOISE_GAIN = 12.0  # over the root of a band's counts: about three standard deviations of its mean, in such an image
PATCH_TRUES, PATCHES = 30_000, (8, 40)
FALL_MM = 2.2  # on a logarithmic scale, an edge blurred as in this image is steepest this far outside its true place
BRAIN_OVER_SKIN = 3.0  # a fall from this many times the level of the faintest ones is not the skin's
THIN_MM = 6.0  # a couch or head rest is at most about twice this thick


@dataclass(frozen=True, eq=False)
class Emission:
    """An image without attenuation correction, so owing nothing to the map.

    `sensitivity` is the counts per unit of the image in each voxel, and `trusted` marks those far enough from the
    scanner's ends to judge by.
    """

    image: Volume
    sensitivity: Array
    trusted: Array

    @classmethod
    def of(cls, model: SystemModel, blocks: Array, prompts: float = EMISSION_PROMPTS) -> "Emission":
        """`model` has no attenuation map."""
        assert model.head is not None
        blocks, wide = (
            model.scan.sample(blocks, prompts),
            ndimage.binary_dilation(model.head.data, iterations=2),
        )
        likelihood = Likelihood(model, blocks, image_grid(replace(model, head=model.head.holding(wide)), VOXEL_MM))
        image, seen = osem(likelihood, Schedule.of(model.scan, blocks, VOXEL_MM, 30)), likelihood.sensitivity
        return cls(image, seen * likelihood.seen, seen > TRUSTED_SHARE * seen.max())

    @property
    def trues(self) -> float:
        return float(np.vdot(self.image.data, self.sensitivity))


def body_of(mumap: Volume) -> Volume:
    """The largest body of tissue in a map on cubes along RAS: with its cavities filled, and without what it lies on."""
    tissue = mumap.data > WATER_PER_CM / 2
    filled = filled_by_slice(tissue)
    steps = max(round(THIN_MM / mumap.grid.voxel_mm[0]), 1)
    parts, count = ndimage.label(ndimage.binary_erosion(filled, iterations=steps, border_value=1))
    if count == 0:
        return mumap.holding(filled)
    core = parts == 1 + np.bincount(parts.ravel())[1:].argmax()
    return mumap.holding(filled & ndimage.binary_dilation(core, np.ones((3, 3, 3)), steps))


def _surface(mumap: Volume, grid: Grid) -> tuple[Array, Array]:
    """Points on the map's outer surface within a grid, with outward normals. Where the map ends is no surface."""
    near = resample(mumap, grid)
    body = body_of(near).data
    inner = ndimage.binary_erosion(body, border_value=1)
    share = np.where(inner, 1, np.clip(near.data / WATER_PER_CM, 0, 1) * ndimage.binary_dilation(body))
    rim, soft = body & ~inner, smooth(near.holding(share), 12).data
    normals = -np.array(np.gradient(soft))[:, rim].T
    normals /= np.linalg.norm(normals, axis=1, keepdims=True) + 1e-9
    points_mm, across_mm = grid.to_mm(np.argwhere(rim)), np.arange(-4.5, 6, STEP_MM)
    depth = sum(sample(near.holding(share), points_mm + each * normals) for each in across_mm)
    points_mm += normals * (across_mm[0] + STEP_MM * (depth - 0.5))[:, None]
    beyond = mumap.grid.to_indices(points_mm + STEP_MM * normals)
    kept = ((beyond > -0.5) & (beyond < np.array(mumap.grid.shape) - 0.5)).all(1)
    return points_mm[kept], normals[kept]


def _patches(points_mm: Array, count: int) -> Array:
    """A number for each point, by the nearest of `count` points that are spread as far apart as they can be."""
    centres_mm, apart_mm = [], -points_mm[:, 2]
    for _ in range(count):
        centres_mm.append(points_mm[apart_mm.argmax()])
        nearest, apart_mm = vq(points_mm, np.array(centres_mm))
    for _ in range(3):
        nearest = vq(points_mm, np.array([points_mm[nearest == each].mean(0) for each in np.unique(nearest)]))[0]
    return nearest


def _outermost_fall(counts: Array, exposure: Array, across_mm: Array) -> tuple[float, float]:
    """Where the profile `counts` / `exposure` last falls steeply, and the log of its level before that; or NaN."""
    band = round(BAND_MM / STEP_MM)
    counts, exposure = (np.convolve(each, np.ones(band), "valid") for each in (counts, exposure))
    level = np.log((counts + 1) / (exposure + 1e-30))
    inside, outside = slice(None, -band - 1), slice(band + 1, None)
    fall = (level[inside] - level[outside]) * (exposure[inside] > 0) * (exposure[outside] > 0)
    clear = fall > np.maximum(LEAST_FALL, NOISE_GAIN * np.sqrt(2 / ((counts[inside] + counts[outside]) / 2 + 1)))
    peaks = np.flatnonzero(clear & (fall == ndimage.maximum_filter1d(fall, 2 * band + 1)))
    if len(peaks) == 0:
        return np.nan, np.nan
    around = slice(max(peaks[-1] - 2, 0), peaks[-1] + 3)
    weights = np.maximum(fall[around] - fall[peaks[-1]] / 2, 0)
    return float(np.average(across_mm[band:-band][around], weights=weights)) - FALL_MM, float(level[peaks[-1]])


def skin_offsets_mm(emission: Emission, mumap: Volume) -> Array:
    """For each patch of the map's surface, how far outside it the events put the skin; NaN where they show none near.

    A patch is left out if its scalp is too faint to show, so that the fall is the brain's, well inside the surface.
    """
    image = emission.image
    points_mm, normals = _surface(mumap, image.grid)
    seen = sample(image.holding(emission.trusted.astype(np.float32)), points_mm) > 0.5
    points_mm, normals = points_mm[seen], normals[seen]
    count = int(np.clip(emission.trues / PATCH_TRUES, *PATCHES))
    if len(points_mm) < 10 * count:
        return np.full(1, np.nan)
    patch, across_mm = _patches(points_mm, count), np.arange(-REACH_MM, REACH_MM + 0.1, STEP_MM)
    voxels = STEP_MM / image.grid.voxel_mm[0] * 1.2  # that a sample stands for; a slanted surface has few rim voxels
    counts, exposure = (
        np.array([np.bincount(patch, sample(image.holding(table), points_mm + each * normals)) for each in across_mm]).T
        * voxels
        for table in (image.data * emission.sensitivity, emission.sensitivity)
    )
    offsets_mm, levels = np.array([_outermost_fall(*pair, across_mm) for pair in zip(counts, exposure)]).T
    if np.isnan(levels).all():
        return offsets_mm
    brain = (levels > np.nanpercentile(levels, 10) + np.log(BRAIN_OVER_SKIN)) & (offsets_mm < -BAND_MM)
    return offsets_mm[~brain]
