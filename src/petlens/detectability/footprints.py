"""The blurred shadow of a cloud of voxels along one direction, kept only on the small box where it is not zero."""

from dataclasses import dataclass

import numpy as np

from petlens.core.compute import Array, kernel
from petlens.core.volume import MM3_PER_ML, Grid


def cloud(grid: Grid, voxels: Array, values: Array, pixel_mm: float) -> Array:
    """Voxels as weighted points, (4, n): x, y, z in mm and value times mm³. Coarse voxels are split."""
    cuts = splits(grid, pixel_mm)
    within = (np.indices(cuts).reshape(3, -1).T + 0.5) / cuts - 0.5
    points = np.empty((4, len(within), len(voxels)), np.float32)
    for part, shift in enumerate(within):
        points[:3, part] = grid.to_mm(voxels + shift).T
    points[3] = values * (MM3_PER_ML * grid.voxel_ml / len(within))
    return points.reshape(4, -1)


def splits(grid: Grid, pixel_mm: float) -> tuple[int, ...]:
    """Into how many parts a voxel is cut along each axis, so that none is much wider than a pixel."""
    return tuple(np.ceil(grid.voxel_mm / (1.05 * pixel_mm)).astype(int).tolist())


def blur_taps(variance: float) -> Array:
    """A discrete Gaussian that, after linear spreading onto pixels, gives a variance in pixels²."""
    variance = max(variance - 1 / 6, 0.0)
    if variance < 0.35:
        return np.array([variance / 2, 1 - variance, variance / 2], np.float32)
    reach = int(np.ceil(3 * np.sqrt(variance)))
    taps = np.exp(-(np.arange(-reach, reach + 1) ** 2) / (2 * variance))
    return (taps / taps.sum()).astype(np.float32)


@dataclass(frozen=True, eq=False)
class Footprint:
    """`values` is indexed by (TOF cell, offset, height), and `corner` is the index of its first entry."""

    values: Array
    corner: Array


@kernel
def _blur(source: Array, target: Array, taps: Array, stride: int) -> None:
    """Along one axis of a flattened box, whose margin of zeros keeps rows from leaking into each other."""
    reach = len(taps) // 2 * stride
    target[:] = 0
    for tap in range(len(taps)):
        shift, weight = tap * stride - reach, taps[tap]
        to, origin = np.uint64(max(shift, 0)), np.uint64(max(-shift, 0))
        for index in range(np.uint64(len(source) - abs(shift))):
            target[to + index] += weight * source[origin + index]


@kernel
def footprint(points: Array, axes: Array, taps: Array, tof_taps: Array) -> tuple[Array, Array]:
    """`axes` maps mm to (TOF cell, offset, height) in pixels. A single TOF tap means no time of flight."""
    count, tof = points.shape[1], len(tof_taps) > 1
    places = np.empty((3, count), np.float32)
    corner, shape = np.zeros(3, np.int64), np.ones(3, np.int64)
    for axis in range(0 if tof else 1, 3):
        a, b, c = axes[axis, 0], axes[axis, 1], axes[axis, 2]
        low, high = np.int32(1 << 30), np.int32(-(1 << 30))
        for n in range(count):
            place = a * points[0, n] + b * points[1, n] + c * points[2, n]
            places[axis, n] = place
            cell = np.int32(np.floor(place))
            low, high = min(low, cell), max(high, cell)
        margin = len(taps if axis else tof_taps) // 2 + 1
        corner[axis], shape[axis] = low - margin, high - low + 2 + 2 * margin
    row, plane, one = np.uint64(shape[2]), np.uint64(shape[1] * shape[2]), np.uint64(1)
    values = np.zeros(shape[0] * shape[1] * shape[2], np.float32)
    t0, u0, v0 = np.float32(corner[0]), np.float32(corner[1]), np.float32(corner[2])
    for n in range(count):
        u, v = places[1, n] - u0, places[2, n] - v0
        i, j = np.int32(u), np.int32(v)
        a, b, weight = u - np.float32(i), v - np.float32(j), points[3, n]
        index = np.uint64(i) * row + np.uint64(j)
        if tof:
            t = places[0, n] - t0
            index += np.uint64(np.int32(t)) * plane
            later = weight * (t - np.float32(np.int32(t)))
            weight -= later
            far = later * a
            values[index + plane] += later - far - (later - far) * b
            values[index + plane + one] += (later - far) * b
            values[index + plane + row] += far - far * b
            values[index + plane + row + one] += far * b
        far = weight * a
        values[index] += weight - far - (weight - far) * b
        values[index + one] += (weight - far) * b
        values[index + row] += far - far * b
        values[index + row + one] += far * b
    spare = np.empty_like(values)
    _blur(values, spare, taps, 1)
    _blur(spare, values, taps, shape[2])
    if tof:
        _blur(values, spare, tof_taps, shape[1] * shape[2])
        values = spare
    return values.reshape(shape[0], shape[1], shape[2]), corner


@kernel
def footprints(clouds: Array, starts: Array, axes: Array, taps: Array, tof_taps: Array) -> tuple[Array, Array]:
    """Of flattened clouds laid end to end: their footprints likewise, and a row each of start, corner and shape."""
    parts, boxes, total = [], np.empty((len(starts) - 1, 7), np.int64), 0
    for n in range(len(boxes)):
        part, corner = footprint(clouds[starts[n] : starts[n + 1]].reshape(4, -1), axes, taps, tof_taps)
        parts.append(part.ravel())
        boxes[n, 0] = total
        for axis in range(3):
            boxes[n, 1 + axis], boxes[n, 4 + axis] = corner[axis], part.shape[axis]
        total += part.size
    values = np.empty(total, np.float32)
    for n, flat in enumerate(parts):
        start = np.uint64(boxes[n, 0])
        for index in range(np.uint64(len(flat))):
            values[start + index] = flat[index]
    return values, boxes
