"""From a protocol to counts, and from information to errors, subjects and doses."""

from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats

import petlens
from petlens import Grid, Volume
from petlens.cli import main
from petlens.core.head import Head
from petlens.core.poses import to_matrices
from petlens.core.scanner import ring_scanner
from petlens.core.tissues import tissues_of
from petlens.detectability.analysis import analyse
from petlens.detectability.answers import subjects_needed
from petlens.detectability.motion_cost import bias_uncorrected
from petlens.detectability.protocol import HARDWARE_PASSES, counted
from petlens.detectability.risk import Spectrum, contrast_at
from petlens.detectability.summary import typical
from petlens.detectability.tables import STEP_FACTORS

RADIUS_MM, HALF_MM = 100.0, 40.0
RING = ring_scanner(
    "ring",
    rings=16,
    crystals_per_ring=128,
    radius_mm=RADIUS_MM,
    ring_pitch_mm=5,
    fwhm_mm=6,
    window_ns=45,
    sensitivity_cps_per_kbq=6,
)
PROTOCOL = {
    "dose_mbq": 60,
    "start_s": 600,
    "duration_s": 60,
    "isotope": "C-11",
    "suv": 400,
    "sensitivity_cps_per_kbq": 0.6,
}


def planned(head, **options):
    given = {"activity": head[1], "mumap": head[2], "scanner": RING, "directions": 28, "scatter_fraction": 0}
    return petlens.detect(head[0], **given | PROTOCOL | options)


def test_the_counts_of_a_source_in_air_follow_from_solid_angles():
    """A point on the axis, z from the middle, sends (H − |z|) / √((H − |z|)² + R²) of its pairs into the rings."""
    grid = Grid.centred((8, 8, 4), 4.0, np.zeros(3))
    source = Volume(np.ones(grid.shape, "f4"), grid.affine)
    protocol = petlens.Protocol(10, 50, 1200, 2400, "11C", 2)
    head = protocol.in_bq_ml(
        Head(petlens.Regions(source.holding(source.data.astype("i4"))), source, source.holding(0 * source.data))
    )
    found = counted(protocol, head, petlens.SystemModel.planned(RING), randoms_fraction=0)

    def pairs(half_mm):
        return 2 * integrate.quad(lambda z: (HALF_MM - z) / np.hypot(HALF_MM - z, RADIUS_MM), 0, half_mm)[0]

    decays = 2 * 10e6 / 50e3 * 256 * 0.064 * integrate.quad(lambda t: 0.5 ** (t / 1223.4), 1200, 3600)[0]
    expected = decays * 0.006 * (0.9977 / 0.9673) * (pairs(8) / 16) / (pairs(HALF_MM) / 700) * HARDWARE_PASSES
    assert found["events"] == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("step", [0, -1])
def test_the_reports_dose_control_equals_plans_made_at_those_doses(ball_head, step):
    """Those have their own randoms and their own search for each contrast."""
    asked = {"between_subject": 0.01, "contrast": 0.01}
    result = planned(ball_head, **asked)
    (steps,), other = (
        result.by_dose.values(),
        planned(ball_head, dose_mbq=STEP_FACTORS[step] * result.protocol.dose_mbq, **asked),
    )
    changed = [name for name in steps[step] if not steps[step][name].equals(result.table[name])]
    assert {"events", "standard_error", "detectable_contrast", "detectable_decrease", "power"} <= set(changed)
    np.testing.assert_allclose(steps[step][changed], other.table[changed], rtol=0.04, atol=2e-3)


def test_strong_contrasts_at_another_dose_equal_a_new_search():
    spectrum, plan = Spectrum(np.array([0.02, 0.004, 0.0005]), np.array([0.03, 0.1, 0.35])), petlens.Plan(1)
    for criterion, sign, gain in product((plan.hidden, plan.detectable), (1, -1), (0.1, 10)):
        events = criterion.information / spectrum.information / 0.45**2 / min(gain, 1)
        found, exact = (spectrum.contrast(criterion, count, sign) for count in (events, gain * events))
        scaled = contrast_at(gain, np.array(found), np.array(events * spectrum.information), criterion, sign)
        assert scaled == pytest.approx(exact, rel=0.01)


def test_the_dose_curve_equals_plans_made_at_those_doses(ball_head):
    result = planned(ball_head, between_subject=0.01, contrast=0.01)
    curve, higher = result.dose.query("dose_mbq == 600"), planned(ball_head, dose_mbq=600)
    assert higher.plan.randoms_fraction > 0.5 > 3 * result.plan.randoms_fraction
    for column in ("events", "standard_error", "hidden_contrast"):
        np.testing.assert_allclose(curve[column], higher.table[column], rtol=0.03)
    row = result.table.iloc[1]
    enough, endless = (planned(ball_head, dose_mbq=dose).table.iloc[1] for dose in (row["enough_dose_mbq"], 5000))
    assert 1.03 < (0.01**2 + enough["standard_error"] ** 2) / (0.01**2 + endless["standard_error"] ** 2) < 1.11
    needed = planned(ball_head, dose_mbq=row["measure_dose_needed_mbq"]).table.iloc[1]
    assert needed["measurable_contrast"] == pytest.approx(0.01, rel=0.02)
    assert planned(ball_head, contrast=0.0005).table["measure_dose_needed_mbq"].isna().all()


@pytest.mark.parametrize("design", ["between_subject", "test_retest"])
def test_simulated_studies_reach_the_power_with_the_subjects_planned_and_not_with_fewer(design):
    random, paired = np.random.default_rng(0), design == "test_retest"
    (count,) = subjects_needed(petlens.Plan(1, contrast=-0.12, **{design: 0.06}), np.array([0.05])).astype(int)

    def power(count):
        first, second = random.normal(0, 0.05, (2, 20_000, count))
        first, second = (
            first + random.normal(0, 0.06 * (not paired), first.shape),
            second + random.normal(0, 0.06, first.shape),
        )
        return ((stats.ttest_rel if paired else stats.ttest_ind)(second - 0.12, first, axis=1).pvalue < 0.05).mean()

    assert power(count) > 0.795 > power(count - 1)


def test_a_head_that_the_poses_move_has_the_information_of_one_placed_there(ball_head):
    head, plan = Head(petlens.Regions(ball_head[0]), *ball_head[1:]), petlens.Plan(1e6, 0, directions=112)
    model, pose = petlens.SystemModel.planned(RING), np.array([8, 0, 17, 0, 0.15, 0])
    posed = replace(model, poses=petlens.Poses(np.zeros(1), np.ones(1), pose[None]))
    still, moved, placed = (
        np.diag(analyse(*each, plan).fisher)
        for each in ((head, model), (head, posed), (head.moved(to_matrices(pose)), model))
    )
    np.testing.assert_allclose(moved, placed, rtol=0.03)
    assert np.abs(moved / still - 1).max() > 0.08


def test_the_bias_of_a_slab_that_moves_out_of_its_label():
    """Half of the time 3 mm to either side, a slab of 20 mm keeps 17 of them, and takes 3 of the background."""
    grid = Grid.centred((120, 12, 12), 0.5, np.zeros(3))
    x, y, z = np.abs(grid.coordinates_mm())
    image, labels = Volume(1 + 3 * (x < 10).astype("f4"), grid.affine), (x < 10) & (y < 2) & (z < 2)
    poses = to_matrices([[5, 0, 0, 0, 0, 0], [11, 0, 0, 0, 0, 0]]), np.full(2, 0.5)
    (found,) = bias_uncorrected(image, petlens.Regions(image.holding(labels.astype("i4"))), *poses)
    assert found == pytest.approx((17 * 4 + 3) / 80 - 1, abs=0.008)


def test_tissues_are_told_by_name():
    expected = {
        "Left_Cerebellum_White_Matter": "white matter",
        "Right_PHG_parahippocampal_gyrus": "cortex",
        "Left_Ventral_DC": "brain stem",
        "4th Ventricle": "fluid",
        "Right Accumbens Area": "caudate",
        "Hippocampus_L": "hippocampus",
        "Left_vessel": "outside",
        "Cerebelum_Crus1_L": "cerebellum",
        "LeftThalamus": "thalamus",
        "Subcallosal Cortex": "cortex",
        "FrontalHorn R": "fluid",
    }
    labels = Volume(np.arange(1, 13, dtype="i4").reshape(3, 2, 2), np.eye(4))
    assert tissues_of(petlens.Regions(labels, dict(enumerate(expected, 1)))) == [*expected.values(), "unknown"]


def test_a_study_from_the_command_line(still, tmp_path, capsys, refused):
    line = (
        f"detect --labels {still}/labels.nii.gz --names {still}/names.tsv --scanner mmr --directions 28 -o {tmp_path}"
    )
    options = "--tracer Amyloid --start 1h --duration 10min --test-retest 5% --contrast 3% --scatter-fraction 0"
    assert main(f"{line} {options}".split()) == 0
    said, table = capsys.readouterr().out, pd.read_csv(tmp_path / "regions.tsv", sep="\t").set_index("name")
    assert "from 60 to 70 minutes" in said and "scanned twice" in said and "of grey matter" in said
    assert table.loc["left white matter", "uptake"] > table.loc["left frontal cortex", "uptake"] > 3000
    assert table["in_headlines"][["left white matter", "left putamen"]].tolist() == [0, 1]
    assert table["subjects_needed"].min() >= 24 and (tmp_path / "figures/subjects.png").exists()
    assert petlens.load(tmp_path).protocol.start_s == 3600
    for options, cause in {
        "--tracer fdg --start 40 --duration 20": "are in seconds",
        "--tracer fdg --start 40": "are in seconds",
        "--tracer fdg --events 1M --dose-mbq 100": "cannot go with --dose-mbq",
        f"--activity {still}/activity.nii.gz --dose-mbq 100": "lacks --start, --duration, --isotope, --suv",
        f"--activity {still}/activity.nii.gz": "give --events, or a protocol",
        "--tracer fdg --suv 500": "times the dose",
        "--tracer fdg --sensitivity 900": "perfect detectors",
        "--tracer fdg --between-subject 10": "between 0.001 and 0.99",
        "--tracer dopa": "choose from fdg",
    }.items():
        assert cause in refused(*f"{line} {options}".split())


def test_small_and_strong_changes_have_answers_or_none(ball_head):
    result = planned(ball_head, subregion_ml=50, contrast=0.5)
    assert result.table["hidden_contrast"].isna().all()
    assert "in a typical region" in result.verdicts[0] and "nan" not in result.verdicts[0]
    ratios = result.table["region_detectable_contrast"] * np.sqrt(result.table["information"])
    np.testing.assert_allclose(ratios, stats.norm.ppf(0.8) + stats.norm.ppf(0.95), rtol=0.01)
    assert planned(ball_head, contrast=0.5).table["taylor_risk"].isna().all()


def test_unlabelled_neighbours_widen_a_regions_error(ball_head):
    """One ball alone has no other region to be confused with, but its rim is unknown all the same."""
    row = planned((ball_head[0].holding(ball_head[0].data % 2), *ball_head[1:])).table.iloc[0]
    assert row["information_others_unknown"] == pytest.approx(row["information"])
    assert 1.2 < row["standard_error"] * np.sqrt(row["information"]) < 3


def test_a_need_that_nothing_meets_counts_as_the_largest():
    def median(doses, information=(1, 1, 1, 1, 1)):
        rows = {"dose_needed_mbq": doses, "sub_information": information, "in_headlines": 1}
        return typical(pd.DataFrame(rows), "dose_needed_mbq")

    assert median([50, 100, 400, np.nan, np.nan]) == 400
    assert np.isnan(median([150, 200, np.nan, np.nan, np.nan]))
    assert median([50, 100, 400, np.nan, np.nan], [1, 1, 1, np.nan, 0]) == 100
