"""What stays still while the head moves: the bins, their efficiency and the pattern of the randoms."""

import numpy as np

from petlens.core.compute import Array, each
from petlens.core.scan import Scan
from petlens.physics.binning import Binning
from petlens.physics.lines import LineGrid, obliquity
from petlens.physics.singles import estimate_singles

VIEWS, BIN_MM, OFFSETS = 42, 4.17, 72
SLOPE_STEP = 0.085
TEMPLATE_MM, TEMPLATE_CELLS = 3.2, 86
# The end rings depart most from their geometric efficiency, and a very short scan cannot learn by how much.
END_RINGS, FEW_PROMPTS = 0.11, 5e5
CELL = 6  # bins along each side of a cell in which misfit is judged


class Setting:
    """`efficiency` and `randoms` are flattened sinograms; `randoms` is per delayed event."""

    def __init__(self, scan: Scan, centre_mm: Array) -> None:
        self.scan = scan
        slopes = min(2 * round(scan.scanner.max_slope / SLOPE_STEP - 0.5) + 1, 15)
        trim = END_RINGS * (scan.prompts.sum(dtype=np.int64) < FEW_PROMPTS)
        self.binning = binning = Binning(
            scan.scanner, centre_mm, BIN_MM * (OFFSETS - 1) / 2, BIN_MM, VIEWS, slopes, trim
        )
        singles = estimate_singles(scan, scan.blocks(), 2e7)
        weights = obliquity(binning.bundles.plane_slopes).astype(np.float32)
        efficiency, randoms = each(binning.pair_sums, [singles.efficiency, singles.rates])
        self.efficiency, self.randoms = (efficiency * weights).ravel(), randoms.ravel()
        levels = (binning.bundles.heights_mm // (CELL * BIN_MM)).astype(int)
        self._levels = (levels[:, None] == np.unique(levels)).astype(np.float32)
        self.random_cells = self.cells(self.randoms)
        low_mm, high_mm = scan.scanner.cylinder.axial_range_mm
        height_mm = np.clip((low_mm + high_mm) / 2, centre_mm[2] - 25, centre_mm[2] + 25)
        self.lines = LineGrid(
            (VIEWS, slopes + 2, TEMPLATE_CELLS, TEMPLATE_CELLS),
            2 * scan.scanner.max_slope / slopes,
            TEMPLATE_MM,
            np.array([*centre_mm[:2], height_mm]),
        )

    def cells(self, sinogram: Array) -> Array:
        """Sums over wide cells of view, offset and height."""
        summed = sinogram.reshape(VIEWS // CELL, CELL, -1).sum(1).reshape(-1, CELL, len(self._levels)).sum(1)
        return (summed @ self._levels).ravel()

    def learn_hardware(self, residual: Array, expected: Array) -> None:
        """Take what stays unexplained at a view and offset as the shadow of the coil and bed."""
        factor = np.clip(1 + residual / (np.maximum(expected, 0) + 300), 0.5, 2).astype(np.float32)
        self.efficiency = (self.efficiency.reshape(self.binning.shape) * factor[..., None]).ravel()
