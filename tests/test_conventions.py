"""What a round trip through our own simulator cannot check, because both ends would share the mistake."""

import io

import numpy as np
import pytest
from matplotlib.image import imread

import petlens
from petlens.core.efficiency import Efficiency
from petlens.core.scan import Events, Scan
from petlens.core.scanner import ring_scanner
from petlens.core.volume import Grid, Volume
from petlens.io.listmode import petlink
from petlens.io.scanner_file import read_scanner
from petlens.model.attenuation import Attenuation
from petlens.operators.binning import ColumnPairs
from petlens.operators.joseph import Projector
from petlens.model.system import Model
from petlens.model.cells import sensitivity
from petlens.report.content import Layer
from petlens.report.drawing import slices


@pytest.mark.parametrize(("view", "first_mm"), [(0, (0, 335, 128)), (126, (-335, 0, 128))])
def test_the_first_plane_is_at_the_crown_and_views_turn_from_the_nose_to_the_left(view, first_mm):
    ends = petlink.decode(np.array([view * 344 + 172], "u4"), delayed=True)
    found_mm = read_scanner("mmr").positions_mm[np.concatenate(ends)]
    np.testing.assert_allclose(found_mm, [first_mm, np.multiply(first_mm, (-1, -1, 1))], atol=0.1)


def test_a_ball_of_water_attenuates_by_beers_law():
    grid = Grid.centred((90, 90, 90), 2.0, np.zeros(3))
    water = 0.096 * np.clip((81 - np.linalg.norm(grid.coordinates_mm(), axis=0)) / 2, 0, 1)
    aside_mm = np.array([0, 30, 50, 120])
    starts, ends = (np.array([np.full(4, x), aside_mm, np.full(4, x / 5)], "f4") for x in (-300, 300))
    chords_cm = 2 * np.sqrt(np.maximum(80**2 - aside_mm**2, 0)) / 10
    found = Attenuation.of(Volume(water, grid.affine), 0.4).at(starts, ends)
    np.testing.assert_allclose(found, np.exp(-0.096 * chords_cm), rtol=0.015)


def test_figures_put_the_left_and_the_back_on_the_left():
    grid, figures = Grid.centred((40, 40, 40), 3.0, np.zeros(3)), []
    x, y, _ = grid.coordinates_mm()
    image = Volume(1 + 1.0 * ((x < 0) & (y < 0)), grid.affine)  # green at the left and back, and blue elsewhere
    slices(figures, "", "", [Layer("", image, 1, 2, "winter")], [np.array([-20.0, -20, 0])])
    pixels = imread(io.BytesIO(figures[0].png))
    row = pixels[int(0.6 * len(pixels))]
    colours = "".join("g" if green > 0.99 else "b" for red, green, _, _ in row if red == 0 and green in (0, 1))
    assert colours.lstrip("b").count("gb") == 3
    assert colours.index("g") < 15


class Silent(Scan):
    def read(self, blocks, delayed=False):
        raise AssertionError("no event is needed")


@pytest.mark.parametrize("voxel_mm", [2.0, 3.0])
def test_the_sensitivity_equals_a_sum_over_all_pairs(voxel_mm):
    """Where they differ by 1%, an image of a still head gets rings and rods of about 10%."""
    size = {"rings": 12, "crystals_per_ring": 180, "radius_mm": 120, "ring_pitch_mm": 4.06}
    scanner = ring_scanner("small", **size, crystal_gap_every=9, fwhm_mm=4)
    ticks = np.arange(24)
    scan = Silent(scanner, ticks, 0 * ticks + 1, 0 * ticks, 1, len(ticks) / 1000)
    live, columns = scanner.cylinder.arrange(scanner.live), ColumnPairs.of(scanner)
    model = Model(scan, petlens.Poses.still(1), Efficiency.of_crystals(live), live)
    detector = scanner.cylinder.arrange(np.arange(len(scanner.live))).astype("u4")
    pairs = np.broadcast_arrays(detector[columns.first, :, None], detector[columns.second, None, :])
    grid, summed = Grid.centred((36, 36, 12), voxel_mm, np.array([3.0, -4, 0])), 0
    for time_s in scan.times_s(ticks):
        events = Events(*map(np.ravel, pairs), np.array([time_s]), np.array([pairs[0].size]))
        terms = model.terms(events, dithered=True)
        summed += Projector(grid).back(terms.gain / 1000, terms.starts_mm, terms.ends_mm)
    ratio = (summed / (sensitivity(model, scan.blocks(), grid).data + 1e-30))[7:-7, 7:-7, 2:-2].mean(2)
    assert ratio.mean() == pytest.approx(1, abs=0.02)
    assert ratio.std() < 0.005
