import json

import nibabel as nib
import numpy as np
import pytest
from makers import restored, write_slices

import petlens
from petlens import InputError
from petlens.core.poses import to_matrices
from petlens.core.scan import Acquisition
from petlens.core.volume import Grid
from petlens.imaging.resampling import resample
from petlens.io.images.dicom_writer import write_dicom
from petlens.io.images.mr import read_mr
from petlens.io.images.nifti import write_nifti
from petlens.io.images.volumes import Image, as_activity, as_attenuation, as_labels, read_image
from petlens.model.attenuation import Attenuation


def image_of(volume, data, unit=""):
    return Image(volume.holding(data), "the image", [], unit)


def test_labels_as_floats_in_four_dimensions(tmp_path, ball_head):
    labels = ball_head[0]
    nib.save(nib.Nifti1Image((labels.data * 40_000).astype("f4")[..., None], labels.affine), tmp_path / "labels.nii")
    np.testing.assert_array_equal(as_labels(read_image(tmp_path / "labels.nii")).data, labels.data * 40_000)
    with pytest.raises(InputError, match="whole numbers"):
        as_labels(image_of(labels, labels.data / 3))


def test_an_image_with_no_orientation_is_refused(tmp_path):
    nib.save(nib.Nifti1Image(np.ones((4, 4, 4), "f4"), None), tmp_path / "lost.nii")
    with pytest.raises(InputError, match="left and right"):
        read_image(tmp_path / "lost.nii")


def test_nan_and_negative_activity_are_counted(ball_head):
    data = ball_head[1].data.copy()
    data[0, 0, :3] = np.nan, -0.01, np.inf
    volume, cleared = as_activity(image_of(ball_head[1], data))
    assert cleared == 3
    np.testing.assert_array_equal(volume.data, ball_head[1].data)


@pytest.mark.parametrize(
    ("convert", "likely", "unit"),
    [
        (lambda mu: mu / 10, "1/mm", "1/mm"),
        (lambda mu: mu * 1e4, "10,000", "1e-4/cm"),
        (lambda mu: np.where(mu > 0, 1.0, -1000), "Hounsfield", "HU"),
    ],
)
def test_attenuation_units_are_converted_only_where_the_file_says(tmp_path, ball_head, convert, likely, unit):
    mumap = ball_head[2]
    write_nifti(tmp_path / "mu.nii.gz", mumap.holding(convert(mumap.data).astype("f4")))
    with pytest.raises(InputError, match=likely):
        as_attenuation(read_image(tmp_path / "mu.nii.gz"))
    (tmp_path / "mu.json").write_text(json.dumps({"Units": unit}))
    np.testing.assert_allclose(as_attenuation(read_image(tmp_path / "mu.nii.gz")).data, mumap.data, rtol=0.01)


@pytest.mark.parametrize(("tube_kv", "bone_per_cm"), [(80, 0.1354), (120, 0.1491), (140, 0.1536), (60, None)])
def test_a_ct_is_converted_for_its_tube_voltage(tmp_path, ball_head, tube_kv, bone_per_cm):
    """The figures are Carney's a · (HU + 1000) + b at 1,000 HU."""
    stored = ball_head[2].holding(1000.0 * (ball_head[2].data > 0) + 1000 * (ball_head[0].data == 1))
    image = read_image(write_slices(tmp_path / "ct", [stored], Modality="CT", RescaleIntercept=-1000, KVP=tube_kv))
    if bone_per_cm is None:
        with pytest.raises(InputError, match="KVP"):
            as_attenuation(image)
    else:
        np.testing.assert_allclose(np.unique(as_attenuation(image).data), [0, 0.096, bone_per_cm], atol=6e-4)


def test_attenuation_is_the_same_on_any_grid(ball_head):
    mumap = ball_head[2]
    odd = Grid.centred((71, 71, 71), 1.3, np.array([0.4, 0.0, 0.7]))
    oblique = Grid(odd.shape, to_matrices([0, 0, 0, 0.3, -0.2, 0.5]) @ odd.affine)
    starts, ends = (
        np.array([[-300, -2, 1], [3, -300, 1]], "f4").T.copy(),
        np.array([[300, -2, 1], [3, 300, 1]], "f4").T.copy(),
    )
    for version in (mumap, restored(mumap, "ILP"), resample(mumap, odd), resample(mumap, oblique)):
        np.testing.assert_allclose(
            Attenuation.of(version, petlens.read_scanner("mmr"), 0.3, 2.0).at(starts, ends),
            np.exp(-0.0096 * np.array([64, 68])),
            rtol=0.012,
        )


def test_a_dicom_mumap_is_placed_by_its_geometry_the_bed_and_the_gantry(tmp_path, ball_head):
    mumap = ball_head[2].holding(ball_head[2].data * (ball_head[1].data < 3))
    folder = write_slices(tmp_path / "umap", [mumap.holding(mumap.data * 1e4)], SeriesDescription="Head_MRAC_PET_UMAP")
    np.testing.assert_allclose(resample(as_attenuation(read_image(folder)), mumap.grid).data, mumap.data, atol=1e-4)
    shifted = as_attenuation(
        read_image(next(folder.iterdir()), Acquisition(bed_mm=-40.0, gantry_offset_mm=(1.0, 2.0, 0.5)))
    )
    np.testing.assert_allclose(shifted.centroid_mm() - mumap.centroid_mm(), [1, 2, 40.5], atol=1e-3)
    next(path for path in folder.iterdir() if path.stem == str(9 * 7919 % 100003)).unlink()
    with pytest.raises(InputError, match="slices are missing"):
        read_image(folder)


def test_a_stir_image_runs_left_posterior_and_toward_the_feet(shared, tmp_path):
    (tmp_path / "mu_map.hv").write_bytes((shared / "data/mmr/mu_map.hv").read_bytes())
    data = np.zeros((127, 57, 57), "<f4")
    data[63 + 10, 28 + 2, 28 + 1] = 1
    data.tofile(tmp_path / "mu_map.v")
    np.testing.assert_allclose(
        read_image(tmp_path / "mu_map.hv").volume.centroid_mm(), [-13.0391, -2 * 13.0391, -20.3125], atol=1e-3
    )


def test_our_dicom_is_read_back_by_itk(tmp_path, ball_head):
    import SimpleITK as sitk

    activity = ball_head[1]
    sidecar = {"FrameTimesStart": [0], "FrameDuration": [60], "CorrectedImage": ["ATTN"], "Units": "cps/mL"}
    write_dicom(tmp_path / "dicom", activity, sidecar | {"TracerRadionuclide": "n/a"})
    image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(tmp_path / "dicom")), sitk.sitkFloat32)
    for voxel in ((10, 19, 11), (23, 25, 13), (25, 14, 12)):
        lps_mm = activity.grid.to_mm(np.array([voxel]))[0] * (-1, -1, 1)
        assert image[image.TransformPhysicalPointToIndex(lps_mm.tolist())] == pytest.approx(
            activity.data[voxel], rel=1e-3
        )


def test_mr_bursts_are_put_in_order_across_midnight(tmp_path, ball_head):
    volume = ball_head[1].holding(ball_head[1].data * 100)
    late = write_slices(tmp_path / "late", [volume] * 2, ["000100", "000103"])
    write_nifti(tmp_path / "early.nii", volume.holding(np.stack([volume.data] * 3, -1)))
    (tmp_path / "early.json").write_text(json.dumps({"AcquisitionTime": "23:59:30.5", "RepetitionTime": 2}))
    series = read_mr([late, tmp_path / "early.nii"])
    np.testing.assert_allclose(series.onset_s, [0, 2, 4, 89.5, 92.5])
    assert series.clock_s == 86370.5
    (tmp_path / "early.json").write_text(json.dumps({"VolumeTiming": [0, 2]}))
    with pytest.raises(InputError, match="2 values of VolumeTiming for 3 volumes"):
        read_mr([tmp_path / "early.nii"])


def test_a_time_step_of_2000_seconds_is_not_guessed_at(shared):
    with pytest.raises(InputError, match="tr_s`"):
        read_mr([shared / "data/mr/example4d.nii.gz"])


def test_our_dicom_comes_back_in_place_whatever_the_bed_position(tmp_path, ball_head):
    sidecar = {"FrameTimesStart": [0], "FrameDuration": [60], "CorrectedImage": ["ATTN"], "Units": "cps/mL"}
    write_dicom(tmp_path / "dicom", ball_head[1], sidecar | {"TracerRadionuclide": "n/a"})
    back = read_image(tmp_path / "dicom", Acquisition(bed_mm=-19)).volume
    np.testing.assert_allclose(back.centroid_mm(), ball_head[1].centroid_mm(), atol=0.01)
