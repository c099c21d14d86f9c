"""Detector pairs: their efficiency one by one, and summed onto a regular grid of lines."""

import numpy as np

from petlens.core.compute import Array, each, kernel
from petlens.core.efficiency import Efficiency
from petlens.core.scanner import Scanner
from petlens.physics.binning import ColumnPairs, ring_pairs_recorded
from petlens.physics.lines import LineGrid, obliquity

SLOPE_STEP = 0.06


@kernel
def _module_factor(modules: tuple, c1: int, r1: int, c2: int, r2: int) -> float:
    module, element, groups, values = modules
    if module[c1, r1] < module[c2, r2]:
        c1, r1, c2, r2 = c2, r2, c1, r1
    return values[groups[module[c1, r1], module[c2, r2]], element[c1, r1], element[c2, r2]]


@kernel
def _of_pairs(
    first: Array,
    second: Array,
    places: Array,
    crystals: Array,
    rings: Array,
    profiles: Array,
    kinds: Array,
    modules: tuple,
) -> Array:
    values = np.empty(len(first), np.float32)
    for n in range(len(first)):
        one, other = places[first[n]], places[second[n]]
        c1, r1, c2, r2 = np.uint16(one), np.uint16(one >> 16), np.uint16(other), np.uint16(other >> 16)
        kind = kinds[c1, c2]
        shared = rings[np.uint8(kind & 1), r1, r2] * profiles[np.uint16(kind >> 1), np.uint16(r1 + r2)]
        values[n] = crystals[c1, r1] * crystals[c2, r2] * shared
    for n in range(len(first) if len(modules[3]) else 0):
        one, other = np.int64(places[first[n]]), np.int64(places[second[n]])
        values[n] *= _module_factor(modules, one & 0xFFFF, one >> 16, other & 0xFFFF, other >> 16)
    return values


def pair_efficiency(scanner: Scanner, efficiency: Efficiency, first: Array, second: Array) -> Array:
    return _of_pairs(first, second, scanner.cylinder.places, *efficiency.tables)


def scanner_lines(scanner: Scanner, reach_mm: float, step_mm: float, views: int) -> LineGrid:
    """Lines within `reach_mm` of the axis, with a border that no pair reaches in slope or height."""
    radius_mm, (low_mm, high_mm) = scanner.cylinder.radius_mm, scanner.cylinder.axial_range_mm
    reach_mm = min(reach_mm, scanner.fov_radius_mm + step_mm, 0.97 * radius_mm)
    steepest = scanner.max_axial_mm / (2 * np.sqrt(radius_mm**2 - min(reach_mm, 0.7 * radius_mm) ** 2))
    step = max(SLOPE_STEP, steepest / 12)
    shape = (
        views,
        2 * int(steepest / step) + 5,
        2 * int(reach_mm / step_mm) + 2,
        int((high_mm - low_mm) / step_mm) + 6,
    )
    return LineGrid(shape, step, step_mm, np.array([0, 0, (low_mm + high_mm) / 2]))


def efficiency_table(scanner: Scanner, efficiency: Efficiency, lines: LineGrid) -> Array:
    """The efficiency of all pairs in each cell of `scanner_lines`, less the obliquity, so that it can be turned."""
    pairs, cylinder = ColumnPairs.of(scanner), scanner.cylinder
    views, offsets = lines.shape[0], lines.shape[2]
    first, second = np.concatenate([pairs.first, pairs.second]), np.concatenate([pairs.second, pairs.first])
    view = np.concatenate([pairs.angle_rad, pairs.angle_rad + np.pi]) / np.pi * views - 0.5
    place = np.concatenate([pairs.offset_mm, -pairs.offset_mm]) / lines.step_mm + (offsets - 1) / 2
    rings = (cylinder.rings_mm - lines.centre_mm[2]) / lines.step_mm
    chords = 2 * np.sqrt(np.maximum(cylinder.radius_mm**2 - lines.offsets_mm**2, 1)) / lines.step_mm * lines.slope_step
    recorded = ring_pairs_recorded(scanner)
    table = np.zeros(lines.shape, np.float32)

    def fill(index: int) -> None:
        # Pairs are shared between views. Sorted into the nearest, the gaps between blocks alias into streaks.
        weight = 1 - np.abs((view - index + views) % (2 * views) - views)
        used = np.flatnonzero((weight > 0) & (place > -1) & (place < offsets))
        sums = _by_offset(first[used], second[used], place[used], weight[used], offsets, *efficiency.tables)
        _spread(sums[2:-2], recorded, rings, chords, table[index])

    each(fill, range(views))
    if efficiency.measured:
        table /= obliquity(lines.slopes).astype(np.float32)[:, None, None]
    return table


@kernel
def _shares(place: float) -> tuple[int, np.float32, np.float32, np.float32]:
    """The nearest cell, and a quadratic spline's weights about it. Linear ones beat with the lattice of the pairs."""
    cell = int(place + 0.5)
    off, half = np.float32(place - cell), np.float32(0.5)
    return cell, half * (half - off) ** 2, np.float32(0.75) - off * off, half * (half + off) ** 2


@kernel
def _by_offset(
    first: Array,
    second: Array,
    place: Array,
    weight: Array,
    offsets: int,
    crystals: Array,
    rings: Array,
    profiles: Array,
    kinds: Array,
    modules: tuple,
) -> Array:
    count = np.uint64(crystals.shape[1])
    sums = np.zeros((offsets + 4, crystals.shape[1], crystals.shape[1]), np.float32)
    extra = np.ones(crystals.shape[1], np.float32)
    for n in range(len(first)):
        c1, c2 = first[n], second[n]
        side, profile = kinds[c1, c2] & 1, kinds[c1, c2] >> 1
        row, below, middle, above = _shares(place[n] + 2)
        for r1 in range(count):
            factor = np.float32(weight[n]) * crystals[c1, r1]
            for r2 in range(len(extra) if len(modules[3]) else 0):
                extra[r2] = _module_factor(modules, c1, np.int64(r1), c2, r2)
            for r2 in range(count):
                value = factor * crystals[c2, r2] * rings[side, r1, r2] * profiles[profile, r1 + r2] * extra[r2]
                sums[row - 1, r1, r2] += below * value
                sums[row, r1, r2] += middle * value
                sums[row + 1, r1, r2] += above * value
    return sums


@kernel
def _spread(sums: Array, recorded: Array, rings: Array, chords: Array, table: Array) -> None:
    slopes, _, heights = table.shape
    for offset in range(len(sums)):
        for r1 in range(len(rings)):
            for r2 in range(len(rings)):
                slope = (rings[r2] - rings[r1]) / chords[offset] + (slopes - 1) / 2
                height = (rings[r1] + rings[r2] + heights - 1) / 2
                if recorded[r1, r2] and 1 <= slope < slopes - 2 and 0.5 <= height < heights - 1.5:
                    i, (k, below, middle, above) = int(slope), _shares(height)
                    far = sums[offset, r1, r2] * np.float32(slope - i)
                    for row, value in ((i, sums[offset, r1, r2] - far), (i + 1, far)):
                        table[row, offset, k - 1] += below * value
                        table[row, offset, k] += middle * value
                        table[row, offset, k + 1] += above * value
