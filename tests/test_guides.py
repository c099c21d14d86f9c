"""The library guide's code, run as written. The other guides are followed in test_studies.py."""

import re

import numpy as np
import pytest
from manual import blocks, follow

import petlens
from petlens.imaging.resampling import region_means, resample, smooth
from petlens.io.images.nifti import read_nifti
from petlens.io.scanner_file import read_scanner


@pytest.fixture(scope="module")
def practice(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("guides"))
        follow("index.md")
        yield folder


def test_the_motion_example(practice):
    assert len(follow("correct.md")["found"].poses) == 6


def example(number):
    code, names = blocks("library.md", "python")[number], {}
    assert len(code.splitlines()) < 40
    assert set(re.findall(r"petlens\.(\w+)", code)) <= set(petlens.__all__) and "._" not in code
    exec(code, names)
    return names


def test_the_penalised_image_is_nearer_the_truth_than_a_plain_one(practice):
    made = example(0)
    likelihood, plain = made["likelihood"], made["start"]
    for part in likelihood.subsets(4) * 6:
        plain = plain * (part.gradient(plain) + part.sensitivity) / part.sensitivity
    truth = resample(smooth(read_nifti(practice / "practice/activity.nii.gz"), 5), likelihood.grid).data[..., 15:]
    penalised, unpenalised = (np.corrcoef(x[..., 15:].ravel(), truth.ravel())[0, 1] for x in (made["x"], plain))
    assert made["gained"] > 0 and penalised > unpenalised + 0.05
    x, change = np.random.default_rng(0).uniform(1, 2, (2, 5, 5, 5))
    slope = (made["prior"](x + 1e-6 * change)[0] - made["prior"](x)[0]) / 1e-6
    assert np.vdot(made["prior"](x)[1], change) == pytest.approx(slope, rel=1e-3)


@pytest.mark.long
def test_the_denoised_image_passes_its_audit(practice):
    assert example(1)["audited"].findings.empty


@pytest.mark.long
def test_the_helmet_gives_the_true_regional_pattern(practice):
    made = example(2)
    regions, found = made["image"].regions, made["image"].tacs.to_numpy()[0, 2:]
    ratios = found / region_means(smooth(read_nifti(practice / "practice/activity.nii.gz"), 10), regions)
    np.testing.assert_allclose(ratios[regions.volumes_ml > 30], np.median(ratios), rtol=0.12)
    assert made["plan"].table.groupby("scanner")["hidden_contrast"].median().between(0.02, 0.2).all()


def test_the_example_scanner(tmp_path):
    (tmp_path / "mine.toml").write_text(blocks("scanners.md", "toml")[0], encoding="utf-8")
    assert read_scanner(tmp_path / "mine.toml").live.sum() == 38 * 288
