import numpy as np
import pandas as pd
import pytest
from makers import restored

import petlens
from petlens.auditing.sizes import true_size
from petlens.core.poses import to_matrices
from petlens.imaging.balls import ball_means
from petlens.imaging.resampling import sample, smooth
from petlens.io.images.nifti import read_nifti, write_nifti

LEFT_PUTAMEN_MM, RIGHT_THALAMUS_MM = np.array([-27.0, 9, 2]), np.array([11.0, -13, 4])


def audit(folder, image, **options):
    return petlens.audit(
        folder / "scan.l",
        image,
        mumap=folder / "mumap.nii.gz",
        poses=folder / "true_pose.tsv",
        align_mumap=False,
        **options,
    )


def test_an_honest_image_passes_though_smoothed_scaled_and_shifted(moving):
    truth = read_nifti(moving / "activity.nii.gz")
    image = restored(smooth(truth.holding(truth.data * 3e4), 7), "LIA").moved(to_matrices([0, 4, 0, 0, 0, 0]))
    result = audit(moving, image, spots_mm=[(25, -30, 35)])
    assert result.findings.empty
    assert f"would have shown an error of {result.frames['findable'][0]:.0%}" in result.verdicts[0]
    assert 0.8 < result.spread < 1.1
    assert result.shift_mm == pytest.approx(4, abs=0.7)
    assert "misregistered" in result.verdicts[0]
    assert result.spots[0]["verdict"] == "below what this scan can show"


@pytest.mark.long
def test_an_invented_and_an_erased_lesion(moving, tmp_path):
    truth = read_nifti(moving / "activity.nii.gz")
    invented, erased = (
        np.linalg.norm(truth.grid.coordinates_mm() - at[:, None, None, None], axis=0) < 7.8
        for at in (LEFT_PUTAMEN_MM, RIGHT_THALAMUS_MM)
    )
    image = truth.holding(truth.data * (1 + 0.9 * invented - 0.6 * erased).astype("f4"))
    options = {
        "labels": moving / "labels.nii.gz",
        "names": moving / "names.tsv",
        "align_labels": False,
        "contrast": 0.5,
    }
    result = audit(moving, image, spots_mm=[LEFT_PUTAMEN_MM, LEFT_PUTAMEN_MM * (-1, 1, 1)], **options)
    findings = pd.read_csv(result.save(tmp_path) / "findings.tsv", sep="\t")
    pd.testing.assert_frame_equal(petlens.load(tmp_path).findings, findings)
    assert [spot["verdict"] for spot in petlens.load(tmp_path).spots] == [spot["verdict"] for spot in result.spots]
    assert findings["region"].tolist() == ["left putamen", "right thalamus"]
    assert np.linalg.norm(findings[["x", "y", "z"]].to_numpy() - [LEFT_PUTAMEN_MM, RIGHT_THALAMUS_MM], axis=1).max() < 6
    assert np.sign(findings["z_score"]).tolist() == [-1, 1]
    assert findings["contrast"][0] == pytest.approx(1 / 1.9 - 1, abs=0.15)
    true, shown = (sample(ball_means(each, 2), findings[["x", "y", "z"]].to_numpy()) for each in (truth, image))
    assert pd.Series(true / shown - 1).between(findings["contrast_low"], findings["contrast_high"]).all()
    assert [spot["verdict"] for spot in result.spots] == ["contradicted", "supported"]


@pytest.mark.long
def test_each_frame_is_tested_by_its_own_events(brief, tmp_path):
    truth = read_nifti(brief / "activity.nii.gz")
    ball = np.linalg.norm(truth.grid.coordinates_mm() - LEFT_PUTAMEN_MM[:, None, None, None], axis=0) < 9
    frames = np.stack([truth.data * 0, truth.data * 7, truth.data * (1 + 3 * ball)], -1).astype("f4")
    write_nifti(image := tmp_path / "dynamic.nii", truth.holding(frames))
    with pytest.raises(petlens.InputError, match="3 frames, and times are known for 1"):
        audit(brief, image)
    result = petlens.load(audit(brief, image, frames="0.2,4.8,5").save(tmp_path / "out"))
    assert result.frames["findings"].fillna(-1).tolist() == [-1, 0, 1]
    assert result.findings[["frame_start", "frame_end"]].to_numpy().tolist() == [[5, 10]]
    assert np.abs(result.z.data).max((0, 1, 2)).argsort().tolist() == [0, 1, 2]
    assert "1 had too few counts" in result.verdicts[0]


@pytest.mark.parametrize("mean", [3, 4.5, 6, 9])
def test_intervals_cover_the_size_of_a_picked_peak(mean):
    """A Gaussian bump in smooth noise, on voxels fine enough for its peak to wander."""
    random, sigma = np.random.default_rng(0), 2.0
    bump = mean * np.exp(-((np.indices((9, 9, 9)) - 4) ** 2).sum(0) / (4 * sigma**2)).ravel()
    places = np.indices((9, 9, 9)).reshape(3, -1).T
    covariance = np.exp(-((places[:, None] - places) ** 2).sum(2) / (4 * sigma**2))
    noise = random.multivariate_normal(0 * bump, covariance, 12_000, method="eigh", check_valid="ignore")
    peaks = (bump + noise).max(1)
    size, low, high = np.array([true_size(peak, 5) for peak in peaks[peaks > 5][:400]]).T
    assert ((low < mean) & (mean < high)).mean() > 0.93
    assert np.median(high - low) < 7
    assert abs(np.median(size) - mean) < 1
