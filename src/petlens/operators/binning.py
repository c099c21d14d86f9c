"""Coarse sinograms for any scanner: detector pairs grouped by view, offset, slope and height."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from petlens.core.compute import Array, kernel
from petlens.core.rings import Rings, rings_of
from petlens.core.scan import Scan
from petlens.core.scanner import Scanner
from petlens.imaging.changes import HEAD_RADIUS_MM
from petlens.operators.lines import LineGrid

OFF_LATTICE = 0.2637  # of a bin: keeps its edges away from the exact values that evenly spaced crystals give
STEEPEST_BINNED = 0.64  # without rings. A helmet has steeper lines, but so few bins of slope would blur them


@dataclass(frozen=True, eq=False)
class Bundles:
    """Bundles of near-parallel lines about the isocentre, as `petlens.operators.lines` defines them.

    A sinogram has the shape (views, offsets, planes). `offsets_mm` is (views, offsets). The planes of slope n are
    `starts[n]` to `starts[n + 1]`, and `heights_mm` has one entry per plane.
    """

    angles_rad: Array
    offsets_mm: Array
    slopes: Array
    starts: Array
    heights_mm: Array

    @classmethod
    def of(cls, lines: LineGrid) -> "Bundles":
        """A regular grid's lines, about the grid's own centre."""
        views, slopes, _, heights = lines.shape
        offsets_mm, heights_mm = np.tile(lines.offsets_mm, (views, 1)), np.tile(lines.heights_mm, slopes)
        return cls(lines.angles_rad, offsets_mm, lines.slopes, np.arange(slopes + 1) * heights, heights_mm)

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.angles_rad), self.offsets_mm.shape[1], len(self.heights_mm)

    @property
    def plane_slopes(self) -> Array:
        return np.repeat(self.slopes, np.diff(self.starts))


@dataclass(frozen=True, eq=False)
class Binning(ABC):
    """Sorts events into the bins of a sinogram. Its slopes are in an odd number of steps up to ±`max_slope`."""

    scanner: Scanner
    bundles: Bundles
    max_slope: float

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.bundles.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @abstractmethod
    def bins_of(self, first: Array, second: Array) -> Array:
        """Each pair's index in the flattened sinogram, or `size` if it falls outside."""

    def histogram(self, scan: Scan, blocks: Array) -> Array:
        """The flattened sinogram of the prompts in some blocks, as float32."""
        counts = np.zeros(self.size + 1, np.int32)
        for events in map(scan.read, scan.batches(blocks)):
            count_into(self.bins_of(events.first, events.second), counts)
        return counts[:-1].astype(np.float32)


@dataclass(frozen=True, eq=False)
class LineBinning(Binning):
    """For any scanner: each line goes to the nearest cell of `lines`, whose outermost cells stand for all beyond."""

    lines: LineGrid

    def bins_of(self, first: Array, second: Array) -> Array:
        ends_mm = (np.ascontiguousarray(self.scanner.positions_mm[each].T) for each in (first, second))
        view, *others = np.rint(self.lines.locate(*ends_mm)).astype(np.int32)
        inner = np.array(self.lines.shape[1:])[:, None] - 2
        slope, offset, height = places = np.array(others) - 1
        bins = ((view.clip(0, self.shape[0] - 1) * inner[1] + offset) * inner[0] + slope) * inner[2] + height
        return np.where(((places >= 0) & (places < inner)).all(0), bins, self.size).astype(np.uint32)


@dataclass(frozen=True, eq=False)
class RingBinning(Binning):
    """By table: `rows` gives each of `Rings.pairs` its view and offset, and `planes` each pair of rings its plane.

    Both are -1 for those left out.
    """

    rings: Rings
    rows: Array
    planes: Array

    @cached_property
    def _tables(self) -> tuple[Array, ...]:
        """By column pair, twice the row plus 1 if the pair is reversed; by reversal and ring pair, the plane."""
        first, second, columns = self.rings.pairs.first, self.rings.pairs.second, self.rings.column_of.max() + 1
        rows = np.full((columns, columns), -2, np.int16 if self.rows.max() < 1 << 14 else np.int32)
        rows[first, second], rows[second, first] = 2 * self.rows, 2 * self.rows + 1
        return self.rings.places, rows, np.stack([self.planes, self.planes.T]).astype(np.int16)

    def bins_of(self, first: Array, second: Array) -> Array:
        return _bins(first, second, *self._tables, self.shape[2], self.size)


def binning_for(scanner: Scanner, centre_mm: Array, step_mm: float, shape: tuple[int, int, int]) -> Binning:
    """Bins `step_mm` wide and high, in `shape` (views, slopes, offsets), around a head at `centre_mm`."""
    views, slopes, offsets = shape
    if (rings := rings_of(scanner)) is None:
        max_slope = min(scanner.max_slope, STEEPEST_BINNED)
        low_mm, high_mm = scanner.axial_range_mm
        cells = np.array([views, slopes, offsets, np.ceil((high_mm - low_mm) / step_mm)], int)
        inner = LineGrid(tuple(cells), 2 * max_slope / slopes, step_mm, np.array([0, 0, (low_mm + high_mm) / 2]))
        bundles = Bundles.of(inner)
        bundles = replace(bundles, heights_mm=bundles.heights_mm + inner.centre_mm[2])
        return LineBinning(
            scanner, bundles, max_slope, replace(inner, shape=tuple(np.add(cells, (0, 2, 2, 2)).tolist()))
        )
    rows, angles_rad, offsets_mm, chord_mm = _rows(rings, rings.arrange(scanner.areas_mm2), centre_mm, step_mm, shape)
    planes, rises_mm, starts, heights_mm = _planes(rings, rings.arrange(scanner.live).max(0), step_mm, slopes)
    bundles = Bundles(angles_rad, offsets_mm, rises_mm / chord_mm, starts, heights_mm)
    return RingBinning(scanner, bundles, scanner.max_slope, rings, rows, planes)


def _rows(
    rings: Rings, areas_mm2: Array, centre_mm: Array, step_mm: float, shape: tuple[int, int, int]
) -> tuple[Array, Array, Array, float]:
    """Each column pair's row; the mean angle of each view and offset of each row; and the typical length of a line."""
    pairs, (views, _, count) = rings.pairs, shape
    view = np.minimum(pairs.angle_rad / np.pi * views, views - 1).astype(int)
    nominal = (np.arange(views) + 0.5) * np.pi / views
    lowest = np.round((centre_mm[1] * np.cos(nominal) - centre_mm[0] * np.sin(nominal)) / step_mm) - count // 2
    place = np.floor(pairs.offset_mm / step_mm + OFF_LATTICE - lowest[view]).astype(int)
    kept, row = (place >= 0) & (place < count), view * count + place
    weight = (areas_mm2.max(1)[pairs.first] * areas_mm2.max(1)[pairs.second])[kept] + 1e-6
    offsets_mm = _means(row[kept], pairs.offset_mm[kept], weight, views * count).reshape(views, count)
    offsets_mm = np.where(np.isnan(offsets_mm), (lowest[:, None] + np.arange(count) + 0.25) * step_mm, offsets_mm)
    angles_rad = _means(view[kept], pairs.angle_rad[kept], weight, views)
    central = weight * np.exp(-((pairs.offset_mm[kept] / HEAD_RADIUS_MM) ** 2))
    chord_mm = np.average(np.ptp(pairs.ends_mm[:, kept], axis=0), weights=central + 1e-9)
    return np.where(kept, row, -1), np.where(np.isnan(angles_rad), nominal, angles_rad), offsets_mm, float(chord_mm)


def _planes(rings: Rings, live: Array, step_mm: float, slopes: int) -> tuple[Array, Array, Array, Array]:
    """Each ring pair's plane; the mean rise of each slope, and its first plane; and each plane's mean height."""
    one_mm, other_mm = np.meshgrid(rings.heights_mm, rings.heights_mm, indexing="ij")
    recorded = rings.recorded
    rise_mm, middle_mm = (other_mm - one_mm)[recorded], ((other_mm + one_mm) / 2)[recorded]
    widest_mm = np.abs(other_mm - one_mm)[rings.recorded].max() + np.diff(rings.heights_mm).min() / 2
    segment = np.round(rise_mm / (2 * widest_mm) * slopes).astype(int)
    height = np.floor((middle_mm - rings.heights_mm[0]) / step_mm + OFF_LATTICE).astype(int)
    keys, plane = np.unique([segment, height], axis=1, return_inverse=True)
    _, starts, slope_of = np.unique(keys[0], return_index=True, return_inverse=True)
    weight, planes = np.outer(live, live)[recorded] + 1e-6, np.full(recorded.shape, -1, np.int32)
    planes[recorded] = plane
    rises_mm, count = _means(slope_of[plane], rise_mm, weight, len(starts)), keys.shape[1]
    return planes, rises_mm, np.append(starts, count), _means(plane, middle_mm, weight, count)


def _means(group: Array, values: Array, weights: Array, groups: int) -> Array:
    total = np.bincount(group, weights, groups)
    return np.bincount(group, values * weights, groups) / np.where(total > 0, total, np.nan)


@kernel
def _bins(first: Array, second: Array, places: Array, rows: Array, planes: Array, per_row: int, size: int) -> Array:
    bins = np.empty(len(first), np.uint32)
    for n in range(len(first)):
        one, other = places[first[n]], places[second[n]]
        row = rows[np.uint16(one), np.uint16(other)]
        plane = planes[np.uint8(row & 1), np.uint16(one >> 16), np.uint16(other >> 16)]
        outside = np.int64(row | plane) >> 63  # all ones or none; a branch here would be a coin toss
        bins[n] = ((row >> 1) * per_row + plane) & ~outside | size & outside
    return bins


@kernel
def count_into(bins: Array, counts: Array) -> None:
    for n in range(len(bins)):
        counts[bins[n]] += 1
