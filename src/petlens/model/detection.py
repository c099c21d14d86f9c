"""What stays still while the head moves: the detectors, their efficiency, the bed and coils, and where randoms fall."""

from dataclasses import dataclass, field

import numpy as np

from petlens.core.compute import Array
from petlens.core.efficiency import Efficiency
from petlens.core.scanner import Scanner
from petlens.model.attenuation import Attenuation
from petlens.model.pairs import pair_weights, summed_in_bins, summed_on_lines
from petlens.operators.binning import Binning
from petlens.operators.crossings import Crossings
from petlens.operators.histogram import TENT_VARIANCE, resampled
from petlens.operators.lines import LineGrid
from petlens.operators.moving import as_sinogram

VIEWS = 127  # a prime, which cannot resonate with the number of detector blocks
SLOPE_STEP, MOST_SLOPE_STEPS = 0.06, 12  # to either side. Finer steps change no sensitivity by 0.1%
COARSE_MM = 4.0  # one table at this step serves all coarser images
# On its way to a voxel, a table is interpolated twice more than an event is. Left in, that blur would turn the gaps
# between blocks into rings in the image.
BLUR = 2 * TENT_VARIANCE
SPARE_CELLS = 8  # of reach, so that one table serves a head in all its frames
SAME_SHAPE = 0.001  # the spread of the change in the detectors' efficiencies, below which only its mean is applied


@dataclass(frozen=True, eq=False)
class Detection:
    """A pair's *gain*, in mm², turns a line integral of annihilations per mm³ into counts:

        gain = solid angle · efficiency · live fractions · the hardware's transmission

    `randoms` gives the share of all random coincidences that falls on a pair. Both come in three forms: by pair, in the
    bins of a sinogram, and as densities over lines.
    """

    scanner: Scanner
    efficiency: Efficiency
    randoms: Efficiency
    hardware: Attenuation | None = None
    live_fractions: Array | float = 1.0
    _tables: dict[tuple[str, bool], tuple[LineGrid, Array, Array]] = field(default_factory=dict, repr=False)

    @property
    def _weights(self) -> Efficiency:
        unit = self.scanner.central_share**0.5 if self.efficiency.measured else 1.0
        return self.efficiency.scaled(self.live_fractions * unit)

    def of_pairs(self, first: Array, second: Array) -> tuple[Array, Array, Array]:
        """Gain, the hardware's transmission alone, and randoms, for arrays of detector indices."""
        gain, passed = pair_weights(self.scanner, self._weights, first, second), np.ones(len(first), np.float32)
        if self.hardware is not None:
            positions_mm = np.ascontiguousarray(self.scanner.positions_mm.T)
            passed = self.hardware.at(positions_mm.take(first, 1), positions_mm.take(second, 1))
        return gain * passed, passed, self.randoms.of_pairs(first, second)

    def in_bins(self, binning: Binning) -> tuple[Array, Array]:
        """Gain and randoms, as flattened sinograms."""
        gain = summed_in_bins(binning, self._weights)
        if self.hardware is not None:
            gain *= 1 - as_sinogram(self.hardware.lost, Crossings.of(self.hardware.lines, binning.bundles))
        return gain, summed_in_bins(binning, self.randoms)

    def gain_on_lines(self, reach_mm: float, step_mm: float = COARSE_MM) -> tuple[LineGrid, Array]:
        """The density of gain within `reach_mm` of the axis, or further. A perfect scanner has 1/2π."""
        return self._on_lines("gain", self._weights, self.hardware, reach_mm, step_mm)

    def randoms_on_lines(self, reach_mm: float, step_mm: float = COARSE_MM) -> tuple[LineGrid, Array]:
        """The density of the share of the randoms, per mm² and steradian."""
        return self._on_lines("randoms", self.randoms, None, reach_mm, step_mm)

    def _on_lines(
        self, name: str, weights: Efficiency, hardware: Attenuation | None, reach_mm: float, step_mm: float
    ) -> tuple[LineGrid, Array]:
        """The coarse table is kept, and the last fine one. They serve any window whose dead time has the same shape."""
        key, lines = (name, step_mm >= COARSE_MM), self.lines_within(reach_mm, step_mm)
        if (kept := self._tables.get(key)) and kept[0].step_mm == lines.step_mm and kept[0].shape[2] >= lines.shape[2]:
            changes = weights.crystals[kept[2] > 0] / kept[2][kept[2] > 0]
            if changes.std() <= SAME_SHAPE * (change := changes.mean()):
                return kept[0], kept[1] if change == 1 else kept[1] * change**2
        del kept
        self._tables.pop(key, None)  # before its successor takes as much again
        lines = self.lines_within(reach_mm + SPARE_CELLS * lines.step_mm, step_mm)
        table = summed_on_lines(self.scanner, weights, lines)
        resampled(table, lines, lines, (BLUR * lines.step_mm**2,) * 2)
        if hardware is not None:
            table *= hardware.on(lines)
        self._tables[key] = lines, table, weights.crystals
        return lines, table

    def lines_within(self, reach_mm: float, step_mm: float) -> LineGrid:
        """With a border that no pair reaches. A cell spans at least half of the lattice, or pairs would show singly."""
        scanner, step_mm = self.scanner, max(min(step_mm, COARSE_MM), float(self.scanner.lattice_mm.max()) / 2)
        reach_mm = min(reach_mm, scanner.reach_mm + step_mm)
        steepest, low_mm, high_mm = scanner.extent(min(reach_mm, 0.7 * scanner.radius_mm))
        slope_step = max(SLOPE_STEP, steepest / MOST_SLOPE_STEPS)
        slopes, offsets = 2 * int(steepest / slope_step) + 5, 2 * int(reach_mm / step_mm) + 6
        shape = (VIEWS, slopes, offsets, int((high_mm - low_mm) / step_mm) + 8)
        return LineGrid(shape, slope_step, step_mm, np.array([0, 0, (low_mm + high_mm) / 2]))
