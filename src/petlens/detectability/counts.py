"""Expected counts of a scan, one direction at a time. No system matrix is built."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from petlens.core.compute import Array, each
from petlens.core.errors import InputError, check_range
from petlens.core.scanner import FWHM_PER_SIGMA, Scanner
from petlens.core.volume import Grid, Volume
from petlens.detectability.footprints import Footprint, blur_taps, cloud, footprint, splits
from petlens.imaging.resampling import coarsen
from petlens.physics.acceptance import Acceptance
from petlens.physics.lines import centred, obliquity
from petlens.physics.scatter import single_scatter

SLOPES = 7
SCATTER_TOF_BLUR_MM = 40.0
NO_TOF = np.ones(1, np.float32)


@dataclass(frozen=True)
class Direction:
    angle_rad: float
    slope: float

    @property
    def cosine(self) -> float:
        return float(1 / np.hypot(1, self.slope))

    @property
    def basis(self) -> Array:
        """Unit vectors along the lines, across them in the ring's plane, and across both."""
        cos, sin = np.cos(self.angle_rad), np.sin(self.angle_rad)
        along, upward = np.array([cos, sin, self.slope]), np.array([-self.slope * cos, -self.slope * sin, 1])
        return np.array([along * self.cosine, [-sin, cos, 0], upward * self.cosine])


@dataclass(frozen=True, eq=False)
class Expectation:
    """Per prompt: `gain` turns a footprint of activity into true counts, and `counts` holds all three kinds."""

    gain: Array
    counts: Footprint


class CountModel:
    """λ₀ = w · Pθ + scatter + randoms, scaled to one prompt in all. `span_mm` is a box that every plane must cover."""

    def __init__(
        self,
        scanner: Scanner,
        activity: Volume,
        mumap: Volume,
        span_mm: tuple[Array, Array],
        scatter_fraction: float,
        randoms_fraction: float,
        directions: int,
    ) -> None:
        check_range("scatter_fraction", scatter_fraction, 0, 0.95)
        check_range("randoms_fraction", randoms_fraction, 0, 0.99)
        check_range("directions", directions, 4 * SLOPES, 20_000)
        self.scanner = scanner
        self.pixel_mm = float(np.clip(scanner.fwhm_mm / 1.7, 1.0, 2.1))
        self.tof_mm = scanner.tof_sigma_mm
        self.tof_taps = NO_TOF if self.tof_mm is None else blur_taps(1.0)
        views = round(directions / SLOPES)
        self.view_rad, self.slope_step = np.pi / views, 2 * scanner.max_slope / SLOPES
        self.directions = [  # each slope has its own set of views, so no two directions share an azimuth
            Direction((view + (3 * row % SLOPES + 0.5) / SLOPES) * self.view_rad, float(slope))
            for row, slope in enumerate(centred(SLOPES, self.slope_step))
            for view in range(views)
        ]
        self._acceptance = Acceptance(scanner, self.pixel_mm)
        corners = np.array(np.meshgrid(*zip(*span_mm), [0.0]), np.float32).reshape(4, -1)
        self._activity = np.concatenate([self._cloud(activity), corners], axis=1), self.taps(activity.grid)
        self._mu = None
        self._scatter = None
        if mumap.data.any():
            coarse = coarsen(mumap, self.pixel_mm, self.pixel_mm)
            self._mu = self._cloud(coarse), self.taps(coarse.grid, already_mm=self.pixel_mm)
            self._scatter = single_scatter(scanner, activity, mumap) if scatter_fraction else None
        elif scatter_fraction:
            raise InputError("the attenuation map is empty, so nothing scatters: set `scatter_fraction=0`")
        self._planes = dict(zip(self.directions, each(self._plane, self.directions, "Projecting the head")))
        trues = sum(float((gain * shadow.values).sum()) for gain, _, shadow in self._planes.values())
        if trues <= 0:
            raise InputError(f"none of the activity lies in the field of view of {scanner.name}")
        pairs, scatter = self._totals()
        self._true_scale = (1 - randoms_fraction) * (1 - scatter_fraction) / trues
        self._scatter_scale = (1 - randoms_fraction) * scatter_fraction / scatter if scatter else 0.0
        self._random_scale = randoms_fraction / pairs

    def _cloud(self, volume: Volume) -> Array:
        voxels = np.argwhere(volume.data).astype(np.int32)
        return cloud(volume.grid, voxels, volume.data[tuple(voxels.T)], self.pixel_mm)

    def taps(self, grid: Grid, already_mm: float = 0.0) -> Array:
        """The scanner's blur, and the width of the voxels that a cloud's points stand for."""
        voxel_variance = (np.mean((grid.voxel_mm / splits(grid, self.pixel_mm)) ** 2) - already_mm**2) / 12
        return blur_taps(((self.scanner.fwhm_mm / FWHM_PER_SIGMA) ** 2 + voxel_variance) / self.pixel_mm**2)

    def axes(self, direction: Direction) -> Array:
        return (direction.basis / np.array([[self.tof_mm or 1.0], [self.pixel_mm], [self.pixel_mm]])).astype(np.float32)

    def project(self, points: Array, taps: Array, axes: Array) -> Footprint:
        return Footprint(*footprint(points, axes, taps, self.tof_taps))

    def _places_mm(self, direction: Direction, box: Footprint) -> tuple[Array, Array]:
        offsets_mm, upward_mm = ((box.corner[n] + np.arange(box.values.shape[n])) * self.pixel_mm for n in (1, 2))
        return offsets_mm, upward_mm / direction.cosine

    def _plane(self, direction: Direction) -> tuple[Array, Array, Footprint]:
        """Gain for trues, the measure of detector pairs, and the activity's footprint without TOF."""
        axes = self.axes(direction)
        shadow = Footprint(*footprint(self._activity[0], axes, self._activity[1], NO_TOF))
        pairs = self._pairs(direction, *self._places_mm(direction, shadow)) * self.pixel_mm**2 / direction.cosine
        gain = pairs * obliquity(np.array(direction.slope)) / self.pixel_mm**2
        if self._mu is not None:
            mass = Footprint(*footprint(self._mu[0], axes, self._mu[1], NO_TOF)).on_box_of(shadow)[0]
            gain = gain * np.exp(-mass / (10 * self.pixel_mm**2))
        return gain.astype(np.float32), pairs.astype(np.float32), shadow

    def _pairs(self, direction: Direction, offsets_mm: Array, heights_mm: Array) -> Array:
        across = self._acceptance.across(direction.angle_rad, self.view_rad, offsets_mm)
        along = self._acceptance.along(direction.slope, self.slope_step, offsets_mm, heights_mm)
        return across[:, None] * along * (self.view_rad * self.slope_step)

    def _scatter_at(self, direction: Direction, offsets_mm: Array, heights_mm: Array) -> Array:
        if self._scatter is None:
            return np.zeros((len(offsets_mm), len(heights_mm)))
        along, across, _ = direction.basis
        starts_mm = across[:, None, None] * offsets_mm[:, None] + np.eye(3)[2, :, None, None] * heights_mm
        starts_mm = starts_mm.reshape(3, -1).astype(np.float32)
        values = self._scatter.at(starts_mm, starts_mm + (100 * along[:, None]).astype(np.float32))
        return values.reshape(len(offsets_mm), -1) * obliquity(np.array(direction.slope))

    def _totals(self) -> tuple[float, float]:
        """The measure of all detector pairs, and the unscaled scatter, over the whole field of view."""
        reach_mm = min(self.scanner.fov_radius_mm, 0.95 * self._acceptance.radius_mm)
        low_mm, high_mm = self.scanner.cylinder.axial_range_mm
        offsets_mm = centred(int(reach_mm), 2 * reach_mm / int(reach_mm))
        heights_mm = np.arange(low_mm + 0.5, high_mm, 1.0)
        across = self._acceptance.across(0.0, np.pi, offsets_mm)[:, None] * (offsets_mm[1] - offsets_mm[0]) * np.pi
        steepest = self.scanner.max_axial_mm / (2 * np.sqrt(self._acceptance.radius_mm**2 - reach_mm**2))
        width = 2 * steepest / 15

        def sums(slope: float) -> tuple[float, float]:
            measure = across * self._acceptance.along(slope, width, offsets_mm, heights_mm) * width
            views = [self._scatter_at(Direction(angle, slope), offsets_mm, heights_mm) for angle in np.arange(6) / 1.91]
            return measure.sum(), (measure * np.mean(views, axis=0)).sum()

        pairs, scatter = np.sum(each(sums, centred(15, width).tolist()), axis=0)
        return pairs, scatter

    def expect(self, direction: Direction) -> Expectation:
        gain, pairs, shadow = self._planes[direction]
        gain = gain * np.float32(self._true_scale)
        scatter = pairs * self._scatter_scale * self._scatter_at(direction, *self._places_mm(direction, shadow))
        randoms = pairs * self._random_scale
        if self.tof_mm is not None:
            shadow = self.project(*self._activity, self.axes(direction))
            profile = shadow.values.sum(axis=(1, 2), dtype=float)
            profile = ndimage.gaussian_filter1d(profile, SCATTER_TOF_BLUR_MM / self.tof_mm, mode="constant")
            scatter = scatter * (profile / shadow.values.sum(dtype=float))[:, None, None]
            randoms = randoms * min(self.tof_mm / self.scanner.window_mm, 1 / len(profile))
        counts = gain * shadow.values + (scatter + randoms).astype(np.float32)
        return Expectation(gain, Footprint(counts, shadow.corner))
