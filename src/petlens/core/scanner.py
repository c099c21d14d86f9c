"""A scanner is a table of detector positions, with the few numbers that say how sharply it sees."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from petlens.core.compute import Array
from petlens.core.errors import InputError

FWHM_PER_SIGMA = 2.354820045
TOF_MM_PER_PS = 0.149896229  # half the speed of light
# The signs of the RAS axes, against those of a patient lying head first and supine.
ORIENTATIONS = {"HFS": (1, 1, 1), "HFP": (-1, -1, 1), "FFS": (-1, 1, -1), "FFP": (1, -1, -1)}


@dataclass(frozen=True, eq=False)
class Cylinder:
    """Detectors seen as columns (places around the bore) times rings (places along it)."""

    column_of: Array
    ring_of: Array
    columns_mm: Array
    rings_mm: Array

    @cached_property
    def places(self) -> Array:
        """Each detector's column in the low 16 bits and its ring in the high, for kernels."""
        return self.column_of.astype(np.uint32) | self.ring_of.astype(np.uint32) << 16

    @property
    def radius_mm(self) -> float:
        return float(np.hypot(*self.columns_mm.T).mean())

    @property
    def angles_rad(self) -> Array:
        return np.arctan2(self.columns_mm[:, 1], self.columns_mm[:, 0])

    @cached_property
    def column_pitch_mm(self) -> float:
        return float(np.median(np.diff(np.sort(self.angles_rad)))) * self.radius_mm

    @property
    def ring_pitch_mm(self) -> float:
        return float(np.median(np.diff(self.rings_mm)))

    @property
    def axial_range_mm(self) -> tuple[float, float]:
        return float(self.rings_mm[0] - self.ring_pitch_mm / 2), float(self.rings_mm[-1] + self.ring_pitch_mm / 2)

    def arrange(self, values: Array) -> Array:
        """Per-detector values as a (column, ring) table, zero where there is no detector."""
        table = np.zeros((len(self.columns_mm), len(self.rings_mm)), np.float32)
        table[self.column_of, self.ring_of] = values
        return table


@dataclass(frozen=True, eq=False)
class Scanner:
    """Any arrangement of detectors.

    `positions_mm` holds each detector's mean point of interaction, in RAS mm about the isocentre, and `live` is
    false for the gaps between blocks. A pair is recorded if its line passes within `fov_radius_mm` of the axis
    and its ends are at most `max_axial_mm` apart along it. `tof_fwhm_ps` is None without time of flight.
    """

    name: str
    positions_mm: Array
    live: Array
    fov_radius_mm: float
    max_axial_mm: float
    fwhm_mm: float
    tof_fwhm_ps: float | None = None
    tof_bin_ps: float = 0.0
    window_ns: float = 4.5
    energy_window_kev: tuple[float, float] = (425.0, 650.0)
    energy_resolution: float = 0.12

    @property
    def tof_sigma_mm(self) -> float | None:
        """Uncertainty of the position along a line, the width of a TOF bin included."""
        if self.tof_fwhm_ps is None:
            return None
        return TOF_MM_PER_PS * float(np.sqrt((self.tof_fwhm_ps / FWHM_PER_SIGMA) ** 2 + self.tof_bin_ps**2 / 12))

    @property
    def window_mm(self) -> float:
        """The length of line over which random coincidences are spread."""
        return self.window_ns * 1000 * TOF_MM_PER_PS

    @cached_property
    def cylinder(self) -> Cylinder:
        rounded = np.round(self.positions_mm.astype(float) * 20 + 0.123)  # the offset keeps round values off the edges
        _, in_column, column_of = np.unique(rounded[:, 0] + 1j * rounded[:, 1], return_index=True, return_inverse=True)
        _, in_ring, ring_of = np.unique(rounded[:, 2], return_index=True, return_inverse=True)
        if len(in_ring) < 2 or len(in_column) < 8 or len(in_column) * len(in_ring) > 2 * len(rounded):
            raise InputError(f"the detectors of {self.name} do not form rings around the z axis")
        return Cylinder(
            column_of.astype(np.uint16),
            ring_of.astype(np.uint16),
            self.positions_mm[in_column, :2].astype(float),
            self.positions_mm[in_ring, 2].astype(float),
        )

    @property
    def pair_share(self) -> float:
        """Counts per decay per mm³, per mm of line, in a pair of perfect detectors that face each other."""
        cylinder = self.cylinder
        return (cylinder.column_pitch_mm * cylinder.ring_pitch_mm / cylinder.radius_mm) ** 2 / (8 * np.pi)

    @property
    def max_slope(self) -> float:
        """The steepest recorded line through a head, as mm along the axis per mm across it."""
        radius_mm = self.cylinder.radius_mm
        return self.max_axial_mm / (2 * np.sqrt(radius_mm**2 - min(130.0, 0.7 * radius_mm) ** 2))


def ring_scanner(
    name: str,
    *,
    rings: int,
    crystals_per_ring: int,
    radius_mm: float,
    ring_pitch_mm: float,
    max_ring_difference: int | None = None,
    crystal_gap_every: int | None = None,
    ring_gap_every: int | None = None,
    fov_radius_mm: float | None = None,
    fwhm_mm: float,
    tof_fwhm_ps: float | None = None,
    tof_bin_ps: float = 0.0,
    window_ns: float = 4.5,
    energy_window_kev: tuple[float, float] = (425.0, 650.0),
    energy_resolution: float = 0.12,
) -> Scanner:
    """Evenly spaced crystals on a cylinder; counts include the gaps.

    Detector `ring * crystals_per_ring + crystal` follows the mMR for a patient lying head first and supine:
    ring 0 is nearest the top of the head, crystal 0 is anterior, and crystals count toward the patient's left.
    """
    ring, crystal = np.divmod(np.arange(rings * crystals_per_ring), crystals_per_ring)
    angle = 2 * np.pi * crystal / crystals_per_ring
    along_mm = ring_pitch_mm * ((rings - 1) / 2 - ring)
    live = np.ones(len(ring), bool)
    if crystal_gap_every:
        live &= crystal % crystal_gap_every != 0
    if ring_gap_every:
        live &= (ring + 1) % ring_gap_every != 0
    difference = rings - 1 if max_ring_difference is None else min(max_ring_difference, rings - 1)
    return Scanner(
        name=name,
        positions_mm=np.column_stack([-radius_mm * np.sin(angle), radius_mm * np.cos(angle), along_mm]).astype("f4"),
        live=live,
        fov_radius_mm=min(fov_radius_mm or 0.85 * radius_mm, 0.95 * radius_mm),
        max_axial_mm=(difference + 0.5) * ring_pitch_mm,
        fwhm_mm=fwhm_mm,
        tof_fwhm_ps=tof_fwhm_ps,
        tof_bin_ps=tof_bin_ps,
        window_ns=window_ns,
        energy_window_kev=energy_window_kev,
        energy_resolution=energy_resolution,
    )
