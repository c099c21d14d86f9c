"""A window's prompts and its model on one grid of lines about the isocentre, for another program to reconstruct."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from petlens.core.compute import Array
from petlens.core.errors import InputError
from petlens.core.volume import FWHM_PER_SIGMA
from petlens.model.binned import LEVER_MM, binning_variances_mm2, counted
from petlens.model.cells import Cells
from petlens.operators.histogram import TENT_VARIANCE, resampled
from petlens.operators.lines import LineGrid

VIEWS = 147  # 21 subsets of 7. They turn a line by under 0.5 mm across a brain
SLOPE_STEP = 0.0625  # about that of the mMR's usual segments
FAINT = 1e-3  # of the highest gain. A cell with less lies past the scanner's edge, where the model is mostly blur
MOST_CELLS = 300_000_000


@dataclass(frozen=True, eq=False)
class Sinograms(Cells):
    """Cells as wide as the voxels of `grid`, which is centred on the isocentre. Each axis has an odd number."""

    @cached_property
    def _step_mm(self) -> float:
        return float(self.grid.voxel_mm[0])

    @cached_property
    def lines(self) -> LineGrid:
        offsets, heights = max(self.grid.shape[:2]), self.grid.shape[2]
        shape = VIEWS, 2 * math.ceil(self.max_slope / SLOPE_STEP) + 1, offsets | 1, heights | 1
        if math.prod(shape) > MOST_CELLS:
            raise InputError(f"the sinograms would have over {MOST_CELLS:,} bins: give a larger `voxel_mm`")
        return LineGrid(shape, SLOPE_STEP, self._step_mm, np.zeros(3))

    @property
    def blur_mm(self) -> tuple[float, float]:
        """The FWHM, across the axis and along it, that the prompts gain over those of a still scan's own sinograms."""
        added_mm2 = binning_variances_mm2(self.lines, LEVER_MM) + self.model.scanner.lattice_mm[::2] ** 2 / 12
        across_mm, along_mm = (FWHM_PER_SIGMA * np.sqrt(added_mm2)).tolist()
        return across_mm, along_mm

    def tables(self) -> tuple[Array, Array, Array]:
        """The prompts, the true counts per unit of line integral, and the counts of scatter and randoms.

        Time of flight is summed over. All three are 0 in cells that the scanner does not see, and in the outermost,
        which take only a part of their events.
        """
        gain = self.gain()
        seen = np.pad(gain[:, :, 1:-1, 3:-3] > FAINT * gain.max(), [(0, 0), (0, 0), (1, 1), (3, 3)])
        del gain
        prompts = counted(self.model, self.blocks, self.lines, np.zeros(1))[:, :, :, 0]
        for table in (self.trues, self.background):  # the gaps between blocks must be as blurred as in the prompts
            resampled(table, self.lines, self.lines, (-TENT_VARIANCE * self._step_mm**2,) * 2)
        for table in (prompts, self.trues, self.background):
            table *= seen
        return prompts, self.trues, self.background
