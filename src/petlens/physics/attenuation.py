"""The chance that both photons of a pair cross matter unscattered, tabulated over lines."""

from dataclasses import dataclass

import numpy as np

from petlens.core.compute import Array
from petlens.core.volume import Volume
from petlens.physics.lines import LineGrid


def transmission(lines: LineGrid, mumap: Volume) -> Array:
    """`mumap` is in 1/cm."""
    table = lines.project(mumap)
    table *= -0.1
    return np.exp(table, out=table)


@dataclass(frozen=True, eq=False)
class Attenuation:
    lines: LineGrid
    table: Array

    @classmethod
    def of(cls, mumap: Volume, max_slope: float, step_mm: float = 4.0, views: int = 48) -> "Attenuation":
        """On a grid that holds the whole map, with clear lines all around it."""
        low_mm, high_mm = mumap.bounds_mm(2 * step_mm)
        across_mm = mumap.grid.to_mm(np.argwhere(mumap.data)[::5])[:, :2] - (low_mm + high_mm)[:2] / 2
        radius_mm = np.hypot(*across_mm.T).max() + 3 * step_mm
        half_mm = np.array([radius_mm, radius_mm, (high_mm - low_mm)[2] / 2 + min(radius_mm, 100) * max_slope])
        middle_mm, slopes = (low_mm + high_mm) / 2, 2 * int(max_slope / 0.1) + 3
        lines = LineGrid.around(middle_mm - half_mm, middle_mm + half_mm, step_mm, views, slopes, 0.05 * slopes)
        return cls(lines, transmission(lines, mumap))

    def at(self, starts_mm: Array, ends_mm: Array) -> Array:
        return self.lines.look_up(self.table, starts_mm, ends_mm)
