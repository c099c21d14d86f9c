"""The loops over bins and events behind an anchor. A bin's row holds √W B, and then √W."""

import numpy as np

from petlens.core.compute import Array, kernel
from petlens.operators.lanes import WIDTH, filled, load, load_within, prefetch, store, store_folded
from petlens.operators.stacks import READ_CHANNELS

TERMS = 7  # of the basis B: the gain and the six motions
AHEAD = 48  # events, whose rows are fetched in advance
COUNTED_ROOT = 0.7  # a bin enters its wide cell if the root of its share of weight is over this


def gram_of(rows: Array) -> Array:
    """Of the channels. Two rows side by side fill the processor's vectors, and short sums stay accurate."""
    pairs, total = rows[: len(rows) // 2 * 2].reshape(-1, 2 * READ_CHANNELS), np.zeros((2 * READ_CHANNELS,) * 2)
    for start in range(0, len(pairs), 1 << 15):
        total += np.dot(pairs[start : start + (1 << 15)].T, pairs[start : start + (1 << 15)])
    return total[:READ_CHANNELS, :READ_CHANNELS] + total[READ_CHANNELS:, READ_CHANNELS:]


@kernel
def whiten(
    rows: Array, gains: Array, pattern: Array, shares: Array, levels: tuple, cell_of: Array, used: Array, cells: Array
) -> Array:
    """Turn the template's rows into √W B and √W, for the `levels` of gain, floor and randoms. Returns BᵀW `pattern`.

    B and that pattern of the randoms are summed by cell, over the bins that count. The others' `used` cell is the last.
    """
    f, total, (gain, floor, randoms) = np.float32, np.zeros(TERMS), levels
    weights, count = np.empty((4, max(len(shares), WIDTH)), f), np.uint64(len(shares))
    for start in range(0, len(rows), len(shares)):
        first, partial = np.uint64(start), filled(0)
        for k in range(count):
            level, share = rows[first + k, 0], pattern[first + k]
            efficiency = gains[first + k] if level > 0 else f(0)
            variance = efficiency * (f(gain) * level + f(floor)) + f(randoms) * share + f(1e-12)
            root = shares[k] / np.sqrt(variance) if efficiency > 0 else f(0)
            weights[0, k], weights[1, k], weights[2, k] = efficiency, root, share if efficiency > 0 else f(0)
            weights[3, k] = f(1) if efficiency > 0 and shares[k] > f(COUNTED_ROOT) else f(0)
            used[first + k] = cell_of[first + k] if weights[3, k] > 0 else len(cells)
        cell, in_cell, of_randoms = cell_of[first], filled(0), f(0)
        for k in range(count):
            n = first + k
            row = weights[0, k] * load(rows, n * np.uint64(READ_CHANNELS))  # its second half is not used
            in_cell, of_randoms, row = (
                in_cell + weights[3, k] * row,
                of_randoms + weights[3, k] * weights[2, k],
                row * weights[1, k],
            )
            partial = partial + row * (weights[1, k] * weights[2, k])
            store_folded(rows, n * np.uint64(READ_CHANNELS), row, f(0))
            rows[n, TERMS] = weights[1, k]
            if cell_of[n + np.uint64(1)] != cell or k + np.uint64(1) == count:
                store_folded(cells, cell * READ_CHANNELS, in_cell + load_within(cells, cell * READ_CHANNELS), f(0))
                cells[cell, TERMS] += of_randoms
                cell, in_cell, of_randoms = cell_of[n + np.uint64(1)], filled(0), f(0)
        store(weights, 0, partial)
        for term in range(TERMS):
            total[term] += weights[0, term]
    return total


@kernel
def whiten_moments(
    timed: Array,
    rows: Array,
    pivots: Array,
    gains: Array,
    pattern: Array,
    shares: Array,
    per_true: float,
    per_random: float,
) -> Array:
    """A bin's moment, less its trues times their expected mean place, is linear in the six motions.

    Turn the moments' rows into that place, √W B and √W. Returns what one random, at distance 0, scores.
    """
    f, total = np.float32, np.zeros(TERMS - 1)
    for n in range(len(rows)):
        efficiency, mean = gains[n] if rows[n, 0] > 0 else f(0), timed[n, 0] / (rows[n, 0] + f(1e-12))
        root = shares[n % len(shares)] / np.sqrt(
            f(per_true) * efficiency * (rows[n, 0] + f(0.1)) + f(per_random) * pattern[n] + f(1e-6)
        )
        timed[n, 0], timed[n, TERMS] = mean + pivots[n] if efficiency > 0 else f(0), root
        for term in range(1, TERMS):
            timed[n, term] = (timed[n, term] - mean * rows[n, term]) * efficiency * root if efficiency > 0 else f(0)
            total[term - 1] -= timed[n, term] * root * timed[n, 0] * pattern[n]
    return total


@kernel
def score(bins: Array, ends: Array, rows: Array, scores: Array) -> None:
    partial = np.empty(WIDTH, np.float32)
    for span in range(len(ends)):
        total = filled(0)
        for n in range(np.uint64(ends[span - 1] if span else 0), np.uint64(ends[span])):
            prefetch(rows, np.int64(bins[min(n + np.uint64(AHEAD), np.uint64(len(bins) - 1))]) * READ_CHANNELS)
            total = total + rows[bins[n], TERMS] * load(rows, np.uint64(bins[n]) * np.uint64(READ_CHANNELS))
        store(partial, 0, total)
        for term in range(TERMS):
            scores[span, term] = partial[term]


@kernel
def count_cells(bins: Array, cell_of: Array, counts: Array, cells: Array) -> None:
    for n in range(len(bins)):
        counts[bins[n]] += 1
        cells[cell_of[bins[n]]] += 1


@kernel
def score_moments(bins: Array, along_mm: Array, ends: Array, timed: Array, scores: Array) -> None:
    for tick in range(len(ends)):
        for n in range(np.uint64(ends[tick - 1] if tick else 0), np.uint64(ends[tick])):
            prefetch(timed, np.int64(bins[min(n + np.uint64(AHEAD), np.uint64(len(bins) - 1))]) * READ_CHANNELS)
            weight = (along_mm[n] - timed[bins[n], 0]) * timed[bins[n], TERMS]
            for term in range(1, TERMS):
                scores[tick, term] += weight * timed[bins[n], term]


@kernel
def unexplained(
    counts: Array, rows: Array, gains: Array, pattern: Array, sums: Array, randoms: float, left: Array, still: Array
) -> None:
    """Write each bin's residual and exposure to `left`, add to `still`, and clear the counts."""
    f, (views, offsets, planes, _), n = np.float32, left.shape, np.uint64(0)
    for view in range(views):
        for offset in range(offsets):
            residuals = trues = f(0)
            for plane in range(planes):
                expected, used = f(0), rows[n, TERMS] > 0
                for term in range(TERMS):
                    expected += sums[term] * rows[n, term]
                expected = expected / rows[n, TERMS] if used else f(0)
                residual = f(counts[n]) - f(randoms) * pattern[n] - expected if used else f(0)
                left[view, offset, plane, 0], left[view, offset, plane, 1] = (
                    residual,
                    sums[0] * gains[n] if used else f(0),
                )
                residuals, trues, counts[n], n = residuals + residual, trues + expected, 0, n + np.uint64(1)
            still[view, offset, 0] += residuals
            still[view, offset, 1] += trues
