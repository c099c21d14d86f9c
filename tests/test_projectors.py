import subprocess
import sys

import numpy as np
import pytest

from petlens.core.poses import move, to_matrices
from petlens.core.volume import Grid
from petlens.operators.binning import Bundles
from petlens.operators.crossings import Crossings
from petlens.operators.joseph import Projector, field_of_view
from petlens.operators.lines import LineGrid
from petlens.operators.moving import regrid
from petlens.operators.stacks import read_planes
from petlens.operators.walk import plain_steps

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
    table = lines.project(blob(lines.cube))
    starts, ends = some_lines(steepness=0.03)
    flat = np.abs(ends[2] - starts[2]) < 150
    np.testing.assert_allclose(
        lines.look_up(table, starts, ends)[flat], blob_integrals(starts, ends)[0][flat], atol=0.5
    )
    target = LineGrid((10, 3, 50, 50), 0.15, 2.0, np.zeros(3))
    expected = target.project(blob(target.cube, move(pose, CENTRE_MM[None])[0]))
    matrices, bundles = np.linalg.inv(pose)[None], Bundles.of(target)
    np.testing.assert_allclose(found := regrid(lines, table, target, matrices), expected, atol=0.4)
    channels, stack = np.arange(8, dtype="f4"), np.empty((*bundles.shape, 8), "f4")
    read_planes(table[..., None] * channels, Crossings.of(lines, bundles, matrices), stack)
    np.testing.assert_allclose(stack.reshape(10, 50, 3, 50, 8).swapaxes(1, 2), found[..., None] * channels, atol=2e-3)


def test_the_vector_kernels_do_what_the_plain_version_says():
    random, projector = np.random.default_rng(2), Projector(GRIDS[1], 15.0)
    rays = projector.rays(*some_lines(60), random.normal(0, 10, 60).astype("f4"))
    image, values, sums = (
        projector.padded(random.random(GRIDS[1].shape)),
        random.random(len(rays.order)),
        projector.padded(),
    )
    matrix, strides = np.zeros((len(rays.order), image.size), "f4"), np.array(image.strides) // 4
    for weights, (axis, first, count, u, du, v, dv, step, t, dt) in zip(matrix, rays.rows.astype(float)):
        main, others = strides[int(axis)], np.delete(strides, int(axis))
        for index, weight in plain_steps((int(count), first * main, main, *others), (u, du, v, dv, t, dt, step)):
            weights[index] += weight
    assert set(rays.rows[:, 0]) == {0, 1, 2}
    np.testing.assert_allclose(projector.integrals(rays, image), matrix @ image.ravel(), rtol=1e-4)
    projector.add(rays, values, sums)
    np.testing.assert_allclose(sums.ravel(), values.astype("f4") @ matrix, atol=1e-6)


def test_cells_of_lines_keep_an_even_image_even():
    lines = LineGrid((6, 3, 40, 12), 0.05, 2.0, np.zeros(3))  # two of the views are at 45°
    np.testing.assert_allclose(lines.backproject(np.ones(lines.shape))[12:-12, 12:-12, 3:-3], 36, rtol=0.002)
    disc = np.clip(15.5 - np.hypot(*lines.cube.coordinates_mm()[:2]) / 2, 0, 1)
    chords_mm = 2 * np.sqrt(30**2 - lines.offsets_mm[8:-8] ** 2)
    np.testing.assert_allclose(lines.project(disc)[:, 1, 8:-8, 6], np.tile(chords_mm, (6, 1)), rtol=0.015)


def test_a_kernel_is_compiled_again_when_what_it_imports_changes(tmp_path):
    (tmp_path / "outer.py").write_text(
        "from petlens.core.compute import kernel\nfrom inner import STEP, inner\n"
        "@kernel\ndef outer():\n    return inner() + STEP\nprint(outer())"
    )
    for step, value in ((1, 10), (2, 10), (2, 20)):
        source = f"from petlens.core.compute import kernel\nSTEP = {step}\n@kernel\ndef inner():\n    return {value}"
        (tmp_path / "inner.py").write_text(source)
        done = subprocess.run([sys.executable, "-B", "outer.py"], cwd=tmp_path, capture_output=True, check=True)
        assert int(done.stdout) == step + value
    assert list(tmp_path.rglob("outer.outer*.nbi"))
