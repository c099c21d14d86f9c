"""The system model in the tracker's bins: what each counts of the trues and of the randoms, wherever the head is."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from petlens.core.compute import Array
from petlens.model.system import SystemModel
from petlens.operators.binning import Binning, binning_for
from petlens.operators.lines import LineGrid

VIEWS, BIN_MM, OFFSETS = 42, 4.17, 72  # 30 cm across, in bins about as wide as a scanner's blur
SLOPE_STEP, MOST_SLOPES = 0.085, 15  # a step moves a line by about one bin at the edge of the brain
TEMPLATE_MM, TEMPLATE_CELLS = 3.2, 86
TEMPLATE_SLACK_MM = 25.0  # the template is centred on the scanner along the axis, unless the head lies further off
# The end rings depart most from their geometric efficiency, and a very short scan cannot learn by how much.
END_RINGS, FEW_PROMPTS = 0.11, 5e5
CELL = 6  # bins along each side of a cell in which misfit is judged
SHADOW_PRIOR_COUNTS = 300  # as if the shadow of unknown hardware were known to be within 6%


@dataclass(frozen=True, eq=False)
class Bins:
    """`gain` and `randoms` are `Detection`'s, as flattened sinograms. `lines` is the grid of the template."""

    model: SystemModel
    binning: Binning
    gain: Array
    randoms: Array
    lines: LineGrid

    @classmethod
    def around(cls, model: SystemModel, centre_mm: Array) -> "Bins":
        scan, scanner = model.scan, model.scanner
        slopes = min(2 * round(scanner.max_slope / SLOPE_STEP - 0.5) + 1, MOST_SLOPES)
        trim = END_RINGS * (scan.prompts.sum(dtype=np.int64) < FEW_PROMPTS)
        binning = binning_for(scanner, centre_mm, BIN_MM, (VIEWS, slopes, OFFSETS), trim)
        height_mm = centre_mm[2] + np.clip(
            sum(scanner.axial_range_mm) / 2 - centre_mm[2], -TEMPLATE_SLACK_MM, TEMPLATE_SLACK_MM
        )
        shape, middle_mm = (VIEWS, slopes + 2, TEMPLATE_CELLS, TEMPLATE_CELLS), np.array([*centre_mm[:2], height_mm])
        lines = LineGrid(shape, 2 * binning.max_slope / slopes, TEMPLATE_MM, middle_mm)
        return cls(model, binning, *model.detection.in_bins(binning), lines)

    def trues(self, blocks: Array) -> tuple[Array, float]:
        """The flattened sinogram of some blocks' prompts less their randoms, and the number of randoms in all."""
        randoms = self.model.randoms_in(blocks)
        return self.binning.histogram(self.model.scan, blocks) - np.float32(randoms) * self.randoms, randoms

    @cached_property
    def _levels(self) -> Array:
        levels = (self.binning.bundles.heights_mm // (CELL * BIN_MM)).astype(int)
        return (levels[:, None] == np.unique(levels)).astype(np.float32)

    def cells(self, sinogram: Array) -> Array:
        """Sums over wide cells of view, offset and height."""
        summed = sinogram.reshape(VIEWS // CELL, CELL, -1).sum(1).reshape(-1, CELL, len(self._levels)).sum(1)
        return (summed @ self._levels).ravel()

    @cached_property
    def random_cells(self) -> Array:
        return self.cells(self.randoms)

    def with_shadow(self, residual: Array, expected: Array) -> "Bins":
        """Take the counts that stay unexplained, by (view, offset), as the shadow of hardware that the model lacks."""
        factor = np.clip(1 + residual / (np.maximum(expected, 0) + SHADOW_PRIOR_COUNTS), 0.5, 2).astype(np.float32)
        return replace(self, gain=(self.gain.reshape(self.binning.shape) * factor[..., None]).ravel())
