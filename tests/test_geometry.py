"""The system model on rings, on an octagon of two layers and on a helmet, against sums over all pairs."""

from dataclasses import replace

import numpy as np
import pytest

import petlens
from petlens import Events, Grid, InputError, Likelihood, Scanner, SystemModel, Volume
from petlens.core.efficiency import Efficiency
from petlens.core.rings import rings_of
from petlens.core.scanner import ring_scanner
from petlens.detectability.counts import CountModel
from petlens.detectability.fisher import Patterns, information
from petlens.imaging.resampling import region_means
from petlens.io.listmode.crystals import Crystals
from petlens.model import pairs
from petlens.model.attenuation import Attenuation
from petlens.model.randoms import split_singles
from petlens.operators.binning import binning_for
from petlens.operators.lines import LineGrid, obliquity

CORNERS = np.array(list(np.ndindex(2, 2, 2))) - 0.5


def octagon_crystals(depths_mm=(10, 10), across=18, rings=14, more=()):
    """Eight flat modules with gaps at the corners, whose faces are 110 mm from the axis."""
    parts = []
    for layer, depth_mm in enumerate(depths_mm):
        module, column, ring = np.indices((8, across, rings)).reshape(3, -1)
        turns = petlens.core.poses.to_matrices(np.outer(module, [0, 0, 0, 0, 0, np.pi / 4]))[:, :3, :3]
        radius_mm = 110 + sum(depths_mm[:layer]) + depth_mm / 2 + 0 * ring
        local_mm = np.column_stack([radius_mm, 4.5 * (column - (across - 1) / 2), 4.5 * (ring - (rings - 1) / 2)])
        parts.append((CORNERS * (depth_mm, 4.5, 4.5), turns, np.einsum("nij,nj->ni", turns, local_mm)))
    return Crystals.placed(parts + list(more))


def octagon():
    crystals = octagon_crystals()
    return Scanner(
        "octagon", crystals.interactions_mm, crystals.normals, crystals.sizes_mm, shares=crystals.shares, fwhm_mm=4
    )


def helmet():
    points = []
    for rise in np.arange(-0.6, np.pi / 2, 1 / 20):
        turns = np.linspace(0, 2 * np.pi, max(int(2 * np.pi * 20 * np.cos(rise + 1 / 40)), 1), endpoint=False)
        points.append(np.column_stack([np.cos(turns), np.sin(turns), np.tan(rise) + 0 * turns]) * np.cos(rise))
    return Scanner("helmet", 90 * np.vstack(points), -np.vstack(points), (4.5, 4.5), fwhm_mm=4)


RING = {"rings": 12, "crystals_per_ring": 180, "radius_mm": 120, "ring_pitch_mm": 4.06, "fwhm_mm": 4}
SCANNERS = {"ring": ring_scanner("ring", **RING, crystal_gap_every=9), "octagon": octagon(), "helmet": helmet()}
ONE_BLOCK = np.zeros(1, int)


def every_pair(scanner, time_s=0.0):
    first, second, stands_for = scanner.sample_pairs(len(scanner) ** 2)
    assert stands_for == 1
    return Events(first, second, np.array([time_s]), np.array([len(first)]))


@pytest.mark.parametrize(
    ("name", "voxel_mm"), [("ring", 2.0), ("ring", 3.0), ("ring", 4.0), ("octagon", 2.0), ("helmet", 2.0)]
)
def test_the_sensitivity_equals_a_sum_over_all_pairs(name, voxel_mm):
    """Where they differ by 1%, an image of a still head gets rings and rods of about 10%."""
    model, grid, summed = (
        SystemModel.planned(SCANNERS[name]),
        Grid.centred((36, 36, 12), voxel_mm, np.array([3, -4, 0])),
        0,
    )
    for tick in range(repeats := 24 if name == "ring" else 4):
        terms = model.terms(every_pair(model.scanner, tick / 999), dithered=True)
        projector = petlens.line_projector(grid, terms.starts_mm.T, terms.ends_mm.T)
        summed += projector.rmatvec(terms.gain).reshape(grid.shape) * model.exposure(ONE_BLOCK) / repeats
    sensitivity = Likelihood(model, ONE_BLOCK, grid, halved_cells=voxel_mm == 4).sensitivity
    ratio = (summed / sensitivity)[7:-7, 7:-7, 2:-2].mean(2)
    assert ratio.mean() == pytest.approx(1, abs=0.015)
    assert ratio.std() < 0.005


def test_a_point_is_counted_by_the_solid_angle_that_surrounds_it():
    """A pair from the middle of the helmet is counted if neither photon leaves by the opening, 0.625 rad down."""
    grid = Grid.centred((9, 9, 9), 4.0, np.zeros(3))
    per_ml = Likelihood(SystemModel.planned(SCANNERS["helmet"]), ONE_BLOCK, grid).sensitivity[4, 4, 4] / grid.voxel_ml
    rises = np.arcsin(-SCANNERS["helmet"].normals[:, 2])
    covered = 4.5**2 * np.sum(abs(rises) < 0.625) / (4 * np.pi * 90**2 * np.sin(0.625))
    assert per_ml == pytest.approx(np.sin(0.625) * covered**2, rel=0.015)


@pytest.mark.parametrize("name", SCANNERS)
def test_the_three_discretisations_agree(name):
    """On the counts of a soft ball in water, and the information on a blob within it."""
    scanner, grid = replace(SCANNERS[name], fwhm_mm=2), Grid.centred((40, 40, 40), 2.0, np.zeros(3))
    ball, blob = (
        np.exp(
            -((np.linalg.norm(grid.coordinates_mm() - np.reshape(at, (3, 1, 1, 1)), axis=0) / size) ** power),
            dtype="f4",
        )
        for at, size, power in (((2, -1, 0), 28, 6), ((8, 3, 4), 13, 2))
    )
    mumap = Volume(0.096 * ball, grid.affine)
    model = SystemModel.planned(scanner).with_mumap(mumap)
    terms = model.terms(every_pair(scanner), dithered=True)
    projector = petlens.line_projector(grid, terms.starts_mm.T, terms.ends_mm.T)
    gain = model.exposure(ONE_BLOCK) * terms.gain * model.transmission(terms.starts_mm, terms.ends_mm)
    trues, change = (gain * (projector @ image.ravel()) for image in (ball, blob))
    scale = 1 / trues.sum()  # one true count for the model's one random
    by_events = (scale * change) ** 2 @ (1 / (scale * trues + terms.randoms * model.exposure(ONE_BLOCK)))

    likelihood = Likelihood(model, ONE_BLOCK, grid)
    by_cells = scale**2 * blob.ravel() @ (likelihood.fisher(scale * ball) @ blob.ravel())
    assert (likelihood.operator @ ball.ravel()).sum() == pytest.approx(trues.sum(), rel=0.01)

    plan, activity = petlens.Plan(2, scatter_fraction=0, randoms_fraction=0.5), Volume(ball, grid.affine)
    counts = CountModel.of(SystemModel.planned(scanner), activity, mumap, activity.bounds_mm(10), plan)
    patterns = Patterns(grid, [np.argwhere(blob > 1e-3)], [blob[blob > 1e-3]], np.ones(1), 1)
    by_directions = 2 * information(counts, patterns, np.empty((0, 3)), 1.0).fisher[0, 0]
    assert by_cells == pytest.approx(by_events, rel=0.01)
    assert by_directions == pytest.approx(by_events, rel=0.01)


def test_the_short_cut_for_rings_keeps_the_sums(monkeypatch):
    scanner, lines = SCANNERS["octagon"], LineGrid((15, 9, 30, 26), 0.1, 4.0, np.zeros(3))
    efficiency = Efficiency(np.random.default_rng(0).uniform(0.5, 1.5, len(scanner)))
    binning, events = binning_for(scanner, np.zeros(3), 6.0, (8, 3, 16)), every_pair(scanner)
    weights = pairs.pair_weights(scanner, efficiency, events.first, events.second)
    direct = np.bincount(binning.bins_of(events.first, events.second), weights)[: binning.size]
    np.testing.assert_allclose(pairs.summed_in_bins(binning, efficiency), direct, atol=0.003 * direct.max())
    quick = pairs.summed_on_lines(scanner, efficiency, lines)
    assert rings_of(scanner) is not None and rings_of(SCANNERS["helmet"]) is None
    monkeypatch.setattr(pairs, "rings_of", lambda scanner: None)
    plain = pairs.summed_on_lines(scanner, efficiency, lines)
    for axes in ((0, 1), (1, 3)):  # a cell alone holds the noise of the plain sum's dither
        assert np.abs((quick - plain).sum(axes)).sum() < 0.01 * plain.sum()
    spreads = [np.sqrt(np.average(lines.slopes**2, weights=table.sum((0, 2, 3)))) for table in (quick, plain)]
    assert spreads[0] == pytest.approx(spreads[1], rel=0.04)  # the short cut gives both layers' lines one length


def test_photons_stop_before_the_middle_and_mostly_in_the_front_layer():
    depths_mm = np.random.default_rng(0).exponential(1 / 0.087, 1_000_000)
    thick, layered = octagon_crystals([25]), octagon_crystals([8, 12])
    for crystals, row, (front, back) in ((thick, 0, (0, 25)), (layered, 0, (0, 8)), (layered, -1, (8, 20))):
        stopped_mm = depths_mm[(front < depths_mm) & (depths_mm < back)]
        assert -crystals.interactions_mm[row] @ crystals.normals[row] == pytest.approx(
            110 + stopped_mm.mean(), abs=0.05
        )
    assert np.unique(thick.shares) == pytest.approx([1])
    in_front = (depths_mm < 8).sum() / (depths_mm < 20).sum()
    assert np.unique(layered.shares.round(4)) == pytest.approx([1 - in_front, in_front], abs=0.003)


def test_a_flat_cap_of_its_own_kind_faces_down():
    shifts_mm = np.array([(4.5 * i, 4.5 * j, 60) for i, j in np.ndindex(8, 8)]) - (15.75, 15.75, 0)
    crystals = octagon_crystals(more=[(CORNERS * (4.5, 4.5, 20), np.tile(np.eye(3), (64, 1, 1)), shifts_mm)])
    np.testing.assert_allclose(crystals.normals[-64:], np.tile([0, 0, -1], (64, 1)))
    assert crystals.shares[-64:] == pytest.approx(1)


@pytest.mark.parametrize("splits", [True, False])
def test_modules_that_are_not_in_coincidence_add_nothing(splits):
    """Three units along the axis and four around it. The rule is on the units along it alone, or on both at once."""
    ring, (along, around) = SCANNERS["ring"], np.divmod(np.arange(12), 4)
    modules = np.arange(len(ring)) // (4 * 180) * 4 + np.arange(len(ring)) % 180 // 45
    coincident = (abs(along[:, None] - along) < 2) | (not splits) & (abs(around[:, None] - around) == 2)
    model = SystemModel.planned(replace(ring, modules=modules, coincident=coincident))
    assert (rings_of(model.scanner) is not None) == splits
    terms, (lines, table) = model.terms(every_pair(model.scanner)), model.detection.gain_on_lines(200)
    assert terms.randoms.sum() * model.exposure(ONE_BLOCK) == pytest.approx(1, rel=0.02)
    summed = table.sum(axis=(0, 2, 3)) @ obliquity(lines.slopes) * lines.cell
    assert summed == pytest.approx(terms.gain.sum(), rel=0.02)


def test_hardware_behind_the_detectors_shades_nothing():
    grid = Grid.centred((60, 4, 30), 4.0, np.array([0, -170, 0]))
    assert Attenuation.of(Volume(np.ones(grid.shape), grid.affine), SCANNERS["ring"], 0.2) is None


@pytest.mark.parametrize("name", ["octagon", "helmet"])
def test_a_moving_phantom_is_even_on_any_scanner(name, tmp_path):
    """Its eight sectors straddle the faces and the corners of the octagon, in turn."""
    grid = Grid.centred((50, 50, 22), 2.0, np.zeros(3))
    x, y, z = grid.coordinates_mm()
    body = Volume(((np.hypot(x, y) < 44) & (abs(z) < 20)).astype("f4"), grid.affine)
    poses = petlens.Poses(np.array([0, 4.0]), np.array([4.0, 4]), np.array([[0] * 6, [6, -3, 2, 0.05, 0, 0.1]]))
    options = {"activity": body, "mumap": body.holding(0.096 * body.data), "scatter_fraction": 0, "poses": poses}
    folder = petlens.simulate(scanner=SCANNERS[name], duration_s=8, prompts_per_s=60e3, **options).save(tmp_path)
    model = SystemModel.of(petlens.read_scan(folder / "scan.petsird"))
    model = replace(model, poses=poses).with_mumap(options["mumap"])
    likelihood = Likelihood(model, model.scan.blocks(), Grid.centred((30, 30, 16), 4.0, np.zeros(3)))
    image = np.ones(likelihood.grid.shape)
    for part in likelihood.subsets(4) * 6:
        image *= (part.gradient(image) + part.sensitivity) / part.sensitivity
    sectors = 1 + (np.arctan2(y, x) / np.pi * 8 + 0.5) // 1 % 2 + 2 * (np.hypot(x, y) > 22) + 4 * (z > 0)
    regions = petlens.Regions(body.holding((sectors * (np.hypot(x, y) < 36) * (abs(z) < 12)).astype(int)))
    means = region_means(Volume(image, likelihood.grid.affine), regions)
    np.testing.assert_allclose(means, means.mean(), rtol=0.04)


@pytest.mark.parametrize("scanner", [petlens.read_scanner("signa"), SCANNERS["helmet"]], ids=["rings", "helmet"])
def test_crystal_efficiencies_come_back_from_singles(scanner):
    random, heights = np.random.default_rng(4), scanner.positions_mm[:, 2] / 120
    truth = random.normal(1, 0.05, len(scanner))
    found = split_singles(scanner, random.poisson(20_000 * truth * (1 + 0.2 * heights)), lambda rates: rates)[1]
    assert (found / truth)[np.abs(heights) < 0.4].std() < 0.015


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"normals": -SCANNERS["helmet"].normals}, "toward the patient"),
        ({"sizes_mm": (1, 2, 3)}, "sizes_mm"),
        ({"positions_mm": 1000 * SCANNERS["helmet"].positions_mm}, "in mm"),
        ({"energy_window_kev": (0.43, 0.65)}, "around 511"),
        ({"shares": 2}, "from 0 to 1"),
    ],
)
def test_a_scanner_that_cannot_be_is_refused(change, cause):
    with pytest.raises(InputError, match=cause):
        replace(SCANNERS["helmet"], **change)
