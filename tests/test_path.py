"""From noisy poses in ticks to a path, its rows and its movements. No events are needed."""

from collections import Counter
from itertools import combinations, pairwise, product

import numpy as np
import pytest
from scipy import stats

from petlens.core.poses import LEVERS_MM, Poses, brain_points_mm, displacement_mm
from petlens.tracking.knots import ANYWHERE, KINDS, OCTAVES, RATES, SHORTEST_S, Odds, Ticks, redrawn
from petlens.tracking.movements import Movements
from petlens.tracking.rhythms import tridiagonal_covariance
from petlens.tracking.rows import in_rows, needed_edges_s
from petlens.tracking.smoothing import Offsets, smooth

POINTS_MM = brain_points_mm(np.zeros(3))
TIMES_S = np.arange(0.025, 60, 0.05)
MOVE = np.array([3, -1, 2, 0.02, 0, -0.03])


def eased(start_s, length_s):
    way = np.clip((TIMES_S - start_s) / length_s, 0, 1)
    return np.outer(way**2 * (3 - 2 * way), MOVE)


def ticks(parameters, noise_mm=0.5, seed=0):
    noise = noise_mm / LEVERS_MM
    measured = parameters + np.random.default_rng(seed).normal(size=parameters.shape) * noise
    covariance = np.tile(np.diag(noise**2), (len(TIMES_S), 1, 1))
    return Poses(TIMES_S - 0.025, np.full(len(TIMES_S), 0.05), measured, covariance, np.ones(len(TIMES_S), bool))


def errors_mm(path, truth):
    return displacement_mm(path.matrices, ticks(truth, 0).matrices, POINTS_MM)


def test_the_chain_visits_knots_as_often_as_enumeration_says():
    """Five uneven ticks and three kinds. Each layout's evidence is that of a dense Gaussian."""
    random, edges_s, kinds = np.random.default_rng(1), np.array([0, 0.1, 0.3, 0.4, 0.9, 1.0]), (10, 12, 13)
    weights, spreads = random.uniform(2, 6, (5, 6)), random.uniform(0.5, 2, 6)
    values, middles_s = random.normal(size=(5, 6)) * 0.5, (edges_s[1:] + edges_s[:-1]) / 2
    allowed = np.where(np.isin(np.arange(KINDS), kinds), 0, -200.0)[:, None]
    odds = Odds(random.normal(size=(len(RATES),) * 2) / 3, *(allowed + random.normal(size=(2, KINDS, OCTAVES)) / 3))
    expected = Counter()
    for inner in (each for count in range(5) for each in combinations(range(1, 5), count)):
        for chosen in product(kinds, repeat=len(inner) + 1):
            shared, log = np.zeros((5, 5)), sum(odds.follows[a // 2, b // 2] for a, b in pairwise(chosen))
            for (start, stop), kind in zip(pairwise((0, *inner, 5)), chosen):
                length_s = edges_s[stop] - edges_s[start]
                way = np.clip((middles_s - edges_s[start]) / length_s, 0, 1)
                way = way**2 * (3 - 2 * way) if kind % 2 else way
                shared += RATES[kind // 2] ** 2 * length_s * np.outer(way, way)
                octave = int(np.log2(length_s / SHORTEST_S))
                if stop == 5:
                    log += odds.outlasts[kind, octave]
                else:
                    log += odds.lasts[kind, octave] + np.log(edges_s[stop + 1] - edges_s[stop])
            for axis in range(6):
                covariance = 1 / ANYWHERE + spreads[axis] * shared + np.diag(1 / weights[:, axis])
                log += stats.multivariate_normal.logpdf(values[:, axis], cov=covariance)
            expected[inner] += np.exp(log + 70)
    data, stretches, visits = Ticks.of(edges_s, weights, values, spreads), np.array([[0, 10], [5, 0]]), Counter()
    for _ in range(30_000):
        stretches = redrawn(data, odds, stretches, 2, random)
        visits[tuple(stretches[1:-1, 0].tolist())] += 1
    for inner, weight in expected.items():
        assert visits[inner] / visits.total() == pytest.approx(weight / expected.total(), abs=0.004, rel=0.1), inner


def test_the_band_of_an_inverse():
    diagonal, below = np.random.default_rng(0).uniform([[2], [-0.9]], [[3], [0.9]], (2, 7))
    below[-1] = 0
    inverse = np.linalg.inv(np.diag(diagonal) + np.diag(below[:-1], 1) + np.diag(below[:-1], -1))
    variances, links = tridiagonal_covariance(np.array([diagonal, below]))
    np.testing.assert_allclose([*variances, *links[:-1]], [*np.diag(inverse), *np.diag(inverse, 1)])


def test_rest_is_averaged_and_a_quick_move_is_followed_through():
    measured = ticks(truth := eased(20, 0.4) - eased(41, 0.8))
    measured.parameters[100:140], measured.tracked[100:140] = 99, False
    errors = errors_mm(path := smooth(measured), truth)
    assert errors.mean() < 0.15  # a tick's own is 1.7 mm
    assert errors.max() < 0.9
    assert (np.abs(path.parameters - truth) < 1.96 * path.standard_errors).mean() > 0.9


@pytest.mark.parametrize("frequency_hz", [0.3, 4.5])
@pytest.mark.parametrize("wander_rad", [0, 0.04])
def test_a_rhythm_under_the_noise_is_mostly_removed(frequency_hz, wander_rad):
    phase = 2 * np.pi * frequency_hz * TIMES_S + wander_rad * np.random.default_rng(4).normal(size=1200).cumsum()
    rhythm = np.outer(np.sin(phase), [0.3, 0, 0.2, 0, 0, 0.004])
    errors = errors_mm(smooth(ticks(truth := eased(30, 0.5) + rhythm)), truth)
    assert errors.mean() < 0.6 * errors_mm(ticks(0 * truth, 0), rhythm).mean()


def test_a_drift_that_looks_like_uptake_widens_the_errors_and_a_quick_move_does_not():
    course = (1 - np.exp(-TIMES_S / 15))[:, None]
    measured = ticks((truth := eased(25, 0.5)) + course * [0, 1, -1.5, 0.02, 0, 0])
    plain, wary = smooth(measured), smooth(measured, Offsets(course, np.diag(1.5 / LEVERS_MM) ** 2))
    assert errors_mm(wary, truth).mean() < 0.5 < 1.5 < errors_mm(plain, truth).mean()
    assert wary.standard_errors[-1, 2] > 1.5 * plain.standard_errors[-1, 2]


def test_rows_are_short_only_where_the_head_moves():
    path = ticks(eased(20.3, 0.4), 0.01, seed=1)
    path.parameters[:] = eased(20.3, 0.4)
    rows = in_rows(path, needed_edges_s(path))
    assert set(rows.duration_s[np.abs(rows.middle_s - 20.5) > 3].round(9)) == {1}
    assert len(rows) < 100
    assert np.abs((rows.at(TIMES_S) - path.parameters) * LEVERS_MM).max() < 0.04
    np.testing.assert_allclose(in_rows(path, np.array([0, 41, 60.0])).parameters, [MOVE / 2, MOVE], atol=1e-9)


def test_each_quick_move_has_a_row_through_drift_breathing_and_tremor():
    moves = [(10, 0.3), (12, 1.0), (40, 0.6)]
    path = sum(sign * eased(*move) for sign, move in zip((1, -1, 0.5), moves))
    path += np.outer(TIMES_S, [0.03, 0, 0.04, 0, 0, 0]) + np.outer(np.sin(1.6 * TIMES_S), [0, 0, 0.15, 0, 0, 0])
    path[:, 5] += 0.01 * np.sin(2 * np.pi * 4.2 * TIMES_S)
    table = Movements(ticks(path, 0), POINTS_MM).table()
    np.testing.assert_allclose(table[["onset", "duration"]], moves, atol=0.2)
    size_mm = errors_mm(ticks(0 * path, 0), eased(0, 1))[-1]
    np.testing.assert_allclose(table["lasting_mm"], np.multiply(size_mm, (1, 1, 0.5)), atol=0.35)
