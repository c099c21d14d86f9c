from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from conftest import REFERENCE
from hypothesis import given, settings
from hypothesis import strategies as st
from makers import restored
from scipy import ndimage, special, stats

import petlens
from petlens.cli import main
from petlens.core.head import Head
from petlens.core.poses import to_matrices
from petlens.core.scanner import ring_scanner
from petlens.detectability.analysis import analyse
from petlens.detectability.motion_cost import dose_kept
from petlens.io.images.nifti import read_nifti, write_nifti

SMALL = ring_scanner(
    "small",
    rings=13,
    crystals_per_ring=112,
    radius_mm=90,
    ring_pitch_mm=5,
    max_ring_difference=9,
    crystal_gap_every=8,
    ring_gap_every=7,
    fov_radius_mm=60,
    fwhm_mm=9,
    window_ns=2,
)


def detect(head, **options):
    return petlens.detect(
        head[0],
        **{"activity": head[1], "mumap": head[2], "scanner": SMALL, "events": 1e6, "scatter_fraction": 0, **options},
    )


@pytest.fixture(scope="module")
def brute(ball_head):
    """For every pair of detectors: its solid angle and attenuation times the profile, along its line, of the whole
    activity, each region and the first subregion. No code of the Fisher pass is used."""
    labels, activity, mumap = ball_head
    live = SMALL.positions_mm[SMALL.live].astype(float)
    one, other = (live[ends] for ends in np.triu_indices(len(live), 1))
    aside_mm = np.abs(one[:, 0] * other[:, 1] - one[:, 1] * other[:, 0]) / (np.hypot(*(one - other).T[:2]) + 1e-9)
    kept = (aside_mm < 60) & (np.abs(one - other)[:, 2] < 46) & (np.hypot(*(one - other).T[:2]) > 1)
    pairs, one, other = kept.sum(), one[kept & (aside_mm < 48)], other[kept & (aside_mm < 48)]
    length_mm = np.linalg.norm(other - one, axis=1)
    along, steps_mm = (other - one) / length_mm[:, None], np.arange(-48, 49, 4.0)
    indices = (
        (labels.grid.to_indices((one + other)[:, None] / 2 + along[:, None] * steps_mm[:, None]) + 8).reshape(-1, 3).T
    )
    part = detect(ball_head).subregions.data == 1
    images = [mumap.data, activity.data, *(activity.data * mask for mask in (labels.data == 1, labels.data == 2, part))]
    blurred = [ndimage.gaussian_filter(np.pad(image, 8), np.sqrt((9 / 2.3548) ** 2 - 4 / 12) / 2) for image in images]
    mu, *profiles = (4 * ndimage.map_coordinates(image, indices, order=1).reshape(len(one), -1) for image in blurred)
    facing = np.abs((along * one)[:, :2].sum(1) * (along * other)[:, :2].sum(1))
    profiles = np.array(profiles) * (facing / length_mm**2 * np.exp(-mu.sum(1) / 10))[:, None]
    return profiles * 0.7e6 / profiles[0].sum(), 0.3e6 / pairs, steps_mm


@pytest.mark.parametrize("tof_fwhm_ps", [None, 200])
def test_information_equals_a_sum_over_all_bins(ball_head, brute, tof_fwhm_ps):
    (profiles, randoms, steps_mm), scanner = brute, replace(SMALL, tof_fwhm_ps=tof_fwhm_ps)
    bins = np.ones((len(steps_mm), 1))
    if tof_fwhm_ps:
        bins = np.diff(
            special.ndtr((np.arange(-96, 97, 4) - steps_mm[:, None]) / (np.sqrt((200 * 0.1499) ** 2 - 9**2) / 2.3548))
        )
        bins, randoms = bins[:, ::2] * 2, randoms * 8 / 299.8
    whole, *changes = (each @ bins for each in profiles)
    expected = np.array([[(a * b / (whole + randoms)).sum() for a in changes] for b in changes])
    result = detect(ball_head, scanner=scanner, randoms_fraction=0.3)
    uptake = result.table["uptake"].to_numpy()
    np.testing.assert_allclose(result.table["information"], np.diag(expected)[:2], rtol=0.02)
    assert result.table["sub_information"][0] == pytest.approx(expected[2, 2], rel=0.02)
    assert result.fisher[0, 1] * uptake.prod() == pytest.approx(expected[0, 1], rel=0.03)
    assert result.table["information_others_unknown"][0] == pytest.approx(
        1 / np.linalg.inv(expected[:2, :2])[0, 0], rel=0.02
    )


def test_the_best_test_errs_at_the_predicted_bayes_risk(ball_head, brute):
    row = detect(ball_head, randoms_fraction=0.3, events=2e4).table.iloc[0]
    predicted = detect(ball_head, randoms_fraction=0.3, events=2e4, contrast=row["hidden_contrast"]).table[
        "bayes_risk"
    ][0]
    before, change = (brute[0][0].sum(1) + brute[1]) / 50, brute[0][3].sum(1) * row["hidden_contrast"] / 50
    before, change, random = before[change > 1e-6], change[change > 1e-6], np.random.default_rng(0)
    wrong = [
        (random.poisson(before + change * truth) @ np.log1p(change / before) > change.sum()) != truth
        for truth in (0, 1) * 600
    ]
    assert predicted == pytest.approx(0.22, abs=0.005)
    assert stats.binomtest(int(np.sum(wrong)), len(wrong), predicted).pvalue > 0.01


def test_axis_order_and_more_directions_change_little(ball_head):
    columns = ["information", "sub_information", "hidden_contrast"]
    plain = detect(ball_head, scatter_fraction=0.2).table[columns]
    other = [restored(volume, codes) for volume, codes in zip(ball_head, ("LIA", "PSR", "SLP"))]
    np.testing.assert_allclose(detect(other, scatter_fraction=0.2).table[columns], plain, rtol=0.002)
    np.testing.assert_allclose(detect(ball_head, scatter_fraction=0.2, directions=448).table[columns], plain, rtol=0.01)


@settings(max_examples=2)
@given(st.floats(0, 0.5), st.floats(0, 0.6), st.floats(4, 9), st.floats(150, 900))
def test_information_obeys_its_laws(ball_head, scatter, randoms, fwhm_mm, tof_fwhm_ps):
    def information(**changed):
        options = {
            "scatter_fraction": scatter,
            "randoms_fraction": randoms,
            "fwhm_mm": fwhm_mm,
            "directions": 28,
        } | changed
        return np.diag(detect(ball_head, **options).fisher)

    base = information()
    assert (information(scanner=replace(SMALL, tof_fwhm_ps=tof_fwhm_ps)) >= base).all()
    for worse in (
        {"scatter_fraction": scatter + 0.05},
        {"randoms_fraction": randoms + 0.05},
        {"fwhm_mm": fwhm_mm + 0.5},
    ):
        assert (information(**worse) < base).all()


def test_columns_agree_with_each_other_and_the_map(ball_head):
    result = detect(ball_head, contrast=0.05)
    table = result.table
    assert result.fisher_table.loc["region 1", "region 1"] * table["uptake"][0] ** 2 == pytest.approx(
        table["information"][0]
    )
    again = detect(ball_head, contrast=0.05, events=table["events_needed"][0]).table
    assert (again["power"][0], again["detectable_contrast"][0]) == pytest.approx((0.8, 0.05), rel=1e-3)
    np.testing.assert_allclose(table["hidden_contrast"] / table["hidden_contrast_taylor"], 1.23, rtol=0.01)
    np.testing.assert_allclose(
        table.filter(like="effect_").prod(axis=1), table["information"] / stats.gmean(table["information"]), rtol=1e-6
    )
    centre = np.round(result.hidden_contrast.grid.to_indices(np.array([[-12.0, 0, 0]]))[0]).astype(int)
    assert result.hidden_contrast.data[tuple(centre)] == pytest.approx(table["hidden_contrast"][0], rel=0.06)
    values, changes = result.weakest_information, result.weakest_changes[["change_1"]].to_numpy()
    relative = result.fisher * np.outer(table["uptake"], table["uptake"])
    assert (
        changes[:, 0] @ relative @ changes[:, 0]
        == pytest.approx(values[0])
        == pytest.approx(np.linalg.eigvalsh(relative)[0])
    )


def test_the_dose_kept_falls_as_motion_grows(ball_head):
    head = Head(petlens.Regions(ball_head[0]), *ball_head[1:])
    analysis = analyse(head, petlens.SystemModel.planned(SMALL), petlens.Plan(1e6, scatter_fraction=0))
    kept = [
        dose_kept(analysis, to_matrices([[0] * 6, [mm, 0, 0, 0, 0, 0]]), np.full(2, 0.5))[0] for mm in (0, 3, 8, 16)
    ]
    assert kept[0] == pytest.approx(1, abs=1e-4)
    assert kept[0] > kept[1] > kept[2] > kept[3] > 0.45


def test_misplaced_inputs_are_refused_with_the_cause(ball_head):
    labels, activity, mumap = ball_head
    away = to_matrices([0, 0, 90, 0, 0, 0])
    for head, cause in (
        ((labels, activity.moved(away), mumap), "overlap"),
        ((labels, activity, mumap.moved(away)), "covers only"),
        ([each.moved(away) for each in ball_head], "field of view"),
    ):
        with pytest.raises(petlens.InputError, match=cause):
            detect(head)
    recentred = detect(
        [each.moved(away) for each in ball_head],
        position_mm=(0, 0, 0),
        directions=28,
        names={1: "Left-Ball", 2: "box"},
        regions=["left ball"],
    )
    assert recentred.table["index"].tolist() == [1]
    with pytest.raises(petlens.InputError, match="FreeSurfer"):
        petlens.detect(labels, scanner="mmr", events=1e6)


def test_scanners_compared_from_the_command_line(tmp_path, ball_head):
    write_nifti(tmp_path / "labels.nii", ball_head[0])
    (tmp_path / "uptake.csv").write_text("index,uptake\n1,4\n2,1\n")
    line = (
        f"detect --labels {tmp_path}/labels.nii --uptake {tmp_path}/uptake.csv --scanner mmr,Vision --events 2M "
        f"--directions 28 -o {tmp_path}/out"
    )
    assert main(line.split()) == 0
    table = pd.read_csv(tmp_path / "out/regions.tsv", sep="\t")
    assert table[["scanner", "uptake"]].to_numpy().tolist() == [["mmr", 4], ["mmr", 1], ["vision", 4], ["vision", 1]]
    assert "modelled as water" in (tmp_path / "out/report.html").read_text()
    assert (read_nifti(tmp_path / "out/subregions.nii.gz").data == 2).sum() == 250


def test_information_counted_from_the_reference_scanner(reference):
    folder = REFERENCE / "information"
    options = {
        "activity": reference.folder / "activity.nii.gz",
        "mumap": reference.folder / "mumap.nii.gz",
        "scatter_fraction": 0.25,
    }
    found = petlens.detect(folder / "balls.nii.gz", scanner="mmr", events=1e7, **options).table
    np.testing.assert_allclose(
        found["information"],
        pd.read_csv(folder / "information.tsv", sep="\t").sort_values("index")["information"],
        rtol=0.07,
    )


def test_the_study_on_a_real_atlas_and_template(shared, tmp_path):
    data = shared / "data"
    result = petlens.study(
        "detectability",
        labels=data / "atlas/aparc+aseg_mni152.nii.gz",
        activity=data / "pet/fdg_template.nii.gz",
        directions=28,
    )
    assert result.slopes[0] > 1 and result.slopes[2] < 0
    assert 0.03 < result.table["hidden_contrast"].median() < 0.3
    assert len(list((result.save(tmp_path) / "figures").glob("figure_?.png"))) == 5
    assert petlens.load(tmp_path).slopes == pytest.approx(result.slopes)
