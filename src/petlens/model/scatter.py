"""Single-scatter simulation (Watson 2000) between a sparse net of points on the scanner's bore, whatever its shape.

Scatter is given as the unattenuated line integral of activity that would give as many true coincidences. For points A
and B, and lumps of matter S at distances d from them:

    Σ_S  μV · (cos_A / d_A²) (cos_B / d_B²) · chance(angle) · survival · ∫_S^A activity  +  the same from B

over cos cos / d² of the straight line AB. `chance` is Klein and Nishina's, per steradian, times the energy acceptance.
Double scatter is each single one, times its chance of scattering again on its way, and blurred by that deflection.
"""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage, special

from petlens.core.bore import Bore
from petlens.core.compute import Array, each, kernel, shares
from petlens.core.poses import move
from petlens.core.scanner import Scanner
from petlens.core.volume import FWHM_PER_SIGMA, MM_PER_CM, Grid, Volume
from petlens.imaging.resampling import resample
from petlens.operators.lines import LineGrid

AZIMUTHS, ELEVATION_STEP_RAD = 48, 0.17  # of the net: scatter varies over 100 mm or more
FINEST_MM = 11.0  # of the table
MARGIN_MM = 20.0  # a moving head takes its scatter beyond the last detectors
RAY_VOXEL_MM, HEAD_LUMPS, HARDWARE_LUMPS = 5.0, 1200, 600  # a lump of the head is then 15 mm across
CLEARANCE_MM = 20.0  # matter nearer to the detectors would dominate single points of the net
GRAZING = 0.25  # a cosine. Lines between near neighbours would otherwise divide by nothing
COSINE_STEPS = 512
KLEIN_NISHINA_511 = 3.6089  # total cross-section at 511 keV, in squared electron radii
# A photon that scatters twice must share one allowance of energy between the two, which about half of them manage.
SAME_PHOTON = 0.5
# The second moves a line by this share of the first one's variance: all of it if the other photon scatters, in two
# cases of three, and a third if the same photon does, since its two deflections share one allowance of energy.
SECOND_VARIANCE = 7 / 9


@dataclass(frozen=True, eq=False)
class Scatter:
    """A table over lines in the head's frame. `outside` is that of a unit of activity beyond the scanner."""

    lines: LineGrid
    table: Array
    outside: "Scatter | None" = None

    def on(self, lines: LineGrid) -> Array:
        return self.at(*lines.points_mm()).reshape(lines.shape)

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


@dataclass(frozen=True, eq=False)
class Net:
    """Points on the bore at even steps of azimuth and elevation, about the scanner's middle and in its own frame."""

    scanner: Scanner
    bore: Bore
    elevations_rad: Array
    points_mm: Array
    outward: Array

    @classmethod
    def of(cls, scanner: Scanner) -> "Net":
        x, y, z = (scanner.positions_mm - _middle_mm(scanner)).T
        low, high = np.arctan2(z - MARGIN_MM, np.hypot(x, y)).min(), np.arctan2(z + MARGIN_MM, np.hypot(x, y)).max()
        elevations = np.linspace(low, high, max(round((high - low) / ELEVATION_STEP_RAD), 3) + 1)
        turn, rise = np.meshgrid(2 * np.pi * np.arange(AZIMUTHS) / AZIMUTHS, elevations, indexing="ij")
        headings = np.stack([np.cos(turn) * np.cos(rise), np.sin(turn) * np.cos(rise), np.sin(rise)], -1).reshape(-1, 3)
        # The bore holds the deepest layer of detectors, and photons stop in front of that.
        behind_mm = (scanner.bore.distances_mm - scanner.positions_mm[::7] @ scanner.bore.outward.T).min(1)
        bore = scanner.bore.shrunk(np.average(behind_mm, weights=scanner.shares[::7] + 1e-9))
        points_mm = bore.exits(_middle_mm(scanner), headings, _furthest_mm(scanner)).astype(float)
        return cls(scanner, bore, elevations, points_mm, bore.normals(points_mm))

    def scattered_again(self, pairs: Array, chance: Array) -> Array:
        """(points, points), with one end of each pair turned about the scanner's middle by a second deflection."""
        angles_rad = np.arccos(np.linspace(-1, 1, len(chance)))
        sigma_rad = np.sqrt(SECOND_VARIANCE * np.average(angles_rad**2, weights=chance) / 2)  # along one axis
        sigmas = 0, sigma_rad * AZIMUTHS / (2 * np.pi), sigma_rad / np.diff(self.elevations_rad)[0]
        by_end = pairs.reshape(len(pairs), AZIMUTHS, -1)
        return ndimage.gaussian_filter(by_end, sigmas, mode=("nearest", "wrap", "nearest")).reshape(pairs.shape)

    def on_lines(self, pairs: Array, pose: Array) -> Scatter:
        """From (points, points) to lines in the frame that `pose` takes into the scanner's, by where they leave it."""
        scanner, middle_mm = self.scanner, _middle_mm(self.scanner)
        reach_mm = min(scanner.reach_mm, 0.9 * scanner.radius_mm)
        _, bottom_mm, top_mm = scanner.extent(reach_mm)
        box_mm = np.array([[-reach_mm, -reach_mm, bottom_mm - MARGIN_MM], [reach_mm, reach_mm, top_mm + MARGIN_MM]])
        slopes = 2 * round(scanner.max_slope / 0.3) + 5
        low_mm, high_mm = box_mm - pose[:3, 3]
        lines = LineGrid.around(
            low_mm, high_mm, max(reach_mm / 18, FINEST_MM), 16, slopes, scanner.max_slope * slopes / (slopes - 1)
        )
        starts_mm, ends_mm = (move(pose, points_mm.T) for points_mm in lines.points_mm())
        along = (ends_mm - starts_mm) / np.linalg.norm(ends_mm - starts_mm, axis=1, keepdims=True)
        aside_mm = starts_mm - middle_mm - along * ((starts_mm - middle_mm) * along).sum(1, keepdims=True)
        # A line that misses the bore takes the value of one that just passes through.
        length_mm = np.linalg.norm(aside_mm, axis=1, keepdims=True) + 1e-9
        wall_mm = self.bore.exits(middle_mm, aside_mm / length_mm, _furthest_mm(scanner)) - middle_mm
        inside_mm = middle_mm + aside_mm * np.minimum(0.9 * np.linalg.norm(wall_mm, axis=1)[:, None] / length_mm, 1)
        wrap, rows, indices = 6, len(self.elevations_rad), []
        for heading in (along, -along):
            x, y, z = (self.bore.exits(inside_mm, heading, _furthest_mm(scanner)) - middle_mm).T
            indices.append(np.arctan2(y, x) / (2 * np.pi) % 1 * AZIMUTHS + wrap)
            indices.append(np.interp(np.arctan2(z, np.hypot(x, y)), self.elevations_rad, np.arange(rows)))
        padded = np.pad(pairs.reshape(AZIMUTHS, rows, AZIMUTHS, rows), ((wrap, wrap), (0, 0)) * 2, mode="wrap")
        spline = ndimage.spline_filter(padded, 2, mode="nearest")
        values = each(
            lambda part: ndimage.map_coordinates(spline, part, order=2, mode="nearest", prefilter=False),
            np.array_split(np.array(indices), 8, axis=1),
        )
        return Scatter(lines, np.concatenate(values).clip(0).reshape(lines.shape).astype(np.float32))


def _middle_mm(scanner: Scanner) -> Array:
    return np.array([0, 0, sum(scanner.axial_range_mm) / 2])


def _furthest_mm(scanner: Scanner) -> float:
    return 1.5 * float(np.linalg.norm(scanner.positions_mm - _middle_mm(scanner), axis=1).max())


def simulate_scatter(
    scanner: Scanner, pose: Array, activity: Volume, mumap: Volume, hardware: Volume | None
) -> Scatter:
    """For a head that lies at `pose`, a 4 × 4 matrix. The maps are in 1/cm."""
    net, activity, mumap = Net.of(scanner), activity.moved(pose), mumap.moved(pose)
    volumes = [activity, mumap, *([hardware] if hardware else [])]
    corners_mm = np.vstack([volume.bounds_mm(RAY_VOXEL_MM) for volume in volumes])
    grid = Grid.covering(corners_mm.min(0), corners_mm.max(0), RAY_VOXEL_MM)
    source, *matter = each(lambda volume: resample(volume, grid), volumes)
    lumps = np.vstack([_lumps(scanner, mu, count) for mu, count in zip(matter, (HEAD_LUMPS, HARDWARE_LUMPS))])
    mu_per_mm = np.max([mu.data for mu in matter], axis=0) / np.float32(MM_PER_CM)
    media, tables = np.stack([source.data, mu_per_mm], -1), _compton(scanner)
    places = grid.to_indices(lumps[:, :3]) + 0.5

    def work(part: tuple[int, int]) -> Array:
        return _pairs(lumps[slice(*part)], places[slice(*part)], net.points_mm, net.outward, media, *tables)

    (single, exposed), chords_mm = (
        np.sum(each(work, shares(len(lumps))), axis=0),
        net.points_mm[:, None] - net.points_mm,
    )
    lengths_mm = np.linalg.norm(chords_mm, axis=2) + 1e-6
    cosines = np.maximum((chords_mm * net.outward[:, None]).sum(2) / lengths_mm, GRAZING)
    accepted = 4 * np.pi * tables[0].mean()  # of all scatters. Either of two can be called the first, so half count
    pairs = single + accepted / 2 * net.scattered_again(exposed + exposed.T, tables[0]) / 2
    return net.on_lines((pairs + pairs.T) * lengths_mm**2 / (cosines * cosines.T), pose)


def _lumps(scanner: Scanner, mu: Volume, count: int) -> Array:
    """(about `count`, 4): the centres of mass of lumps of matter in the bore, and ∫ μ dV of each in mm²."""
    clear = scanner.bore.shrunk(CLEARANCE_MM).mask(mu.grid)
    voxels = np.argwhere(clear & (mu.data > 0.02 * mu.data.max()))
    if not len(voxels):
        return np.empty((0, 4))
    side = max((len(voxels) / count) ** (1 / 3), 1)
    while len(np.unique(keys := (voxels // side) @ (1, 1 << 10, 1 << 20))) > 1.5 * count:  # as thin shells give
        side *= 1.1
    lump, mass = np.unique(keys, return_inverse=True)[1], mu.data[tuple(voxels.T)] / MM_PER_CM * RAY_VOXEL_MM**3
    weights = np.bincount(lump, mass)
    centres = np.column_stack([np.bincount(lump, mass * axis) / weights for axis in voxels.T])
    return np.column_stack([mu.grid.to_mm(centres), weights])


@kernel
def _integrals(media: Array, place: Array, heading: Array) -> tuple[float, float]:
    """Of the activity and of μ, in mm, along a ray from a place in voxels that may lie outside the grid."""
    enter, leave = 0.0, 1e6
    for axis in range(3):
        pace = heading[axis] if abs(heading[axis]) > 1e-6 else 1e-6
        one, other = (0.01 - place[axis]) / pace, (media.shape[axis] - 0.01 - place[axis]) / pace
        enter, leave = max(enter, min(one, other)), min(leave, max(one, other))
    activity = mu = 0.0
    for step in range(int(leave - enter + 0.5)):
        t = enter + step + 0.5
        i, j, k = int(place[0] + t * heading[0]), int(place[1] + t * heading[1]), int(place[2] + t * heading[2])
        activity, mu = activity + media[i, j, k, 0], mu + media[i, j, k, 1]
    return activity * RAY_VOXEL_MM, mu * RAY_VOXEL_MM


@kernel
def _pairs(
    lumps: Array, places: Array, points: Array, outward: Array, media: Array, chance: Array, softer: Array
) -> Array:
    """[a, b]: pairs emitted between a lump and point a, with the other photon deflected to b.

    A second table has the same, times the mean free paths over which the pair could scatter again and still count.
    """
    count, heading = len(points), np.empty(3)
    pairs, toward = np.zeros((2, count, count), np.float32), np.empty((3, count), np.float32)
    solid, emitted, path = np.empty(count, np.float32), np.empty(count, np.float32), np.empty(count, np.float32)
    for lump in range(len(lumps)):
        for a in range(count):
            x, y, z = points[a, 0] - lumps[lump, 0], points[a, 1] - lumps[lump, 1], points[a, 2] - lumps[lump, 2]
            distance = np.sqrt(x * x + y * y + z * z)
            heading[0], heading[1], heading[2] = x / distance, y / distance, z / distance
            toward[0, a], toward[1, a], toward[2, a] = heading[0], heading[1], heading[2]
            activity, path[a] = _integrals(media, places[lump], heading)
            solid[a] = (
                max(x * outward[a, 0] + y * outward[a, 1] + z * outward[a, 2], 0) / distance**3 * np.exp(-path[a])
            )
            emitted[a] = lumps[lump, 3] * solid[a] * activity
        for a in range(count):
            for b in range(count if emitted[a] > 0 else 0):
                cosine = -(toward[0, a] * toward[0, b] + toward[1, a] * toward[1, b] + toward[2, a] * toward[2, b])
                step = np.uint64((cosine + np.float32(1)) * np.float32(COSINE_STEPS / 2) + np.float32(0.5))
                extra = (softer[step] - np.float32(1)) * path[b]  # small, so a short series stands in for exp
                lost = np.float32(1) + extra * (np.float32(1) + np.float32(0.5) * extra)
                rate = emitted[a] * solid[b] * chance[step] / lost
                pairs[0, a, b] += rate
                pairs[1, a, b] += rate * (
                    np.float32((1 + SAME_PHOTON) / 2) * path[a] + np.float32(SAME_PHOTON) * path[b]
                )
    return pairs
