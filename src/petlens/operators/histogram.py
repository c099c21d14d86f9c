"""Events counted into the cells of a grid of lines, with or without time of flight.

An event goes to the nearest slope, and by chance to one of the two nearest views: were it always the nearer, the gaps
between blocks would beat with the views and leave spokes. Its line is turned to them about its time-of-flight point or,
without one, about its point nearest the centre. It is then shared between neighbouring offsets and heights. Rounding
those too would move each event at random, which loses resolution for good. Sharing only blurs, which can be undone.

Time of flight is shared between three cells, by a quadratic spline, whose variance is the same wherever the event lies.
Files round it to bins of their own, and rounding it again would beat with those and heap counts about the axis.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from petlens.core.compute import Array, each, kernel, progress, threads
from petlens.operators.lanes import add_four, prefetch
from petlens.operators.lines import LineGrid

Item = TypeVar("Item")

PHASES = 64  # positions within a cell for which its weights are tabulated
WIDEST_BOX = 2.1  # in cells: about the most that four of them can share
TENT_VARIANCE = 1 / 6  # in cells²: the blur of one linear interpolation
SPLINE_VARIANCE = 1 / 4  # and that of the sharing in time of flight
LOBES = 3  # of the Lanczos kernel that takes counts to wider cells. A tent would cost 0.15 mm of resolution
BATCHES_AT_ONCE = 16  # are sorted by view and then counted, so that no two threads write to one view
NO_TOF = np.empty(0, np.float32)


def box_and_tent(apart: Array, side: float) -> Array:
    """A box of unit area and of width `side`, convolved with a tent that reaches 0 at ±1."""
    side = max(side, 1e-3)
    ends = np.clip([apart - side / 2, apart + side / 2], -1, 1)
    return np.diff(ends - ends * np.abs(ends) / 2, axis=0)[0] / side


def box_taps(side: float) -> Array:
    """(PHASES, 4): the shares of four cells in a box whose centre lies between the middle two."""
    apart = (np.arange(PHASES)[:, None] + 0.5) / PHASES - np.arange(-1, 3)
    shares = box_and_tent(apart, min(side, WIDEST_BOX))
    return (shares / shares.sum(1, keepdims=True)).astype(np.float32)


def histogram(
    lines: LineGrid,
    places_mm: Array,
    read: Callable[[Item], tuple[Array, Array, Array | None]],
    batches: Sequence[Item],
    height_mm: float,
) -> Array:
    """(views, slopes, offsets, places, heights): the counts of the lines that `read` gives for each batch.

    Those are two (3, n) arrays of ends, and each event's distance from the middle toward the second, or None.
    `places_mm` are the even centres of the time-of-flight cells. An event is spread over `height_mm` along the axis,
    which hides the lattice of the rings. Lines beyond the outermost cells are left out.
    """
    views, slopes, offsets, heights = lines.shape
    counts, shares = (
        np.zeros((views, slopes, offsets, len(places_mm), heights), np.float32),
        box_taps(height_mm / lines.step_mm),
    )
    steps = lines.slope_step, lines.step_mm, float(np.ptp(places_mm[:2]) or 1)

    def located(batch: Item) -> tuple[Array, Array]:
        starts_mm, ends_mm, tof_mm = read(batch)
        along_mm = NO_TOF if tof_mm is None else lines.along_mm(starts_mm, ends_mm, tof_mm)
        return _by_view(*_cells(lines.locate(starts_mm, ends_mm), along_mm, counts.shape, *steps), views)

    at_once = max(BATCHES_AT_ONCE, threads())
    for first in progress(range(0, len(batches), at_once), -(-len(batches) // at_once), "Binning"):
        lots = each(located, batches[first : first + at_once])

        def count(some: Array, lots: list[tuple[Array, Array]] = lots) -> None:
            for records, starts in lots:
                _count(records[starts[some[0]] : starts[some[-1] + 1]], shares, counts.reshape(-1), *counts.shape[3:])

        each(count, np.array_split(np.arange(views), min(views, 24)))
    return counts


def resampled(table: Array, lines: LineGrid, target: LineGrid, blur_mm2: tuple[float, float] = (0, 0)) -> Array:
    """Counts on `lines`, moved to the same or wider cells about the same centre, with no further blur.

    The variances `blur_mm2` in offset and height are taken out too. The table may have an axis of time of flight. If
    `target` is `lines`, it is changed in place.
    """
    matrices = []
    for old_mm, new_mm, variance_mm2 in zip(
        (lines.offsets_mm, lines.heights_mm), (target.offsets_mm, target.heights_mm), blur_mm2
    ):
        shares, size = np.eye(len(old_mm)), len(new_mm)
        if target is not lines:
            apart = (new_mm[:, None] - old_mm) / target.step_mm
            shares = np.sinc(apart) * np.sinc(apart / LOBES) * (np.abs(apart) < LOBES)
            shares /= np.maximum(shares.sum(0), 0.99)  # less than that is lost over the edge
        curvature = np.eye(size, k=1) + np.eye(size, k=-1) - 2 * np.eye(size)
        matrices.append((shares - variance_mm2 / target.step_mm**2 / 2 * curvature @ shares).astype(np.float32))
    shape = (*target.shape[:3], *table.shape[3:-1], target.shape[3])
    result = table if target is lines else np.empty(shape, np.float32)

    def one_view(view: int) -> None:
        across = matrices[0] @ table[view].reshape(*lines.shape[1:3], -1)
        np.matmul(across.reshape(-1, lines.shape[3]), matrices[1].T, out=result[view].reshape(-1, shape[-1]))

    each(one_view, range(len(table)))
    return result


@kernel
def _cells(
    places: Array, along_mm: Array, shape: tuple, slope_step: float, step_mm: float, place_mm: float
) -> tuple[Array, Array]:
    """From `LineGrid.locate`'s places: each event's view, or the number of views if it is left out; and a record.

    That holds its first cell in the upper 32 bits, and a byte each for its phase in time of flight, offset and height.
    The first of those has two more bits, which say whether there are cells before and after its own.
    """
    f, w = np.float32, np.int32
    views, slopes, offsets, cells, heights = w(shape[0]), w(shape[1]), w(shape[2]), w(shape[3]), w(shape[4])
    found, records = np.empty(places.shape[1], np.uint16), np.empty(places.shape[1], np.uint64)
    per_mm, per_place, per_view = f(1 / step_mm), f(step_mm / place_mm), f(np.pi / views)
    for n in range(len(found)):
        chance = f(w(places[2, n] * f(4096)) & 63) * f(1 / 64) - f(63 / 128)  # low bits, which the dither made random
        view = min(max(w(places[0, n] + f(0.5) + chance), w(0)), w(views - 1))
        slope = w(places[1, n] + f(0.5))
        along, turn = along_mm[n] * per_mm if len(along_mm) else f(0), (f(view) - places[0, n]) * per_view
        u = places[2, n] - along * turn
        z = places[3, n] + along * (places[1, n] - f(slope)) * f(slope_step)
        t = (along + (places[2, n] - f(0.5) * f(offsets - 1)) * turn) * per_place + f(0.5) * f(cells)
        t = t if len(along_mm) else f(0)
        kept = (f(0) < places[1, n]) & (places[1, n] < f(slopes - 1)) & (f(0) <= t) & (t < f(cells))
        kept &= (f(0) < places[2, n]) & (places[2, n] < f(offsets - 1)) & (f(0) < u) & (u < f(offsets - 1))
        kept &= (f(0) < places[3, n]) & (places[3, n] < f(heights - 1)) & (f(1) <= z) & (z < f(heights - 2))
        fine_u, fine_z = w(u * f(PHASES)), w(z * f(PHASES))
        cell = w(w(w(w(view * slopes + slope) * offsets + w(u)) * cells + w(t)) * heights + w(z) - 1)
        found[n] = view if kept else views
        fine_t = w(t * f(PHASES)) & PHASES - 1 | (w(t) > 0) << 6 | (w(t) < cells - 1) << 7
        records[n] = np.uint64(cell) << 32 | np.uint64(fine_t << 16 | (fine_u & PHASES - 1) << 8 | fine_z & PHASES - 1)
    return found, records


@kernel
def _by_view(found: Array, records: Array, views: int) -> tuple[Array, Array]:
    """A counting sort: the records, and where each view's begin."""
    starts, result = np.zeros(views + 3, np.uint32), np.empty_like(records)
    for n in range(len(found)):
        starts[found[n] + np.uint64(2)] += 1
    for view in range(views + 2):
        starts[view + 1] += starts[view]
    for n in range(len(found)):
        place = found[n] + np.uint64(1)
        result[starts[place]] = records[n]
        starts[place] += 1
    return result, starts


@kernel
def _count(records: Array, shares: Array, counts: Array, places: int, heights: int) -> None:
    f, per_offset, ahead = np.float32, places * heights, 12
    for n in range(len(records)):
        record, soon = np.int64(records[n]), np.int64(records[min(n + ahead, len(records) - 1)]) >> 32
        prefetch(counts, soon)
        prefetch(counts, soon + per_offset)
        cell, tap, far = record >> 32, (record & 255) * 4, (f(record >> 8 & 255) + f(0.5)) * f(1 / PHASES)
        if places == 1:
            add_four(counts, cell, shares, tap, f(1) - far)
            add_four(counts, cell + per_offset, shares, tap, far)
            continue
        late = (f(record >> 16 & PHASES - 1) + f(0.5)) * f(1 / PHASES)
        before, after = f(0.5) * (f(1) - late) * (f(1) - late), f(0.5) * late * late
        for step, share in (
            (-(record >> 22 & 1), before),
            (0 * record, f(1) - before - after),
            (record >> 23 & 1, after),
        ):
            add_four(counts, cell + step * heights, shares, tap, share - share * far)
            add_four(counts, cell + step * heights + per_offset, shares, tap, share * far)
