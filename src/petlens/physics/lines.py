"""Tables over lines: a regular 4-D grid of view, slope, offset and height.

Relative to the grid's centre, the line (φ, τ, u, z) is the set of points

    u (-sin φ, cos φ, 0) + z (0, 0, 1) + s (cos φ, sin φ, τ)

with φ in [0, π). Detector pairs are spread evenly over dφ dτ du dz, and a pair's share of the true coincidences is
its line integral times `obliquity(τ)`.
"""

from dataclasses import dataclass

import numpy as np

from petlens.core.compute import Array, each, kernel, shares
from petlens.core.volume import Grid, Volume
from petlens.imaging.resampling import resample

ALL = slice(None)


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

    def project(self, volume: Volume, views: slice = ALL) -> Array:
        """Line integrals, in the volume's unit times mm, for all views or some."""
        image = np.ascontiguousarray(resample(volume, self.cube).data)
        filled, angles, slopes = image.any(axis=2), self.angles_rad[views].copy(), self.slopes
        table = np.zeros((len(angles), *self.shape[1:]), np.float32)
        each(
            lambda part: _project(image, filled, angles[slice(*part)], slopes, table[slice(*part)]),
            shares(len(angles)),
        )
        table *= self._lengths_mm
        return table

    def backproject(self, table: Array, views: slice = ALL, wanted: Array | None = None) -> Volume:
        """The transpose of `project`, evaluated at each voxel's centre, in the (x, y) columns that are `wanted`."""
        size, slopes, angles = self.shape[2], self.slopes, self.angles_rad[views].copy()
        margin = int(size * 0.71 * slopes[-1]) + 2
        padded = np.pad((table * self._lengths_mm).astype(np.float32), ((0, 0), (0, 0), (0, 0), (margin, margin)))
        columns = np.argwhere(np.ones((size, size), bool) if wanted is None else wanted)
        image = np.zeros(self.cube.shape, np.float32)
        each(lambda part: _backproject(padded, angles, slopes, columns[slice(*part)], image), shares(len(columns)))
        return Volume(image, self.cube.affine)

    @property
    def _lengths_mm(self) -> Array:
        return (self.step_mm * np.sqrt(1 + self.slopes**2)).astype(np.float32)[:, None, None]

    def look_up(self, table: Array, starts_mm: Array, ends_mm: Array) -> Array:
        """Interpolate a table at lines given by two (3, n) arrays of points; beyond the grid its edge value holds."""
        places = _locate(starts_mm, ends_mm, *self.centre_mm, self.shape, self.slope_step, self.step_mm)
        return _interpolate(table, places)


@kernel
def _project(image: Array, filled: Array, angles: Array, slopes: Array, table: Array) -> None:
    size, heights = image.shape[0], np.uint64(image.shape[2])
    middle = (size - 1) / 2
    margin = np.uint64(size * 0.71 * abs(slopes[0]) + 3)
    row = np.zeros(heights + margin + margin, np.float32)
    one = np.uint64(1)
    for view in range(len(angles)):
        cos, sin = np.cos(angles[view]), np.sin(angles[view])
        for offset in range(size):
            for step in range(-(size // 5), size + size // 5):
                u, s = offset - middle, step - middle
                x, y = middle - u * sin + s * cos, middle + u * cos + s * sin
                if not (0 <= x < size - 1 and 0 <= y < size - 1):
                    continue
                i, j = int(x), int(y)
                if not (filled[i, j] or filled[i + 1, j] or filled[i, j + 1] or filled[i + 1, j + 1]):
                    continue
                a, b = np.float32(x - i), np.float32(y - j)
                for z in range(heights):
                    near = image[i, j, z] + b * (image[i, j + 1, z] - image[i, j, z])
                    far = image[i + 1, j, z] + b * (image[i + 1, j + 1, z] - image[i + 1, j, z])
                    row[margin + z] = near + a * (far - near)
                for slope in range(len(slopes)):
                    shift = margin + s * slopes[slope]
                    k = np.uint64(shift)
                    c = np.float32(shift - k)
                    for z in range(heights):
                        table[view, slope, offset, z] += row[k + z] + c * (row[k + z + one] - row[k + z])


@kernel
def _backproject(table: Array, angles: Array, slopes: Array, columns: Array, image: Array) -> None:
    size, heights = image.shape[0], np.uint64(image.shape[2])
    middle, margin = (size - 1) / 2, (table.shape[3] - image.shape[2]) // 2
    one = np.uint64(1)
    for view in range(len(angles)):
        cos, sin = np.cos(angles[view]), np.sin(angles[view])
        for column in range(len(columns)):
            i, j = columns[column, 0], columns[column, 1]
            u, s = middle - (i - middle) * sin + (j - middle) * cos, (i - middle) * cos + (j - middle) * sin
            if not 0 <= u < size - 1:
                continue
            m = int(u)
            a = np.float32(u - m)
            for slope in range(len(slopes)):
                shift = margin - s * slopes[slope]
                k = np.uint64(shift)
                c = np.float32(shift - k)
                for z in range(heights):
                    low, high = table[view, slope, m, k + z], table[view, slope, m, k + z + one]
                    near = low + c * (high - low)
                    low, high = table[view, slope, m + 1, k + z], table[view, slope, m + 1, k + z + one]
                    image[i, j, z] += near + a * (low + c * (high - low) - near)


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
