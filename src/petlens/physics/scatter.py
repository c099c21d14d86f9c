"""Single-scatter simulation (Watson 2000) between a sparse set of points on the detector cylinder."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import ndimage, special

from petlens.core.compute import Array, each, kernel, shares
from petlens.core.scanner import FWHM_PER_SIGMA, Scanner
from petlens.core.volume import Grid, Volume
from petlens.imaging.resampling import resample
from petlens.physics.lines import LineGrid, obliquity

COLUMNS, RINGS = 56, 6
RAY_VOXEL_MM, POINTS = 5.0, 1200
AXIAL_MARGIN_MM = 20.0  # a moving head takes its scatter beyond the end rings
COSINE_STEPS = 512
KLEIN_NISHINA_511 = 3.6089  # total cross-section at 511 keV, in squared electron radii


@dataclass(frozen=True, eq=False)
class Scatter:
    """Scatter as the unattenuated line integral of activity that would give as many true coincidences."""

    lines: LineGrid
    table: Array

    def at(self, starts_mm: Array, ends_mm: Array) -> Array:
        return self.lines.look_up(self.table, starts_mm, ends_mm)


def _compton(scanner: Scanner) -> tuple[Array, Array]:
    """By the cosine of the deflection: the chance per steradian of scattering and still being accepted, and the
    attenuation of the scattered photon relative to that at 511 keV."""
    cosine = np.linspace(-1, 1, COSINE_STEPS + 1)
    energy = 1 / (2 - cosine)
    spread_kev = 511 * scanner.energy_resolution / FWHM_PER_SIGMA * np.sqrt(energy)
    low, high = (special.ndtr((edge_kev - 511 * energy) / spread_kev) for edge_kev in scanner.energy_window_kev)
    accepted = (high - low) / (high - low)[-1]
    differential = energy**2 * (energy + 1 / energy - 1 + cosine**2) / 2
    chance = np.where(accepted > 1e-3, accepted * differential / KLEIN_NISHINA_511, 0)
    return chance.astype(np.float32), (energy**-0.4).astype(np.float32)  # water follows this power within 1%


def single_scatter(scanner: Scanner, activity: Volume, mumap: Volume) -> Scatter:
    """`mumap` is in 1/cm. Multiple scatter is left to whoever scales the result."""
    cylinder = scanner.cylinder
    low_mm, high_mm = cylinder.axial_range_mm
    heights_mm = np.linspace(low_mm - AXIAL_MARGIN_MM, high_mm + AXIAL_MARGIN_MM, RINGS)
    angle, height = np.meshgrid(2 * np.pi * np.arange(COLUMNS) / COLUMNS, heights_mm, indexing="ij")
    detectors_mm = np.stack([cylinder.radius_mm * np.cos(angle), cylinder.radius_mm * np.sin(angle), height], -1)
    detectors_mm = detectors_mm.reshape(-1, 3)
    corners_mm = np.array([*activity.bounds_mm(RAY_VOXEL_MM), *mumap.bounds_mm(RAY_VOXEL_MM)])
    grid = Grid.covering(corners_mm.min(0), corners_mm.max(0), RAY_VOXEL_MM)
    media = np.stack(each(lambda volume: resample(volume, grid).data, [activity, mumap]), -1) / np.array([1, 10], "f4")
    points_mm, weights = _scatterers(Volume(media[..., 1], grid.affine), 0.95 * cylinder.radius_mm)
    tables, origin_mm = _compton(scanner), grid.affine[:3, 3].copy()

    def share(part: tuple[int, int]) -> Array:
        return _pairs(points_mm[slice(*part)], weights[slice(*part)], detectors_mm, media, origin_mm, *tables)

    pairs = np.sum(each(share, shares(len(points_mm))), axis=0)
    return _on_lines(scanner, (pairs + pairs.T).reshape(COLUMNS, RINGS, COLUMNS, RINGS), heights_mm)


def _scatterers(mu: Volume, radius_mm: float) -> tuple[Array, Array]:
    """About `POINTS` lumps of matter: their centres of mass, and the integral of μ over each in mm²."""
    voxels = np.argwhere(mu.data > 0.02 * mu.data.max())
    side = max((len(voxels) / POINTS) ** (1 / 3), 1)
    _, lump = np.unique((voxels // side) @ (1, 1 << 10, 1 << 20), return_inverse=True)
    mass = mu.data[tuple(voxels.T)] * RAY_VOXEL_MM**3
    weights = np.bincount(lump, mass)
    points_mm = mu.grid.to_mm(np.column_stack([np.bincount(lump, mass * axis) / weights for axis in voxels.T]))
    inside = np.hypot(points_mm[:, 0], points_mm[:, 1]) < radius_mm
    return points_mm[inside], weights[inside]


@kernel
def _pairs(
    points: Array, weights: Array, detectors: Array, media: Array, origin: Array, chance: Array, softer: Array
) -> Array:
    """[a, b]: pairs emitted between the scatterer and detector a, with the other photon deflected to b."""
    count = len(detectors)
    pairs = np.zeros((count, count), np.float32)
    toward = np.empty((3, count), np.float32)
    solid, emitted, path = np.empty(count, np.float32), np.empty(count, np.float32), np.empty(count, np.float32)
    radius = np.hypot(detectors[0, 0], detectors[0, 1])
    for p in range(len(points)):
        for d in range(count):
            dx, dy, dz = detectors[d, 0] - points[p, 0], detectors[d, 1] - points[p, 1], detectors[d, 2] - points[p, 2]
            distance = np.sqrt(dx * dx + dy * dy + dz * dz)
            dx, dy, dz = dx / distance, dy / distance, dz / distance
            i = (points[p, 0] - origin[0]) / RAY_VOXEL_MM + 0.5 + dx / 2
            j = (points[p, 1] - origin[1]) / RAY_VOXEL_MM + 0.5 + dy / 2
            k = (points[p, 2] - origin[2]) / RAY_VOXEL_MM + 0.5 + dz / 2
            activity = mu = 0.0
            while 0 <= i < media.shape[0] and 0 <= j < media.shape[1] and 0 <= k < media.shape[2]:
                activity += media[int(i), int(j), int(k), 0]
                mu += media[int(i), int(j), int(k), 1]
                i, j, k = i + dx, j + dy, k + dz
            toward[0, d], toward[1, d], toward[2, d] = dx, dy, dz
            solid[d] = (dx * detectors[d, 0] + dy * detectors[d, 1]) / (radius * distance**2)
            path[d] = mu * RAY_VOXEL_MM
            emitted[d] = weights[p] * solid[d] * activity * RAY_VOXEL_MM * np.exp(-path[d])
            solid[d] *= np.exp(-path[d])
        for a in range(count):
            for b in range(count):
                cosine = -(toward[0, a] * toward[0, b] + toward[1, a] * toward[1, b] + toward[2, a] * toward[2, b])
                step = np.uint64((cosine + np.float32(1)) * np.float32(COSINE_STEPS / 2) + np.float32(0.5))
                extra = (softer[step] - np.float32(1)) * path[b]  # small, so a short series stands in for exp
                lost = np.float32(1) + extra * (np.float32(1) + np.float32(0.5) * extra)
                pairs[a, b] += emitted[a] * solid[b] * chance[step] / lost
    return pairs


def _on_lines(scanner: Scanner, pairs: Array, heights_mm: Array) -> Scatter:
    radius_mm = scanner.cylinder.radius_mm
    reach_mm = min(scanner.fov_radius_mm, 0.9 * radius_mm)
    low_mm, high_mm = np.array([-reach_mm, -reach_mm, heights_mm[0]]), np.array([reach_mm, reach_mm, heights_mm[-1]])
    lines = LineGrid.around(low_mm, high_mm, reach_mm / 22, 16, 7, 7 / 6 * scanner.max_slope)
    angle, slope, offset, height = np.meshgrid(
        lines.angles_rad, lines.slopes, lines.offsets_mm, lines.heights_mm + lines.centre_mm[2], indexing="ij"
    )
    aside = np.arcsin(np.clip(offset / radius_mm, -0.98, 0.98))
    half_mm = radius_mm * np.cos(aside)
    wrap = 6
    indices = []
    for turn, along_mm in (
        (angle + aside, height + half_mm * slope),
        (angle + np.pi - aside, height - half_mm * slope),
    ):
        indices += [turn / (2 * np.pi) % 1 * COLUMNS + wrap, np.interp(along_mm, heights_mm, np.arange(RINGS))]
    padded = np.pad(pairs, ((wrap, wrap), (0, 0)) * 2, mode="wrap")
    spline = ndimage.spline_filter(padded, 2, mode="nearest")
    at_view = partial(ndimage.map_coordinates, spline, order=2, mode="nearest", prefilter=False)
    per_pair = np.array(each(at_view, list(np.stack(indices, 1))))
    return Scatter(lines, (np.maximum(per_pair, 0) * 4 * radius_mm**2 / obliquity(slope)).astype(np.float32))
