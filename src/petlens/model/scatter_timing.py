"""Where along its line a scattered event seems to lie, by its time of flight.

A deflection turns the line but hardly changes the difference of the two paths. So the event lies where its annihilation
projects onto the line, and the profile is that of the activity near the line, summed along the axis.
"""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from petlens.core.compute import Array
from petlens.core.volume import Volume
from petlens.operators.lines import LineGrid

VIEWS, STEP_MM, CELLS = 32, 4.0, 128
ASIDE_MM = 50.0  # the standard deviation of an annihilation's distance from the line that it is counted on
DETOUR_MM = 10.0  # that of the change in the difference of the paths, when a photon scatters far from the middle


@dataclass(frozen=True, eq=False)
class ScatterTiming:
    """`shares` is (views, offsets, places along the line): per mm across the axis, and of unit sum along each line."""

    lines: LineGrid
    shares: Array

    @classmethod
    def of(cls, activity: Volume, tof_sigma_mm: float) -> "ScatterTiming":
        lines = LineGrid((VIEWS, 2, CELLS, 2), 1.0, STEP_MM, activity.centroid_mm())
        voxels = np.argwhere(activity.data > 0)
        x, y, _ = (activity.grid.to_mm(voxels) - lines.centre_mm).T / STEP_MM
        weights, shares = activity.data[tuple(voxels.T)], np.empty((VIEWS, CELLS, CELLS), np.float32)
        sigmas = ASIDE_MM / STEP_MM, np.hypot(tof_sigma_mm, DETOUR_MM) / STEP_MM
        for view, angle in enumerate(lines.angles_rad):
            places = np.array([y * np.cos(angle) - x * np.sin(angle), x * np.cos(angle) + y * np.sin(angle)])
            cells = (places + CELLS / 2).astype(int).clip(0, CELLS - 1)
            table = np.bincount(cells[0] * CELLS + cells[1], weights, CELLS**2).reshape(CELLS, CELLS)
            table = ndimage.gaussian_filter(table + 1e-6 * table.mean(0), sigmas, mode="constant")
            shares[view] = table / table.sum(1, keepdims=True) / STEP_MM
        return cls(lines, shares)

    def at(self, starts_mm: Array, ends_mm: Array, tof_mm: Array) -> Array:
        """The share of each line's scatter per mm along it, at a distance from its middle toward its end."""
        view, _, offset, _ = (self.lines.locate(starts_mm, ends_mm) + np.float32(0.5)).astype(np.int32)
        dx, dy, dz = ends_mm - starts_mm
        flat = dx * dx + dy * dy + np.float32(1e-6)
        place = (self.lines.along_mm(starts_mm, ends_mm, tof_mm) / STEP_MM + CELLS / 2).astype(np.int32)
        return self.shares[view.clip(0, VIEWS - 1), offset, place.clip(0, CELLS - 1)] * np.sqrt(flat / (flat + dz * dz))

    def on(self, lines: LineGrid, places_mm: Array) -> Array:
        """(views, 1, offsets, places): the same for level lines, at some places along each."""
        level = LineGrid((lines.shape[0], 1, lines.shape[2], 1), 1.0, lines.step_mm, lines.centre_mm, lines.aside)
        feet_mm, ahead_mm = level.points_mm()
        ends_mm = 2 * feet_mm - ahead_mm, ahead_mm
        shares = [self.at(*ends_mm, np.full(feet_mm.shape[1], place_mm, np.float32)) for place_mm in places_mm]
        return np.stack(shares, -1).reshape(*level.shape[:3], -1)
