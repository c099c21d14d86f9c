"""A table over lines, read on other lines, which may be rigidly moved."""

import numpy as np

from petlens.core.compute import Array, each, kernel, shares
from petlens.core.poses import translation
from petlens.operators.binning import Bundles
from petlens.operators.crossings import ONCE, STILL, Crossings, blend_row, touched
from petlens.operators.lanes import WIDTH, if_less, load, load_within, neighbours, store, truncated
from petlens.operators.lines import LineGrid


def regrid(lines: LineGrid, table: Array, target: LineGrid, matrices: Array = STILL, weights: Array = ONCE) -> Array:
    """The weighted sum of a table, read on another grid through each of several matrices into the table's frame."""
    crossings = Crossings.of(lines, Bundles.of(target), matrices @ translation(target.centre_mm), weights)
    total, (views, slopes, offsets, heights) = np.empty(target.shape, np.float32), target.shape
    layout = total.reshape(-1), np.arange(slopes) * offsets * heights, total[0].size, heights
    each(lambda part: _read(table, crossings, part, *layout), shares(views))
    return total


def as_sinogram(table: Array, at: Crossings) -> Array:
    """A table at the lines of a flattened sinogram."""
    (views, offsets), planes = at.offsets_mm.shape, len(at.heights_mm)
    _read(
        table,
        at,
        (0, views),
        values := np.empty(views * offsets * planes, np.float32),
        at.starts,
        offsets * planes,
        planes,
    )
    return values


@kernel
def _read(
    table: Array, at: Crossings, views: tuple, values: Array, by_slope: Array, by_view: int, by_offset: int
) -> None:
    """The lines of a bundle are parallel. So its four planes are first blended into one, which is read bilinearly.

    `values` is flat. Its strides by view and by offset are given, and the start of each slope.
    """
    f, (_, _, rows, columns), offsets = np.float32, table.shape, at.offsets_mm.shape[1]
    pitch = columns + WIDTH
    plane, sums = np.zeros(rows * pitch, f), np.zeros(offsets * (len(at.heights_mm) + WIDTH), f)
    for view in range(views[0], views[1]):
        for slope in range(len(at.starts) - 1):
            first, count = at.starts[slope], at.starts[slope + 1] - at.starts[slope]
            length = -(-count // WIDTH) * WIDTH
            for pose in range(at.maps.shape[2]):
                bundle = view, slope, pose
                m, (top, bottom, left, right) = at.maps[bundle], touched(at, bundle, rows, columns)
                for row in range(top, bottom):
                    blend_row(table, at, bundle, row, rows, columns, (left, right), plane, row * pitch)
                for h in range(0, count, WIDTH):
                    height_mm = load_within(at.heights_mm, first + h)
                    u0, z0 = m[0, 2] + m[0, 1] * height_mm, m[1, 2] + m[1, 1] * height_mm
                    for offset in range(offsets):
                        offset_mm, own = at.offsets_mm[view, offset], offset * length + h
                        u, z = u0 + m[0, 0] * offset_mm, z0 + m[1, 0] * offset_mm
                        inside = if_less(u, 0, 0, if_less(u, rows - 1, 1, 0)) * if_less(
                            z, 0, 0, if_less(z, columns - 1, 1, 0)
                        )
                        i, k = truncated(u * inside), truncated(z * inside)
                        near, near_next = neighbours(plane, 0, i * pitch + k)
                        far, far_next = neighbours(plane, pitch, i * pitch + k)
                        near, far = near + (z - k) * (near_next - near), far + (z - k) * (far_next - far)
                        store(sums, own, load(sums, own) + inside * (near + (u - i) * (far - near)))
            for offset in range(offsets):
                start, own = np.uint64(view * by_view + offset * by_offset + by_slope[slope]), offset * length
                for n in range(np.uint64(count)):
                    values[start + n] = sums[np.uint64(own) + n]
            sums[: offsets * length] = 0
