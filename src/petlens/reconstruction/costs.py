"""Whether a window is reconstructed sooner from its events or from cells of lines.

The costs, in ns, are rough figures read from profiles on one core. Only their ratios matter, and only near the point
where the two ways break even. They are fixed, so an image does not depend on the machine or its threads.
"""

from petlens.core.volume import Grid
from petlens.model.binned import Binned
from petlens.model.cells import FINEST_MM
from petlens.model.em import SUBSETS, Schedule
from petlens.model.views import ANCHORED_PASSES
from petlens.operators.rays import TOF_REACH

RAY_NS, STEP_NS = 130.0, 4.5  # to make an event's ray, and to walk it through one voxel, there and back
COUNT_NS, CELL_NS = 25.0, 6.0  # to bin an event, and to prepare a cell
BACKGROUND_NS, SENSITIVITY_NS = 5e8, 2e9  # for their tables. List mode makes the second too, on fine voxels
CROSSING_NS = 0.12  # to take a cell through one voxel, there and back
CHORD = 0.7  # the mean length of a line in an image, over the image's width
MOST_CELLS = 2.6e8  # about 1 GB of counts


def binning_is_cheaper(cells: Binned, stages: list[tuple[Grid, Schedule]]) -> bool:
    """For the images and list-mode schedules of all stages together, since they share the cells."""
    prompts, sigma_mm = cells.model.scan.prompts_in(cells.blocks), cells.model.scanner.tof_sigma_mm
    if any(0 < schedule.subsets < SUBSETS for _, schedule in stages):  # too few events for so many subsets of views
        return False
    tables_ns = BACKGROUND_NS + SENSITIVITY_NS * (min(grid.voxel_mm[0] for grid, _ in stages) > FINEST_MM)
    listed_ns, binned_ns = 0.0, prompts * COUNT_NS + cells.size * CELL_NS + tables_ns
    for grid, schedule in stages:
        voxel_mm, passes = grid.voxel_mm[0], schedule.updates / SUBSETS
        steps = min(CHORD * max(grid.shape[:2]), 2 * TOF_REACH * (sigma_mm or 1e6) / voxel_mm)
        listed_ns += prompts * (RAY_NS * (passes > 0) + STEP_NS * steps * schedule.passes)
        passes += sum(number < passes for number in ANCHORED_PASSES)
        binned_ns += cells.size * (cells.grid.voxel_mm[0] / voxel_mm) ** 2 * CROSSING_NS * steps * passes
    return bool(cells.size <= MOST_CELLS and binned_ns < listed_ns)
