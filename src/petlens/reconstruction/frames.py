"""From a model of the scan to the image of one time window."""

from dataclasses import dataclass, replace

import numpy as np

from petlens.core.compute import Array
from petlens.core.poses import Poses, spread_mm, translation
from petlens.core.volume import Grid, Volume
from petlens.imaging.resampling import smooth
from petlens.model.binned import Binned
from petlens.model.em import SUBSETS, Schedule, osem
from petlens.model.field import image_grid
from petlens.model.likelihood import Likelihood
from petlens.model.system import SystemModel
from petlens.reconstruction.costs import binning_is_cheaper

COARSE_MM, COARSE_UPDATES = 4.0, 126
MOST_COARSE_SUBSETS = 252  # where the counts allow, one pass makes this many updates, which cold regions still gain by
# On coarse voxels, the sensitivity's peak on the axis comes out up to 1% low, which OSEM turns into a rod and rings of
# a few percent. Halved cells mend that. With fewer prompts than this, noise hides what they would gain.
HALVED_FROM_PROMPTS = 1e7
UNCORRECTED_START_MM = 15.0  # wipes out the detail that the correction brought
UNMOVED_MM = 0.2  # a root mean square. It widens a resolution of 4 mm by 0.01 mm
# Voxels under the first share of the head's sensitivity begin to be smoothed, and under the second are wholly so.
ENDS_FWHM_MM, ENDS_SHARES = 12.0, (0.3, 0.15)
NONE = Schedule(0, 0)


@dataclass(frozen=True)
class Steps:
    """How an image was made: on coarse voxels and then on its own, from cells of lines or in list mode."""

    coarse: Schedule = NONE
    final: Schedule = NONE
    binned: bool = False


def _likelihood(model: SystemModel, blocks: Array, grid: Grid, psf_mm: float = 0.0) -> Likelihood:
    """In list mode. The grid must be one of `image_grid`'s: a voxel centred on the axis would come out as a rod."""
    halved = bool(grid.voxel_mm[0] >= COARSE_MM and model.scan.prompts_in(blocks) >= HALVED_FROM_PROMPTS)
    return Likelihood(model, blocks, grid, psf_mm, halved_cells=halved)


def plain_likelihood(model: SystemModel, blocks: Array, grid: Grid) -> Likelihood:
    """For a few passes over all the prompts, in whichever way is the cheaper."""
    cells = Binned(model, blocks, grid)
    if cells.possible and binning_is_cheaper(cells, [(grid, Schedule(SUBSETS, 3))]):
        return cells.likelihoods([(grid, 0.0)])[0]
    return _likelihood(model, blocks, grid)


def reconstruct_window(
    model: SystemModel,
    blocks: Array,
    grid: Grid,
    iterations: int,
    psf_mm: float = 0.0,
    coarse_updates: int | None = None,
    binned: bool | None = None,
) -> tuple[Volume, Steps, Likelihood]:
    """The image of a window whose model has its scatter, from `model.activity` on. With no `iterations`, it is coarse.

    Cold regions take a hundred updates to settle, and on fine voxels noise stalls them. So it starts on coarse ones,
    with all the events: the noise of a sample would outlast the updates that follow. Unless `binned` is given, the
    cheaper way is taken. The likelihood is that of the last updates.
    """
    scan, voxel_mm = model.scan, float(grid.voxel_mm[0])
    wide = grid if voxel_mm == COARSE_MM else grid.with_voxels(COARSE_MM)
    coarse = Schedule.of(
        scan, blocks, COARSE_MM, coarse_updates or COARSE_UPDATES, coarse_updates or MOST_COARSE_SUBSETS
    )
    final = Schedule.of(scan, blocks, voxel_mm, iterations * SUBSETS) if iterations else NONE
    cells = Binned(model, blocks, grid if voxel_mm < COARSE_MM else wide)
    if binned is None:
        binned = cells.possible and binning_is_cheaper(cells, [(wide, coarse), (grid, final)])
    first: Likelihood
    last: Likelihood
    if binned:
        coarse, final = (Schedule(SUBSETS, round(each.updates / SUBSETS)) for each in (coarse, final))
        first, last = cells.likelihoods([(wide, 0.0), (grid if iterations else wide, psf_mm)])
    else:
        first, last = _likelihood(model, blocks, image_grid(model, COARSE_MM)), _likelihood(model, blocks, grid, psf_mm)
    image = osem(first, coarse, model.activity, "Coarse image")
    if iterations:
        image = _smooth_axial_ends(osem(last, final, image, "Reconstructing"), last.sensitivity * last.seen)
    return image, Steps(coarse, final, binned), last


def has_moved(model: SystemModel, blocks: Array) -> bool:
    """Whether undoing the motion within some blocks changes their image."""
    assert model.head is not None
    parameters = model.poses.composed(translation(-(centre_mm := model.head.centroid_mm())), translation(centre_mm))
    return bool(spread_mm(np.cov(parameters.at(model.scan.quantile_times_s(blocks)).T)) > UNMOVED_MM)


def ignoring_motion(
    model: SystemModel, blocks: Array, corrected: Volume, iterations: int, psf_mm: float = 0.0
) -> Volume:
    """The image with the head taken to be still at its mean pose, so that it lines up with the corrected one."""
    still = Poses(np.zeros(1), np.ones(1), model.typical_poses(blocks).mean(0, keepdims=True))
    model = replace(model, poses=still, activity=smooth(corrected, UNCORRECTED_START_MM))
    return reconstruct_window(model, blocks, corrected.grid, iterations, psf_mm, COARSE_UPDATES // 2)[0]


def _smooth_axial_ends(image: Volume, seen: Array) -> Volume:
    """Smooth the last few slices at the scanner's ends, where a single event can outshine the whole brain."""
    typical = np.vdot(seen, image.data) / image.data.sum()
    share = np.interp(seen / typical, ENDS_SHARES[::-1], (1, 0)).astype(np.float32) * (seen > 0)
    counts, weights = (smooth(image.holding(each), ENDS_FWHM_MM).data for each in (image.data * seen, seen))
    return image.holding(image.data + share * (counts / np.maximum(weights, 1e-6 * typical) - image.data))
