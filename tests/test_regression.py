import numpy as np
import pytest
from scipy.interpolate import RBFInterpolator

from petlens import Poses
from petlens.tracking import clock
from petlens.tracking.regression import Samples, during, interpolate, linear, mmd_mm, nearest, rbf
from petlens.tracking.safe import safe
from petlens.tracking.sinograms import principal_scores

RANDOM = np.random.default_rng(0)
KNOWN, WANTED = (
    Samples(np.arange(12) * 10.0, RANDOM.normal(size=(12, 5))),
    Samples(np.array([-3.0, 14, 16, 200]), RANDOM.normal(size=(4, 5))),
)
POSES = RANDOM.normal(size=(12, 6)) * [1, 1, 1, 0.01, 0.01, 0.01] + 0.02


def test_baselines():
    np.testing.assert_array_equal(nearest(KNOWN, POSES, WANTED), POSES[[0, 1, 2, 11]])
    np.testing.assert_allclose(interpolate(KNOWN, POSES, WANTED)[:2], [POSES[0], 0.6 * POSES[1] + 0.4 * POSES[2]])


def test_linear_recovers_an_affine_map():
    np.testing.assert_allclose(linear(KNOWN, KNOWN.signals @ POSES[:5] + 3, WANTED), WANTED.signals @ POSES[:5] + 3)


def test_rbf_equals_scipys_with_the_published_width():
    width = np.mean([min(np.linalg.norm(a - b) for b in KNOWN.signals if (a != b).any()) for a in KNOWN.signals])
    theirs = RBFInterpolator(KNOWN.signals, POSES, kernel="gaussian", epsilon=1 / (width * np.sqrt(2)), degree=-1)
    np.testing.assert_allclose(rbf(KNOWN, POSES, WANTED), theirs(WANTED.signals), atol=1e-9)


def test_safe_stays_bounded_where_linear_runs_away():
    poses, far = KNOWN.signals @ POSES[:5], Samples(WANTED.times_s, 100 * WANTED.signals)
    assert np.abs(linear(KNOWN, poses, far)).max() > 20 * np.abs(poses).max()
    assert np.abs(safe(KNOWN, poses, far)).max() < 4 * np.abs(poses).max()


@pytest.mark.parametrize("shape", [(30, 80), (80, 30)])
def test_principal_components_equal_the_svd(shape):
    rows = (np.random.default_rng(1).normal(size=shape) * np.geomspace(5, 0.2, shape[1])).astype("f4")
    left, values, _ = np.linalg.svd(rows - rows.mean(0), full_matrices=False)
    np.testing.assert_allclose(np.abs(principal_scores(rows, 5)), np.abs(left * values)[:, :5], atol=2e-3)


def test_mmd_is_the_mean_of_the_largest_displacement():
    turned = np.array([[0, 0, 0, 0, 0, np.pi / 3], [3, 4, 0, 0, 0, 0]])
    assert mmd_mm(turned, np.zeros((2, 6)), np.array([[10.0, 0, 0], [0, 50, 7]])) == pytest.approx((50 + 5) / 2)


def test_means_over_intervals():
    intervals = Poses(np.array([0.5, 2.2]), np.array([1.0, 0.0]), np.zeros((2, 6)))
    np.testing.assert_allclose(during(np.arange(4.0), np.array([[1.0], [3], [8]]), intervals), [[2], [8]])


@pytest.mark.parametrize("tracked", [True, False])
@pytest.mark.parametrize("wrong_s", [0, 10, -3600])
def test_the_clock_check_finds_the_offset(tracked, wrong_s):
    random = np.random.default_rng(3)
    path = np.cumsum(random.normal(size=(300, 6)) * (random.random((300, 1)) < 0.1), axis=0) * [
        1,
        1,
        1,
        0.01,
        0.01,
        0.01,
    ]
    given = Poses(np.arange(0, 200, 2.0) + wrong_s, np.full(100, 2.0), (path[0:200:2] + path[1:200:2]) / 2)
    found = clock.compare(
        np.arange(301.0), path if tracked else path @ random.normal(size=(6, 6)), np.ones(300, bool), given, tracked
    )
    assert (found.lag_s, found.fits_somewhere, found.shifted) == (-wrong_s, True, wrong_s == 10)
