"""Cells of lines against list mode, which walks the same events one by one."""

from dataclasses import replace

import numpy as np
import pytest

import petlens
from petlens.core.compute import threads
from petlens.core.scanner import TOF_MM_PER_PS
from petlens.imaging.resampling import region_means, smooth
from petlens.io.scanner_file import read_scanner
from petlens.model.binned import Binned
from petlens.model.em import Schedule
from petlens.operators import host
from petlens.operators.histogram import histogram, resampled
from petlens.operators.lines import LineGrid, centred
from petlens.reconstruction.costs import binning_is_cheaper
from petlens.reconstruction.frames import has_moved, reconstruct_window

LINES = LineGrid((31, 9, 40, 50), 0.1, 2.0, np.array([2.0, -3, 1]), 0.2)
POINT_MM = np.array([12.0, -20, 9])


def through_the_point(seed):
    random = np.random.default_rng(seed)
    turn, slope, tof_mm = (
        random.uniform(0, 2 * np.pi, 5000),
        random.uniform(-0.35, 0.35, 5000),
        random.normal(0, 40, 5000),
    )
    along = np.array([np.cos(turn), np.sin(turn), slope]) / np.hypot(1, slope)
    return *((POINT_MM[:, None] + along * (side - tof_mm)).astype("f4") for side in (-300, 300)), tof_mm.astype("f4")


def test_events_from_a_point_are_all_counted_where_it_projects():
    places_mm = centred(9, 10.0)
    counts = histogram(LINES, places_mm, through_the_point, range(20), 2.0)
    assert counts.sum(dtype=float) == pytest.approx(100_000, rel=1e-5)
    (x, y, z), angles = POINT_MM - LINES.centre_mm, LINES.angles_rad[:, None]
    along_mm = x * np.cos(angles) + y * np.sin(angles)
    expected = y * np.cos(angles) - x * np.sin(angles), along_mm, z - along_mm * LINES.slopes[1:-1]
    for axes, values_mm, wanted_mm, within_mm in zip(
        ((3, 4), (2, 4), (2, 3)), (LINES.offsets_mm, places_mm, LINES.heights_mm), expected, (0.15, 0.3, 0.1)
    ):
        profiles = counts[:, 1:-1].sum(axes)
        assert np.abs(profiles @ values_mm / profiles.sum(2) - wanted_mm).max() < within_mm


def test_wider_cells_keep_the_sum_the_mean_and_the_spread():
    wide = replace(LINES, shape=(31, 9, 26, 30), step_mm=3.5)
    table = np.ones(LINES.shape, "f4") * np.exp(-(((LINES.heights_mm - 7) / 6) ** 2) / 2).astype("f4")
    profile = resampled(table, LINES, wide, (0, 4.0))[0, 0, 13]
    assert profile.sum() == pytest.approx(table[0, 0, 0].sum() * 3.5 / 2, rel=5e-3)
    assert np.average(wide.heights_mm, weights=profile) == pytest.approx(7, abs=0.05)
    assert np.average((wide.heights_mm - 7) ** 2, weights=profile) == pytest.approx(36 - 4, abs=0.5)


@pytest.fixture(scope="module", params=["mmr", "signa"])
def likelihood(request, ball_head, tmp_path_factory):
    """Of a ball that turns by 15° and shifts by 20 mm halfway; the second scanner has time of flight."""
    parameters = np.array([[0] * 6] * 2 + [[12, -10, 12, 0.15, 0.1, 0.19]] * 2)
    poses = petlens.Poses(np.array([0, 1.499, 1.5, 1.501]), np.array([1.499, 0.001, 0.001, 1.499]), parameters)
    given = {"activity": ball_head[1], "mumap": ball_head[2], "poses": poses, "scanner": request.param}
    simulation = petlens.simulate(
        **given, duration_s=3, prompts_per_s=130e3, scatter_fraction=0.2, randoms_fraction=0.6
    )
    scan = simulation.save(tmp_path_factory.mktemp("ball")) / simulation.scan_name
    return petlens.system_model(scan, poses, ball_head[2], align_mumap=False).likelihood(voxel_mm=3)


def test_cells_give_the_ratios_of_the_events_on_any_number_of_threads(likelihood):
    grid, image, found, before = likelihood.grid, likelihood.rough_image, [], threads()
    for count in (1, 3):
        petlens.set_threads(count)
        (cells,) = Binned(likelihood.model, likelihood.blocks, grid).likelihoods([(grid, 0)])
        cells.ordered(Schedule(1, 1)).add_ratios(0, padded := np.pad(image, 2), sums := host.sums_like(padded))
        found.append(sums.sum(0)[host.INSIDE] / cells.sensitivity)
    petlens.set_threads(before)
    body = image > image.max() / 8
    np.testing.assert_allclose(found[0][body], found[1][body], rtol=1e-4)
    apart = smooth(petlens.Volume(found[0] - likelihood.ratios(image) / likelihood.sensitivity, grid.affine), 8).data
    assert np.abs(apart[body]).max() < 0.015


def test_so_the_images_agree(likelihood, ball_head):
    regions = petlens.Regions(ball_head[0].holding(ball_head[0].data + (ball_head[1].data > 0)))
    listed, binned = (
        region_means(
            reconstruct_window(likelihood.model, likelihood.blocks, likelihood.grid, 1, 0, 42, way)[0], regions
        )
        for way in (False, True)
    )
    np.testing.assert_allclose(binned, listed, rtol=0.02)
    assert binned[1] > 2.5 * binned[0]


def test_many_events_are_binned_and_few_are_not(likelihood):
    def chosen(times):
        scan = replace(likelihood.model.scan, prompts=likelihood.model.scan.prompts * times)
        stages = [(likelihood.grid, Schedule.of(scan, likelihood.blocks, 3, 42))]
        return binning_is_cheaper(
            Binned(replace(likelihood.model, scan=scan), likelihood.blocks, likelihood.grid), stages
        )

    assert (chosen(1), chosen(300)) == (False, True)


def test_only_a_head_that_moved_needs_an_uncorrected_image(likelihood):
    model = likelihood.model
    assert has_moved(model, likelihood.blocks)
    assert not has_moved(model, model.scan.blocks(2.3, 3))


def test_coarse_bins_of_time_of_flight_heap_no_counts_about_the_axis():
    """Evenly active lines through the axis, with their time of flight rounded as in the Vision's files."""
    random, lines = np.random.default_rng(0), replace(LINES, centre_mm=np.zeros(3))
    turn, tof_mm = random.uniform(0, np.pi, 400_000), random.uniform(-100, 100, 400_000)
    along = np.array([np.cos(turn), np.sin(turn), 0 * turn])
    events = *((side * along).astype("f4") for side in (-300, 300)), (np.round(tof_mm / 21.5) * 21.5).astype("f4")
    vision = replace(read_scanner("signa"), tof_fwhm_ps=214, tof_bin_ps=21.5 / TOF_MM_PER_PS)
    places_mm = Binned(petlens.SystemModel.planned(vision), np.zeros(1, int), lines.cube).places_mm
    profile = histogram(lines, places_mm, lambda _: events, [0], 2.0).sum((0, 1, 2, 4))[np.abs(places_mm) < 50]
    np.testing.assert_allclose(profile / np.diff(places_mm)[0], 2000, rtol=0.015)
