"""A tracer whose pattern changes: where the scan is cut, how its phases are aligned, and what the misfit is worth."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import ndimage

from petlens.core.poses import LEVERS_MM, move, to_matrices
from petlens.core.volume import Grid
from petlens.tracking.alignment import misalignments
from petlens.tracking.doubts import Doubts
from petlens.tracking.phases import Misfits

PLACES_MM = Grid.centred((64, 64, 64), 3.2, np.zeros(3)).coordinates_mm()


def phase(scalp, front, pose, random):
    """Two noisy images of a head at a pose. Its brain is brighter by `front` at the front than in the middle."""
    x, y, z = move(np.linalg.inv(to_matrices(pose)), PLACES_MM.reshape(3, -1).T).T.reshape(PLACES_MM.shape)
    depth_mm = 70 * (1 - np.sqrt((x / 68) ** 2 + (y / 90) ** 2 + (z / 55) ** 2))
    folds = 1 + 0.3 * np.sin(x / 5) * np.sin(y / 6) * np.sin(z / 4)
    image = scalp * np.exp(-((depth_mm / 4) ** 2)) + folds * (1 + front * y / 90) / (1 + np.exp((14 - depth_mm) / 1.5))
    return [
        SimpleNamespace(
            estimate=(image + 0.2 * random.normal(size=image.shape)).astype("f4"),
            support=depth_mm > -10,
            well_seen=np.ones(image.shape, bool),
            neck_mm=-200,
            counts=1e6 * (1 + (front == 0)),
            places_mm=PLACES_MM,
            lines=SimpleNamespace(step_mm=3.2),
        )
        for _ in range(2)
    ]


def test_phases_are_aligned_though_their_centres_of_counts_differ():
    random, pose = np.random.default_rng(0), np.array([0.8, -1.5, 2.0, 0.02, -0.01, 0.015])
    pairs = [phase(0.6, 0, np.zeros(6), random), phase(1.0, 0.5, pose, random)]
    centres_mm = [3.2 * np.array(ndimage.center_of_mass(pair[0].estimate)) for pair in pairs]
    assert abs(centres_mm[1] - centres_mm[0] - pose[:3])[1] > 3
    # A head at rest fits the displaced template at the inverse pose.
    found, covariance = misalignments(pairs)
    np.testing.assert_allclose(found * LEVERS_MM, [0 * pose, -pose * LEVERS_MM], atol=0.25)
    assert (np.abs(found[1] + pose) < 4 * np.sqrt(np.diag(covariance))[6:]).all()


def misfits(relative, seed=0):
    expected = np.full(relative.shape, 400.0)
    return Misfits(np.random.default_rng(seed).poisson(expected * (1 + relative)) - expected, expected, expected)


def test_a_scan_is_cut_where_its_pattern_changes_and_nowhere_else():
    pattern, course = np.random.default_rng(1).normal(size=300), np.clip(np.arange(120) / 40, 0, 1)
    assert misfits(0 * np.outer(course, pattern)).phases().tolist() == [0]
    changing = misfits(0.1 * np.outer(course, pattern))
    firsts = changing.phases()
    assert len(firsts) > 2
    assert firsts.max() < 40
    made = changing.mixing(firsts) @ changing.patterns(firsts) @ pattern / (pattern @ pattern)
    np.testing.assert_allclose(made, 0.1 * course, atol=0.01)


def test_doubt_equals_the_planted_misfit_in_the_controls():
    random, trend = np.random.default_rng(2), np.linspace(-1, 1, 200)
    controls, course = np.linalg.qr(random.normal(size=(300, 6)))[0].T, (trend / np.linalg.norm(trend))[:, None]
    assert Doubts.of(misfits(np.zeros((200, 300))), controls).along(course) < 1.5
    planted = misfits(course * controls.sum(0) * 10 / np.sqrt(400))  # ten standard errors in each
    assert Doubts.of(planted, controls).along(course) == pytest.approx(100, rel=0.25)
