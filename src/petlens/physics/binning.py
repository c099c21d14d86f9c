"""Coarse sinograms for any ring scanner: detector pairs grouped by view, offset, slope and height."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from petlens.core.compute import Array, kernel
from petlens.core.scan import Events, Scan
from petlens.core.scanner import Scanner
from petlens.physics.lines import LineGrid

OFF_LATTICE = 0.0137  # keeps bin edges away from the exact values that evenly spaced crystals give


@dataclass(frozen=True, eq=False)
class Bundles:
    """Bundles of near-parallel lines about the isocentre, as `petlens.physics.lines` defines them.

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
class ColumnPairs:
    """Every recorded pair of columns, once, ordered so that the line runs from `first` to `second` at `angle_rad`."""

    first: Array
    second: Array
    angle_rad: Array
    offset_mm: Array
    length_mm: Array

    @classmethod
    def of(cls, scanner: Scanner) -> "ColumnPairs":
        places_mm = scanner.cylinder.columns_mm
        one, other = np.triu_indices(len(places_mm), 1)
        across_mm = places_mm[other] - places_mm[one]
        turn = np.arctan2(across_mm[:, 1], across_mm[:, 0]) + 1e-5
        flipped = (turn < 0) | (turn >= np.pi)
        first, second, angle = np.where(flipped, other, one), np.where(flipped, one, other), turn % np.pi
        offset_mm = places_mm[first, 1] * np.cos(angle) - places_mm[first, 0] * np.sin(angle)
        kept = np.abs(offset_mm) <= scanner.fov_radius_mm
        return cls(first[kept], second[kept], angle[kept], offset_mm[kept], np.hypot(*across_mm[kept].T))


def ring_pairs_recorded(scanner: Scanner) -> Array:
    rings_mm = scanner.cylinder.rings_mm
    return np.abs(rings_mm[:, None] - rings_mm) <= scanner.max_axial_mm


class Binning:
    """Bins the lines that pass within `reach_mm` of the head's centre, across the axis. `slopes` must be odd.

    `trim` is the share of the rings at each end that is left out.
    """

    def __init__(
        self,
        scanner: Scanner,
        centre_mm: Array,
        reach_mm: float,
        step_mm: float,
        views: int,
        slopes: int,
        trim: float = 0.0,
    ) -> None:
        self.scanner = scanner
        cylinder, pairs = scanner.cylinder, ColumnPairs.of(scanner)
        count = 2 * int(np.ceil(reach_mm / step_mm))
        view = np.minimum(pairs.angle_rad / np.pi * views, views - 1).astype(int)
        nominal = (np.arange(views) + 0.5) * np.pi / views
        lowest = np.round((centre_mm[1] * np.cos(nominal) - centre_mm[0] * np.sin(nominal)) / step_mm) - count // 2
        place = np.floor(pairs.offset_mm / step_mm + 0.25 + OFF_LATTICE - lowest[view]).astype(int)
        kept = np.flatnonzero((place >= 0) & (place < count))
        self._first, self._second, self._row = pairs.first[kept], pairs.second[kept], (view * count + place)[kept]
        live = cylinder.arrange(scanner.live)
        weight = live.max(1)[self._first] * live.max(1)[self._second] + 1e-6
        offsets_mm = _means(self._row, pairs.offset_mm[kept], weight, views * count).reshape(views, count)
        offsets_mm = np.where(np.isnan(offsets_mm), (lowest[:, None] + np.arange(count) + 0.25) * step_mm, offsets_mm)
        angles_rad = _means(view[kept], pairs.angle_rad[kept], weight, views)
        angles_rad = np.where(np.isnan(angles_rad), nominal, angles_rad)

        one_mm, other_mm = np.meshgrid(cylinder.rings_mm, cylinder.rings_mm, indexing="ij")
        inner = np.abs(np.linspace(-0.5, 0.5, len(cylinder.rings_mm))) <= 0.5 - trim
        recorded = ring_pairs_recorded(scanner) & np.outer(inner, inner)
        rise_mm, middle_mm = (other_mm - one_mm)[recorded], ((other_mm + one_mm) / 2)[recorded]
        segment = np.round(rise_mm / (2 * scanner.max_axial_mm + 1e-3) * slopes).astype(int)
        height = np.floor((middle_mm - cylinder.rings_mm[0]) / step_mm + 0.25 + OFF_LATTICE).astype(int)
        keys, plane = np.unique(segment * 100_000 + height, return_inverse=True)
        _, starts, slope_of = np.unique((keys + 50_000) // 100_000, return_index=True, return_inverse=True)
        weight = np.outer(live.max(0), live.max(0))[recorded] + 1e-6
        self._planes = np.full(recorded.shape, -1, np.int32)
        self._planes[recorded] = plane
        chord_mm = np.average(pairs.length_mm[kept], weights=np.exp(-((pairs.offset_mm[kept] / 80) ** 2)) + 1e-9)
        self.bundles = Bundles(
            angles_rad,
            offsets_mm,
            _means(slope_of[plane], rise_mm, weight, len(starts)) / chord_mm,
            np.append(starts, len(keys)),
            _means(plane, middle_mm, weight, len(keys)),
        )
        self.shape = self.bundles.shape
        self.size = int(np.prod(self.shape))

    @cached_property
    def _tables(self) -> tuple[Array, ...]:
        """By column pair, twice the row plus 1 if the pair is reversed; by reversal and ring pair, the plane."""
        cylinder = self.scanner.cylinder
        rows = np.full((len(cylinder.columns_mm),) * 2, -2, np.int16 if self._row.max() < 1 << 14 else np.int32)
        rows[self._first, self._second], rows[self._second, self._first] = 2 * self._row, 2 * self._row + 1
        return cylinder.places, rows, np.stack([self._planes, self._planes.T]).astype(np.int16)

    def bins_of(self, events: Events) -> Array:
        """Each event's index in the flattened sinogram, or `size` if it falls outside."""
        return _bins(events.first, events.second, *self._tables, self.shape[2], self.size)

    def histogram(self, scan: Scan, blocks: Array, delayed: bool = False) -> Array:
        """The flattened sinogram of some blocks, as float32."""
        counts = np.zeros(self.size + 1, np.int32)
        for batch in scan.batches(blocks):
            _count(self.bins_of(scan.read(batch, delayed)), counts)
        return counts[:-1].astype(np.float32)

    def pair_sums(self, factors: Array) -> Array:
        """For each bin, the sum over its detector pairs of the product of their (column, ring) factors."""
        order = np.argsort(self._row, kind="stable")
        sums = np.zeros((self.shape[0] * self.shape[1], self.shape[2]), np.float32)
        _pair_sums(self._first[order], self._second[order], self._row[order], self._planes, factors, sums)
        return sums.reshape(self.shape)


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
def _count(bins: Array, counts: Array) -> None:
    for n in range(len(bins)):
        counts[bins[n]] += 1


@kernel
def _pair_sums(first: Array, second: Array, rows: Array, planes: Array, factors: Array, sums: Array) -> None:
    rings = len(planes)
    products = np.zeros((rings, rings), np.float32)
    for n in range(len(rows)):
        for one in range(rings):
            factor = factors[first[n], one]
            for other in range(rings):
                products[one, other] += factor * factors[second[n], other]
        if n + 1 == len(rows) or rows[n + 1] != rows[n]:
            for one in range(rings):
                for other in range(rings):
                    if planes[one, other] >= 0:
                        sums[rows[n], planes[one, other]] += products[one, other]
                    products[one, other] = 0


def centre_of_counts(scan: Scan, blocks: Array, prompts: float = 200_000) -> Array:
    """The point nearest to the lines of the prompts, less those of the delayeds: about the middle of the head."""
    normal, target = 1e-6 * np.eye(3), np.zeros(3)
    for batch in scan.batches(scan.sample(blocks, prompts)):
        for sign, delayed in ((1, False), (-1, True)):
            events = scan.read(batch, delayed)
            starts_mm = scan.scanner.positions_mm[events.first].astype(float)
            along = scan.scanner.positions_mm[events.second] - starts_mm
            along /= np.linalg.norm(along, axis=1, keepdims=True) + 1e-9
            normal += sign * (len(events) * np.eye(3) - along.T @ along)
            target += sign * (starts_mm.sum(0) - along.T @ np.einsum("ni,ni->n", along, starts_mm))
    return np.clip(np.linalg.lstsq(normal, target)[0], -150, 150)
