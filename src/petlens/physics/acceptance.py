"""The share of lines that a scanner records, from its geometry alone: gaps, ends and the ring-difference limit."""

import numpy as np
from scipy import ndimage

from petlens.core.compute import Array
from petlens.core.scanner import Scanner

FINE_MM = 0.25


def _profile(places_mm: Array, live: Array, pitch_mm: float, at_mm: Array, blur_mm: float) -> Array:
    """The share of the surface near `at_mm` that belongs to a live detector."""
    nearest = np.clip(np.searchsorted((places_mm[1:] + places_mm[:-1]) / 2, at_mm), 0, len(places_mm) - 1)
    covered = live[nearest] * (np.abs(at_mm - places_mm[nearest]) <= 0.55 * pitch_mm)
    covered[(at_mm < places_mm[0] - pitch_mm / 2) | (at_mm > places_mm[-1] + pitch_mm / 2)] = 0
    return ndimage.uniform_filter1d(covered.astype(np.float32), 2 * round(blur_mm / FINE_MM / 2) + 1)


class Acceptance:
    """Lines are those of `petlens.physics.lines`, about the isocentre."""

    def __init__(self, scanner: Scanner, pixel_mm: float) -> None:
        self.scanner = scanner
        cylinder = scanner.cylinder
        self.radius_mm = cylinder.radius_mm
        live = cylinder.arrange(scanner.live)
        order = np.argsort(cylinder.angles_rad)
        arcs_mm = (
            np.concatenate([cylinder.angles_rad[order] + 2 * np.pi * turn for turn in (-1, 0, 1)]) * self.radius_mm
        )
        self._around_mm = np.arange(-1.1 * np.pi * self.radius_mm, 1.1 * np.pi * self.radius_mm, FINE_MM)
        columns = np.tile(live.max(1)[order], 3)
        self._around = _profile(arcs_mm, columns, cylinder.column_pitch_mm, self._around_mm, pixel_mm)
        low_mm, high_mm = cylinder.axial_range_mm
        self._along_mm = np.arange(low_mm - 2 * pixel_mm, high_mm + 2 * pixel_mm, FINE_MM) + FINE_MM / 2
        self._along = _profile(cylinder.rings_mm, live.max(0), cylinder.ring_pitch_mm, self._along_mm, pixel_mm)

    def across(self, angle_rad: float, width_rad: float, offsets_mm: Array) -> Array:
        """By offset: the share of lines, in a range of views, with both ends on live columns."""
        steps = max(int(width_rad * self.radius_mm), 8)
        angles = angle_rad + width_rad * ((np.arange(steps) + 0.5) / steps - 0.5)[:, None]
        aside = np.arcsin(np.clip(offsets_mm / self.radius_mm, -1, 1))
        ends = [(turn + np.pi) % (2 * np.pi) - np.pi for turn in (angles + aside, angles + np.pi - aside)]
        one, other = (np.interp(end * self.radius_mm, self._around_mm, self._around) for end in ends)
        return (one * other).mean(0) * (np.abs(offsets_mm) <= self.scanner.fov_radius_mm)

    def along(self, slope: float, width: float, offsets_mm: Array, heights_mm: Array, steps: int = 8) -> Array:
        """By offset and height: the share of lines, in a range of slopes, that join two live rings near enough."""
        half_mm = np.sqrt(np.maximum(self.radius_mm**2 - offsets_mm**2, 1.0))[:, None]
        total = np.zeros((len(offsets_mm), len(heights_mm)))
        for part in slope + width * ((np.arange(steps) + 0.5) / steps - 0.5):
            allowed = np.clip((self.scanner.max_axial_mm / (2 * half_mm) - abs(part)) * steps / width + 0.5, 0, 1)
            one, other = (
                np.interp(heights_mm + sign * half_mm * part, self._along_mm, self._along) for sign in (1, -1)
            )
            total += allowed * one * other
        return total / steps
