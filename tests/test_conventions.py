"""What a round trip through our own simulator cannot check, because both ends would share the mistake."""

import io

import numpy as np
import pytest
from matplotlib.image import imread

from petlens.core.volume import Grid, Volume
from petlens.io.listmode import petlink
from petlens.io.scanner_file import read_scanner
from petlens.model.attenuation import Attenuation
from petlens.report.content import Layer
from petlens.report.slices import slices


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
    found = Attenuation.of(Volume(water, grid.affine), read_scanner("mmr"), 0.4).at(starts, ends)
    np.testing.assert_allclose(found, np.exp(-0.096 * chords_cm), rtol=0.015)


def test_figures_put_the_left_and_the_back_on_the_left():
    grid, figures = Grid.centred((40, 40, 40), 3.0, np.zeros(3)), []
    x, y, _ = grid.coordinates_mm()
    image = Volume(1 + 1.0 * ((x < 0) & (y < 0)), grid.affine)  # green at the left and back, and blue elsewhere
    slices(figures, "", "", [Layer("", image, "", 1, 2, "winter")], [np.array([-20.0, -20, 0])])
    pixels = imread(io.BytesIO(figures[0].png))
    row = pixels[int(0.6 * len(pixels))]
    colours = "".join("g" if green > 0.99 else "b" for red, green, _, _ in row if red == 0 and green in (0, 1))
    assert colours.lstrip("b").count("gb") == 3
    assert colours.index("g") < 15
