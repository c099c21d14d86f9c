"""A user's labels, placed on an image of the scan."""

import numpy as np

from petlens.core.errors import InputError
from petlens.core.regions import Regions
from petlens.core.volume import Volume
from petlens.imaging.alignment import align_labels
from petlens.imaging.resampling import region_means

MIN_LABELLED_ML = 400.0


def placed_labels(image: Volume, regions: Regions, align: bool) -> tuple[Regions, str]:
    """The labels on the image, and a line that says how they got there."""
    if align and regions.volumes_ml.sum() >= MIN_LABELLED_ML:
        found = align_labels(image, regions)
        how = f"aligned to the image, which moved them by up to {found.shift_mm:.1f} mm"
        return regions.moved(found.matrix), f"{how}; they explain {found.fit:.0%} of its variance"
    if not np.nan_to_num(region_means(image, regions)).any():
        raise InputError("the labels lie outside the image")
    why = f": under {MIN_LABELLED_ML:g} ml is too little to align" if align else ""
    return regions, f"used where they were{why}"
