"""Stacks of tables over lines, read at one pose into sinograms, and the transpose of that.

The last axis of both holds the channels, so that one vector instruction serves them all.
"""

import numpy as np

from petlens.core.compute import Array, kernel
from petlens.operators.crossings import Crossings, blend_row, plane_rows, touched
from petlens.operators.lanes import WIDTH, add_four, add_scaled, filled, load, store_folded

READ_CHANNELS, ADDED_CHANNELS = WIDTH // 2, 2


@kernel
def read_planes(tables: Array, at: Crossings, values: Array) -> None:
    """From (*lines.shape, READ_CHANNELS) to (*bundles.shape, READ_CHANNELS)."""
    f, (_, _, rows, columns, _), (views, offsets, planes, _) = np.float32, tables.shape, values.shape
    length = columns * READ_CHANNELS
    plane, pitch = np.zeros(rows * (length + WIDTH), f), length + WIDTH
    for view in range(views):
        for slope in range(len(at.starts) - 1):
            bundle = view, slope, np.int64(0)
            m, (top, bottom, left, right) = at.maps[bundle], touched(at, bundle, rows, columns)
            part, u_per_mm, z_per_mm = (left * READ_CHANNELS, right * READ_CHANNELS), m[0, 1], m[1, 1]
            for row in range(top, bottom):
                blend_row(tables, at, bundle, row, rows, length, part, plane, row * pitch)
            for offset in range(offsets):
                u0, z0 = (
                    m[0, 2] + m[0, 0] * at.offsets_mm[view, offset],
                    m[1, 2] + m[1, 0] * at.offsets_mm[view, offset],
                )
                for h in range(at.starts[slope], at.starts[slope + 1]):
                    u, z = u0 + u_per_mm * at.heights_mm[np.uint64(h)], z0 + z_per_mm * at.heights_mm[np.uint64(h)]
                    both, i, k = filled(0), np.int32(u), np.int32(z)
                    if f(0) <= u < f(rows - 1) and f(0) <= z < f(columns - 1):
                        near = load(plane, i * pitch + k * READ_CHANNELS)
                        both = near + (u - f(i)) * (load(plane, (i + 1) * pitch + k * READ_CHANNELS) - near)
                    store_folded(values, ((view * offsets + offset) * planes + h) * READ_CHANNELS, both, z - f(k))


@kernel
def add_planes(tables: Array, at: Crossings, values: Array) -> None:
    """Add (*bundles.shape, ADDED_CHANNELS) to (*lines.shape, ADDED_CHANNELS), by the weights of `read_planes`."""
    f, (_, _, rows, columns, _), (views, offsets, _, _) = np.float32, tables.shape, values.shape
    length, target, pair = columns * ADDED_CHANNELS, tables.ravel(), np.empty(2 * ADDED_CHANNELS * offsets, f)
    plane, places, down = np.zeros(rows * length, f), np.empty(offsets, np.int32), np.empty(offsets, f)
    for view in range(views):
        for slope in range(len(at.starts) - 1):
            bundle = view, slope, np.int64(0)
            m, (top, bottom, left, right) = at.maps[bundle], touched(at, bundle, rows, columns)
            plane[:] = 0
            for h in range(np.uint64(at.starts[slope]), np.uint64(at.starts[slope + 1])):
                u0, z0 = m[0, 2] + m[0, 1] * at.heights_mm[h], m[1, 2] + m[1, 1] * at.heights_mm[h]
                for n in range(offsets):
                    u, z = u0 + m[0, 0] * at.offsets_mm[view, n], z0 + m[1, 0] * at.offsets_mm[view, n]
                    inside = (f(0) <= u) & (u < f(rows - 1)) & (f(0) <= z) & (z < f(columns - 1))
                    i, k, up = np.int32(u), np.int32(z), z - f(np.int32(z))
                    places[n], down[n] = i * length + k * ADDED_CHANNELS if inside else -1, u - f(i)
                    one, other = values[view, n, h, 0], values[view, n, h, 1]
                    pair[4 * n], pair[4 * n + 1] = one - one * up, other - other * up
                    pair[4 * n + 2], pair[4 * n + 3] = one * up, other * up
                for n in range(offsets):
                    if places[n] >= 0:
                        add_four(plane, places[n], pair, 4 * n, f(1) - down[n])
                        add_four(plane, places[n] + length, pair, 4 * n, down[n])
            count = min(-((left - right) * ADDED_CHANNELS // WIDTH) * WIDTH, length)  # whole lanes, if they fit
            first = min(left * ADDED_CHANNELS, length - count)
            for row in range(top, bottom if count > 0 else top):
                for corner, place in enumerate(plane_rows(at, bundle, row, rows)):
                    weight = at.weights[view, slope, 0, corner]
                    add_scaled(target, place * length + first, weight, plane, row * length + first, count)
