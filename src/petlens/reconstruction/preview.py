"""Coarse images from a sample of the events. They find the head, and give the scatter its shape and size."""

from dataclasses import replace

import numpy as np
from scipy import ndimage

from petlens.core.compute import Array
from petlens.core.errors import InputError
from petlens.core.volume import Grid, Volume
from petlens.imaging.levels import activity_quantile
from petlens.imaging.resampling import resample, smooth
from petlens.physics.joseph import Projector
from petlens.physics.scatter import Scatter, single_scatter
from petlens.reconstruction.model import Model, Terms
from petlens.reconstruction.osem import Likelihood, Schedule, osem
from petlens.reconstruction.sensitivity import sensitivity

PROMPTS = 3e6
MARGIN_MM = 4.0
START_FWHM_MM = 6.0  # takes the noise of a sample out of an image that others start from
TAIL_PAIRS = 1_000_000
TAIL_REACH_MM = 190.0


def coarse_image(model: Model, blocks: Array, grid: Grid, updates: int, prompts: float = PROMPTS) -> Volume:
    blocks = model.scan.sample(blocks, prompts)
    schedule = Schedule.of(model.scan, blocks, grid.voxel_mm[0], updates)
    return Volume(osem(Likelihood(model, sensitivity(model, blocks, grid)), blocks, schedule), grid.affine)


def survey(model: Model, blocks: Array) -> Volume:
    """A quick image of the whole field of view."""
    scanner = model.scan.scanner
    reach_mm = min(scanner.fov_radius_mm, 260.0)
    shifts_mm = model.typical_parameters(blocks)[:, 2]
    low_mm, high_mm = np.array(scanner.cylinder.axial_range_mm) - np.median(shifts_mm)
    grid = Grid.covering(np.array([-reach_mm, -reach_mm, low_mm]), np.array([reach_mm, reach_mm, high_mm]), 8.0)
    image = coarse_image(model, blocks, grid, 12, 1e6)
    if not image.data[..., 2:-2].max(initial=0) > 0:
        raise InputError("no activity is seen in the field of view")
    return image


def find_head(surveyed: Volume) -> Volume:
    """A mask of where the activity is."""
    image = surveyed.data.copy()
    image[..., :2] = image[..., -2:] = 0  # too noisy to judge by
    image = ndimage.gaussian_filter(image, 1)
    parts, _ = ndimage.label(image > 0.2 * activity_quantile(image, 0.6))
    activity = np.bincount(parts.ravel(), image.ravel() * (parts.ravel() > 0))
    return surveyed.holding((activity > 0.02 * activity.max())[parts])


def image_grid(model: Model, head: Volume, voxel_mm: float) -> Grid:
    """Voxels, aligned with the isocentre, of an elliptic cylinder around the head and its attenuation map."""
    points_mm = head.grid.to_mm(np.argwhere(head.data))
    low_mm, high_mm = head.grid.to_mm(np.array([[-0.5] * 3, np.array(head.data.shape) - 0.5]))
    if model.mumap is not None:
        matter = resample(model.mumap, head.grid).data > 0.04
        near = ndimage.binary_dilation(head.data, iterations=8)
        points_mm = np.vstack([points_mm, head.grid.to_mm(np.argwhere(matter & near))])
    middle_mm, half_mm = (points_mm.max(0) + points_mm.min(0)) / 2, np.ptp(points_mm, axis=0) / 2 + 4
    half_mm[:2] *= max(np.linalg.norm((points_mm - middle_mm)[:, :2] / half_mm[:2], axis=1).max(), 1)
    half_mm += MARGIN_MM + np.array([0, 0, 6])
    first = np.floor(np.maximum(middle_mm - half_mm, low_mm) / voxel_mm)
    last = np.ceil(np.minimum(middle_mm + half_mm, high_mm) / voxel_mm)
    return Grid.covering(first * voxel_mm, last * voxel_mm, voxel_mm)


class ScatterFit:
    """Scales a single-scatter estimate to the lines that miss the head, where only scatter and randoms are counted."""

    def __init__(self, model: Model, blocks: Array, head: Volume, grid: Grid) -> None:
        assert model.mumap is not None
        scan, self.model = model.scan, model
        wide = Grid.centred(tuple(np.array(grid.shape) + 8), grid.voxel_mm[0], grid.centre_mm)
        active = ndimage.binary_erosion(resample(head, wide).data > 0.5, iterations=2)
        self._shadow = ndimage.binary_dilation((resample(model.mumap, wide).data > 0.02) | active), Projector(wide)
        sampled = scan.sample(blocks, PROMPTS)
        self.pairs, self.per_pair = model.sample_pairs(blocks, TAIL_PAIRS)
        self._tail = self._in_tail(self.pairs)
        prompts = sum(int(self._in_tail(model.terms(scan.read(batch))).sum()) for batch in scan.batches(sampled))
        prompts *= scan.prompts[blocks].sum(dtype=float) / scan.prompts[sampled].sum(dtype=float)
        self._excess = prompts - self.per_pair * float(self.pairs.randoms[self._tail].sum(dtype=float))
        self.counts = 0.0

    def _in_tail(self, terms: Terms) -> Array:
        mask, projector = self._shadow
        along = terms.ends_mm - terms.starts_mm
        toward = projector.grid.centre_mm.astype("f4")[:, None] - terms.starts_mm
        aside = np.abs(along[0] * toward[1] - along[1] * toward[0])
        near = aside < TAIL_REACH_MM * np.hypot(along[0], along[1])
        return near & (projector.forward(mask, terms.starts_mm, terms.ends_mm) == 0)

    def scatter(self, activity: Volume) -> Scatter | None:
        """Also sets `counts`, the scatter in all of the blocks."""
        assert self.model.mumap is not None
        estimate = single_scatter(self.model.scan.scanner, activity, self.model.mumap)
        counts = self.per_pair * self.pairs.gain * estimate.at(self.pairs.starts_mm, self.pairs.ends_mm)
        in_tail = float(counts[self._tail].sum(dtype=float))
        scale = max(self._excess, 0) / in_tail if in_tail > 0 else 0.0
        self.counts = scale * float(counts.sum(dtype=float))
        return replace(estimate, table=estimate.table * np.float32(scale)) if scale else None


def with_scatter(model: Model, blocks: Array, head: Volume) -> tuple[Model, Volume, float]:
    """The model with its scatter, a smooth image to start from, and the number of scattered prompts."""
    grid, sampled = image_grid(model, head, 5.0), model.scan.sample(blocks, PROMPTS)
    seen, schedule = sensitivity(model, sampled, grid), Schedule.of(model.scan, sampled, grid.voxel_mm[0], 20)
    image = osem(Likelihood(model, seen), sampled, schedule)
    if model.mumap is None:
        return model, smooth(Volume(image, grid.affine), START_FWHM_MM), 0.0
    fit = ScatterFit(model, blocks, head, grid)
    in_matter = ndimage.binary_dilation(resample(model.mumap, grid).data > 0.01)
    for _ in range(2):
        if (image * in_matter).any():
            model = replace(model, scatter=fit.scatter(Volume(image * in_matter, grid.affine)))
        image = osem(Likelihood(model, seen), sampled, schedule, smooth(Volume(image, grid.affine), START_FWHM_MM).data)
    return model, smooth(Volume(image, grid.affine), START_FWHM_MM), fit.counts
