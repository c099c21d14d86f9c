"""Where in the scanner the head is, and the grid that its images need."""

from typing import TYPE_CHECKING

import numpy as np
from scipy import ndimage

from petlens.core.compute import Array
from petlens.core.errors import InputError
from petlens.core.volume import Grid, Volume
from petlens.imaging.levels import activity_quantile
from petlens.imaging.resampling import resample_once
from petlens.model.em import Schedule, osem
from petlens.model.likelihood import Likelihood

if TYPE_CHECKING:
    from petlens.model.system import SystemModel

SURVEY_MM, SURVEY_REACH_MM, SURVEY_UPDATES, SURVEY_PROMPTS = 8.0, 260.0, 12, 1e6
HEAD_LEVEL = 0.2  # of the typical activity. Scatter around a head stays under it, and the scalp mostly over
TISSUE_PER_CM = 0.04  # between air or foam, and fat
MARGIN_MM = (4.0, 4.0, 10.0)  # around the head. Along the axis the survey is least sure of where it ends


def _inner(surveyed: Volume) -> Array:
    """The slices that are not too noisy to judge by: all but two at each end, if the scanner is long enough."""
    slices = np.arange(surveyed.data.shape[2])
    return np.minimum(slices, slices[::-1]) >= min(2, (len(slices) - 1) // 2)


def survey(model: "SystemModel", blocks: Array) -> Volume:
    """A quick image of the whole field of view."""
    scanner, blocks = model.scanner, model.scan.sample(blocks, SURVEY_PROMPTS)
    reach_mm = min(scanner.reach_mm, SURVEY_REACH_MM)
    low_mm, high_mm = np.array(scanner.axial_range_mm) - np.median(model.typical_poses(blocks)[:, 2])
    grid = Grid.covering(np.array([-reach_mm, -reach_mm, low_mm]), np.array([reach_mm, reach_mm, high_mm]), SURVEY_MM)
    image = osem(Likelihood(model, blocks, grid), Schedule.of(model.scan, blocks, SURVEY_MM, SURVEY_UPDATES))
    if not image.data[..., _inner(image)].max(initial=0) > 0:
        raise InputError("no activity is seen in the field of view")
    return image


def find_head(surveyed: Volume) -> Volume:
    """A mask of where the activity is."""
    image = ndimage.gaussian_filter(surveyed.data * _inner(surveyed), 1)
    parts, _ = ndimage.label(image > HEAD_LEVEL * activity_quantile(image, 0.6))
    activity = np.bincount(parts.ravel(), image.ravel() * (parts.ravel() > 0))
    return surveyed.holding((activity > 0.02 * activity.max())[parts])


def image_grid(model: "SystemModel", voxel_mm: float) -> Grid:
    """Voxels, aligned with the isocentre, of an elliptic cylinder around the head and its attenuation map."""
    head = model.head
    assert head is not None
    points_mm = head.grid.to_mm(np.argwhere(head.data))
    low_mm, high_mm = head.grid.to_mm(np.array([[-0.5] * 3, np.array(head.data.shape) - 0.5]))
    if model.mumap is not None:
        matter = resample_once(model.mumap, head.grid).data > TISSUE_PER_CM
        near = ndimage.binary_dilation(head.data, iterations=8)
        points_mm = np.vstack([points_mm, head.grid.to_mm(np.argwhere(matter & near))])
    middle_mm, half_mm = (points_mm.max(0) + points_mm.min(0)) / 2, np.ptp(points_mm, axis=0) / 2 + SURVEY_MM / 2
    half_mm[:2] *= max(np.linalg.norm((points_mm - middle_mm)[:, :2] / half_mm[:2], axis=1).max(), 1)
    half_mm += MARGIN_MM
    first = np.floor(np.maximum(middle_mm - half_mm, low_mm) / voxel_mm)
    last = np.ceil(np.minimum(middle_mm + half_mm, high_mm) / voxel_mm)
    return Grid.covering(first * voxel_mm, last * voxel_mm, voxel_mm)
