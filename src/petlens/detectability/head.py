"""A head to plan a scan for: regions, activity and attenuation, checked against each other and the scanner."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage

from petlens.core.compute import Array
from petlens.core.errors import InputError
from petlens.core.regions import Regions
from petlens.core.scanner import Scanner
from petlens.core.volume import WATER_PER_CM, Grid, Volume
from petlens.imaging.resampling import resample, sample

SCALP_MM = 12.0
# FDG uptake relative to cortex, by FreeSurfer label. Cortical parcels (1000 to 2999, 11000 to 12999) are 1.
FDG = {
    0.0: (4, 5, 14, 15, 24, 43, 44, 72, 257, 130),
    0.1: (30, 62, 165, 258),
    0.25: (2, 41, 7, 46, 77, 78, 79, 80, 81, 82, 85, 251, 252, 253, 254, 255, 5001, 5002, 31, 63),
    0.55: (16, 28, 60, 173, 174, 175),
    0.65: (13, 52, 17, 53, 18, 54),
    0.8: (8, 47, 172),
    1.0: (3, 42, 9, 10, 48, 49, 11, 50, 26, 58),
    1.15: (12, 51),
}


@dataclass(frozen=True, eq=False)
class Head:
    regions: Regions
    activity: Volume
    mumap: Volume

    def moved(self, matrix: Array) -> "Head":
        return Head(self.regions.moved(matrix), self.activity.moved(matrix), self.mumap.moved(matrix))

    @cached_property
    def activity_by_region(self) -> list[Array]:
        """The activity at each voxel of each region."""
        grid = self.regions.labels.grid
        return [sample(self.activity, grid.to_mm(voxels)) for voxels in self.regions.voxels]

    def check_overlap(self) -> None:
        values = np.concatenate(self.activity_by_region)
        present = (values > 0.01 * self.activity.data[self.activity.data > 0].mean()).mean()
        if present < 0.5:
            raise InputError(
                f"the labels do not overlap the activity: only {present:.0%} of their volume holds any. "
                "Both must be in one space"
            )
        grid = self.regions.labels.grid
        inside = (sample(self.mumap, grid.to_mm(np.concatenate(self.regions.voxels)[::7])) > 0).mean()
        if self.mumap.data.any() and inside < 0.8:
            raise InputError(f"the attenuation map covers only {inside:.0%} of the labels. Both must be in one space")

    def in_view(self, scanner: Scanner) -> Array:
        """For each region, whether most of it lies in the field of view."""
        low_mm, high_mm = scanner.cylinder.axial_range_mm
        places = (self.regions.labels.grid.to_mm(voxels).T for voxels in self.regions.voxels)
        inside = [(np.hypot(x, y) < scanner.fov_radius_mm) & (low_mm < z) & (z < high_mm) for x, y, z in places]
        return np.array([each.mean() > 0.5 for each in inside])


def painted_activity(regions: Regions, uptake: Mapping[int, float]) -> Volume:
    if missing := [str(index) for index in regions.indices if int(index) not in uptake]:
        listed = ", ".join(missing[:8]) + ", …" * (len(missing) > 8)
        raise InputError(f"no uptake is given for {len(missing)} of the labels ({listed}); give 0 where there is none")
    values = np.array([uptake[int(index)] for index in regions.indices], float)
    if not values.max() > 0 or values.min() < -0.05 * values.max():
        raise InputError(f"the uptakes run from {values.min():g} to {values.max():g}; they must be positive")
    return regions.paint(np.maximum(values, 0))


def fdg_uptake(regions: Regions) -> dict[int, float]:
    """Typical FDG uptake for a FreeSurfer segmentation."""
    known = {label: uptake for uptake, labels in FDG.items() for label in labels}
    known |= dict.fromkeys([*range(1000, 3000), *range(11000, 13000)], 1.0) | dict.fromkeys(range(3000, 5000), 0.25)
    present = set(regions.indices.tolist())
    if not (present <= set(known) and {17, 53, 12, 51} <= present):
        raise InputError("give --activity or --uptake: the FDG default is only for whole FreeSurfer segmentations")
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
