"""Tables over lines: a regular 4-D grid of view, slope, offset and height.

Relative to the grid's centre, the line (φ, τ, u, z) is the set of points

    u (-sin φ, cos φ, 0) + z (0, 0, 1) + s (cos φ, sin φ, τ)

with φ in [0, π). Of the photon pairs that a source emits, a cell of such lines carries the line integral of the source
times `obliquity(τ)` dφ dτ du dz / 2π.
"""

from dataclasses import dataclass
from functools import reduce
from operator import iadd

import numpy as np

from petlens.core.compute import Array, each, kernel, shares, stream
from petlens.core.volume import Grid

ALL = slice(None)
VIEWS_AT_ONCE = 8  # per task, so that a back-projection never copies a whole table


def obliquity(slopes: Array) -> Array:
    """cos⁴ of the angle between a line and the plane of a ring."""
    return 1 / (1 + slopes**2) ** 2


def centred(count: int, step: float) -> Array:
    return (np.arange(count) - (count - 1) / 2) * step


@dataclass(frozen=True, eq=False)
class LineGrid:
    """Tables on this grid are float32 of `shape` (views, slopes, offsets, heights)."""

    shape: tuple[int, int, int, int]
    slope_step: float
    step_mm: float
    centre_mm: Array

    @classmethod
    def around(
        cls, low_mm: Array, high_mm: Array, step_mm: float, views: int, slopes: int, max_slope: float
    ) -> "LineGrid":
        """Lines through the cylinder that fits the longer side of a box, with slopes in cells up to `max_slope`."""
        size = np.ceil((high_mm - low_mm) / step_mm).astype(int) + 2
        shape = (views, slopes, int(size[:2].max()), int(size[2]))
        return cls(shape, 2 * max_slope / slopes, step_mm, (low_mm + high_mm) / 2)

    @property
    def angles_rad(self) -> Array:
        return (np.arange(self.shape[0]) + 0.5) * np.pi / self.shape[0]

    @property
    def slopes(self) -> Array:
        return centred(self.shape[1], self.slope_step)

    @property
    def offsets_mm(self) -> Array:
        return centred(self.shape[2], self.step_mm)

    @property
    def heights_mm(self) -> Array:
        return centred(self.shape[3], self.step_mm)

    @property
    def cell(self) -> float:
        """dφ dτ du dz of one entry."""
        return np.pi / self.shape[0] * self.slope_step * self.step_mm**2

    @property
    def cube(self) -> Grid:
        """The image grid that `project` and `backproject` work on."""
        return Grid.centred((self.shape[2], self.shape[2], self.shape[3]), self.step_mm, self.centre_mm)

    def project(self, image: Array, views: slice = ALL) -> Array:
        """Each cell's mean line integral through an image on `cube`, in its unit times mm, for all views or some."""
        image = np.ascontiguousarray(image, np.float32)
        filled, angles, slopes = image.any(axis=2), self.angles_rad[views].copy(), self.slopes
        table = np.zeros((len(angles), *self.shape[1:]), np.float32)
        parts = [slice(*part) for part in shares(len(angles))]
        each(lambda part: _sweep(image, filled, angles[part], slopes, table[part], False), parts)
        table *= self._lengths_mm
        return table

    def backproject(self, table: Array, views: slice = ALL, wanted: Array | None = None) -> Array:
        """The exact transpose of `project`. It is right at least in the (x, y) columns that are `wanted`."""
        angles, columns = (
            self.angles_rad[views].copy(),
            np.ones(self.cube.shape[:2], bool) if wanted is None else wanted,
        )

        def work(part: slice) -> Array:
            image, weighted = np.zeros(self.cube.shape, np.float32), (table[part] * self._lengths_mm).astype("f4")
            _sweep(image, np.ascontiguousarray(columns), angles[part], self.slopes, weighted, True)
            return image

        return reduce(
            iadd, stream(work, [slice(first, first + VIEWS_AT_ONCE) for first in range(0, len(angles), VIEWS_AT_ONCE)])
        )

    @property
    def _lengths_mm(self) -> Array:
        return (self.step_mm * np.sqrt(1 + self.slopes**2)).astype(np.float32)[:, None, None]

    def locate(self, starts_mm: Array, ends_mm: Array) -> Array:
        """(4, n): the fractional indices of lines through two (3, n) arrays of points, clipped to the grid."""
        return _locate(starts_mm, ends_mm, *self.centre_mm, self.shape, self.slope_step, self.step_mm)

    def look_up(self, table: Array, starts_mm: Array, ends_mm: Array) -> Array:
        """Interpolate a table at such lines; beyond the grid its edge value holds."""
        return _interpolate(table, self.locate(starts_mm, ends_mm))

    def deposit(self, table: Array, starts_mm: Array, ends_mm: Array, values: Array) -> None:
        """Add a value per line to a table: the transpose of `look_up`."""
        _deposit(table, self.locate(starts_mm, ends_mm), values)

    def points_mm(self) -> tuple[Array, Array]:
        """Two (3, cells) arrays of points on each cell's line: where it passes the centre, and further on."""
        angle, slope, u, z = np.meshgrid(self.angles_rad, self.slopes, self.offsets_mm, self.heights_mm, indexing="ij")
        feet_mm = np.array([-u * np.sin(angle), u * np.cos(angle), z]).reshape(3, -1) + self.centre_mm[:, None]
        ahead_mm = feet_mm + 100 * np.array([np.cos(angle), np.sin(angle), slope]).reshape(3, -1)
        return feet_mm.astype(np.float32), ahead_mm.astype(np.float32)


@kernel
def _sweep(image: Array, used: Array, angles: Array, slopes: Array, table: Array, adjoint: bool) -> None:
    """Add the projection to `table`, or the back-projection to `image`. One set of weights serves both.

    A cell of lines crosses each row of voxel columns as a strip, and takes each column by the length that they share,
    as distance-driven projectors do. That keeps an even image even, in both directions. All slopes reuse the strip.
    """
    size, heights, middle, one = image.shape[0], np.uint64(image.shape[2]), (image.shape[0] - 1) / 2, np.uint64(1)
    margin = np.uint64(size * abs(slopes[0]) + 3)
    padded = np.zeros((len(slopes), heights + margin + margin), np.float32)
    strip, weights = np.empty(heights, np.float32), np.empty(3, np.float32)
    columns, filled = image.reshape(-1, image.shape[2]), used.reshape(-1)
    for view in range(len(angles)):
        cos, sin = np.cos(angles[view]), np.sin(angles[view])
        main, other, sense, per_row, per_column = (cos, sin, 1, size, 1) if abs(cos) > sin else (sin, cos, -1, 1, size)
        half = 0.5 / abs(main)
        for offset in range(size):
            u = sense * (offset - middle)
            for slope in range(len(slopes) if adjoint else 0):
                for z in range(heights):
                    padded[slope, margin + z] = table[view, slope, offset, z]
            for row in range(size):
                across = (u + (row - middle) * other) / main + middle
                first, is_used = int(np.floor(across - half + 0.5)), False
                for n in range(3):
                    shared = min(across + half, first + n + 0.5) - max(across - half, first + n - 0.5)
                    inside = 0 <= first + n < size and shared > 0 and filled[row * per_row + (first + n) * per_column]
                    weights[n], is_used = shared if inside else 0, is_used or inside
                if not is_used:
                    continue
                along = (row - middle + u * other) / main
                strip[:] = 0
                for slope in range(len(slopes) if adjoint else 0):
                    shift = margin - along * slopes[slope]
                    k, c = np.uint64(shift), np.float32(shift - np.uint64(shift))
                    for z in range(heights):
                        strip[z] += padded[slope, k + z] + c * (padded[slope, k + z + one] - padded[slope, k + z])
                for n in range(3):
                    column, weight = np.uint64(max(row * per_row + (first + n) * per_column, 0)), weights[n]
                    for z in range(heights if weight > 0 and adjoint else np.uint64(0)):
                        columns[column, z] += weight * strip[z]
                    for z in range(heights if weight > 0 and not adjoint else np.uint64(0)):
                        strip[z] += weight * columns[column, z]
                for z in range(np.uint64(0) if adjoint else heights):
                    padded[0, margin + z] = strip[z]
                for slope in range(0 if adjoint else len(slopes)):
                    shift = margin + along * slopes[slope]
                    k, c = np.uint64(shift), np.float32(shift - np.uint64(shift))
                    for z in range(heights):
                        table[view, slope, offset, z] += padded[0, k + z] + c * (
                            padded[0, k + z + one] - padded[0, k + z]
                        )


@kernel
def _locate(
    starts: Array, ends: Array, cx: float, cy: float, cz: float, shape: tuple, slope_step: float, step_mm: float
) -> Array:
    """Fractional table indices, (4, n). The view runs from -0.5, and the others are clipped to the grid."""
    places = np.empty((4, starts.shape[1]), np.float32)
    f = np.float32
    slopes, offsets, heights = f(shape[1] - 1), f(shape[2] - 1), f(shape[3] - 1)
    per_slope, per_mm, views = f(1 / slope_step), f(1 / step_mm), f(shape[0])
    for n in range(starts.shape[1]):
        x, y, z = starts[0, n] - f(cx), starts[1, n] - f(cy), starts[2, n] - f(cz)
        dx, dy, dz = ends[0, n] - starts[0, n], ends[1, n] - starts[1, n], ends[2, n] - starts[2, n]
        scale = (f(1) if dy >= 0 else f(-1)) / np.sqrt(dx * dx + dy * dy + f(1e-6))
        cos, sin, slope = dx * scale, dy * scale, dz * scale
        a = min(abs(cos), f(1))  # acos / π by Abramowitz and Stegun 4.4.45, which vectorises
        turn = np.sqrt(f(1) - a) * (f(0.4999785) + a * (f(-0.0675181) + a * (f(0.0236380) - f(0.0059617) * a)))
        places[0, n] = (turn if cos >= 0 else f(1) - turn) * views - f(0.5)
        places[1, n] = min(max(slope * per_slope + f(0.5) * slopes, f(0)), slopes)
        places[2, n] = min(max((y * cos - x * sin) * per_mm + f(0.5) * offsets, f(0)), offsets)
        places[3, n] = min(max((z - (x * cos + y * sin) * slope) * per_mm + f(0.5) * heights, f(0)), heights)
    return places


@kernel
def _interpolate(table: Array, places: Array) -> Array:
    """Linearly in all four indices, at the (4, n) `places` of `_locate`."""
    views, slopes, offsets, heights = table.shape
    flat = table.ravel()
    values = np.empty(places.shape[1], np.float32)
    f, one = np.float32, np.uint64(1)
    row, plane = np.uint64(heights), np.uint64(offsets * heights)
    for n in range(len(values)):
        below = int(places[0, n] + f(1)) - 1
        share = places[0, n] - f(below)
        k = min(int(places[3, n]), heights - 2)
        c = places[3, n] - f(k)
        total = f(0)
        for side in range(2):
            view, slope, offset = below + side, places[1, n], places[2, n]
            if not 0 <= view < views:  # half a turn on, the same line has the opposite slope and offset
                view, slope, offset = views - 1 if view < 0 else 0, f(slopes - 1) - slope, f(offsets - 1) - offset
            i, j = min(int(slope), slopes - 2), min(int(offset), offsets - 2)
            a, b = slope - f(i), offset - f(j)
            p = np.uint64(((view * slopes + i) * offsets + j) * heights + k)
            q = p + plane
            v00 = flat[p] + c * (flat[p + one] - flat[p])
            v01 = flat[p + row] + c * (flat[p + row + one] - flat[p + row])
            v10 = flat[q] + c * (flat[q + one] - flat[q])
            v11 = flat[q + row] + c * (flat[q + row + one] - flat[q + row])
            near = v00 + b * (v01 - v00)
            total += (share if side else f(1) - share) * (near + a * (v10 + b * (v11 - v10) - near))
        values[n] = total
    return values


@kernel
def _deposit(table: Array, places: Array, values: Array) -> None:
    views, slopes, offsets, heights = table.shape
    for n in range(len(values)):
        below, k = int(places[0, n] + 1) - 1, min(int(places[3, n]), heights - 2)
        for side in range(2):
            view, slope, offset = below + side, places[1, n], places[2, n]
            value = values[n] * (1 - abs(places[0, n] - view))
            if not 0 <= view < views:
                view, slope, offset = view % views, np.float32(slopes - 1) - slope, np.float32(offsets - 1) - offset
            low_i, low_j = min(int(slope), slopes - 2), min(int(offset), offsets - 2)
            for i in range(low_i, low_i + 2):
                for j in range(low_j, low_j + 2):
                    share = value * (1 - abs(slope - i)) * (1 - abs(offset - j))
                    table[view, i, j, k] += share * (k + 1 - places[3, n])
                    table[view, i, j, k + 1] += share * (places[3, n] - k)
