"""Bringing an attenuation map or a label image, made at another time, onto a PET image."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from petlens.core.compute import Array
from petlens.core.errors import InputError
from petlens.core.poses import brain_points_mm, displacement_mm, move, translation
from petlens.core.regions import Regions
from petlens.core.volume import Grid, Volume
from petlens.imaging.levels import bright
from petlens.imaging.registration import correlation, register
from petlens.imaging.resampling import coarsen, resample, resample_labels, sample, smooth

MAX_SHIFT_MM, MIN_COVERED = 45.0, 0.9
MIN_EXPLAINED = 0.45


@dataclass(frozen=True, eq=False)
class Alignment:
    """`matrix` moves the image onto the PET. `shift_mm` is the furthest that it moves any part of the brain."""

    matrix: Array
    shift_mm: float
    fit: float


def _alignment(to_image: Array, pet: Volume, fit: float) -> Alignment:
    matrix = np.linalg.inv(to_image)
    return Alignment(matrix, float(displacement_mm(matrix, np.eye(4), brain_points_mm(pet.centroid_mm()))), fit)


def _well_seen(pet: Volume) -> Array:
    """The slices that are over 20 mm from the scanner's noisy ends."""
    seen = pet.data.max(axis=(0, 1)) > 0
    inner = ndimage.binary_erosion(seen, iterations=max(int(20 / pet.grid.voxel_mm[2]), 1))
    return inner if inner.any() else seen


def covered(pet: Volume, mumap: Volume, to_map: Array) -> float:
    """The share of the clear activity that lies in the map's tissue."""
    soft = smooth(pet.holding(pet.data * _well_seen(pet)), 8)
    clear = bright(soft, 0.5)
    inside = sample(mumap, move(to_map, pet.grid.to_mm(np.argwhere(clear)))) > 0.02
    return float(np.average(inside, weights=soft.data[clear]))


def check_covered(share: float) -> None:
    if share < MIN_COVERED:
        raise InputError(f"the attenuation map is not of this head in this place: it holds {share:.0%} of the activity")


def align_mumap(uncorrected: Volume, mumap: Volume, starts: list[Array]) -> Alignment:
    """By mutual information with an image that has no attenuation correction, so owes nothing to the map.

    `starts` are the places where the map may be, as matrices that move it; the one that covers most is refined.
    """
    shares = [covered(uncorrected, mumap, np.linalg.inv(start)) for start in starts]
    start = starts[int(np.argmax(shares))]
    check_covered(max(shares) if max(shares) < 0.5 else 1.0)
    mask = ndimage.binary_fill_holes(bright(smooth(uncorrected, 8), 0.15))
    mask = ndimage.distance_transform_edt(~mask, sampling=uncorrected.grid.voxel_mm) < 12
    mask &= _well_seen(uncorrected)
    rooted = uncorrected.holding(np.sqrt(smooth(uncorrected, 3).data))
    to_map = register(rooted, coarsen(mumap, 2.0, 40.0), mask, (6.0, 3.0, 1.8), False, np.linalg.inv(start))
    found = _alignment(to_map, uncorrected, covered(uncorrected, mumap, to_map))
    check_covered(found.fit)
    if (moved_mm := _alignment(to_map @ start, uncorrected, 0).shift_mm) > MAX_SHIFT_MM:
        raise InputError(f"the attenuation map is not of this head in this place: it lies {moved_mm:.0f} mm away")
    return found


def _means(pet: Volume, classes: Volume, mask: Array, to_labels: Array) -> tuple[Array, float]:
    """The PET's mean in each class, and the share of its variance near the labels that those means explain."""
    values = sample(pet, move(np.linalg.inv(to_labels), classes.grid.to_mm(np.argwhere(mask))))
    kinds = classes.data[mask]
    means = np.bincount(kinds, values, classes.data.max() + 1) / np.maximum(np.bincount(kinds), 1)
    return means.astype(np.float32), float(1 - (values - means[kinds]).var() / (values.var() + 1e-300))


def align_labels(pet: Volume, regions: Regions) -> Alignment:
    """Paint each region with the PET's mean in it, register the painting, and repeat."""
    grid = Grid.covering(*regions.labels.bounds_mm(20), 2.0)
    numbered = regions.paint(np.arange(len(regions)) + 1)
    classes = resample_labels(numbered, grid)
    classes = classes.holding(classes.data.astype(np.int64))
    near = ndimage.distance_transform_edt(classes.data == 0, sampling=2.0) <= 8
    soft = smooth(pet, 5)
    brain = ndimage.binary_fill_holes(bright(smooth(pet, 8), 0.5))
    mask = ndimage.distance_transform_edt(~brain, sampling=pet.grid.voxel_mm) <= 10
    outline = classes.holding((classes.data > 0).astype(np.float32))
    centred = translation(outline.centroid_mm() - pet.holding(brain).centroid_mm())
    to_labels = max(
        [np.eye(4), register(pet, outline, mask, (8.0,), True, centred)],
        key=lambda m: _means(soft, classes, near, m)[1],
    )
    for sigmas_mm in ((5.0, 3.0), (2.5,), (2.0,)):
        means = np.zeros(len(regions) + 1, np.float32)
        found = _means(soft, classes, near, to_labels)[0]
        means[: len(found)] = found
        painting = resample(numbered.holding(means[numbered.data.astype(int)] - means[0]), grid)
        to_labels = register(pet, painting, mask, sigmas_mm, True, to_labels)
    # Both are smoothed, so that neither noise nor the scanner's blur counts against the labels.
    explained = max(correlation(smooth(painting, 11), smooth(pet, 11), near, np.linalg.inv(to_labels)), 0) ** 2
    if explained < MIN_EXPLAINED:
        raise InputError(
            f"the labels do not fit the image: aligned, they explain {explained:.0%} of its variance, and "
            f"{MIN_EXPLAINED:.0%} is needed. If they are already in place, give --no-align-labels"
        )
    return _alignment(to_labels, pet, explained)
