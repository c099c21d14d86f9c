"""The projector between an image and a regular grid of lines, with or without time of flight.

The lines of one view and offset cross each row of voxel columns as a strip, and take each column by the length that
they share, as distance-driven projectors do. That keeps an even image even, in both directions. A slope only shifts
each row's strip along the axis, so all slopes reuse it, and every inner loop runs over neighbouring heights.

Lengths are in voxels here. The image and the lines have one centre, and a cell is as wide as a voxel.
"""

from typing import NamedTuple

import numpy as np

from petlens.core.compute import Array, inlined, kernel
from petlens.operators.lanes import (
    WIDTH,
    add_scaled,
    filled,
    if_less,
    load,
    load_within,
    neighbours,
    shifted,
    store,
    truncated,
)
from petlens.operators.rays import BACK, FORWARD, LEAST, TOF_AREA

RUN = 3 * WIDTH  # heights at a time: six sums in flight keep the processor busy
NOTHING = np.zeros((0, 0, 0, 0), np.float32)


class Fan(NamedTuple):
    """Some views of a grid of lines. View `views[n]` of a table is at `angles[n]`.

    `places` are the centres of the time-of-flight cells, along the lines and across the axis. Their kernel is
    (1 − t²)⁵, where t is 1 at the distance `reach`. Without time of flight there is one place, and the reach is 0.
    """

    views: Array
    angles: Array
    slopes: Array
    places: Array
    reach: float
    voxel_mm: float
    aside: float


class Background(NamedTuple):
    """What is added to each line integral: even + timed · timing · the cosine of the line's rise.

    `even` and `timed` are (views, slopes, offsets, heights), in cells of their own about the same centre, which reach
    past those of the lines. One of the lines' cells is `scale` of theirs. `timing` is (views, 1, offsets, places), on
    the lines themselves. `timed` and `timing` are empty without time of flight.
    """

    even: Array = NOTHING
    timed: Array = NOTHING
    timing: Array = NOTHING
    scale: float = 1.0


@inlined
def _interpolate(table: Array, plane: int, offset: float, heights: Array, row: Array, target: Array) -> None:
    """target ← one plane of a table, at a fractional offset and some fractional heights. `row` is working space."""
    length, start, share = table.shape[3], plane * table.shape[2] + int(offset), np.float32(offset - int(offset))
    for h in range(0, length, WIDTH):
        near, far = load_within(table, start * length + h), load_within(table, (start + 1) * length + h)
        store(row, h, near + share * (far - near))
    for h in range(0, len(heights), WIDTH):
        place = load(heights, h)
        below, above = neighbours(row, 0, truncated(place))
        store(target, h, below + (place - truncated(place)) * (above - below))


@inlined
def _crossings(used: Array, angle: float, offset: float, columns: Array, shares: Array, along: Array) -> int:
    """For each row in which a strip meets a used column: three columns, their shares, and the distance along it."""
    (nx, ny), cos, sin, count = used.shape, np.cos(angle), np.sin(angle), 0
    main, other, u, rows, across = (cos, sin, offset, nx, ny) if abs(cos) > sin else (sin, cos, -offset, ny, nx)
    per_row, per_column, per_main = ny if abs(cos) > sin else 1, 1 if abs(cos) > sin else ny, 1 / main
    half = 0.5 * abs(per_main)
    for row in range(rows):
        middle = (u + (row - (rows - 1) / 2) * other) * per_main + (across - 1) / 2
        first, total = int(np.floor(middle - half + 0.5)), 0.0
        for n in range(3):
            column = row * per_row + min(max(first + n, 0), across - 1) * per_column
            shared = max(min(middle + half, first + n + 0.5) - max(middle - half, first + n - 0.5), 0.0)
            shared *= (0 <= first + n < across) & used.flat[np.uint64(column)]
            columns[count, n], shares[count, n] = column, shared
            total += shared
        along[count] = (row - (rows - 1) / 2 + u * other) * per_main
        count += total > 0
    return count


@inlined
def _blend(source: Array, starts: Array, near: Array, far: Array, terms: tuple, target: Array, length: int) -> None:
    """target[h] = Σₙ near[n] · source[starts[n] + h] + far[n] · source[starts[n] + h + 1], for n in a range.

    Both sums take the same loads, and the second is shifted afterwards. So the heights run downward, `RUN` at a time,
    from at least one beyond `length`.
    """
    above = filled(0)
    for h in range(length // RUN * RUN, -1, -RUN):
        a = b = c = d = e = g = filled(0)
        for term in range(terms[0], terms[1], terms[2]):
            n = np.uint64(term)
            if near[n] + far[n] > 0:
                at = starts[n] + h
                one, two, three = load(source, at), load(source, at + WIDTH), load(source, at + 2 * WIDTH)
                a, b, c = a + near[n] * one, b + near[n] * two, c + near[n] * three
                d, e, g = d + far[n] * one, e + far[n] * two, g + far[n] * three
        store(target, h, shifted(d, e) + a)
        store(target, h + WIDTH, shifted(e, g) + b)
        store(target, h + 2 * WIDTH, shifted(g, above) + c)
        above = d


@kernel
def sweep(
    image: Array, used: Array, sums: Array, fan: Fan, table: Array, background: Background, part: tuple, mode: int
) -> None:
    """FORWARD adds the line integrals to `table`; BACK adds its back-projection to `sums`; RATIO adds that of
    table / (integral + background).

    `table` is (views, slopes, offsets, places, heights). Only the `used` (x, y) columns of the images are touched, and
    only every `part[1]`-th offset from `part[0]` on, so that threads can share the work.
    """
    f, (_, slopes, offsets, places, heights), depth = np.float32, table.shape, image.shape[2]
    most, lines, source, target = max(used.shape), slopes * places, image.ravel(), sums.ravel()
    values, (wide, high) = table.ravel(), background.even.shape[2:]
    margin = int(most * abs(fan.slopes[0])) + abs(heights - depth) // 2 + 2
    pitch = max(heights, depth) + 2 * margin + RUN
    strips, integrals, strip = np.zeros(most * pitch, f), np.zeros(lines * pitch, f), np.zeros(pitch, f)
    columns, shares, along = np.zeros((most + 1, 3), np.int64), np.zeros((most + 1, 3), f), np.zeros(most + 1, f)
    in_strips, in_lines = np.zeros(lines * most, np.int32), np.zeros(lines * most, np.int32)
    near, far = np.zeros(lines * most, f), np.zeros(lines * most, f)
    even, timed, inside, spare = np.zeros(pitch, f), np.zeros(pitch, f), np.zeros(pitch, f), np.zeros(high + WIDTH, f)
    levels = np.zeros(-(-heights // WIDTH) * WIDTH, f)
    for h in range(heights):
        inside[h], levels[h] = 1, (h - (heights - 1) / 2 + fan.aside) * background.scale + (high - 1) / 2
    for number in range(len(fan.views)):
        view = fan.views[number]
        for offset in range(part[0], offsets, part[1]):
            u = offset - (offsets - 1) / 2 + fan.aside
            rows, across = (
                _crossings(used, fan.angles[number], u, columns, shares, along),
                u * background.scale + (wide - 1) / 2,
            )
            for row in range(0 if mode == BACK else rows):
                for z in range(np.uint64(row * pitch + margin), np.uint64(row * pitch + margin + depth)):
                    strips[z] = 0
                for n in range(3):
                    if shares[row, n] > 0:
                        add_scaled(strips, row * pitch + margin, shares[row, n], source, columns[row, n] * depth, depth)
            for line in range(lines if rows else 0):
                slope, place = line // places, line % places
                rise, secant = f(fan.slopes[slope]), np.sqrt(1 + fan.slopes[slope] ** 2)
                length, per_reach = f(fan.voxel_mm * secant), f(0)
                if fan.reach > 0:
                    length, per_reach = f(secant / (fan.reach * TOF_AREA)), f(secant / fan.reach)
                middle, level, first = (
                    f(fan.places[place]),
                    f(margin + (depth - heights) / 2 + fan.aside),
                    np.uint64(line * most),
                )
                for crossed in range(np.uint64(rows)):
                    shift, t = level + along[crossed] * rise, (along[crossed] - middle) * per_reach
                    whole, bell = np.int32(shift), max(f(1) - t * t, f(0))
                    weight, term = length * bell * (bell * bell) * (bell * bell), first + crossed
                    far[term] = weight * (shift - f(whole))
                    near[term] = weight - far[term]
                    in_strips[term] = np.int32(crossed) * np.int32(pitch) + whole
                    in_lines[term] = np.int32(line * pitch + 2 * margin - 1) - whole
                own, row_of = (
                    line * pitch + margin,
                    (((view * slopes + slope) * offsets + offset) * places + place) * heights,
                )
                if mode == BACK:
                    for h in range(0, heights, WIDTH):
                        store(integrals, own + h, if_less(0, load(inside, h), load_within(values, row_of + h), 0))
                    continue
                _blend(strips, in_strips, near, far, (line * most, line * most + rows, 1), strip, heights)
                if mode == FORWARD:
                    add_scaled(values, row_of, f(1), strip, 0, heights)
                    continue
                if place == 0:
                    _interpolate(background.even, view * slopes + slope, across, levels, spare, even)
                    if len(background.timed):
                        _interpolate(background.timed, view * slopes + slope, across, levels, spare, timed)
                timing = f(background.timing[view, 0, offset, place] / secant) if len(background.timed) else f(0)
                for h in range(0, heights, WIDTH):
                    expected = load(strip, h) + load(even, h) + timing * load(timed, h)
                    ratio = if_less(LEAST, expected, load_within(values, row_of + h) / expected, 0)
                    store(integrals, own + h, ratio * load(inside, h))
            for row in range(0 if mode == FORWARD else rows):
                _blend(integrals, in_lines, far, near, (row, lines * most, most), strip, depth)
                for n in range(3):
                    if shares[row, n] > 0:
                        add_scaled(target, columns[row, n] * depth, shares[row, n], strip, 0, depth)
