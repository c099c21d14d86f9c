"""A path of poses as a chain of stretches, and a Markov chain that redraws where they begin and of what kind they are.

Over a stretch of L seconds, each coordinate changes by a Gaussian step of variance rate² · L · its own spread. It gets
there at an even speed, as in drift, or *eased* in and out, as in a deliberate move. A stretch's kind is twice the
number of its rate, plus 1 if it is eased. The *knots* between stretches lie on the edges of the ticks.

The coordinates are independent, so the poses at the knots are integrated out by scalar messages exp(−½ J x² + h x).
Knots are born, moved and removed by reversible-jump Metropolis steps.
"""

from typing import NamedTuple

import numpy as np

from petlens.core.compute import Array, inlined, kernel

RATES = 0.003 * 2.5 ** np.arange(11)  # in mm per √s: from a head at rest, to 3 cm in a second
KINDS = 2 * len(RATES)
SHORTEST_S, OCTAVES = 0.0499, 14  # a stretch's length is told by its octave, from one tick to 14 minutes
ANYWHERE = 1e-6  # per mm²: the information on a pose before any is measured
FEW_TICKS = 8  # are summed one by one: a difference of running sums would lose their digits
LONGEST_INSERT = 40  # ticks, of a move that is proposed in the middle of a stretch
PROPOSALS = 6  # at each knot in a sweep


class Odds(NamedTuple):
    """The prior, as logarithms. `follows` is by the rates of a stretch and of the next.

    `lasts` is by kind and octave, per second of length. `outlasts` is for the stretch that the scan's end cuts short.
    """

    follows: Array
    lasts: Array
    outlasts: Array


class Ticks(NamedTuple):
    """`data` is (ticks, 12): six informations w, and w times the measured coordinates."""

    edges_s: Array
    data: Array
    running: Array  # (ticks + 1, 3, 12): the sums of `data` times 1, t and t²
    spreads: Array

    @classmethod
    def of(cls, edges_s: Array, weights: Array, values: Array, spreads: Array) -> "Ticks":
        data = np.hstack([weights, weights * values])
        return cls(edges_s, data, _running(edges_s, data), spreads)


@kernel
def _running(edges_s: Array, data: Array) -> Array:
    running = np.empty((len(edges_s), 3, 12))
    for k in range(len(edges_s)):
        time_s = (edges_s[k - 1] + edges_s[k]) / 2
        for power in range(3):
            factor = 1.0 if power == 0 else time_s if power == 1 else time_s * time_s
            for d in range(12):
                running[k, power, d] = running[k - 1, power, d] + factor * data[k - 1, d] if k else 0.0
    return running


@kernel
def _cross(ticks: Ticks, start: int, stop: int, kind: int, backward: bool, message: Array, sums: Array) -> float:
    """Carry a (2, 6) message of J and h over one stretch, in place. Returns the log of the factor that it gains."""
    begin_s, length_s = ticks.edges_s[start], ticks.edges_s[stop] - ticks.edges_s[start]
    if kind & 1 or stop - start <= FEW_TICKS:
        for d in range(12):
            sums[0, d] = sums[1, d] = sums[2, d] = 0.0
        for k in range(start, stop):
            way = ((ticks.edges_s[k] + ticks.edges_s[k + 1]) / 2 - begin_s) / length_s
            way = way * way * (3 - 2 * way) if kind & 1 else way
            for d in range(12):
                value = ticks.data[k, d]
                sums[0, d], sums[1, d], sums[2, d] = (
                    sums[0, d] + value,
                    sums[1, d] + way * value,
                    sums[2, d] + way * way * value,
                )
    else:
        for d in range(12):
            level = ticks.running[stop, 0, d] - ticks.running[start, 0, d]
            first = ticks.running[stop, 1, d] - ticks.running[start, 1, d] - begin_s * level
            second = ticks.running[stop, 2, d] - ticks.running[start, 2, d] - begin_s * (2 * first + begin_s * level)
            sums[0, d], sums[1, d], sums[2, d] = level, first / length_s, second / (length_s * length_s)
    gained, shrunk, variance = 0.0, 1.0, RATES[kind >> 1] * RATES[kind >> 1] * length_s
    for d in range(6):
        tie, late, late_pull = 1 / (variance * ticks.spreads[d]), sums[2, d], sums[1, d + 6]
        early, early_pull, both = (
            sums[0, d] - 2 * sums[1, d] + late,
            sums[0, d + 6] - late_pull,
            sums[1, d] - late - tie,
        )
        total = message[0, d] + tie + (late if backward else early)
        pull = message[1, d] + (late_pull if backward else early_pull)
        message[0, d] = (early if backward else late) + tie - both * both / total
        message[1, d] = (early_pull if backward else late_pull) - both * pull / total
        gained, shrunk = gained + pull * pull / total, shrunk * tie / total
    return (gained + np.log(shrunk)) / 2


@inlined
def _prior(ticks: Ticks, odds: Odds, start: int, stop: int, kind: int) -> float:
    edges_s = ticks.edges_s
    octave = min(int(np.log(max((edges_s[stop] - edges_s[start]) / SHORTEST_S, 1.0)) / np.log(2.0)), OCTAVES - 1)
    if stop == len(edges_s) - 1:
        return odds.outlasts[kind, octave]
    return odds.lasts[kind, octave] + np.log(edges_s[stop + 1] - edges_s[stop])


@inlined
def _drawn_near(kind: int, chance: float) -> int:
    """Half the time the same kind, and else any."""
    return kind if chance >= 0.5 else int(2 * chance * KINDS)


@inlined
def _chance_near(kind: int, other: int) -> float:
    return 0.5 / KINDS + (0.5 if kind == other else 0.0)


@inlined
def _drawn_length(most: int, chance: float) -> int:
    """From 1 to `most`, evenly in the logarithm."""
    return min(int(np.exp(chance * np.log(most + 1.0))), most)


@inlined
def _chance_of_length(most: int, length: int) -> float:
    return np.log(1 + 1 / length) / np.log(most + 1.0) if length <= most else 0.0


@inlined
def _propose(old: Array, ahead: int, new: Array, draws: Array) -> tuple[int, int, float]:
    """Fill `new` with stretches to replace the first of those in `old`, of which there are `ahead`.

    Both are (knot, kind) by row. Returns how many go and come, and the chance of proposing the way back over that of
    the way there, which is 0 if nothing is proposed.
    """
    move, one, two, three, four = int(draws[0] * 7), draws[1], draws[2], draws[3], draws[4]
    going = 2 if move in (1, 2, 4) else 3 if move == 6 else 1
    if going > ahead:
        return 0, 0, 0.0
    start, stop, kind = old[0, 0], old[going, 0], old[0, 1]
    room, coming, ratio = stop - start - 1, 1, 1.0
    new[0, 0], new[0, 1] = start, kind
    if move == 0:  # another kind
        new[0, 1] = int(two * KINDS) if one < 0.3 else kind ^ 1 if one < 0.5 else kind + (2 if two < 0.5 else -2)
        ratio = 1.0 if 0 <= new[0, 1] < KINDS else 0.0
    elif move <= 2:  # the next knot moves
        new[1, 0] = old[1, 0] + _drawn_length(room // 2 + 1, one * one) * (1 if two < 0.5 else -1)
        new[1, 1], coming, ratio = old[1, 1], 2, 1.0 if start < new[1, 0] < stop else 0.0
    elif move == 3:  # a stretch is born at one end
        length, born = _drawn_length(max(room, 1), one), _drawn_near(kind, two)
        new[1, 0], coming = start + length if three < 0.5 else stop - length, 2
        new[0, 1], new[1, 1] = born if three < 0.5 else kind, kind if three < 0.5 else born
        ratio = 1 / (_chance_of_length(room, length) * _chance_near(kind, born)) if room else 0.0
    elif move == 4:  # and dies
        new[0, 1], length = old[1, 1] if three < 0.5 else kind, old[1, 0] - start if three < 0.5 else stop - old[1, 0]
        ratio = _chance_of_length(room, length) * _chance_near(kind, old[1, 1])
    elif move == 5:  # a stretch is born in the middle
        length, coming = _drawn_length(LONGEST_INSERT, two), 3
        new[1, 0], new[1, 1], new[2, 1] = start + 1 + int(one * room), int(three * KINDS), _drawn_near(kind, four)
        new[2, 0] = new[1, 0] + length
        chance = _chance_of_length(LONGEST_INSERT, length) * _chance_near(kind, new[2, 1])
        ratio = room * KINDS / chance if new[2, 0] < stop else 0.0
    else:  # and dies
        chance = _chance_of_length(LONGEST_INSERT, old[2, 0] - old[1, 0]) * _chance_near(kind, old[2, 1])
        ratio = chance / (room * KINDS)
    new[coming, 0], new[coming, 1] = stop, old[going, 1]
    return going, coming, ratio


@kernel
def _weigh(
    ticks: Ticks, odds: Odds, before: int, run: Array, count: int, past: Array, futures: Array, work: Array, sums: Array
) -> float:
    """The log posterior of `count` stretches, up to a constant, given all others and the kind `before` them.

    Leaves in `work` the message from the future at each of their knots.
    """
    total = odds.follows[before >> 1, run[0, 1] >> 1] if before >= 0 else 0.0
    for n in range(count - 1, -1, -1):
        for d in range(6):
            for row in range(2):
                work[n, row, d] = futures[run[count, 0], row, d] if n == count - 1 else work[n + 1, row, d]
        start, stop, kind = run[n, 0], run[n + 1, 0], run[n, 1]
        total += _cross(ticks, start, stop, kind, np.bool_(True), work[n], sums) + _prior(
            ticks, odds, start, stop, kind
        )
        total += odds.follows[kind >> 1, run[n + 1, 1] >> 1] if stop < len(ticks.data) else 0.0
    informations = 1.0
    for d in range(6):
        information, pull = past[0, d] + work[0, 0, d], past[1, d] + work[0, 1, d]
        total, informations = total + pull * pull / information / 2, informations * information
    return total - np.log(informations) / 2


@kernel
def sweep(ticks: Ticks, odds: Odds, stretches: Array, draws: Array, futures: Array, changed: Array) -> int:
    """Redraw all stretches once, from the first to the last, into `changed`. Returns the rows that it fills.

    Both hold (first tick, kind) by row, and the number of ticks in a last row. `draws` is
    (any, 6) uniform numbers, and `futures` is (ticks + 1, 2, 6) with its last row at zero.
    """
    end, sums, work, past = len(ticks.data), np.empty((3, 12)), np.empty((3, 2, 6)), np.empty((2, 6))
    # Those still to come are kept at the far end of `changed`, with room before them for any that are born.
    new, first = changed[-4:], len(changed) - 4 - len(stretches)
    changed[-5, 0], changed[-5, 1] = end, 0
    for d in range(6):
        past[0, d], past[1, d] = ANYWHERE, 0.0
    for n in range(len(stretches) - 2, -1, -1):
        start, stop, kind = stretches[n, 0], stretches[n + 1, 0], stretches[n, 1]
        changed[first + n, 0], changed[first + n, 1] = start, kind
        for d in range(6):
            futures[start, 0, d], futures[start, 1, d] = futures[stop, 0, d], futures[stop, 1, d]
        _cross(ticks, start, stop, kind, np.bool_(True), futures[start], sums)
    done, drawn = np.int64(0), np.int64(0)
    while changed[first, 0] < end:
        before = changed[done - 1, 1] if done else -1
        for _ in range(PROPOSALS):
            chances, old, drawn = draws[drawn % len(draws)], changed[first:], drawn + 1
            going, coming, ratio = _propose(old, len(changed) - 5 - first, new, chances)
            if ratio > 0:
                gain = -_weigh(ticks, odds, before, old, going, past, futures, work, sums)
                gain += _weigh(ticks, odds, before, new, coming, past, futures, work, sums)
                if chances[5] < ratio * np.exp(min(gain, 50.0)):
                    first += going - coming
                    for n in range(coming):
                        changed[first + n, 0], changed[first + n, 1] = new[n, 0], new[n, 1]
                        for d in range(6):
                            futures[new[n, 0], 0, d], futures[new[n, 0], 1, d] = work[n, 0, d], work[n, 1, d]
        _cross(ticks, changed[first, 0], changed[first + 1, 0], changed[first, 1], np.bool_(False), past, sums)
        changed[done, 0], changed[done, 1] = changed[first, 0], changed[first, 1]
        done, first = done + 1, first + 1
    changed[done, 0], changed[done, 1] = end, 0
    return int(done) + 1


def redrawn(ticks: Ticks, odds: Odds, stretches: Array, sweeps: int, random: np.random.Generator) -> Array:
    """The (first tick, kind) of every stretch after some sweeps, with the number of ticks in a last row."""
    futures, changed = np.zeros((len(ticks.edges_s), 2, 6)), np.zeros((len(ticks.edges_s) + 4, 2), np.int64)
    for _ in range(sweeps):
        draws = random.random((PROPOSALS * (len(stretches) * 5 // 4 + 8), 6))
        stretches = changed[: sweep(ticks, odds, stretches, draws, futures, changed)].copy()
    return stretches
