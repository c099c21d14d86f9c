"""What each thread of a CUDA GPU does. These are twins of the CPU's kernels, and the tests hold them to those."""

import math
from typing import Any

import numpy as np
from numba import cuda

from petlens.operators.rays import AXIS, COUNT, DTOF, DU, DV, FIRST, LEAST, MOST, PAD, STEP, TOF, TOF_AREA, U, V

ZERO, HALF, ONE = np.float32(0), np.float32(0.5), np.float32(1)


@cuda.jit
def event_ratios(rows: Any, background: Any, image: Any, shape: Any, sums: Any) -> None:
    """A thread walks one ray twice: to sum the image, and to add the ratio."""
    n = cuda.grid(1)
    if n >= len(rows):
        return
    axis, value = int(rows[n, AXIS]), background[n]
    main = shape[1] * shape[2] if axis == 0 else shape[2] if axis == 1 else 1
    side, up = shape[2] if axis == 0 else shape[1] * shape[2], shape[2] if axis == 2 else 1
    for adding in range(2):
        for k in range(int(rows[n, COUNT])):
            plane = np.float32(k)
            u, v = rows[n, U] + plane * rows[n, DU], rows[n, V] + plane * rows[n, DV]
            t = rows[n, TOF] + plane * rows[n, DTOF]
            bell, a, b = ONE - t * t, u - np.float32(int(u)), v - np.float32(int(v))
            weight = rows[n, STEP] * bell * (bell * bell) * (bell * bell)
            for corner in range(4):
                index = (int(rows[n, FIRST]) + k) * main + (int(u) + corner // 2) * side + (int(v) + corner % 2) * up
                share = weight * (a if corner // 2 else ONE - a) * (b if corner % 2 else ONE - b)
                if adding:
                    cuda.atomic.add(sums, index, share * value)
                else:
                    value += share * image[index]
        if not LEAST < value < MOST:
            return
        value = ONE / value


@cuda.jit
def cell_ratios(counts: Any, background: Any, fan: Any, used: Any, image: Any, sums: Any) -> None:
    """The same for one cell. Neighbouring threads have neighbouring heights, and so read neighbouring voxels."""
    (even, timed, timing, scale), (views, angles, rises, centres, reach, voxel_mm, aside) = background, fan
    n, (_, slopes, offsets, places, heights), (nx, ny, depth) = cuda.grid(1), counts.shape, image.shape
    height, place, offset = n % heights, n // heights % places, n // (heights * places) % offsets
    slope, number = n // (heights * places * offsets) % slopes, n // (heights * places * offsets * slopes)
    if number >= len(views) or counts[views[number], slope, offset, place, height] == 0:
        return
    view, rise = views[number], np.float32(rises[slope])
    u, z = np.float32(offset - (offsets - 1) / 2 + aside), np.float32(height - (heights - 1) / 2 + aside)
    cos, sin, secant = (
        np.float32(math.cos(angles[number])),
        np.float32(math.sin(angles[number])),
        math.sqrt(ONE + rise * rise),
    )
    wide, high = u * scale + (even.shape[2] - 1) / 2, z * scale + (even.shape[3] - 1) / 2
    value, length, per_reach = ZERO, np.float32(voxel_mm * secant), ZERO
    for corner in range(4):
        i, j = int(wide) + corner // 2, int(high) + corner % 2
        near = np.float32((1 - abs(wide - i)) * (1 - abs(high - j)))
        value += near * even[view, slope, i, j]
        if timed.size:
            value += near * timed[view, slope, i, j] * timing[view, 0, offset, place] / np.float32(secant)
    if reach > 0:
        length, per_reach = np.float32(secant / (reach * TOF_AREA)), np.float32(secant / reach)
    along_x = abs(cos) > sin
    main, other, beside, rows, across = (cos, sin, u, nx, ny) if along_x else (sin, cos, -u, ny, nx)
    half, centre = HALF / abs(main), np.float32(centres[place])
    for adding in range(2):
        for row in range(rows):
            ahead = np.float32(row) - HALF * np.float32(rows - 1)
            middle, along = (
                (beside + ahead * other) / main + HALF * np.float32(across - 1),
                (ahead + beside * other) / main,
            )
            level, t = z + HALF * np.float32(depth - 1) + along * rise, (along - centre) * per_reach
            bell, first, k = ONE - t * t, math.floor(middle - half + HALF), math.floor(level)
            for corner in range(6 if bell > 0 else 0):
                column, layer = int(first) + corner // 2, int(k) + corner % 2
                shared = min(middle + half, np.float32(column) + HALF) - max(middle - half, np.float32(column) - HALF)
                x, y = (row, column) if along_x else (column, row)
                if shared > 0 and 0 <= column < across and 0 <= layer < depth and used[x, y]:
                    share = (
                        length * bell * (bell * bell) * (bell * bell) * shared * (ONE - abs(level - np.float32(layer)))
                    )
                    if adding:
                        cuda.atomic.add(sums, (x, y, layer), share * value)
                    else:
                        value += share * image[x, y, layer]
        if not value > LEAST:
            return
        value = counts[view, slope, offset, place, height] / value


@cuda.jit
def carry(crossings: Any, adding: bool, tables: Any, values: Any) -> None:
    """A thread reads one line of `values` from every table, or adds it to them."""
    n, (planes, weights, maps, offsets_mm, heights_mm, starts) = cuda.grid(1), crossings
    if n >= offsets_mm.size * len(heights_mm):
        return
    row, height, (_, slopes, rows, columns, channels) = n // len(heights_mm), n % len(heights_mm), tables.shape
    view, offset, slope = row // offsets_mm.shape[1], row % offsets_mm.shape[1], 0
    while starts[slope + 1] <= height:
        slope += 1
    m = maps[view, slope, 0]
    u = m[0, 2] + m[0, 1] * heights_mm[height] + m[0, 0] * offsets_mm[view, offset]
    z = m[1, 2] + m[1, 1] * heights_mm[height] + m[1, 0] * offsets_mm[view, offset]
    a, b, inside = u - np.float32(int(u)), z - np.float32(int(z)), 0 <= u < rows - 1 and 0 <= z < columns - 1
    for channel in range(channels):
        total = ZERO
        for corner in range(16 if inside else 0):
            plane, mirrored = planes[view, slope, 0, corner // 4, 0], planes[view, slope, 0, corner // 4, 1]
            i, j = int(u) + corner // 2 % 2, int(z) + corner % 2
            place = plane // slopes, plane % slopes, rows - 1 - i if mirrored else i, j, channel
            share = (
                weights[view, slope, 0, corner // 4]
                * (a if corner // 2 % 2 else ONE - a)
                * (b if corner % 2 else ONE - b)
            )
            if adding:
                cuda.atomic.add(tables, place, share * values[view, offset, height, channel])
            else:
                total += share * tables[place]
        if not adding:
            values[view, offset, height, channel] = total


@cuda.jit
def clear(array: Any) -> None:
    n = cuda.grid(1)
    if n < len(array):
        array[n] = 0


@cuda.jit
def add(target: Any, weight: float, source: Any) -> None:
    n = cuda.grid(1)
    if n < len(source):
        target[n] += weight * source[n]


@cuda.jit
def collect(sums: Any, total: Any) -> None:
    n = cuda.grid(1)
    if n < len(total):
        total[n], sums[n] = sums[n], 0


@cuda.jit
def even_out(part: Any, whole: Any, inverse: Any, share: float, most: float) -> None:
    n = cuda.grid(1)
    if n < len(part):
        limit = most * share / inverse[n] if inverse[n] > 0 else ZERO
        part[n] = min(max(share * whole[n] - part[n], -limit), limit)


@cuda.jit
def update(image: Any, ratios: Any, inverse: Any, scale: float, least_factor: float, least: float) -> None:
    n = cuda.grid(1)
    if n < len(image):
        image[n] = max(image[n] * max(ratios[n] * inverse[n] * scale, least_factor), least) if inverse[n] > 0 else ZERO


@cuda.jit
def blur(source: Any, taps: Any, axis: int, target: Any) -> None:
    n, (nx, ny, nz), total = cuda.grid(1), source.shape, ZERO
    x, y, z = n // (ny * nz), n // nz % ny, n % nz
    if not (PAD <= x < nx - PAD and PAD <= y < ny - PAD and PAD <= z < nz - PAD):
        return
    for tap in range(len(taps)):
        step = tap - len(taps) // 2
        i, j, k = x + step * (axis == 0), y + step * (axis == 1), z + step * (axis == 2)
        if PAD <= i < nx - PAD and PAD <= j < ny - PAD and PAD <= k < nz - PAD:
            total += taps[tap] * source[i, j, k]
    target[x, y, z] = total
