"""What goes into published numbers besides the fit: calibration, injection, frames and statistics."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from makers import copy_of

import petlens
from petlens import InputError
from petlens.core.isotopes import named
from petlens.core.naming import sided_pairs
from petlens.core.scan import Acquisition
from petlens.core.volume import Grid, Volume
from petlens.imaging.resampling import smooth
from petlens.io.bids import find_scans
from petlens.io.injection import described_by
from petlens.io.site_file import write_site
from petlens.quantification.asymmetry import asymmetries
from petlens.quantification.errors import ratios_to_last
from petlens.quantification.phantom import uniform_level
from petlens.simulation.head import synthetic_head
from petlens.workflows.arguments.windows import windows_of
from petlens.workflows.results.regional import Regional


@pytest.mark.long
def test_a_phantom_calibrates_another_of_half_its_activity_and_another_isotope(tmp_path):
    """The simulator scales a phantom to its prompts, so half the rate is half the annihilations."""
    grid = Grid.centred((50, 50, 50), 4.0, np.zeros(3))
    x, y, z = grid.coordinates_mm()
    water = Volume(((np.hypot(x, y) < 80) & (np.abs(z) < 80)).astype("f4"), grid.affine)
    given = {"mumap": water.holding(water.data * 0.096), "align_mumap": False}
    for name, rate in {"full": 300e3, "half": 150e3}.items():
        options = {"still": True, "duration_s": 2, "prompts_per_s": rate, "seed": int(rate)}
        petlens.simulate(activity=water, mumap=given["mumap"], **options).save(tmp_path / name)
    site = petlens.calibrate(tmp_path / "full/scan.l", concentration=5000, **given).save(tmp_path / "site")
    scan = petlens.read_scan(tmp_path / "half/scan.l", isotope="Ga-68")
    result = petlens.recon(scan, site=site, voxel_mm=6, iterations=1, **given)
    inside = np.linalg.norm(result.image.grid.coordinates_mm(), axis=0) < 60
    assert result.image.data[inside].mean() == pytest.approx(2500 * 0.967 / 0.889, rel=0.04)
    assert result.sidecar["DoseCalibrationFactor"] == petlens.load(site).site.calibration


def test_a_head_is_no_phantom():
    with pytest.raises(InputError, match="no uniform phantom"):
        uniform_level(smooth(synthetic_head().activity, 5), (-130, 130), 10**7)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"scanner": "signa"}, "of the scanner 'signa'"),
        ({"norm": True}, "give --norm"),
        ({"calibration": -1.0}, "positive"),
        ({"calibration": "3"}, "calibration is missing or wrong"),
    ],
)
def test_a_site_file_that_does_not_serve_the_scan_is_refused(still, tmp_path, refused, change, cause):
    write_site(tmp_path / "site.toml", replace(petlens.Site("mmr", 32256, False, 3.0), **change))
    assert cause in refused("recon", still, "--site", tmp_path / "site.toml", "-o", tmp_path / "out")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--merge vermis=*cerebellum", "already a region"),
        ("--merge deep=", "needs a name and some regions"),
        ("--merge deep=*pallidum", "no region is called"),
        ("--frames 2x1 --frames-from injection", "--injection"),
        ("--frames 2x1 --frames-from injection --injection -60", "all lie outside"),
        ("--dose-mbq 185000000", "--dose-mbq must be between"),
        ("--t1-transform {0}/names.tsv", "not a transform"),
    ],
)
def test_options_that_cannot_be_served_are_refused(still, tmp_path, refused, options, cause):
    labels = "--labels", still / "labels.nii.gz", "--names", still / "names.tsv"
    assert cause in refused("recon", still, *labels, *options.format(still).split(), "-o", tmp_path)


def test_frames_from_the_injection_are_cut_to_the_data(still):
    scan = petlens.read_scan(still, injection_s=-5)
    np.testing.assert_allclose(windows_of(scan, None, None, "2x2,3,10", "injection"), [[0, 2], [2, 3]])


def described(tmp_path, own, injection_s=None, **content):
    (tmp_path / "pet.json").write_text(json.dumps(content))
    return described_by(own, tmp_path / "pet.json", injection_s, False)


def test_a_sidecar_is_put_on_the_scans_clock_or_refused(tmp_path):
    times = {
        "TimeZero": "13:00:00",
        "ScanStart": 2400,
        "InjectionStart": 0,
        "FrameTimesStart": 2400,
        "FrameDuration": 60,
    }
    own = Acquisition(named("F-18"), injection_s=-2430, start_gmt_s=12 * 3600 + 2400)
    assert described(tmp_path, own, **times) == replace(own, injection_s=-2400, frames_s=((0, 60),))
    assert described(tmp_path, own, -10, **times) == replace(own, injection_s=-10, frames_s=((0, 60),))
    for wrong, cause in (
        (replace(own, injection_s=-2000), "mend the sidecar"),
        (replace(own, injection_s=None, start_gmt_s=13 * 3600 + 30), "not when this scan began"),
        (replace(own, isotope=named("C-11")), "names F-18 and the scan C-11"),
    ):
        with pytest.raises(InputError, match=cause):
            described(tmp_path, wrong, TracerRadionuclide="F18", **times)
    with pytest.raises(InputError, match="InjectedRadioactivityUnits"):
        described(tmp_path, own, InjectedRadioactivity=185)


def test_real_sidecars_are_read(shared):
    found = [described_by(Acquisition(), path, None, False) for path in sorted(shared.glob("data/bids/pet*_pet.json"))]
    assert [each.isotope.name for each in found] == ["C-11", "C-11", "F-18"]
    assert (found[1].injected_bq, len(found[1].frames_s), found[1].frames_s[-1]) == (462e6, 48, (6660, 7260))


def test_a_frame_that_the_injection_falls_in_keeps_its_integral(tmp_path):
    columns = {"frame_start": [0, 10, 30], "frame_end": [10, 30, 60], "index": 1, "name": "a", "volume_ml": 1}
    table = pd.DataFrame(columns | {"mean": [0, 6, 9], "activity": [0, 6, 9], "mean_se": [0.01, 2, 1]})
    sidecar = {"InjectionStart": 15, "Units": "cps/mL", "LiveTime": [10, 20, 30], "Prompts": [1, 50, 900]}
    for name, write in Regional(table, None, pd.DataFrame(), None).files(sidecar).items():
        write(tmp_path / name.removeprefix("kinetics/"))
    assert pd.read_csv(tmp_path / "activity_tacs.tsv", sep="\t").to_numpy().tolist() == [[0, 15, 8], [15, 45, 9]]
    np.testing.assert_allclose(pd.read_csv(tmp_path / "weights.tsv", sep="\t")["weights"], [(15 / 40) ** 2, 1])


def test_bids_finds_the_t1_the_fullest_sidecar_and_the_weight(still, tmp_path):
    copy_of(still, tmp_path / "sourcedata/sub-01/ses-b/pet")
    for name, content in {
        "sub-01/ses-a/anat/sub-01_ses-a_T1w.nii.gz": "",
        "sub-01/ses-b/pet/sub-01_ses-b_trc-a_rec-acstat_pet.json": '{"FrameTimesStart": [0]}',
        "sub-01/ses-b/pet/sub-01_ses-b_trc-a_rec-dyn_pet.json": '{"FrameTimesStart": [0, 1]}',
        "participants.tsv": "participant_id\tweight\nsub-02\t80\nsub-01\t61.5\n",
        "participants.json": '{"weight": {"Units": "kg"}}',
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    (scan,) = find_scans(tmp_path, (), (), (), None)
    for name in ("sub-01/ses-b/anat/sub-01_T1w.nii", "derivatives/x/sub-01/anat/sub-01_seg-nuclei_dseg.nii"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    assert "t1" not in find_scans(tmp_path, (), (), (), None)[0].files  # the labels could be of either session's
    assert (scan.files["t1"].name, scan.files["pet_json"].name[19:], scan.weight_kg) == (
        "sub-01_ses-a_T1w.nii.gz",
        "rec-dyn_pet.json",
        61.5,
    )


def test_sides_are_paired_as_atlases_spell_them():
    names = ["ctx-rh-insula", "Left-Putamen", "ctx-lh-insula", "Right-Putamen", "Hippocampus_R", "Hippocampus_L"]
    assert sided_pairs([*names, "LeftPole", "Vermis"]) == [(1, 3), (2, 0), (5, 4)]


def test_errors_of_ratios_and_asymmetries_are_the_spread_of_drawn_values():
    random, names = np.random.default_rng(0), [f"{side} {n}" for n in range(20) for side in ("left", "right")]
    mixing, true = 0.03 * (np.eye(40) + 0.15 * random.normal(size=(40, 40))), np.repeat(random.uniform(1, 3, 20), 2)
    drawn, covariance = true + random.normal(size=(1000, 40)) @ mixing.T, mixing @ mixing.T
    np.testing.assert_allclose(ratios_to_last(true, covariance)[1], (drawn / drawn[:, -1:]).std(0), 0.08, 1e-9)
    tables = [asymmetries(names, values, covariance) for values in drawn]
    np.testing.assert_allclose(np.std([table["z"] for table in tables], axis=0), 1, 0.08)
    assert 0.03 < np.mean([table["p"].min() < 0.05 for table in tables]) < 0.07
