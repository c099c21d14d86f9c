"""The likelihood of prompts that are moved and counted once, into cells of lines in the head's frame.

An iteration then costs the same for any number of events. The cells are fine enough to stand in for the events: their
Aᵀ(counts / λ) is that of list mode, and is divided by the same sensitivity.
"""

import math
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from petlens.core.compute import Array
from petlens.core.scanner import STEEPEST, TOF_MM_PER_PS
from petlens.core.volume import Grid
from petlens.model.cells import FINEST_MM, Cells
from petlens.model.em import Schedule, Subsets
from petlens.model.likelihood import BATCH_EVENTS, Likelihood
from petlens.model.system import SystemModel
from petlens.model.views import Views
from petlens.operators.event_lines import event_lines
from petlens.operators.histogram import TENT_VARIANCE, WIDEST_BOX, histogram, resampled
from petlens.operators.lines import LineGrid, centred
from petlens.operators.moving import regrid
from petlens.operators.sweep import Background

# Rounding its view and slope moves a line at the annihilation, by more the further that is from the line's pivot. That
# distance, as a root mean square over a brain, is:
LEVER_MM = 48.0
# The standard deviations of those moves, as shares of the data's blur. Along the axis they can be larger, because
# sharing an event between heights spares it the dither of list mode.
ACROSS_SHARE, ALONG_SHARE = 0.095, 0.19
# A cell p of the way between two voxels is blurred by p (1 − p). Lines along the axes keep one p all their way,
# so it is set to give the mean of all other lines, 1/6.
ASIDE = 0.211
FEWEST_VIEWS = 43  # two for each subset
TOF_MARGIN = 2.0  # standard deviations beyond the image that the cells reach
BACKGROUND_MM, BACKGROUND_VIEWS = 4.0, 48  # it is smooth but for the attenuation, which list mode reads at these too
BACKGROUND_MARGIN = 12  # cells: more than `_aligned` adds on the widest voxels
FAINT_GAIN = 0.01  # of the highest. Where there is less, randoms over gain tends to its mean
FAR_MM = 1e5  # where a dead detector is put, so that its events miss every cell


def _prime_from(least: float) -> int:
    """So many views cannot resonate with the number of detectors."""
    candidates = range(math.ceil(least), 2 * math.ceil(least))
    return next(n for n in candidates if all(n % factor for factor in range(2, math.isqrt(n) + 1)))


def binning_variances_mm2(lines: LineGrid, lever_mm: float) -> Array:
    """In offset and height: from rounding an event's view and slope, and from sharing it between cells."""
    rounded_mm2 = (lever_mm * np.array([np.pi / lines.shape[0], lines.slope_step])) ** 2 / (6, 12)
    return rounded_mm2 + TENT_VARIANCE * lines.step_mm**2


def counted(model: SystemModel, blocks: Array, lines: LineGrid, places_mm: Array) -> Array:
    """The `histogram` of some prompts in the head's frame. One place along the line sums over time of flight."""
    scanner = model.scanner
    positions_mm, sides_mm = scanner.positions_mm.copy(), scanner.lattice_mm * (1, 1, 0)
    positions_mm[~(scanner.live & (model.detection.efficiency.crystals > 0)), 2] = FAR_MM

    def read(batch: Array) -> tuple[Array, Array, Array | None]:
        events = model.scan.read(batch)
        return *event_lines(positions_mm, sides_mm, events, model.poses), events.tof_mm if len(places_mm) > 1 else None

    return histogram(lines, places_mm, read, model.scan.batches(blocks, BATCH_EVENTS), float(scanner.lattice_mm[2]))


@dataclass(frozen=True, eq=False)
class Binned:
    """A window's prompts in cells as wide as the voxels of `grid`. Nothing is read until it is needed."""

    model: SystemModel
    blocks: Array
    grid: Grid

    @cached_property
    def _cells(self) -> Cells:
        """For the sensitivity. Its pattern must be as sharp as that of the events, so they are never coarse."""
        return Cells(self.model, self.blocks, self.grid.with_voxels(min(self.grid.voxel_mm[0], FINEST_MM)))

    @property
    def possible(self) -> bool:
        """Cells much finer than the rings would show them, and a helmet's steep lines would need too many."""
        scanner = self.model.scanner
        return bool(scanner.lattice_mm[2] <= WIDEST_BOX * self.grid.voxel_mm[0] and scanner.max_slope < STEEPEST)

    @property
    def _lever_mm(self) -> float:
        return min(self.model.scanner.tof_sigma_mm or LEVER_MM, LEVER_MM)

    @cached_property
    def lines(self) -> LineGrid:
        voxel_mm, seen = float(self.grid.voxel_mm[0]), self._cells.lines
        per_share = math.hypot(self.model.scanner.fwhm_mm, voxel_mm) * math.sqrt(12) / self._lever_mm
        turn_rad = ACROSS_SHARE * per_share / math.sqrt(2)  # rounding by chance has twice the variance
        views = _prime_from(max(np.pi / turn_rad, FEWEST_VIEWS))
        steepest = self._cells.max_slope
        steps = math.ceil(steepest / (ALONG_SHARE * per_share))
        beyond = max(math.ceil((seen.shape[3] * seen.step_mm / voxel_mm - self.grid.shape[2]) / 2), 0) + 2
        shape = views, 2 * steps + 1, max(self.grid.shape[:2]) + 4, self.grid.shape[2] + 2 * beyond
        return LineGrid(shape, 1.001 * steepest / steps, voxel_mm, self.grid.centre_mm, ASIDE)

    @cached_property
    def places_mm(self) -> Array:
        """The centres of the time-of-flight cells; only one without it.

        A cell is about one standard deviation long, in whole bins of the file, so that the two do not beat.
        """
        sigma_mm, bin_mm = self.model.scanner.tof_sigma_mm, self.model.scanner.tof_bin_ps * TOF_MM_PER_PS
        if sigma_mm is None:
            return np.zeros(1)
        length_mm = bin_mm * max(round(sigma_mm / bin_mm), 1) if bin_mm else sigma_mm
        reach_mm = self.lines.offsets_mm[-1] + TOF_MARGIN * sigma_mm
        return centred(2 * math.ceil(reach_mm / length_mm - 0.5) + 1, length_mm)

    @property
    def size(self) -> int:
        return math.prod(self.lines.shape) * len(self.places_mm)

    @cached_property
    def _counts(self) -> Array:
        lines, counts = self.lines, counted(self.model, self.blocks, self.lines, self.places_mm)
        return resampled(counts, lines, lines, tuple(binning_variances_mm2(lines, self._lever_mm)))

    @cached_property
    def _background(self) -> tuple[Array, ...]:
        """Randoms and scatter, in the unit of the line integrals, on wide cells that reach past all those counted.

        Without time of flight they are one table.
        """
        model, lines = self.model, self.lines
        sizes = np.ceil(np.array(lines.shape[2:]) * lines.step_mm / BACKGROUND_MM).astype(int) + BACKGROUND_MARGIN
        target = LineGrid(
            (*lines.shape[:2], int(sizes[0]), int(sizes[1])), lines.slope_step, BACKGROUND_MM, lines.centre_mm
        )
        grid = Grid.centred(sizes[[0, 0, 1]] - 4, BACKGROUND_MM, lines.centre_mm)
        cells = Cells(model, self.blocks, grid, views=BACKGROUND_VIEWS)
        gain, randoms = cells.gain(), cells.randoms()
        faint = np.float32(FAINT_GAIN) * gain.max() * (gain < FAINT_GAIN * gain.max())
        randoms = (randoms + faint * (randoms.sum() / gain.sum())) / (gain + faint)
        if len(self.places_mm) == 1:
            tables = [randoms + cells.scatter()]
        else:
            tables = [randoms / np.float32(model.scanner.window_mm), *([cells.scatter()] if model.scatter else [])]
        passed = np.float32(1e-6) + (1 if model.attenuation is None else model.attenuation.on(cells.lines))
        return tuple(regrid(cells.lines, table / passed, target) for table in tables)

    def background(self, lines: LineGrid) -> Background:
        """For the cells of `counts_for`."""
        (even, *timed), scale = self._background, lines.step_mm / BACKGROUND_MM
        if not timed:
            return Background(even, scale=scale)
        return Background(even, timed[0], self.model.scatter_timing.on(lines, self.places_mm), scale)

    def counts_for(self, grid: Grid) -> tuple[LineGrid, Array]:
        """Lines and counts for images on a grid with the same centre, and the same or wider voxels."""
        if grid is self.grid:
            return self.lines, self._counts
        lines = _aligned(self.lines, grid)
        return lines, resampled(self._counts, self.lines, lines)

    def likelihoods(self, wanted: list[tuple[Grid, float]]) -> list["BinnedLikelihood"]:
        """On some such grids, each with the FWHM of its resolution model.

        The sensitivity takes the same steps to a grid as the counts do, or their patterns would leave rings.
        """
        cells = replace(self._cells)  # a copy, so that its large table is gone before the counts come

        @cache
        def exposed(grid: Grid) -> Array:
            if grid is self.grid and grid.voxel_mm[0] <= FINEST_MM:
                return cells.backproject(cells.trues)
            lines = _aligned(cells.lines, grid)
            return lines.backproject(resampled(cells.trues, cells.lines, lines), shape=grid.shape)

        return [
            BinnedLikelihood(self.model, self.blocks, *each, binned=self, exposed=exposed(each[0])) for each in wanted
        ]


def _aligned(lines: LineGrid, grid: Grid) -> LineGrid:
    """The same lines, in cells as wide as a grid's voxels and level with them."""
    step_mm = float(grid.voxel_mm[0])
    offsets, heights = (math.ceil(size * lines.step_mm / step_mm) for size in lines.shape[2:])
    shape = *lines.shape[:2], offsets + 2, heights + (heights - grid.shape[2]) % 2
    return replace(lines, shape=shape, step_mm=step_mm, aside=ASIDE)


@dataclass(frozen=True, eq=False, kw_only=True)
class BinnedLikelihood(Likelihood):
    """`osem` iterates on the cells. Value, gradient and the rest are still those of the events."""

    binned: Binned
    exposed: Array

    def _exposed(self) -> Array:
        return self.exposed

    def ordered(self, schedule: Schedule) -> Subsets:
        return Views(self.binned, self.grid, schedule.subsets)
