"""The tracker's model, made linear at one pose, and the scores of events under it.

A frame's expected counts are gain · efficiency · template(pose⁻¹ line) + randoms. Near the anchor they are linear in
the gain and in six small motions: a basis B, with weights W = 1 / variance. The score BᵀW(prompts − randoms) is a sum
over events of a row that is looked up. So its cost follows the events, and a tick of any length has one.
"""

import numpy as np

from petlens.core.compute import Array, kernel
from petlens.core.poses import translation
from petlens.operators.backend import backend
from petlens.operators.binning import count_into
from petlens.operators.crossings import Crossings
from petlens.operators.lanes import filled, load, load_within, prefetch, store, store_folded
from petlens.operators.stacks import ADDED_CHANNELS, READ_CHANNELS
from petlens.tracking.bins import Bins, Counted
from petlens.tracking.template import Template
from petlens.tracking.timing import pivots_mm, variances_mm2

NOISE_FLOOR = 0.02  # of the mean trues per bin: keeps bins where the template is empty from outweighing the head
HELD = 1e4  # the weight that holds an unfixed parameter at zero, over that of the data on it
TERMS = 7  # the gain and the six motions. The last channel of a row holds √W
SAMPLED = 11  # every so many bins give the level of the counts, which only sets the weights
RUN = 1024  # bins at a time, whose weights stay in the cache
AHEAD = 48  # events, whose rows are fetched in advance


class Residuals:
    """What frames leave unexplained, summed in the head's frame and in the scanner's."""

    def __init__(self, bins: Bins) -> None:
        self.moving = backend().zeros((*bins.lines.shape, ADDED_CHANNELS))  # residual counts, exposure
        self.still = np.zeros((*bins.binning.shape[:2], 2))  # residual counts, expected trues

    def add(self, other: "Residuals") -> None:
        backend().add(self.moving, 1, other.moving)
        self.still += other.still


class Anchor:
    """One thread's working space, which `place` sets at a pose. With the `moment_tables`, time of flight is used."""

    def __init__(self, bins: Bins, template: Template, moments: Array | None) -> None:
        self.bins, self.template, self._moments, size = bins, template, moments, bins.binning.size
        self._rows = np.zeros((size + 1, READ_CHANNELS), np.float32)  # √W B, and a row of zeros for prompts outside
        self._timed = np.zeros((0 if moments is None else size + 1, READ_CHANNELS), np.float32)
        self._counts, self._left = np.zeros(size + 1, np.int32), np.empty((*bins.binning.shape, ADDED_CHANNELS), "f4")

    def place(self, pose: Array, trues: float, randoms: float) -> None:
        """`pose` maps the template, about its centre, into the scanner. The counts are those of a typical frame."""
        bins, rows, lines, device = self.bins, self._rows[:-1], self.template.lines, backend()
        self.pose, to_head = pose, (translation(lines.centre_mm) @ np.linalg.inv(pose))[None]
        self._crossings, self._sums, self._randoms = (
            Crossings.of(lines, bins.binning.bundles, to_head),
            np.zeros(TERMS),
            0.0,
        )
        device.read_planes(self.template.tables, self._crossings, rows.reshape(*bins.binning.shape, -1))
        levels, gains = rows[::SAMPLED, 0].clip(0), bins.gain[::SAMPLED]
        self.gain = trues / (SAMPLED * float(np.dot(levels, gains)) + 1e-20)
        floor = NOISE_FLOOR * trues / (SAMPLED * float(np.dot(levels > 0, gains)) + 1e-20)
        gram, self._of_randoms = np.zeros((TERMS, TERMS)), np.zeros(TERMS)
        if self._moments is not None:
            timed, crossings = self._timed[:-1], Crossings.of(lines, bins.binning.bundles, to_head, odd=True)
            device.read_planes(self._moments, crossings, timed.reshape(*bins.binning.shape, -1))
            per_true, per_random = np.multiply(variances_mm2(bins.model.scanner), (self.gain, randoms))
            pivots = pivots_mm(bins.binning.bundles, lines.centre_mm, pose)
            self._of_randoms[1:] = _whiten_moments(timed, rows, pivots, bins.gain, bins.randoms, per_true, per_random)
            gram[1:, 1:] = _gram(timed)[1:TERMS, 1:TERMS]
        self._cells = np.zeros((bins.cell_of[-1], READ_CHANNELS), np.float32)  # of B, and of the randoms
        self._of_randoms += _whiten(rows, bins.gain, bins.randoms, self.gain, floor, randoms, bins.cell_of, self._cells)
        gram += _gram(rows)[:TERMS, :TERMS]
        scale = 1 / np.sqrt(np.outer(np.diag(gram), np.diag(gram)) + 1e-60)
        held = np.isin(np.arange(TERMS), np.add(self.template.unfixed, 1))
        self.inverse = np.linalg.inv(gram * scale + np.diag(np.where(held, HELD, 1e-9))) * scale

    def scores(self, counted: Counted) -> tuple[Array, Array]:
        """(ticks, 7): BᵀW(prompts − randoms) in each tick. And the prompts of all ticks in the wide cells.

        `inverse` times a sum of scores is the gain, and then the gain times the six motions.
        """
        scores, cells = np.empty((len(counted.ends), TERMS)), np.zeros(len(self._cells) + 1, np.int32)
        _score(counted.bins, counted.ends, self._rows, self.bins.cell_of, scores, cells)
        if len(self._timed):
            _score_moments(counted.bins, counted.along_mm, counted.ends, self._timed, scores)
        return scores - np.outer(counted.randoms, self._of_randoms), cells[:-1]

    def accept(self, counted: Counted, cells: Array, solution: Array) -> Array:
        """Add a frame to the sums. Returns (3, n): in the wide cells, its residual, expected trues and variance."""
        count_into(counted.bins, self._counts)
        self._sums += solution
        self._randoms += (randoms := counted.randoms.sum())
        trues, background = np.maximum(self._cells[:, :TERMS] @ solution, 0), randoms * self._cells[:, TERMS]
        return np.array([cells - background - trues, trues, trues + background], np.float32)

    def add_residuals(self, residuals: Residuals) -> None:
        """Move the counts that the accepted frames leave unexplained, and their exposure, to both sums."""
        if self._sums[0] > 0:
            bins, sums = self.bins, self._sums.astype(np.float32)
            _unexplained(
                self._counts, self._rows, bins.gain, bins.randoms, sums, self._randoms, self._left, residuals.still
            )
            backend().add_planes(residuals.moving, self._crossings, self._left)
            self._sums, self._randoms = np.zeros(TERMS), 0.0


def _gram(rows: Array) -> Array:
    """Of the channels. Two rows side by side fill the processor's vectors, and short sums stay accurate."""
    pairs, total = rows[: len(rows) // 2 * 2].reshape(-1, 2 * READ_CHANNELS), np.zeros((2 * READ_CHANNELS,) * 2)
    for start in range(0, len(pairs), 1 << 15):
        total += np.dot(pairs[start : start + (1 << 15)].T, pairs[start : start + (1 << 15)])
    return total[:READ_CHANNELS, :READ_CHANNELS] + total[READ_CHANNELS:, READ_CHANNELS:]


@kernel
def _whiten(
    rows: Array, gains: Array, pattern: Array, gain: float, floor: float, randoms: float, cell_of: Array, cells: Array
) -> Array:
    """Turn the template's rows into √W B and √W, and sum B and the randoms' `pattern` by cell. Returns BᵀW pattern."""
    f, total = np.float32, np.zeros(TERMS)
    weights = np.empty((3, RUN), f)
    for start in range(0, len(rows), RUN):
        first, count, partial = np.uint64(start), np.uint64(min(RUN, len(rows) - start)), filled(0)
        for k in range(count):
            level, share = rows[first + k, 0], pattern[first + k]
            efficiency = gains[first + k] if level > 0 else f(0)
            variance = efficiency * (f(gain) * level + f(floor)) + f(randoms) * share + f(1e-12)
            root = f(1) / np.sqrt(variance) if efficiency > 0 else f(0)
            weights[0, k], weights[1, k], weights[2, k] = efficiency, root, share if efficiency > 0 else f(0)
        cell, in_cell, of_randoms = cell_of[first], filled(0), f(0)
        for k in range(count):
            n = first + k
            row = weights[0, k] * load(rows, n * np.uint64(READ_CHANNELS))  # its second half is not used
            in_cell, of_randoms, row = in_cell + row, of_randoms + weights[2, k], row * weights[1, k]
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
def _whiten_moments(
    timed: Array, rows: Array, pivots: Array, gains: Array, pattern: Array, per_true: float, per_random: float
) -> Array:
    """A bin's moment, less its trues times their expected mean place, is linear in the six motions.

    Turn the moments' rows into that place, √W B and √W. Returns what one random, at distance 0, scores.
    """
    f, total = np.float32, np.zeros(TERMS - 1)
    for n in range(len(rows)):
        efficiency, mean = gains[n] if rows[n, 0] > 0 else f(0), timed[n, 0] / (rows[n, 0] + f(1e-12))
        root = f(1) / np.sqrt(f(per_true) * efficiency * (rows[n, 0] + f(0.1)) + f(per_random) * pattern[n] + f(1e-6))
        timed[n, 0], timed[n, TERMS] = mean + pivots[n] if efficiency > 0 else f(0), root
        for term in range(1, TERMS):
            timed[n, term] = (timed[n, term] - mean * rows[n, term]) * efficiency * root if efficiency > 0 else f(0)
            total[term - 1] -= timed[n, term] * root * timed[n, 0] * pattern[n]
    return total


@kernel
def _score(bins: Array, ends: Array, rows: Array, cell_of: Array, scores: Array, cells: Array) -> None:
    for tick in range(len(ends)):
        a = b = c = d = e = f = g = np.float32(0)
        for n in range(np.uint64(ends[tick - 1] if tick else 0), np.uint64(ends[tick])):
            soon = np.int64(bins[min(n + np.uint64(AHEAD), np.uint64(len(bins) - 1))])
            prefetch(rows, soon * READ_CHANNELS)
            prefetch(cell_of, soon)
            row = bins[n]
            root = rows[row, TERMS]
            a, b, c, d = (
                a + root * rows[row, 0],
                b + root * rows[row, 1],
                c + root * rows[row, 2],
                d + root * rows[row, 3],
            )
            e, f, g = e + root * rows[row, 4], f + root * rows[row, 5], g + root * rows[row, 6]
            cells[cell_of[row]] += root > 0
        for term, total in enumerate((a, b, c, d, e, f, g)):
            scores[tick, term] = total


@kernel
def _score_moments(bins: Array, along_mm: Array, ends: Array, timed: Array, scores: Array) -> None:
    for tick in range(len(ends)):
        for n in range(np.uint64(ends[tick - 1] if tick else 0), np.uint64(ends[tick])):
            prefetch(timed, np.int64(bins[min(n + np.uint64(AHEAD), np.uint64(len(bins) - 1))]) * READ_CHANNELS)
            weight = (along_mm[n] - timed[bins[n], 0]) * timed[bins[n], TERMS]
            for term in range(1, TERMS):
                scores[tick, term] += weight * timed[bins[n], term]


@kernel
def _unexplained(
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
