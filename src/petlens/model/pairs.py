"""Sums of a weight over all of a scanner's detector pairs: into cells of lines, and into the bins of a sinogram.

A pair's weight is its `Efficiency` times `Scanner.pair_shares`, in mm². Where the efficiency is measured, and so holds
the geometry, it is the efficiency alone. Rings are summed exactly, and other scanners from a sample of their pairs.
"""

from collections.abc import Iterator

import numpy as np

from petlens.core.compute import Array, each, kernel, stream
from petlens.core.efficiency import Efficiency, ModuleFactors, SinogramFactors, module_factor
from petlens.core.rings import Rings, rings_of
from petlens.core.scanner import STEEPEST, Scanner
from petlens.operators.binning import Binning, RingBinning
from petlens.operators.histogram import PHASES, box_taps
from petlens.operators.lanes import add_four
from petlens.operators.lines import LineGrid, obliquity

TRIALS, TRIALS_AT_ONCE = 200_000_000, 1 << 20  # leaves about 0.3% of noise in the sensitivity of a 2 mm voxel


def pair_weights(scanner: Scanner, efficiency: Efficiency, first: Array, second: Array) -> Array:
    shares = scanner.pair_shares(first, second)
    return efficiency.of_pairs(first, second) * (shares > 0 if efficiency.measured else shares)


def _sampled(scanner: Scanner, efficiency: Efficiency) -> Iterator[tuple[Array, Array, Array]]:
    """Batches of pairs, with weights that sum to those of all."""

    def batch(start: int) -> tuple[Array, Array, Array]:
        first, second, stands_for = scanner.sample_pairs(TRIALS, start, start + TRIALS_AT_ONCE)
        return first, second, pair_weights(scanner, efficiency, first, second) * np.float32(stands_for)

    return stream(batch, range(0, min(TRIALS, len(scanner) ** 2), TRIALS_AT_ONCE))


def summed_in_bins(binning: Binning, efficiency: Efficiency) -> Array:
    """A flattened sinogram."""
    sums = np.zeros(binning.size + 1)
    if not isinstance(binning, RingBinning):
        for first, second, weights in _sampled(binning.scanner, efficiency):
            np.add.at(sums, binning.bins_of(first, second), weights.astype(float))
        return sums[:-1].astype(np.float32)
    (views, offsets, planes), rings = binning.shape, binning.rings
    factors, recorded = _RingFactors(binning.scanner, rings, efficiency), binning.planes >= 0

    def view(index: int) -> list[Array]:
        used = np.flatnonzero(binning.rows // offsets == index)
        products = factors.by_row(used, False, binning.rows[used] % offsets, np.ones((len(used), 1), "f4"), offsets)
        if not efficiency.measured:
            row, lengths_mm = binning.rows[used] % offsets, np.ptp(rings.pairs.ends_mm[:, used], axis=0)
            per_mm = np.bincount(row, 1 / lengths_mm, offsets) / np.bincount(row, minlength=offsets).clip(1)
            products *= obliquity(np.multiply.outer(per_mm, rings.heights_mm[:, None] - rings.heights_mm, dtype="f4"))
        return [np.bincount(binning.planes[recorded], table[recorded], planes) for table in products]

    return np.array(each(view, range(views)), np.float32).ravel()


def summed_on_lines(scanner: Scanner, efficiency: Efficiency, lines: LineGrid) -> Array:
    """A table on lines about the axis, divided by the measure of each cell, `obliquity` · dφ dτ du dz.

    That makes it a density, which stays the same when lines are turned. Each pair is spread as its events are: over a
    box of `Scanner.lattice_mm`, and then linearly between cells. The outermost slopes and offsets hold nothing.
    """
    table, per_slope = np.zeros(lines.shape, np.float32), obliquity(lines.slopes)
    if (rings := rings_of(scanner)) is None:
        random = np.random.default_rng(0)
        for first, second, weights in _sampled(scanner, efficiency):
            shifts_mm = (random.random((3, len(first)), np.float32) - 0.5) * scanner.lattice_mm[:, None]
            starts_mm, ends_mm = (scanner.positions_mm[ends].T + shifts_mm for ends in (first, second))
            lines.deposit(table, np.ascontiguousarray(starts_mm), np.ascontiguousarray(ends_mm), weights)
    else:
        factors = _RingFactors(scanner, rings, efficiency)
        each(lambda view: _fill_view(factors, lines, view, table[view]), range(len(table)))
        per_slope = per_slope if efficiency.measured else np.ones_like(per_slope)
    table[:, [0, -1]] = table[:, :, [0, -1]] = 0
    table /= (per_slope * lines.cell).astype(np.float32)[:, None, None]
    return table


class _RingFactors:
    """A weight split by `Rings`. It leaves out the obliquity, which depends on the rings and the columns together."""

    def __init__(self, scanner: Scanner, rings: Rings, efficiency: Efficiency) -> None:
        self.scanner, self.rings, self.efficiency = scanner, rings, efficiency
        crystals = efficiency.crystals * (scanner.live if efficiency.measured else scanner.areas_mm2)
        self._tables = rings.arrange(crystals.astype(np.float32)), rings.arrange(np.arange(len(scanner)))

    def by_row(self, used: Array, backward: Array | bool, rows: Array, taps: Array, count: int) -> Array:
        """(count, rings, rings): some column pairs' weights, each added to the rows from its own on, times `taps`."""
        pairs, efficiency = self.rings.pairs, self.efficiency
        first, second = np.where(
            backward, [pairs.second[used], pairs.first[used]], [pairs.first[used], pairs.second[used]]
        )
        taps = (taps if efficiency.measured else taps * pairs.facing[used, None]).astype(np.float32)
        return _by_row(first, second, rows, taps, count, *self._tables, efficiency.sinogram, efficiency.modules)


def _fill_view(factors: _RingFactors, lines: LineGrid, view: int, table: Array) -> None:
    """Pairs are shared between neighbouring views. Sorted into the nearest, the gaps between blocks would streak."""
    (views, _, offsets, _), rings, pairs = lines.shape, factors.rings, factors.rings.pairs
    across, _, along = map(box_taps, factors.scanner.lattice_mm / lines.step_mm)
    apart = pairs.angle_rad / np.pi * views - 0.5 - view
    reach_mm = lines.offsets_mm[-1]
    used = np.flatnonzero((np.abs(np.abs(apart) - views / 2) > views / 2 - 1) & (np.abs(pairs.offset_mm) < reach_mm))
    backward, apart = np.abs(apart[used]) > 1, np.abs(apart[used])  # half a turn on, a line runs the other way
    place = np.where(backward, -1, 1) * pairs.offset_mm[used] / lines.step_mm + (offsets - 1) / 2
    taps = across[(place % 1 * PHASES).astype(int)] * (1 - np.minimum(apart, views - apart))[:, None]
    rows = place.astype(int)
    sums = factors.by_row(used, backward, rows, taps, offsets + 3)[1:-2]
    ends_mm = np.where(backward, -pairs.ends_mm[::-1, used], pairs.ends_mm[:, used])
    total = np.bincount((cells := rows[:, None] + np.arange(4)).ravel(), taps.ravel(), offsets + 3) + 1e-20
    means_mm = [np.bincount(cells.ravel(), (taps * end[:, None]).ravel(), offsets + 3) / total for end in ends_mm]
    heights = (rings.heights_mm - lines.centre_mm[2]) / lines.step_mm
    _spread(sums, rings.recorded, heights, np.array(means_mm)[:, 1:] / lines.step_mm, lines.slope_step, along, table)


@kernel
def _by_row(
    first: Array,
    second: Array,
    rows: Array,
    taps: Array,
    count: int,
    crystals: Array,
    detectors: Array,
    sinogram: SinogramFactors,
    modules: ModuleFactors,
) -> Array:
    """sums[row + tap, r₁, r₂] += taps[tap] · the efficiency of the two columns' detectors in rings r₁ and r₂."""
    rings = np.uint64(crystals.shape[1])
    sums, products = np.zeros((count, crystals.shape[1], crystals.shape[1]), np.float32), np.empty(rings, np.float32)
    for n in range(len(first)):
        c1, c2 = first[n], second[n]
        kind = sinogram.kinds[c1, c2] if len(sinogram.places) else 0
        for r1 in range(rings):
            for r2 in range(rings):
                products[r2] = crystals[c1, r1] * crystals[c2, r2]
            for r2 in range(rings if len(sinogram.places) else np.uint64(0)):
                products[r2] *= sinogram.rings[kind & 1, r1, r2]
            for r2 in range(rings if len(sinogram.places) and not len(sinogram.planes) else np.uint64(0)):
                products[r2] *= sinogram.profiles[kind >> 1, r1 + r2]
            for r2 in range(rings if len(sinogram.planes) else np.uint64(0)):
                products[r2] *= sinogram.profiles[kind >> 1, sinogram.planes[kind & 1, r1, r2]]
            for r2 in range(len(products) if len(modules.values) else 0):
                products[r2] *= module_factor(modules, detectors[c1, r1], detectors[c2, r2])
            for tap in range(taps.shape[1]):
                row, weight = np.uint64(rows[n] + tap), taps[n, tap]
                for r2 in range(rings):
                    sums[row, r1, r2] += weight * products[r2]
    return sums


@kernel
def _spread(
    sums: Array, recorded: Array, rings: Array, ends: Array, slope_step: float, taps: Array, table: Array
) -> None:
    """Add each ring pair at the slope and height that it has between the mean `ends` of its offset's lines."""
    slopes, offsets, heights = table.shape
    for offset in range(offsets):
        per_length = 1 / max(ends[1, offset] - ends[0, offset], 1e-3)
        for r1 in range(len(rings)):
            for r2 in range(len(rings)):
                rise = (rings[r2] - rings[r1]) * per_length
                slope, height = (
                    rise / slope_step + (slopes - 1) / 2,
                    rings[r1] - rise * ends[0, offset] + (heights - 1) / 2,
                )
                if recorded[r1, r2] and abs(rise) <= STEEPEST and 0 <= slope < slopes - 1 and 1 <= height < heights - 2:
                    i, k, place = int(slope), int(height - 1), int(height * PHASES)
                    far = sums[offset, r1, r2] * np.float32(slope - i)
                    cell, tap = (i * offsets + offset) * heights + k, place % PHASES * 4
                    add_four(table, cell, taps, tap, sums[offset, r1, r2] - far)
                    add_four(table, cell + offsets * heights, taps, tap, far)
