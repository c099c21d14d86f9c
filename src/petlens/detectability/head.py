"""The parts of a head that a plan needs and a user may lack, and the check that the parts given belong together."""

from collections.abc import Mapping

import numpy as np
from scipy import ndimage

from petlens.core.errors import InputError
from petlens.core.freesurfer import is_freesurfer
from petlens.core.regions import Regions
from petlens.core.volume import WATER_PER_CM, Grid, Volume
from petlens.imaging.resampling import resample, sample

SCALP_MM = 12.0  # CSF, skull and scalp together
NEGATIVE_UPTAKE = 0.25  # of the highest: partial-volume correction leaves CSF and air somewhat below zero
# FDG uptake relative to cortex, by FreeSurfer label. Cortical parcels (1000 to 2999, 11000 to 12999) are 1.
FDG = {
    0.0: (4, 5, 14, 15, 24, 43, 44, 72, 257, 130),
    0.1: (30, 62, 165, 258),
    0.25: (2, 41, 29, 61, 7, 46, 77, 78, 79, 80, 81, 82, 85, 251, 252, 253, 254, 255, 5001, 5002, 31, 63),
    0.55: (16, 28, 60, 173, 174, 175),
    0.65: (13, 52, 17, 53, 18, 54),
    0.8: (8, 47, 172),
    1.0: (3, 42, 9, 10, 48, 49, 11, 50, 26, 58),
    1.15: (12, 51),
}


def check_overlap(regions: Regions, activity: Volume, mumap: Volume | None) -> None:
    points_mm = regions.labels.grid.to_mm(np.concatenate(regions.voxels))
    points_mm = points_mm[:: len(points_mm) // 100_000 + 1]
    present = (sample(activity, points_mm) > 0.01 * activity.data[activity.data > 0].mean()).mean()
    if present < 0.5:
        raise InputError(
            f"the labels do not overlap the activity: only {present:.0%} of their volume holds any. "
            "Both must be in one space"
        )
    if mumap is not None and (inside := (sample(mumap, points_mm) > 0).mean()) < 0.8:
        raise InputError(f"the attenuation map covers only {inside:.0%} of the labels. Both must be in one space")


def painted_activity(regions: Regions, uptake: Mapping[int, float]) -> Volume:
    if missing := [str(index) for index in regions.indices if int(index) not in uptake]:
        listed = ", ".join(missing if len(missing) <= 8 else [*missing[:8], "…"])
        raise InputError(f"no uptake is given for {len(missing)} of the labels ({listed}); give 0 where there is none")
    values = np.array([uptake[int(index)] for index in regions.indices], float)
    if not values.max() > 0 or values.min() < -NEGATIVE_UPTAKE * values.max():
        raise InputError(f"the uptakes run from {values.min():g} to {values.max():g}; they must be positive")
    return regions.paint(np.maximum(values, 0))


def fdg_uptake(regions: Regions) -> dict[int, float]:
    """Typical FDG uptake for a FreeSurfer segmentation."""
    known = {label: uptake for uptake, labels in FDG.items() for label in labels}
    known |= dict.fromkeys([*range(1000, 3000), *range(11000, 13000)], 1.0) | dict.fromkeys(range(3000, 5000), 0.25)
    if not is_freesurfer(regions.indices.tolist()):
        raise InputError("give `activity` or `uptake`: the FDG default is only for whole FreeSurfer segmentations")
    return known


def water_around(regions: Regions, activity: Volume) -> Volume:
    """Water wherever there is clear activity, and up to `SCALP_MM` beyond the labels."""
    corners_mm = np.array([*regions.labels.bounds_mm(SCALP_MM + 4), *activity.bounds_mm(4)])
    grid = Grid.covering(corners_mm.min(0), corners_mm.max(0), 2.0)
    labelled = resample(regions.labels.holding(regions.labels.data != 0), grid).data
    reach_mm = ndimage.distance_transform_edt(labelled < labelled.max() / 2, sampling=2.0)
    values = resample(activity, grid).data
    active = values > 0.1 * np.percentile(values[values > 0], 95)
    filled = ndimage.binary_fill_holes((reach_mm <= SCALP_MM + 1) | active)
    return Volume(filled * np.float32(WATER_PER_CM), grid.affine)
