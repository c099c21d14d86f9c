import numpy as np
import pytest

from petlens.core.poses import move, to_matrices
from petlens.core.volume import Grid, Volume
from petlens.io.scanner_file import read_scanner
from petlens.operators.binning import Bundles
from petlens.operators.joseph import Projector, field_of_view
from petlens.operators.lines import LineGrid
from petlens.operators.moving import add_moved, read_moved
from petlens.model.randoms import singles_from_fans

CENTRE_MM, SIGMA_MM = np.array([8.0, -5.0, 3.0]), 9.0
GRIDS = [
    Grid.centred((56, 50, 48), 2.0, np.zeros(3)),
    Grid(
        (70, 64, 56),
        to_matrices([0, 0, 0, 0.4, -0.9, 0.3])
        @ np.array([[0, 0, -2.2, 60], [1.7, 0, 0, -60], [0, 2, 0, -62], [0, 0, 0, 1]]),
    ),
]


def blob(grid, centre_mm=CENTRE_MM):
    return np.exp(-((grid.coordinates_mm() - centre_mm[:, None, None, None]) ** 2).sum(0) / (2 * SIGMA_MM**2)).astype(
        "f4"
    )


def some_lines(count=4000, steepness=1.0):
    random = np.random.default_rng(0)
    through, along = random.normal(0, 14, (3, count)), random.normal(size=(3, count)) * [[1], [1], [steepness]]
    along[:, :3] = np.eye(3) * [1, 1, steepness == 1] + [[0, 0, steepness != 1]] * np.eye(3)[:, :1]
    along /= np.linalg.norm(along, axis=0)
    return (through - 300 * along).astype("f4"), (through + 300 * along).astype("f4")


def blob_integrals(starts, ends, centre_mm=CENTRE_MM):
    along, toward = (ends - starts) / np.linalg.norm(ends - starts, axis=0), centre_mm[:, None] - (starts + ends) / 2
    ahead_mm = (along * toward).sum(0)
    return np.sqrt(2 * np.pi) * SIGMA_MM * np.exp(-((toward**2).sum(0) - ahead_mm**2) / (2 * SIGMA_MM**2)), ahead_mm


@pytest.mark.parametrize("grid", GRIDS)
def test_integrals_match_the_closed_form(grid):
    lines = some_lines()
    np.testing.assert_allclose(Projector(grid).forward(blob(grid), *lines), blob_integrals(*lines)[0], atol=0.25)


def test_chords_of_a_ball():
    grid, lines = Grid.centred((90, 90, 90), 1.0, CENTRE_MM), some_lines()
    ball = np.clip(40.5 - np.linalg.norm(grid.coordinates_mm() - CENTRE_MM[:, None, None, None], axis=0), 0, 1)
    miss_mm2 = -2 * SIGMA_MM**2 * np.log(blob_integrals(*lines)[0] / np.sqrt(2 * np.pi) / SIGMA_MM)
    inside = miss_mm2 < 35**2
    np.testing.assert_allclose(
        Projector(grid).forward(ball, *lines)[inside], 2 * np.sqrt(40**2 - miss_mm2[inside]), atol=0.4
    )


def test_time_of_flight_weights_by_the_distance_along_the_line():
    (starts, ends), grid = some_lines(), GRIDS[0]
    tof_mm, (whole, ahead_mm) = np.random.default_rng(1).normal(0, 25, 4000), blob_integrals(starts, ends)
    width_mm = np.hypot(20, SIGMA_MM)
    expected = whole * np.exp(-(((tof_mm - ahead_mm) / width_mm) ** 2) / 2) / (width_mm * np.sqrt(2 * np.pi))
    found = Projector(grid, 20.0).forward(blob(grid), starts, ends, tof_mm)
    np.testing.assert_allclose(found, expected, atol=0.05 * expected.max())
    np.testing.assert_allclose(Projector(grid, 20.0).forward(blob(grid), ends, starts, -tof_mm), found, atol=1e-4)


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("tof_sigma_mm", [None, 15.0])
def test_back_projection_is_the_adjoint(grid, tof_sigma_mm):
    random, projector = np.random.default_rng(2), Projector(grid, tof_sigma_mm)
    image, values, lines = random.random(grid.shape), random.random(4000), (*some_lines(), random.normal(0, 30, 4000))
    assert projector.forward(image, *lines) @ values == pytest.approx(
        np.vdot(image, projector.back(values, *lines)), rel=1e-5
    )


def test_rounding_loses_nothing_in_the_field_of_view():
    grid, (starts, ends) = GRIDS[0], some_lines()
    image, lines = field_of_view(grid).astype("f4"), (starts * 2, ends * 2)
    np.testing.assert_allclose(
        Projector(grid, rounded=True).forward(image, *lines), Projector(grid).forward(image, *lines), atol=0.05
    )


def test_tables_over_lines_follow_a_moved_object():
    lines, pose = (
        LineGrid((48, 9, 60, 60), 0.1, 2.0, np.array([4.0, -3.0, 1.0])),
        to_matrices([3, -4, 2, 0.1, -0.05, 0.3]),
    )
    table = lines.project(Volume(blob(lines.cube), lines.cube.affine))
    starts, ends = some_lines(steepness=0.03)
    flat = np.abs(ends[2] - starts[2]) < 150
    np.testing.assert_allclose(
        lines.look_up(table, starts, ends)[flat], blob_integrals(starts, ends)[0][flat], atol=0.5
    )
    target = LineGrid((10, 3, 50, 50), 0.15, 2.0, np.zeros(3))
    expected = target.project(Volume(blob(target.cube, move(pose, CENTRE_MM[None])[0]), target.cube.affine))
    found = read_moved(lines, table[None], Bundles.of(target), np.linalg.inv(pose))
    np.testing.assert_allclose(found.reshape(10, 50, 3, 50).swapaxes(1, 2), expected, atol=0.4)
    sums, values = np.zeros_like(table[None]), np.random.default_rng(3).random(found.shape, "f4")
    add_moved(lines, sums, Bundles.of(target), np.linalg.inv(pose), values)
    assert np.vdot(sums.astype(float), table) == pytest.approx(np.vdot(found.astype(float), values), rel=1e-5)


def test_crystal_efficiencies_come_back_from_fan_sums():
    scanner, random = read_scanner("signa"), np.random.default_rng(4)
    truth = random.normal(1, 0.05, (448, 45))
    found = singles_from_fans(scanner, random.poisson(20_000 * truth * np.linspace(0.8, 1.2, 45)).astype(float))
    assert (found.efficiency / truth)[:, 8:-8].std() < 0.015
