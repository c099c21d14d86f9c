"""The counts that a unit of activity in each voxel would give, averaged over the poses of a window."""

import numpy as np
from scipy import ndimage

from petlens.core.compute import Array
from petlens.core.poses import clustered
from petlens.core.volume import Grid, Volume
from petlens.imaging.resampling import resample
from petlens.physics.attenuation import transmission
from petlens.physics.joseph import field_of_view
from petlens.physics.lines import LineGrid, obliquity
from petlens.physics.moving import regrid
from petlens.physics.pairs import efficiency_table, scanner_lines
from petlens.reconstruction.model import Model

VIEWS = 127  # a prime, which cannot resonate with the number of detector blocks
FINEST_MM, COARSEST_MM = 2.0, 5.0


def exposure(model: Model, blocks: Array, grid: Grid) -> tuple[LineGrid, Array]:
    """In the head's frame, the `Terms.gain` of all pairs in each cell of lines, summed over the blocks' time.

    `grid` has cubic voxels along the RAS axes.
    """
    scanner = model.scan.scanner
    matrices, shares = clustered(model.typical_parameters(blocks))
    step_mm = float(np.clip(grid.voxel_mm[0], FINEST_MM, COARSEST_MM))
    size_mm = grid.voxel_mm * grid.shape
    radius_mm = size_mm[:2].max() / 2 + 2 * step_mm
    centres_mm = matrices[:, :3, :3] @ grid.centre_mm + matrices[:, :3, 3]
    tilt = model.max_slope - scanner.max_slope
    fixed = scanner_lines(
        scanner, np.hypot(*centres_mm.T[:2]).max() + radius_mm + tilt * size_mm[2] / 2, step_mm, VIEWS
    )
    table = efficiency_table(scanner, model.efficiency, fixed)
    for axis in (2, 3):  # take off the blur that the table has beyond the events', or the gaps would leave rings
        table = ndimage.correlate1d(table, np.array([-1, 7, -1]) / 5, axis, mode="nearest")
    if model.hardware is not None:
        passed = regrid(model.hardware.lines, model.hardware.table - 1, fixed, np.eye(4)[None], np.ones(1))
        table *= passed + 1
    low_mm, high_mm = scanner.cylinder.axial_range_mm
    beyond_mm = min(
        radius_mm * model.max_slope,
        max(high_mm - low_mm - size_mm[2], 0) + np.abs(centres_mm - grid.centre_mm).max() + 6,
    )
    spare = [2 * int(np.ceil(extra_mm / step_mm)) for extra_mm in (2 * step_mm, beyond_mm)]
    cells = np.round(size_mm / step_mm).astype(int)
    shape = (
        VIEWS,
        fixed.shape[1] - 2 + 2 * round(tilt / fixed.slope_step),
        cells[:2].max() + spare[0],
        cells[2] + spare[1],
    )
    lines = LineGrid(shape, fixed.slope_step, step_mm, grid.centre_mm)
    table = regrid(fixed, table, lines, matrices, shares * model.exposure_s(blocks) * scanner.pair_share)
    table *= obliquity(lines.slopes).astype(np.float32)[:, None, None]
    return lines, table


def sensitivity(model: Model, blocks: Array, grid: Grid) -> Volume:
    """Zero where the image is not reconstructed: outside `field_of_view`, and where the scanner hardly sees."""
    lines, table = exposure(model, blocks, grid)
    if model.mumap is not None:
        table *= transmission(lines, model.mumap)
    image = resample(lines.backproject(table), grid).data * np.float32(1000 * grid.voxel_ml / lines.step_mm**3)
    image *= field_of_view(grid)
    return Volume(np.where(image > 0.02 * np.percentile(image, 90), image, np.float32(0)), grid.affine)
