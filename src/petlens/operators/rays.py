"""Lines made ready for the projector: clipped to the image once, and sorted so that neighbours share the cache."""

from dataclasses import dataclass

import numpy as np

from petlens.core.compute import Array, kernel

PAD = 2  # voxels of zeros around an image, so that the four of a step need no bounds test
INSIDE = (slice(PAD, -PAD),) * 3
TOF_REACH = np.sqrt(13.0)  # (1 - (d / reach σ)²)⁵ has the variance σ² and is within 2% of a Gaussian's peak
TOF_AREA = 512 / 693  # of (1 - t²)⁵ from -1 to 1
MISSED = 48 * 48 * 12  # the sort key after those of all views, offsets and heights
FORWARD, BACK, RATIO = 1, 2, 3
LEAST, MOST = 1e-20, 1e20  # an event that expects less or more than this adds nothing
# A row of `Rays.rows`. The line crosses plane k of the main axis at (U + k DU, V + k DV) on the other two.
AXIS, FIRST, COUNT, U, DU, V, DV, STEP, TOF, DTOF = range(10)


@dataclass(frozen=True, eq=False)
class Rays:
    """The lines that cross an image, in the order of tracing. `order` gives each one's place among all `count`."""

    rows: Array
    order: Array
    count: int


@kernel
def plan(
    starts: Array, ends: Array, tof_mm: Array, reach_mm: float, m: Array, shape: Array, rounded: bool
) -> tuple[Array, Array]:
    """Rows and sort keys for all lines; a line that misses has a count of 0. `m` maps mm to padded indices."""
    f = np.float32
    rows, keys = np.empty((starts.shape[1], 10), np.float32), np.empty(starts.shape[1], np.uint32)
    nx, ny, nz = f(shape[0]), f(shape[1]), f(shape[2])
    for n in range(starts.shape[1]):
        x, y, z = starts[0, n], starts[1, n], starts[2, n]
        ex, ey, ez = ends[0, n] - x, ends[1, n] - y, ends[2, n] - z
        length = np.sqrt(ex * ex + ey * ey + ez * ez)
        p0 = m[0, 0] * x + m[0, 1] * y + m[0, 2] * z + m[0, 3]
        p1 = m[1, 0] * x + m[1, 1] * y + m[1, 2] * z + m[1, 3]
        p2 = m[2, 0] * x + m[2, 1] * y + m[2, 2] * z + m[2, 3]
        d0 = m[0, 0] * ex + m[0, 1] * ey + m[0, 2] * ez
        d1 = m[1, 0] * ex + m[1, 1] * ey + m[1, 2] * ez
        d2 = m[2, 0] * ex + m[2, 1] * ey + m[2, 2] * ez
        second, third = abs(d1) > abs(d0), abs(d2) > max(abs(d0), abs(d1))
        p, d, size = (p2, d2, nz) if third else (p1, d1, ny) if second else (p0, d0, nx)
        pu, eu, nu = (p0, d0, nx) if third or second else (p1, d1, ny)
        pv, ev, nv = (p1, d1, ny) if third else (p2, d2, nz)
        inverse = f(1) / (d if abs(d) > f(1e-6) else f(1e-6))
        du, dv = eu * inverse, ev * inverse
        u, v = pu - p * du, pv - p * dv
        low, high = max(f(PAD), min(p, p + d)), min(size + f(PAD - 1), max(p, p + d))
        per_u, per_v = f(1) / (du if abs(du) > f(1e-7) else f(1e-7)), f(1) / (dv if abs(dv) > f(1e-7) else f(1e-7))
        a, b = (f(PAD - 1) - u) * per_u, (nu + f(PAD) - u) * per_u
        low, high = max(low, min(a, b)), min(high, max(a, b))
        a, b = (f(PAD - 1) - v) * per_v, (nv + f(PAD) - v) * per_v
        low, high = max(low, min(a, b)), min(high, max(a, b))
        if rounded and not third:
            wide, deep = (nu + f(2)) / f(2), (size + f(2)) / f(2)
            centre = (size + f(2 * PAD - 1)) / f(2)
            aside, lean = (u + centre * du - (nu + f(2 * PAD - 1)) / f(2)) / wide, du * deep / wide
            scale = deep / (f(1) + lean * lean)
            half = scale * np.sqrt(max(f(1) + lean * lean - aside * aside, f(0)))
            low, high = max(low, centre - scale * aside * lean - half), min(high, centre - scale * aside * lean + half)
        step, middle, per_plane = length * abs(inverse), f(0), f(0)
        if len(tof_mm):
            middle, per_plane = p + d * (f(0.5) + tof_mm[n] / max(length, f(1e-3))), step / f(reach_mm)
            reach = f(1) / max(per_plane, f(1e-9))
            low, high, step = max(low, middle - reach), min(high, middle + reach), per_plane * f(1 / TOF_AREA)
        first = np.ceil(min(low, f(1e6)))
        count = max(np.floor(high) - first + f(1), f(0)) if abs(d) > f(1e-6) else f(0)
        rows[n, AXIS], rows[n, FIRST], rows[n, COUNT] = 2 if third else 1 if second else 0, first, count
        rows[n, U], rows[n, DU], rows[n, V], rows[n, DV] = u + first * du, du, v + first * dv, dv
        rows[n, STEP], rows[n, TOF], rows[n, DTOF] = step, (first - middle) * per_plane, per_plane
        across = min(max((u + f(0.5) * size * du) / (nu + f(2 * PAD)), f(0)), f(0.999))
        along = min(max((v + f(0.5) * size * dv) / (nv + f(2 * PAD)), f(0)), f(0.999))
        view = np.int32((du + f(1)) * f(11.99)) + (24 if second else 0)
        keys[n] = (view * 48 + np.int32(across * f(48))) * 12 + np.int32(along * f(12)) if count > 0 else MISSED
    return rows, keys


@kernel
def in_order(rows: Array, keys: Array) -> tuple[Array, Array]:
    """A counting sort by key, which drops the lines that miss: the rows, and where each came from."""
    places = np.zeros(MISSED + 2, np.uint32)
    for n in range(len(keys)):
        places[keys[n] + 1] += 1
    for key in range(MISSED + 1):
        places[key + 1] += places[key]
    result, order = np.empty((places[MISSED], 10), np.float32), np.empty(places[MISSED], np.uint32)
    for n in range(len(keys)):
        if keys[n] < MISSED:
            place = places[keys[n]]
            places[keys[n]] += 1
            order[place] = n
            for column in range(10):
                result[place, column] = rows[n, column]
    return result, order
