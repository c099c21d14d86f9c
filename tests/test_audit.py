import numpy as np
import pandas as pd
import pytest
from makers import restored

import petlens
from petlens.core.poses import to_matrices
from petlens.imaging.resampling import smooth
from petlens.io.images.nifti import read_nifti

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
    assert 0.85 < result.z.data[result.z.data != 0].std() < 1.2
    assert result.shift_mm == pytest.approx(4, abs=0.7)
    assert "misregistered" in result.verdicts[0]
    assert result.spots[0]["verdict"] == "below what this scan can show"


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
    assert [spot["verdict"] for spot in result.spots] == ["contradicted", "supported"]
