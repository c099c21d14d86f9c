"""Tables over lines, read at rigidly moved lines, and the transpose of that."""

from dataclasses import replace

import numpy as np

from petlens.core.compute import Array, each, kernel, on_gpu, shares
from petlens.core.poses import translation
from petlens.operators.binning import Bundles
from petlens.operators.lines import LineGrid

STILL, ONCE = np.eye(4)[None], np.ones(1)


def read_moved(
    lines: LineGrid, tables: Array, bundles: Bundles, matrix: Array, odd: bool = False, out: Array | None = None
) -> Array:
    """(channels, *lines.shape) to (channels, *bundles.shape). `matrix` takes the bundles into the tables' frame.

    Lines that leave the grid's offsets or heights read 0; beyond its slopes the steepest one holds. An `odd`
    table changes sign when its line is reversed.
    """
    values = np.empty((len(tables), *bundles.shape), np.float32) if out is None else out
    values.fill(0)
    _carry(tables, values, _geometry(lines, bundles, matrix, odd), False)
    return values


def regrid(lines: LineGrid, table: Array, target: LineGrid, matrices: Array = STILL, weights: Array = ONCE) -> Array:
    """The weighted sum of a table, read on another grid through each of several matrices into the table's frame."""
    bundles = Bundles.of(target)
    total = np.zeros(bundles.shape, np.float32)

    def add(part: tuple[int, int]) -> None:
        for first in range(*part, 4):  # a few views at a time stay in the cache
            views = slice(first, min(first + 4, part[1]))
            some = replace(bundles, angles_rad=bundles.angles_rad[views], offsets_mm=bundles.offsets_mm[views])
            for matrix, weight in zip(matrices @ translation(target.centre_mm), weights):
                total[views] += np.float32(weight) * read_moved(lines, table[None], some, matrix)[0]

    each(add, shares(len(total)))
    return np.ascontiguousarray(total.reshape(*total.shape[:2], target.shape[1], -1).swapaxes(1, 2))


def add_moved(lines: LineGrid, tables: Array, bundles: Bundles, matrix: Array, values: Array) -> None:
    """Add `values` into `tables` with the weights that `read_moved` reads them by."""
    _carry(tables, values, _geometry(lines, bundles, matrix), True)


def _carry(tables: Array, values: Array, geometry: tuple[Array, ...], adding: bool) -> None:
    if on_gpu() and tables.shape[1] == values.shape[1]:
        from petlens.operators.cuda import carry

        carry(tables, values, geometry, adding)
    else:
        _carry_here(tables, values, *geometry, adding)


def _geometry(lines: LineGrid, bundles: Bundles, matrix: Array, odd: bool = False) -> tuple[Array, ...]:
    """For each bundle: its four nearest planes with their shares and mirroring, and where its lines cross them."""
    views, slopes, offsets, heights = lines.shape
    matrix = translation(-lines.centre_mm) @ matrix
    angle, slope = np.meshgrid(bundles.angles_rad, bundles.slopes, indexing="ij")
    along = np.stack([np.cos(angle), np.sin(angle), slope], -1) @ matrix[:3, :3].T
    reversed_ = along[..., 1:2] < 0
    along /= np.hypot(along[..., :1], along[..., 1:2]) * np.where(reversed_, -1, 1)
    cos, sin, rise = np.moveaxis(along, -1, 0)
    to_plane = np.stack([np.stack([-sin, cos, 0 * cos], -1), np.stack([-rise * cos, -rise * sin, 1 + 0 * cos], -1)], -2)
    across = np.stack([-np.sin(angle), np.cos(angle), 0 * angle], -1) @ matrix[:3, :3].T
    frame = np.stack(np.broadcast_arrays(across, matrix[:3, 2], matrix[:3, 3]), -1)
    crossing = to_plane @ frame / lines.step_mm
    crossing[..., 2] += (offsets - 1) / 2, (heights - 1) / 2

    view = np.arccos(np.clip(cos, -1, 1)) / np.pi * views - 0.5
    tilt = np.clip(rise / lines.slope_step + (slopes - 1) / 2, 0, slopes - 1 - 1e-6)
    view_step, tilt_step = np.array([0, 0, 1, 1]), np.array([0, 1, 0, 1])
    near_view, near_tilt = np.floor(view)[..., None] + view_step, np.floor(tilt)[..., None] + tilt_step
    weights = (1 - np.abs(near_view - view[..., None])) * (1 - np.abs(near_tilt - tilt[..., None]))
    mirrored = (near_view < 0) | (near_view >= views)
    weights = np.where(odd & (mirrored != reversed_), -weights, weights)
    planes = np.stack([near_view % views, np.where(mirrored, slopes - 1 - near_tilt, near_tilt), mirrored], -1)
    floats = (weights, crossing, bundles.offsets_mm, bundles.heights_mm)
    return planes.astype(np.int64), bundles.starts, *(np.ascontiguousarray(each, np.float32) for each in floats)


@kernel
def _carry_here(
    tables: Array,
    values: Array,
    planes: Array,
    starts: Array,
    weights: Array,
    crossing: Array,
    offsets_mm: Array,
    heights_mm: Array,
    adding: bool,
) -> None:
    """The lines of one view and slope are parallel. So the four nearest planes of a table are first blended into one,
    and that is then read bilinearly at each line. With `adding`, both steps are transposed.
    """
    channels, _, slopes, rows, columns = tables.shape
    size, row, one, f = rows * columns, np.uint64(columns), np.uint64(1), np.float32
    source, target = tables.reshape(channels, -1, size), values.reshape(channels, -1)
    plane = np.empty(size, np.float32)
    most = values.shape[2] * values.shape[3]
    cells, bins = np.empty(most, np.uint32), np.empty(most, np.uint32)
    down, right = np.empty(most, np.float32), np.empty(most, np.float32)
    for view in range(planes.shape[0]):
        for slope in range(planes.shape[1]):
            m = crossing[view, slope]
            count = 0
            for offset in range(offsets_mm.shape[1]):
                u0, z0 = m[0, 0] * offsets_mm[view, offset] + m[0, 2], m[1, 0] * offsets_mm[view, offset] + m[1, 2]
                first = (view * values.shape[2] + offset) * values.shape[3]
                for height in range(starts[slope], starts[slope + 1]):
                    u, z = u0 + m[0, 1] * heights_mm[np.uint64(height)], z0 + m[1, 1] * heights_mm[np.uint64(height)]
                    if f(0) <= u < f(rows - 1) and f(0) <= z < f(columns - 1):
                        iu, iz, at = np.int32(u), np.int32(z), np.uint64(count)
                        cells[at], bins[at] = iu * columns + iz, first + height
                        down[at], right[at] = u - f(iu), z - f(iz)
                        count += 1
            for channel in range(channels):
                plane[:] = 0
                if adding:
                    for n in range(count):
                        p, value = np.uint64(cells[n]), target[channel, bins[n]]
                        far = value * down[n]
                        plane[p] += (value - far) * (f(1) - right[n])
                        plane[p + one] += (value - far) * right[n]
                        plane[p + row] += far * (f(1) - right[n])
                        plane[p + row + one] += far * right[n]
                for corner in range(4):
                    weight = weights[view, slope, corner]
                    index = np.uint64(planes[view, slope, corner, 0] * slopes + planes[view, slope, corner, 1])
                    mirrored = planes[view, slope, corner, 2] == 1
                    length = np.uint64(columns if mirrored else size)
                    for i in range((rows if mirrored else 1) if weight != 0 else 0):
                        a, b = np.uint64(i * columns), np.uint64((rows - 1 - i) * columns if mirrored else 0)
                        if adding:
                            for j in range(length):
                                source[channel, index, b + j] += weight * plane[a + j]
                        else:
                            for j in range(length):
                                plane[a + j] += weight * source[channel, index, b + j]
                if not adding:
                    for n in range(count):
                        p = np.uint64(cells[n])
                        near = plane[p] + right[n] * (plane[p + one] - plane[p])
                        far = plane[p + row] + right[n] * (plane[p + row + one] - plane[p + row])
                        target[channel, bins[n]] = near + down[n] * (far - near)
