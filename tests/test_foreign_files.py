"""Files as scanners and other programs really write them."""

import json
import sys

import nibabel as nib
import numpy as np
import pytest
from makers import dicom_bytes, write_slices
from scipy import ndimage
from scipy.spatial.transform import Rotation

import petlens
from petlens import InputError, PoseFile, Volume
from petlens.core.poses import brain_points_mm, displacement_mm, to_matrices
from petlens.imaging.realignment import Realigner
from petlens.io.images.mr import read_mr
from petlens.io.images.nifti import read_nifti, write_nifti
from petlens.io.images.volumes import read_image
from petlens.io.poses.realignments import read_realignment
from petlens.io.scans import read_norm
from petlens.io.tables.region_tables import read_names, read_uptake

PARAMETERS = "trans_x\ttrans_y\ttrans_z\trot_x\trot_y\trot_z"


def error_mm(found, expected, volume):
    return displacement_mm(np.array(found), np.array(expected), brain_points_mm(volume.grid.centre_mm)).max()


def test_the_bf_is_read_though_the_dcm_holds_a_stub(shared, sample, tmp_path):
    norm = shared / "data/mmr/norm.n"
    for stem, header, data in (("list", sample, sample.with_suffix("")), ("norm", norm.with_suffix(".n.hdr"), norm)):
        tags = {"x00291010": header.read_bytes(), "x7FE11010": data.read_bytes()[:10_240]}
        (tmp_path / f"{stem}.dcm").write_bytes(dicom_bytes(**tags))
        (tmp_path / f"{stem}.bf").write_bytes(data.read_bytes())
    found = petlens.info(tmp_path / "list.dcm")
    assert (found.duration_s, found.prompts) == (0.613, petlens.info(sample).prompts)
    np.testing.assert_equal(read_norm(tmp_path / "norm.dcm").tables, read_norm(norm).tables)


def test_fmriprep_25_confounds_hold_the_transposed_rotation(tmp_path, ball_head):
    """The table is made from FSL matrices by the formula that fMRIPrep's FSLMotionParams states."""
    volume, func = ball_head[1], tmp_path / "sub-01/func"
    func.mkdir(parents=True)
    write_nifti(image := tmp_path / "boldref.nii", volume)
    matrix = to_matrices([2, -1, 3, 0.06, -0.05, 0.07])
    np.savetxt(tmp_path / "right.mat", matrix)
    centre_mm, turn = np.array(ndimage.center_of_mass(volume.data)) * 2, matrix[:3, :3].T
    row = [*(matrix[:3, 3] - turn @ centre_mm + centre_mm), *Rotation.from_matrix(turn).as_euler("XYZ")]
    np.savetxt(
        table := func / "sub-01_desc-confounds_timeseries.tsv", [row], delimiter="\t", header=PARAMETERS, comments=""
    )
    with pytest.raises(InputError, match=r"xfm\.txt"):
        read_realignment(table, image=image)
    np.savetxt(table, [row], "%g", "\t", header=PARAMETERS, comments="")
    with pytest.raises(InputError, match=r"xfm\.txt"):
        read_realignment(table, image=image)
    about = {"GeneratedBy": [{"Name": "fMRIPrep", "Version": "25.1.3"}]}
    (tmp_path / "dataset_description.json").write_text(json.dumps(about))
    found, right = (read_realignment(path, image=image) for path in (table, tmp_path / "right.mat"))
    assert error_mm(found, right, volume) < 0.05


def test_afnis_six_columns_on_an_oblique_grid(shared, tmp_path):
    """The rows are those of AFNI 25.0's 3dvolreg, for two copies of this image that were moved by known poses."""
    volume = read_nifti(shared / "data/transforms/known/ref-oblique.nii.gz").moved(to_matrices([9, 0, 5, 0.3, 0, 0.15]))
    write_nifti(tmp_path / "image.nii", volume)
    rows = "-4.2586 2.5196 -1.1918 -3.4251 1.7561 0.3949\n-0.5091 -3.0052 3.7515 0.3978 -0.3288 2.6956\n"
    (tmp_path / "motion.1D").write_text(rows)
    true = to_matrices([[2, -1, 3, 0.05, -0.04, 0.06], [-1, 2, 1, -0.06, 0.05, 0.03]])
    assert error_mm(read_realignment(tmp_path / "motion.1D", image=tmp_path / "image.nii"), true, volume) < 0.05


def test_petprep_hmc_turns_about_the_corner(cases):
    folder = cases / "petprep_hmc_rotation_centre"
    image, times = folder / "reference.nii.gz", folder / "pet.json"
    found, right = (
        PoseFile(folder / name, image=image, times=times).read().matrices
        for name in ("sub-01_desc-confounds_timeseries.tsv", "right.mat")
    )
    assert error_mm(found, right, read_nifti(image)) < 0.01


def test_a_segmented_series_needs_its_time_per_volume(cases):
    folder = cases / "segmented_asl_time"
    with pytest.raises(InputError, match="tr_s`"):
        read_mr([folder / "asl.nii.gz"])
    series = read_mr([folder / "asl.nii.gz"], 13.93)
    found = list(map(Realigner(series.volumes[0]).pose, series.volumes[1::2]))
    true = petlens.PoseFile(folder / "true_steps.tsv").read().at((series.onset_s + series.duration_s / 2)[1::2])
    assert error_mm(found, to_matrices(true), series.volumes[0]) < 0.5


@pytest.mark.parametrize("dropped", ["RepetitionTimePreparation", "MRAcquisitionType"])
def test_a_segmented_series_is_known_by_less(cases, tmp_path, dropped):
    sidecar = json.loads((cases / "segmented_asl_time/asl.json").read_text()) | {"RepetitionTimeExcitation": 0.03}
    (tmp_path / "asl.json").write_text(json.dumps({key: value for key, value in sidecar.items() if key != dropped}))
    (tmp_path / "asl.nii.gz").symlink_to(cases / "segmented_asl_time/asl.nii.gz")
    with pytest.raises(InputError, match="tr_s`"):
        read_mr([tmp_path / "asl.nii.gz"])


def test_poses_do_not_follow_the_contrast_of_an_asl_series(cases):
    first, *later = read_mr([cases / "multi_delay_asl_false_motion/asl.nii.gz"]).volumes
    found = [np.eye(4), *map(Realigner(first).pose, later)]
    assert max(error_mm(found[row], found[row + 1], first) for row in (1, 3, 5)) < 0.4


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"EchoTime": 40, "ImageType": ["ORIGINAL", "PRIMARY", "M"]}, "a later echo"),
        ({"EchoTime": 15, "ImageType": ["ORIGINAL", "PRIMARY", "P"]}, "a phase image"),
        ({"EchoTime": 15, "ImageType": ["ORIGINAL", "PRIMARY", "M", "MOCO"]}, "already realigned"),
    ],
)
def test_only_the_first_echos_unaligned_magnitude_gives_poses(tmp_path, ball_head, fields, why):
    volume, times = ball_head[1].holding(ball_head[1].data * 100), ["120000", "120002"]
    write_slices(tmp_path / "wanted", [volume] * 2, times, EchoTime=15)
    write_slices(tmp_path / "other", [volume.holding(volume.data / 2)] * 2, times, **fields)
    series = read_mr([tmp_path])
    assert [each.data.max() for each in series.volumes] == [400, 400]
    assert why in series.notes[0]


@pytest.mark.parametrize(
    ("case", "twin"), [("enhanced_pet_dicom", "same_as_mr_class"), ("jpeg_lossless_dicom", "uncompressed")]
)
def test_enhanced_and_compressed_dicom(cases, case, twin):
    if case.startswith("jpeg") and sys.version_info >= (3, 15):
        pytest.skip("python-gdcm, the decoder, has no wheel for this Python")
    found, expected = (read_image(cases / case / name).volume for name in ("dicom", twin))
    np.testing.assert_allclose(found.affine, expected.affine, atol=1e-4)
    np.testing.assert_allclose(found.data, expected.data, rtol=1e-6)
    assert found.data.std() > 0


def test_a_ct_with_thin_and_thick_slices(tmp_path):
    """Each voxel holds its own height, so the resampled stack must too."""
    for name, first_mm, step_mm in (("thin", 0.0, 2.0), ("thick", 23.0, 5.0)):
        data = np.broadcast_to(10 * (first_mm + step_mm * np.arange(10)), (4, 4, 10))
        slab = Volume(data, nib.affines.from_matvec(np.diag([1, 1, step_mm]), [0, 0, first_mm]))
        write_slices(tmp_path / name, [slab], Modality="CT", series="1.2.3")
    found = read_image(tmp_path).volume
    np.testing.assert_allclose(found.data, 10 * found.grid.coordinates_mm()[2], atol=0.01)
    assert found.data.max() == 680


def test_petsurfers_colour_table_and_freesurfers_statistics(tmp_path):
    (tmp_path / "gtmseg.ctab").write_text(
        "# TissueTypeSchema\n 0 Unknown 0 0 0 0 0\n 8 Left-Cerebellum-Cortex 230 148 34 0 2\n"
    )
    assert read_names(tmp_path / "gtmseg.ctab")[8] == "Left-Cerebellum-Cortex"
    heading = "# ColHeaders  Index SegId NVoxels Volume_mm3 StructName Mean StdDev Min Max Range\n"
    (tmp_path / "pet.stats").write_text(heading + "  1  12  5100  5100.0  Left-Putamen  2.5 0.3 1.1 3.9 2.8\n")
    assert read_uptake(tmp_path / "pet.stats") == ({12: 2.5}, {12: "Left-Putamen"})
