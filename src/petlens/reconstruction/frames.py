"""From a model of the scan to the image of one time window."""

from dataclasses import dataclass, replace

import numpy as np

from petlens.core.compute import Array
from petlens.core.poses import Poses
from petlens.core.volume import Grid, Volume
from petlens.imaging.resampling import resample, smooth
from petlens.reconstruction.model import Model
from petlens.reconstruction.osem import SUBSETS, Likelihood, Schedule, osem
from petlens.reconstruction.preview import image_grid, with_scatter
from petlens.reconstruction.sensitivity import sensitivity

COARSE_MM, COARSE_UPDATES = 4.0, 126
ENDS_FWHM_MM = 12.0


@dataclass(frozen=True, eq=False)
class Converged:
    """A window's model, scatter included, and its image on coarse voxels."""

    model: Model
    image: Volume
    scattered: float
    schedule: Schedule


def converge(model: Model, blocks: Array, head: Volume) -> Converged:
    """Cold regions take a hundred updates to settle, and on fine voxels noise stalls them. So start on coarse ones.

    All events are used: the noise of a sample would outlast the updates that follow.
    """
    model, start, scattered = with_scatter(model, blocks, head)
    grid = image_grid(model, head, COARSE_MM)
    likelihood = Likelihood(model, sensitivity(model, blocks, grid))
    schedule = Schedule.of(model.scan, blocks, COARSE_MM, COARSE_UPDATES, COARSE_UPDATES)
    image = osem(likelihood, blocks, schedule, resample(start, grid).data, "Coarse image")
    return Converged(model, Volume(image, grid.affine), scattered, schedule)


def ignoring_motion(coarse: Converged, blocks: Array) -> Converged:
    """The same window with the head taken to be still at its mean pose, so that the two images line up."""
    model = coarse.model
    mean = model.typical_parameters(blocks).mean(0, keepdims=True)
    model = replace(model, poses=Poses(np.zeros(1), np.ones(1), mean))
    grid, updates = coarse.image.grid, COARSE_UPDATES // 2
    likelihood = Likelihood(model, sensitivity(model, blocks, grid))
    schedule = Schedule.of(model.scan, blocks, COARSE_MM, updates, updates)
    image = osem(likelihood, blocks, schedule, smooth(coarse.image, 15).data, "Uncorrected image")
    return Converged(model, Volume(image, grid.affine), coarse.scattered, schedule)


def refine(coarse: Converged, blocks: Array, grid: Grid, iterations: int, psf_mm: float) -> tuple[Volume, Schedule]:
    """The image on the wanted grid, from all events, in counts per second per mm³, and the steps that it took."""
    likelihood = Likelihood(coarse.model, sensitivity(coarse.model, blocks, grid), psf_mm)
    schedule = Schedule.of(coarse.model.scan, blocks, grid.voxel_mm[0], iterations * SUBSETS)
    image = osem(likelihood, blocks, schedule, resample(coarse.image, grid).data, "Reconstructing")
    return _calm_ends(Volume(image, grid.affine), likelihood.sensitivity), schedule


def _calm_ends(image: Volume, seen: Array) -> Volume:
    """Smooth the last few slices at the scanner's ends, where a single event can outshine the whole brain."""
    typical = np.vdot(seen, image.data) / image.data.sum()
    share = np.clip((0.3 - seen / typical) / 0.15, 0, 1) * (seen > 0)
    counts, weights = (smooth(image.holding(each), ENDS_FWHM_MM).data for each in (image.data * seen, seen))
    return image.holding(image.data + share * (counts / np.maximum(weights, 1e-6 * typical) - image.data))
