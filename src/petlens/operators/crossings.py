"""Where rigidly moved bundles of lines fall in a table over lines."""

from typing import NamedTuple

import numpy as np

from petlens.core.compute import Array, inlined
from petlens.core.poses import translation
from petlens.operators.binning import Bundles
from petlens.operators.lanes import WIDTH, load_within, store
from petlens.operators.lines import LineGrid

STILL, ONCE = np.eye(4)[None], np.ones(1)


class Crossings(NamedTuple):
    """Where some bundles of lines lie in a table, at each of some poses. The first three are by (view, slope, pose).

    A bundle lies between four of the table's planes of one view and slope. `planes` gives each one's number and
    whether its offsets are mirrored, and `weights` its share. `maps` takes a line's (offset, height, 1) in mm to its
    place in those planes. The heights of slope n are `heights_mm[starts[n] : starts[n + 1]]`.
    """

    planes: Array
    weights: Array
    maps: Array
    offsets_mm: Array
    heights_mm: Array
    starts: Array

    @classmethod
    def of(
        cls, lines: LineGrid, bundles: Bundles, matrices: Array = STILL, scales: Array = ONCE, odd: bool = False
    ) -> "Crossings":
        """`matrices` take the bundles into the table's frame, and `scales` multiply what is read through each.

        Lines that leave the offsets or heights of `lines` read 0; beyond its slopes the steepest one holds. An `odd`
        table changes sign when its line is reversed.
        """
        views, slopes, offsets, heights = lines.shape
        matrices = translation(-lines.centre_mm) @ matrices
        angle, slope = np.meshgrid(bundles.angles_rad, bundles.slopes, indexing="ij")
        along, across = (
            np.tensordot(np.stack(vector, -1), matrices[:, :3, :3], (2, 2))
            for vector in ([np.cos(angle), np.sin(angle), slope], [-np.sin(angle), np.cos(angle), 0 * angle])
        )
        reversed_ = along[..., 1:2] < 0
        along /= np.hypot(along[..., :1], along[..., 1:2]) * np.where(reversed_, -1, 1)
        cos, sin, rise = np.moveaxis(along[..., None], -2, 0)
        x, y, z = np.moveaxis(np.stack(np.broadcast_arrays(across, matrices[:, :3, 2], matrices[:, :3, 3]), -1), -2, 0)
        maps = np.stack([y * cos - x * sin, z - rise * (x * cos + y * sin)], -2) / lines.step_mm
        maps[..., 2] += (offsets - 1) / 2, (heights - 1) / 2

        view = np.arccos(np.clip(cos, -1, 1)) / np.pi * views - 0.5
        tilt = np.clip(rise / lines.slope_step + (slopes - 1) / 2, 0, slopes - 1 - 1e-6)
        near_view, near_tilt = np.floor(view) + np.array([0, 0, 1, 1]), np.floor(tilt) + np.array([0, 1, 0, 1])
        weights = (1 - np.abs(near_view - view)) * (1 - np.abs(near_tilt - tilt)) * scales[:, None]
        mirrored = (near_view < 0) | (near_view >= views)
        weights = np.where(odd & (mirrored != reversed_), -weights, weights)
        planes = near_view % views * slopes + np.where(mirrored, slopes - 1 - near_tilt, near_tilt)
        floats = (np.ascontiguousarray(each, "f4") for each in (weights, maps, bundles.offsets_mm, bundles.heights_mm))
        return cls(np.stack([planes, mirrored], -1).astype(np.int64), *floats, bundles.starts)  # type: ignore[call-arg]


@inlined
def touched(at: Crossings, bundle: tuple, rows: int, columns: int) -> tuple[int, int, int, int]:
    """The first and the stop of the rows, and then of the columns, that a (view, slope, pose) needs of a plane."""
    (view, slope, _), m = bundle, at.maps[bundle]
    u_mm, wide_mm = at.offsets_mm[view, 0], at.offsets_mm[view, -1] - at.offsets_mm[view, 0]
    z_mm = at.heights_mm[at.starts[slope]]
    high_mm = at.heights_mm[at.starts[slope + 1] - 1] - z_mm
    row = m[0, 2] + m[0, 0] * (u_mm + wide_mm / 2) + m[0, 1] * (z_mm + high_mm / 2)
    column = m[1, 2] + m[1, 0] * (u_mm + wide_mm / 2) + m[1, 1] * (z_mm + high_mm / 2)
    down = (abs(m[0, 0] * wide_mm) + abs(m[0, 1] * high_mm)) / 2
    right = (abs(m[1, 0] * wide_mm) + abs(m[1, 1] * high_mm)) / 2
    top, left = max(int(row - down) - 1, 0), max(int(column - right) - 1, 0)
    return top, min(int(row + down) + 3, rows), left, min(int(column + right) + 3, columns)


@inlined
def plane_rows(at: Crossings, bundle: tuple, row: int, rows: int) -> tuple[int, int, int, int]:
    """The rows of the whole table that stand for one row in each of a bundle's four planes."""
    p, turn = at.planes[bundle], rows - 1 - 2 * row
    a, b = p[0, 0] * rows + row + p[0, 1] * turn, p[1, 0] * rows + row + p[1, 1] * turn
    return a, b, p[2, 0] * rows + row + p[2, 1] * turn, p[3, 0] * rows + row + p[3, 1] * turn


@inlined
def blend_row(
    table: Array, at: Crossings, bundle: tuple, row: int, rows: int, length: int, part: tuple, target: Array, start: int
) -> None:
    """The weighted sum of a part of one row in a bundle's four planes. Up to `WIDTH` further numbers are written."""
    (a, b, c, d), weights = plane_rows(at, bundle, row, rows), at.weights[bundle]
    a, b, c, d = a * length, b * length, c * length, d * length
    wa, wb, wc, wd = weights[0], weights[1], weights[2], weights[3]
    for j in range(part[0], part[1], WIDTH):
        early = wa * load_within(table, a + j) + wb * load_within(table, b + j)
        store(target, start + j, early + (wc * load_within(table, c + j) + wd * load_within(table, d + j)))
