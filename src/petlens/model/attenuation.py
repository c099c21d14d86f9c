"""The chance that both photons of a pair cross matter unscattered, tabulated over lines."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from petlens.core.compute import Array
from petlens.core.scanner import Scanner
from petlens.core.volume import MM_PER_CM, Volume
from petlens.imaging.resampling import resample_once
from petlens.operators.lines import LineGrid
from petlens.operators.moving import regrid

OPAQUE = 20.0  # mean free paths. Nothing is counted through more, and dividing by it stays safe
SLOPE_STEP, MOST_SLOPES = 0.1, 25  # a step moves a line by 1 cm at the edge of a head


def transmission(lines: LineGrid, mumap: Volume) -> Array:
    """exp(−∫ μ dl) in each cell, for the part of a map in 1/cm that lies in the lines' cube."""
    table = lines.project(resample_once(mumap, lines.cube).data)
    table /= -MM_PER_CM
    table.clip(-OPAQUE, out=table)
    return np.exp(table, out=table)


@dataclass(frozen=True, eq=False)
class Attenuation:
    """`mumap` is the part of the map that a line between two detectors can cross, and `table` its `transmission`."""

    mumap: Volume
    lines: LineGrid
    table: Array

    @classmethod
    def of(
        cls, mumap: Volume, scanner: Scanner, max_slope: float, step_mm: float = 4.0, views: int = 48
    ) -> "Attenuation | None":
        """On a grid that holds the whole map, with clear lines all around it. None if no line crosses it."""
        if not (mumap := mumap.holding(mumap.data * scanner.bore.mask(mumap.grid))).data.any():
            return None
        low_mm, high_mm = mumap.bounds_mm(2 * step_mm)
        middle_mm, slopes = (low_mm + high_mm) / 2, 2 * int(max_slope / SLOPE_STEP) + 3
        radius_mm = np.hypot(*(mumap.grid.to_mm(np.argwhere(mumap.data)[::5]) - middle_mm).T[:2]).max() + 3 * step_mm
        half_mm = np.array([radius_mm, radius_mm, (high_mm - low_mm)[2] / 2 + min(radius_mm, 100) * max_slope])
        box_mm, steepest = (middle_mm - half_mm, middle_mm + half_mm), SLOPE_STEP * slopes / 2
        lines = LineGrid.around(*box_mm, step_mm, views, min(slopes, MOST_SLOPES), steepest)
        return cls(mumap, lines, transmission(lines, mumap))

    def on(self, lines: LineGrid, *poses: Array) -> Array:
        """The table on other lines, or its mean over some matrices into its frame, with their shares."""
        table = regrid(self.lines, self.lost, lines, *poses)
        return np.subtract(1, table, out=table).clip(0, out=table)

    @cached_property
    def lost(self) -> Array:
        """Unlike the table, this is 0 beyond its grid."""
        return 1 - self.table

    def at(self, starts_mm: Array, ends_mm: Array) -> Array:
        return self.lines.look_up(self.table, starts_mm, ends_mm)
