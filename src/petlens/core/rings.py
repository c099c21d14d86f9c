"""A short cut for scanners whose detectors stand in columns along the axis, whatever the shape of the ring.

A sum over their pairs splits into one over pairs of columns and one over pairs of rings. Every sum that uses this has
a slower form for other scanners.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from petlens.core.compute import Array
from petlens.core.scanner import Scanner

SAME_MM = 0.05  # detectors this near share a column or ring
MOST_COLUMNS = 4000  # their pairs are held in memory
CHECKED_PAIRS, MOST_WRONG = 50_000, 1e-3  # a few pairs that graze a module or the field of view may round either way


@dataclass(frozen=True, eq=False)
class ColumnPairs:
    """Every recorded pair of columns, once, ordered so that the line runs from `first` to `second` at `angle_rad`.

    It passes the axis at `offset_mm`, and `ends_mm` is (2, pairs): the two columns' places along it from there.
    `facing` is cos₁ cos₂ / (2π length²) in the plane of a ring, per mm².
    """

    first: Array
    second: Array
    angle_rad: Array
    offset_mm: Array
    ends_mm: Array
    facing: Array


@dataclass(frozen=True, eq=False)
class Rings:
    """Detectors as columns (places around the bore) times rings (places along it).

    `column_of` and `ring_of` are by detector. `recorded` is (rings, rings): the pairs within the axial limit.
    """

    column_of: Array
    ring_of: Array
    heights_mm: Array
    recorded: Array
    pairs: ColumnPairs

    @property
    def places(self) -> Array:
        """Each detector's column in the low 16 bits and its ring in the high, for kernels."""
        return self.column_of.astype(np.uint32) | self.ring_of.astype(np.uint32) << 16

    @property
    def recorded_columns(self) -> Array:
        """(columns, columns)."""
        table = np.zeros((self.column_of.max() + 1,) * 2, bool)
        table[self.pairs.first, self.pairs.second] = True
        return table | table.T

    def arrange(self, values: Array) -> Array:
        """Per-detector values as a (column, ring) table, zero where there is no detector."""
        table = np.zeros((self.column_of.max() + 1, len(self.heights_mm)), values.dtype)
        table[self.column_of, self.ring_of] = values
        return table


@lru_cache(maxsize=2)
def rings_of(scanner: Scanner) -> Rings | None:
    """None if the detectors do not fill most of such a table, if some face along the axis, or if the pairs
    that are recorded do not split that way."""
    x, y, z = np.round(scanner.positions_mm.T / SAME_MM + 0.123)  # the offset keeps round values off the edges
    _, in_column, column_of = np.unique(x + 1j * y, return_index=True, return_inverse=True)
    _, in_ring, ring_of = np.unique(z, return_index=True, return_inverse=True)
    is_table = len(in_ring) > 1 and len(in_column) <= min(MOST_COLUMNS, 2 * len(scanner) / len(in_ring))
    if not is_table or np.abs(scanner.normals[:, 2]).max() > 1e-3:
        return None
    heights_mm = scanner.positions_mm[in_ring, 2].astype(float)
    recorded = (np.abs(heights_mm[:, None] - heights_mm) <= scanner.max_axial_mm) & _coincident(scanner, ring_of)
    rings = Rings(column_of, ring_of, heights_mm, recorded, _column_pairs(scanner, in_column, column_of))
    first, second = np.random.default_rng(0).choice(np.flatnonzero(scanner.live).astype(np.uint32), (2, CHECKED_PAIRS))
    split = rings.recorded_columns[column_of[first], column_of[second]] & recorded[ring_of[first], ring_of[second]]
    return rings if np.mean(split != scanner.records(first, second)) < MOST_WRONG else None


def _coincident(scanner: Scanner, group_of: Array) -> Array:
    """For two groups of detectors, whether any of their modules are in coincidence."""
    member = np.zeros((group_of.max() + 1, len(scanner.coincident)), np.float32)
    member[group_of, scanner.modules] = 1
    return member @ scanner.coincident @ member.T > 0


def _column_pairs(scanner: Scanner, in_column: Array, column_of: Array) -> ColumnPairs:
    """Points of the plane are complex numbers here."""
    places_mm, normals = (each[in_column, :2] @ np.array([1, 1j]) for each in (scanner.positions_mm, scanner.normals))
    one, other = np.triu_indices(len(places_mm), 1)
    turn = np.angle(places_mm[other] - places_mm[one]) + 1e-5
    flipped = (turn < 0) | (turn >= np.pi)
    pairs, angle = np.where(flipped, [other, one], [one, other]), turn % np.pi
    ends_mm, faces = (each[pairs] * np.exp(-1j * angle) for each in (places_mm, normals))
    facing = faces[0].real.clip(0) * (-faces[1].real).clip(0) / (2 * np.pi * np.ptp(ends_mm.real, axis=0) ** 2)
    coincident = _coincident(scanner, column_of)[one, other]
    kept = coincident & (np.abs(ends_mm[0].imag) <= scanner.fov_radius_mm) & (facing > 0)
    return ColumnPairs(
        pairs[0, kept], pairs[1, kept], angle[kept], ends_mm[0, kept].imag, ends_mm[:, kept].real, facing[kept]
    )
