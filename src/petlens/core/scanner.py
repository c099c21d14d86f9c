"""A scanner is a table of detectors, in any arrangement, with the few numbers that say how sharply it sees."""

from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from petlens.core import limits
from petlens.core.bore import Bore
from petlens.core.compute import Array, kernel
from petlens.core.errors import InputError, check_range
from petlens.core.volume import FWHM_PER_SIGMA

TOF_MM_PER_PS = 0.149896229  # half the speed of light
# The signs of the RAS axes, against those of a patient lying head first and supine.
ORIENTATIONS = {"HFS": (1, 1, 1), "HFP": (-1, -1, 1), "FFS": (-1, 1, -1), "FFP": (1, -1, -1)}
HEAD_REACH_MM = 130.0  # from the axis: a head that lies somewhat off centre
STEEPEST = 1.73  # tan 60°. Steeper lines are not used: even a helmet has few, and tables over lines grow with the slope
GOLDEN = (5**0.5 - 1) / 2  # multiples of this fill an interval more evenly than those of any other number
SURVEYED_PAIRS = 400_000  # enough to find the steepest line to 2%
RANGES = {
    "fwhm_mm": (0.1, 30),
    "fov_radius_mm": (0.1, np.inf),
    "max_axial_mm": (0.1, np.inf),
    "tof_fwhm_ps": (1, 1e5),
    "tof_bin_ps": (0, 1e6),
    "window_ns": (0.1, 100),
    "energy_resolution": (0.001, 1),
    "sensitivity_cps_per_kbq": (0.01, 1000),
}


@dataclass(frozen=True, eq=False)
class Scanner:
    """Any arrangement of detectors: rings, flat modules, depth layers or a helmet.

    Attributes:
        name: a name for reports.
        positions_mm: (n, 3): each detector's mean point of interaction, in RAS about the isocentre.
        normals: (n, 3): the direction in which each faces the patient.
        sizes_mm: (n, 2), or one pair for all: the width of each face, across the z axis, and its height.
        fwhm_mm: the blur of the data.
        shares: (n,), or one for all: of the photons that reach a face, the part that the detector takes. It is 0 for
            a gap, and under 1 for one of several depth layers.
        fov_radius_mm: a pair is recorded only if its line passes this near the axis,
        max_axial_mm: and its ends are at most this far apart along it,
        modules: (n,): and the modules that its detectors belong to
        coincident: (modules, modules): are in coincidence. By default any two detectors that face each other are.
        tof_fwhm_ps: the timing resolution, or None without time of flight.
        tof_bin_ps: the width of a TOF bin.
        window_ns: the full width of the coincidence window.
        energy_window_kev: the lowest and highest energy accepted.
        energy_resolution: FWHM over energy, at 511 keV.
        sensitivity_cps_per_kbq: by NEMA NU 2, for a line of F-18 that is 70 cm long. Only a plan in MBq needs it.
    """

    name: str
    positions_mm: Array
    normals: Array
    sizes_mm: Array
    _: KW_ONLY
    fwhm_mm: float
    shares: Array = field(default_factory=lambda: np.ones(1))
    fov_radius_mm: float = np.inf
    max_axial_mm: float = np.inf
    modules: Array = field(default_factory=lambda: np.zeros(1, int))
    coincident: Array = field(default_factory=lambda: np.ones((1, 1), bool))
    tof_fwhm_ps: float | None = None
    tof_bin_ps: float = 0.0
    window_ns: float = 4.5
    energy_window_kev: tuple[float, float] = (425.0, 650.0)
    energy_resolution: float = 0.12
    sensitivity_cps_per_kbq: float | None = None

    def __post_init__(self) -> None:
        count = len(self.positions_mm)
        if not 16 <= count <= limits.DETECTORS:
            raise InputError(f"{self.name} has {count:,} detectors; petlens takes 16 to {limits.DETECTORS:,}")
        for name, tail in {
            "positions_mm": (3,),
            "normals": (3,),
            "sizes_mm": (2,),
            "shares": (),
            "modules": (),
        }.items():
            try:
                values = np.broadcast_to(getattr(self, name), (count, *tail)).astype("f4", order="C")
            except ValueError:
                raise InputError(f"`{name}` must have the shape {(count, *tail)}") from None
            if not np.abs(values).max() < (2000 if tail else np.inf):
                raise InputError(f"`{name}` must be numbers, and lengths must be in mm, under 2 m")
            object.__setattr__(self, name, values.astype(np.int32) if name == "modules" else values)
        lengths = np.linalg.norm(self.normals, axis=1, keepdims=True)
        if not lengths.min() > 0 or np.vdot(self.normals, self.positions_mm.mean(0) - self.positions_mm) <= 0:
            raise InputError("`normals` must point from each detector toward the patient")
        object.__setattr__(self, "normals", self.normals / lengths)
        if self.sizes_mm.min() <= 0 or not 0 <= self.shares.min() <= 1 >= self.shares.max() > 0:
            raise InputError("`sizes_mm` must be positive, and `shares` from 0 to 1")
        if self.modules.min() < 0 or np.shape(self.coincident) != (self.modules.max() + 1,) * 2:
            raise InputError("`coincident` must have a row and a column for each of the `modules`, counted from 0")
        if not np.array_equal(self.coincident, np.transpose(self.coincident)):
            raise InputError("`coincident` must be symmetric")
        for name, (low, high) in RANGES.items():
            if getattr(self, name) is not None:
                check_range(name, getattr(self, name), low, high)
        if not 0 <= self.energy_window_kev[0] < 511 < self.energy_window_kev[1]:
            raise InputError("`energy_window_kev` must be two numbers around 511")

    def __len__(self) -> int:
        return len(self.positions_mm)

    def turned(self, matrix: Array) -> "Scanner":
        """The scanner in other axes, by a 3 × 3 rotation or reflection."""
        return replace(self, positions_mm=self.positions_mm @ matrix.T, normals=self.normals @ matrix.T)

    def moved(self, matrix: Array) -> "Scanner":
        """The same by a 4 × 4 matrix. Off the axis, its field of view shrinks to the part that lies around the axis."""
        turned, shift_mm = self.turned(matrix[:3, :3]), matrix[:3, 3]
        if not shift_mm.any():
            return turned
        fov_radius_mm = self.fov_radius_mm - float(np.hypot(*shift_mm[:2]))
        return replace(turned, positions_mm=turned.positions_mm + shift_mm, fov_radius_mm=fov_radius_mm)

    @property
    def live(self) -> Array:
        return self.shares > 0

    @property
    def areas_mm2(self) -> Array:
        """Each face's area, times its share."""
        return self.sizes_mm.prod(1) * self.shares

    @property
    def face_axes(self) -> tuple[Array, Array]:
        """Unit vectors, (n, 3), along each face's width and its height. A face on the axis has its width along x."""
        across = np.cross([0, 0, 1], self.normals)
        across[np.linalg.norm(across, axis=1) < 1e-4] = 1, 0, 0
        across /= np.linalg.norm(across, axis=1, keepdims=True)
        return across, np.cross(self.normals, across)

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
    def lattice_mm(self) -> Array:
        """The spacing of neighbouring lines along x, y and z, near the centre: half that of the detectors."""
        return np.median(self.sizes_mm, axis=0)[[0, 0, 1]] / 2

    @cached_property
    def axial_range_mm(self) -> tuple[float, float]:
        heights_mm, half_mm = self.positions_mm[:, 2], self.lattice_mm[2]
        return float(heights_mm.min() - half_mm), float(heights_mm.max() + half_mm)

    @cached_property
    def bore(self) -> Bore:
        return Bore.around(self.positions_mm, self.normals)

    @cached_property
    def radius_mm(self) -> float:
        """The typical distance from the isocentre to the plane of a face."""
        return float(np.median(np.abs((self.positions_mm * self.normals).sum(1))))

    @cached_property
    def reach_mm(self) -> float:
        """How far from the axis a recorded line may pass."""
        return min(self.fov_radius_mm, float(np.hypot(*self.positions_mm.T[:2]).max()))

    @cached_property
    def central_share(self) -> float:
        """What `pair_shares` gives for two typical detectors that face each other across the isocentre."""
        return float(np.median(self.sizes_mm.prod(1))) ** 2 / (8 * np.pi * self.radius_mm**2)

    @cached_property
    def _rows(self) -> Array:
        """All that a pair needs of a detector, in half a cache line: position, face times area, and module."""
        columns = self.positions_mm, self.normals * self.areas_mm2[:, None], self.modules, 0 * self.modules
        return np.column_stack(columns).astype(np.float32)

    def pair_shares(self, first: Array, second: Array, steepest: float = STEEPEST) -> Array:
        """area₁ cos₁ · area₂ cos₂ / (2π distance²) in mm², for pairs of detector indices; 0 if a pair is not used.

        Times the line integral of the annihilations per mm³, it is the coincidences that perfect detectors count.
        """
        extents = np.minimum([self.fov_radius_mm, self.max_axial_mm, steepest], 1e6).astype(np.float32)
        return _pair_shares(first, second, self._rows, np.asarray(self.coincident, bool), *extents)

    def records(self, first: Array, second: Array) -> Array:
        """Whether the scanner records each pair."""
        return self.pair_shares(first, second, np.inf) > 0

    def sample_pairs(self, count: int, start: int = 0, stop: int | None = None) -> tuple[Array, Array, float]:
        """The recorded pairs among `count` evenly spread trials, or a run of those, and how many each stands for.

        With as many trials as the square of the number of detectors, that is every pair, once.
        """
        size = len(self)
        count = min(count, size**2)
        trial = np.arange(start, min(stop or count, count))
        first = (trial * size // count).astype(np.uint32)
        second = (trial % size if count == size**2 else trial * GOLDEN % 1 * size).astype(np.uint32)
        first, second = first[first < second], second[first < second]
        kept = self.records(first, second)
        return first[kept], second[kept], size**2 / count

    @cached_property
    def _surveyed(self) -> Array:
        """(3, n): some used lines' distance from the axis, slope, and height where they pass it."""
        first, second, _ = self.sample_pairs(SURVEYED_PAIRS)
        used = self.pair_shares(first, second) > 0
        if not used.any():
            raise InputError(f"no two detectors of {self.name} are in coincidence")
        (x, y, z), (dx, dy, dz) = self.positions_mm[first[used]].T, self.positions_mm[second[used]].T
        dx, dy, dz = np.array([dx - x, dy - y, dz - z]) / np.hypot(dx - x, dy - y)
        return np.array([np.abs(x * dy - y * dx), np.abs(dz), z - dz * (x * dx + y * dy)])

    def extent(self, reach_mm: float) -> tuple[float, float, float]:
        """Of the lines within `reach_mm` of the axis: the steepest slope, and the range of heights at the axis."""
        offsets_mm, slopes, heights_mm = self._surveyed
        near, (low_mm, high_mm) = offsets_mm <= max(reach_mm, np.quantile(offsets_mm, 0.01)), self.axial_range_mm
        steepest = min(1.02 * float(slopes[near].max()) + 1e-3, STEEPEST)
        return steepest, float(heights_mm[near].min(initial=low_mm)), float(heights_mm[near].max(initial=high_mm))

    @cached_property
    def max_slope(self) -> float:
        """The steepest used line through a head, as mm along the axis per mm across it."""
        return self.extent(min(HEAD_REACH_MM, 0.7 * self.radius_mm))[0]


@kernel
def _pair_shares(
    first: Array, second: Array, rows: Array, coincident: Array, fov_mm: float, axial_mm: float, steepest: float
) -> Array:
    shares, zero = np.empty(len(first), np.float32), np.float32(0)
    for n in range(len(first)):
        a, b = first[n], second[n]
        dx, dy, dz = rows[b, 0] - rows[a, 0], rows[b, 1] - rows[a, 1], rows[b, 2] - rows[a, 2]
        flat, moment = dx * dx + dy * dy, rows[a, 0] * dy - rows[a, 1] * dx
        one = max(rows[a, 3] * dx + rows[a, 4] * dy + rows[a, 5] * dz, zero)
        other = max(-(rows[b, 3] * dx + rows[b, 4] * dy + rows[b, 5] * dz), zero)
        used = (moment * moment <= fov_mm * fov_mm * flat) & (abs(dz) <= axial_mm) & (flat > np.float32(1))
        used &= (dz * dz <= steepest * steepest * flat) & coincident[np.uint32(rows[a, 6]), np.uint32(rows[b, 6])]
        square = flat + dz * dz + np.float32(1e-3)
        shares[n] = np.float32(used) * one * other * np.float32(0.5 / np.pi) / (square * square)
    return shares


def is_barrel(normals: Array) -> bool:
    """Whether no detector faces along the axis by more than 3°. The isocentre is then midway along them."""
    return bool(np.abs(normals[:, 2]).max() < 0.05)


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
    **response: Any,
) -> Scanner:
    """Evenly spaced crystals on a cylinder; counts include the gaps. `response` is the rest of `Scanner`'s fields.

    Detector `ring * crystals_per_ring + crystal` follows the mMR for a patient lying head first and supine:
    ring 0 is nearest the top of the head, crystal 0 is anterior, and crystals count toward the patient's left.
    """
    ring, crystal = np.divmod(np.arange(rings * crystals_per_ring), crystals_per_ring)
    angle = 2 * np.pi * crystal / crystals_per_ring
    outward = np.column_stack([-np.sin(angle), np.cos(angle), 0 * angle])
    live = np.ones(len(ring), bool)
    if crystal_gap_every:
        live &= crystal % crystal_gap_every != 0
    if ring_gap_every:
        live &= (ring + 1) % ring_gap_every != 0
    difference = rings - 1 if max_ring_difference is None else min(max_ring_difference, rings - 1)
    return Scanner(
        name,
        radius_mm * outward + np.outer(ring_pitch_mm * ((rings - 1) / 2 - ring), [0, 0, 1]),
        -outward,
        np.array([2 * np.pi * radius_mm / crystals_per_ring, ring_pitch_mm]),
        shares=live,
        fov_radius_mm=min(fov_radius_mm or 0.85 * radius_mm, 0.95 * radius_mm),
        max_axial_mm=(difference + 0.5) * ring_pitch_mm,
        **response,
    )
