"""Values mean what their unit says, and the outputs state what was done."""

import json
import shutil
import subprocess

import nibabel as nib
import numpy as np
import pydicom
import pytest
from makers import copy_of, words_of

import petlens
from petlens import InputError
from petlens.core.volume import Volume
from petlens.operators import host

COARSE = {"voxel_mm": 8.0, "iterations": 1}
TIME_TAG = 0x80000000
NAME, HALF_LIFE = "isotope name:=F-18", "isotope gamma halflife (sec):=6586.2"


def total(result):
    return result.image.data.sum(dtype=float) * result.image.grid.voxel_ml


def program(name):
    return shutil.which(name) or pytest.skip(f"needs {name}, the peer")


@pytest.fixture(scope="module")
def plain(still):
    return petlens.recon(still / "scan.l", **COARSE)


@pytest.mark.parametrize("background", [0, 300])
def test_a_frame_that_spans_the_arrival_is_the_mean_over_all_of_it(still, plain, tmp_path, background):
    """Six quiet seconds, with a few prompts and delayeds or none, come before the scan's three."""
    words = words_of(header := copy_of(still, tmp_path))
    is_tag, random = words >> 29 == 0b100, np.random.default_rng(0)
    stray = random.choice(words[~is_tag & (words >> 30 == 0)], background) | (np.arange(background) % 2 << 30)
    quiet = np.insert(TIME_TAG + np.arange(6000), np.sort(random.integers(1, 6000, background)), stray)
    np.concatenate([quiet, words + 6000 * is_tag]).astype("<u4").tofile(tmp_path / "scan.l")
    result = petlens.recon(header, start_s=0, stop_s=9, **COARSE)
    assert total(result) == pytest.approx(total(plain) / 3, rel=0.02)


@pytest.mark.parametrize(
    ("name", "half_life_s"), [("C-11", 1222), ("Ge-68", 2.341e7), ("Cu-64", 45720), ("Zr-89", 282280)]
)
def test_an_isotope_brings_its_own_half_life(still, tmp_path, name, half_life_s):
    header = copy_of(still, tmp_path, (NAME, f"isotope name:={name}"), (HALF_LIFE, ""))
    assert petlens.read_scan(header).acquisition.half_life_s == pytest.approx(half_life_s, rel=0.002)


@pytest.mark.parametrize(("half_life", "cause"), [("1221.8", "that of C-11"), ("109.77", "F-18 in minutes")])
def test_a_half_life_that_contradicts_the_isotope_is_refused(still, tmp_path, refused, half_life, cause):
    assert cause in refused("info", copy_of(still, tmp_path, ("6586.2", half_life)))


@pytest.mark.long
def test_a_calibration_from_fluorine_serves_other_isotopes(still, tmp_path):
    """The same counts come from more decays of an isotope that emits fewer positrons."""
    options = {"mumap": still / "mumap.nii.gz", "align_mumap": False, "calibration": 50, **COARSE}
    gallium = copy_of(still, tmp_path, (NAME, "isotope name:=Ga-68"), ("6586.2", "4063"))
    ratio = total(petlens.recon(gallium, **options)) / total(petlens.recon(still / "scan.l", **options))
    assert ratio == pytest.approx(0.967 / 0.889, rel=0.003)


def test_a_calibration_needs_the_isotope(still, tmp_path):
    header = copy_of(still, tmp_path, (NAME, ""), (HALF_LIFE, ""))
    with pytest.raises(InputError, match="isotope`"):
        petlens.recon(header, mumap=still / "mumap.nii.gz", calibration=50, **COARSE)


def test_the_matched_reference_regions_are_listed(still):
    labels = nib.load(still / "labels.nii.gz")
    x, _, z = Volume(np.asarray(labels.dataobj), labels.affine).grid.coordinates_mm()
    freesurfer = np.select([(x < 0) & (z < 0), x < 0, z < 0], [7, 8, 46], 47) * (np.abs(x) < 20) * (np.abs(z) < 20)
    names = {7: "Left-Cerebellum-White-Matter", 8: "Left-Cerebellum-Cortex"}
    names |= {46: "Right-Cerebellum-White-Matter", 47: "Right-Cerebellum-Cortex"}
    given = {"labels": Volume(freesurfer * (np.asarray(labels.dataobj) > 0), labels.affine), "names": names}
    result = petlens.recon(still / "scan.l", **given, align_labels=False, reference_region=["*cerebellum*"], **COARSE)
    assert all(name in " ".join(result.verdicts) for name in names.values())
    assert result.sidecar["ReferenceRegions"] == list(names.values())
    assert result.regions.choose("*cerebellum*cortex").tolist() == [False, True, False, True]


def test_a_sparse_frame_states_the_updates_really_made(still, tmp_path, monkeypatch):
    shapes, update = [], host.update
    monkeypatch.setattr(host, "update", lambda x, *more: shapes.append(x[host.INSIDE].shape) or update(x, *more))
    result = petlens.recon(still / "scan.l", stop_s=1.2, voxel_mm=3, iterations=1, smooth_mm=4)
    made, sidecar = shapes.count(result.image.grid.shape), result.sidecar
    stated = dict(zip(sidecar["ReconMethodParameterLabels"], sidecar["ReconMethodParameterValues"]))
    assert sidecar["Prompts"][0] == pytest.approx(200_000, rel=0.05)
    assert stated["subsets"] * stated["iterations"] == stated["updates"] == made
    page = (result.save(tmp_path) / "report.html").read_text()
    assert f"{made} updates on 3 mm voxels" in page
    for label in ("start_smoothing_fwhm", "line_dither_fwhm", "axial_end_smoothing_fwhm"):
        assert f"by {stated[label]:g} mm" in page


@pytest.mark.long
def test_an_audit_takes_the_reference_position_from_the_image(brief, tmp_path):
    """The first second is about 6 mm from the mean of the first ten, which is the default reference."""
    given = {"mumap": brief / "mumap.nii.gz"}
    poses = brief / "true_pose.tsv"
    out = petlens.recon(brief / "scan.l", poses, reference_s=(0, 1), voxel_mm=4, iterations=1, **given).save(tmp_path)
    result = petlens.audit(brief / "scan.l", out / "pet.nii.gz", **given)
    assert result.shift_mm < 1.5
    assert not result.misregistered


@pytest.fixture(scope="module")
def series(still, tmp_path_factory):
    """Three frames in Bq/mL as DICOM, of 200 MBq that were injected into 80 kg 30 minutes before the scan."""
    lines = [
        "%study date (yyyy:mm:dd):=2024:03:01",
        "%study time (hh:mm:ss GMT+00:00):=10:30:00",
        "%tracer injection date (yyyy:mm:dd):=2024:03:01",
        "%tracer injection time (hh:mm:ss GMT+00:00):=10:00:00",
        "tracer activity at time of injection (Bq):=2e8",
        "patient weight (kg):=80",
    ]
    header = copy_of(still, folder := tmp_path_factory.mktemp("series"), (NAME, "\n".join([NAME, *lines])))
    options = {"mumap": still / "mumap.nii.gz", "align_mumap": False, "calibration": 3, "dicom": True, **COARSE}
    result = petlens.recon(header, frames="0:1,1:1.5,1.5:3", **options)
    return result, result.save(folder / "out") / "dicom"


def test_dicom_passes_dciodvfy(series):
    for path in sorted(series[1].iterdir())[::10]:
        said = subprocess.run([program("dciodvfy"), path], capture_output=True, text=True, check=False).stderr
        assert said.startswith(("PETImage", "Warning"))
        assert "Error" not in said, said


def test_dcm2niix_recovers_the_frames(series, tmp_path):
    subprocess.run([program("dcm2niix"), "-o", tmp_path, "-f", "back", series[1]], capture_output=True, check=True)
    sidecar, image = json.loads((tmp_path / "back.json").read_text()), nib.load(tmp_path / "back.nii")
    assert (sidecar["FrameTimesStart"], sidecar["FrameDuration"]) == ([0, 1, 1.5], [1, 0.5, 1.5])
    back = nib.as_closest_canonical(image)
    np.testing.assert_allclose(back.affine, series[0].image.affine, atol=1e-3)
    np.testing.assert_allclose(back.get_fdata(), series[0].image.data, atol=1e-3 * series[0].image.data.max())


def test_a_viewer_can_compute_suv(series):
    """As QIBA's vendor-neutral recipe does."""
    dataset = pydicom.dcmread(sorted(series[1].iterdir())[10])
    drug, hours = dataset.RadiopharmaceuticalInformationSequence[0], pydicom.valuerep.TM
    start, injection = hours(dataset.SeriesTime), hours(drug.RadiopharmaceuticalStartTime)
    waited_s = 3600 * (start.hour - injection.hour) + 60 * (start.minute - injection.minute)
    left_bq = drug.RadionuclideTotalDose * 2 ** (-waited_s / drug.RadionuclideHalfLife)
    assert (dataset.Units, dataset.DecayCorrection) == ("BQML", "START")
    assert 1000 * dataset.PatientWeight / left_bq == pytest.approx(80_000 / (2e8 * 0.5 ** (30 / 109.77)))
