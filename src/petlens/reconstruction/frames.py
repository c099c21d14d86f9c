"""From a model of the scan to the image of one time window."""

from dataclasses import dataclass, replace

import numpy as np

from petlens.core.compute import Array
from petlens.core.poses import Poses
from petlens.core.volume import Grid, Volume
from petlens.imaging.resampling import smooth
from petlens.model.em import SUBSETS, Schedule, osem
from petlens.model.field import image_grid
from petlens.model.likelihood import Likelihood
from petlens.model.scatter_fit import with_scatter
from petlens.model.system import SystemModel

COARSE_MM, COARSE_UPDATES = 4.0, 126
MOST_COARSE_SUBSETS = 252  # where the counts allow, one pass makes this many updates, which cold regions still gain by
# On coarse voxels, the sensitivity's peak on the axis comes out up to 1% low, which OSEM turns into a rod and rings of
# a few percent. Halved cells mend that. With fewer prompts than this, noise hides what they would gain.
HALVED_FROM_PROMPTS = 1e7
UNCORRECTED_START_MM = 15.0  # wipes out the detail that the correction brought
# Voxels under the first share of the head's sensitivity begin to be smoothed, and under the second are wholly so.
ENDS_FWHM_MM, ENDS_SHARES = 12.0, (0.3, 0.15)


@dataclass(frozen=True, eq=False)
class Converged:
    """A window's model, scatter included, and its image on coarse voxels."""

    model: SystemModel
    image: Volume
    schedule: Schedule


def _likelihood(model: SystemModel, blocks: Array, grid: Grid, psf_mm: float = 0.0) -> Likelihood:
    halved = bool(grid.voxel_mm[0] >= COARSE_MM and model.scan.prompts_in(blocks) >= HALVED_FROM_PROMPTS)
    return Likelihood(model, blocks, grid, psf_mm, halved_cells=halved)


def converge(model: SystemModel, blocks: Array) -> Converged:
    """Cold regions take a hundred updates to settle, and on fine voxels noise stalls them. So start on coarse ones.

    All events are used: the noise of a sample would outlast the updates that follow.
    """
    model = with_scatter(model, blocks)
    likelihood = _likelihood(model, blocks, image_grid(model, COARSE_MM))
    schedule = Schedule.of(model.scan, blocks, COARSE_MM, COARSE_UPDATES, MOST_COARSE_SUBSETS)
    return Converged(model, osem(likelihood, schedule, model.activity, "Coarse image"), schedule)


def ignoring_motion(coarse: Converged, blocks: Array) -> Converged:
    """The same window with the head taken to be still at its mean pose, so that the two images line up."""
    mean = coarse.model.typical_poses(blocks).mean(0, keepdims=True)
    model = replace(coarse.model, poses=Poses(np.zeros(1), np.ones(1), mean))
    schedule = Schedule.of(model.scan, blocks, COARSE_MM, COARSE_UPDATES // 2, COARSE_UPDATES // 2)
    likelihood, start = _likelihood(model, blocks, coarse.image.grid), smooth(coarse.image, UNCORRECTED_START_MM)
    return Converged(model, osem(likelihood, schedule, start, "Uncorrected image"), schedule)


def refine(coarse: Converged, blocks: Array, grid: Grid, iterations: int, psf_mm: float) -> tuple[Volume, Schedule]:
    """The image on the wanted grid, from all events, and the steps that it took."""
    likelihood = _likelihood(coarse.model, blocks, grid, psf_mm)
    schedule = Schedule.of(coarse.model.scan, blocks, grid.voxel_mm[0], iterations * SUBSETS)
    image = osem(likelihood, schedule, coarse.image, "Reconstructing")
    return _calm_ends(image, likelihood.sensitivity * likelihood.seen), schedule


def _calm_ends(image: Volume, seen: Array) -> Volume:
    """Smooth the last few slices at the scanner's ends, where a single event can outshine the whole brain."""
    typical = np.vdot(seen, image.data) / image.data.sum()
    share = np.interp(seen / typical, ENDS_SHARES[::-1], (1, 0)).astype(np.float32) * (seen > 0)
    counts, weights = (smooth(image.holding(each), ENDS_FWHM_MM).data for each in (image.data * seen, seen))
    return image.holding(image.data + share * (counts / np.maximum(weights, 1e-6 * typical) - image.data))
