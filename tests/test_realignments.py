import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from makers import restored
from scipy import ndimage

from petlens import InputError, PoseFile, Poses
from petlens.core.poses import move, to_matrices, to_parameters
from petlens.io.images.nifti import read_nifti, write_nifti
from petlens.io.poses.realignments import read_realignment, write_fsl, write_itk

ROWS = np.array([[1.0, -2.0, 3.0, 0.03, -0.02, 0.05], [0.5, 4.0, -1.0, -0.04, 0.06, 0.01]])


@pytest.fixture
def nitransforms():
    return pytest.importorskip("nitransforms", reason="needs nitransforms, the peer")


def turn(axis, angle):
    """The standard right-handed rotation, written out."""
    matrix, (a, b) = np.eye(4), [(1, 2), (2, 0), (0, 1)][axis]
    matrix[[a, a, b, b], [a, b, a, b]] = np.cos(angle), -np.sin(angle), np.sin(angle), np.cos(angle)
    return matrix


def shift(mm):
    return nib.affines.from_matvec(np.eye(3), mm)


def test_the_pose_convention():
    expected = shift(ROWS[0, :3]) @ turn(2, 0.05) @ turn(1, -0.02) @ turn(0, 0.03)
    np.testing.assert_allclose(to_matrices(ROWS[0]), expected, atol=1e-12)
    np.testing.assert_allclose(to_parameters(expected), ROWS[0], atol=1e-12)


def test_every_known_transform(shared):
    folder = shared / "data/transforms/known"
    stated, files = np.loadtxt(folder / "affine.ras.txt"), sorted(folder.glob("affine-*"))
    assert len(files) == 16
    for path in files:
        found = read_realignment(path, image=folder / f"ref-{path.name[7:].split('.')[0]}.nii.gz")[0]
        np.testing.assert_allclose(
            np.linalg.inv(found) if path.suffix == ".lta" else found, stated, atol=5e-4, err_msg=path.name
        )
    series = read_realignment(folder.parent / "series/affine-RAS.afni-array", image=folder / "ref-RAS.nii.gz")
    np.testing.assert_allclose(series, [stated, stated], atol=5e-4)


def test_real_registrations_agree_across_formats(shared, nitransforms):
    folder = shared / "data/transforms/bold_to_t1w"
    found = [
        read_realignment(path, None, folder / "grid-t1w.nii.gz", folder / "grid-bold.nii.gz")
        for path in folder.glob("from-*")
    ]
    np.testing.assert_allclose(found, [found[0]] * 4, atol=2e-3)
    path = folder.parent / "series/hmc-itk.tfm"
    np.testing.assert_allclose(read_realignment(path), nitransforms.linear.load(path, fmt="itk").matrix, atol=1e-6)


@pytest.mark.parametrize("codes", ["RAS", "LIA", "PSR"])
@pytest.mark.parametrize(
    ("format", "name"), [("fsl", "a.mat"), ("afni", "a.1D"), ("itk", "a.tfm"), ("itk", "a.mat"), ("fs", "a.lta")]
)
def test_what_nitransforms_writes_for_an_oblique_image(nitransforms, tmp_path, ball_head, codes, format, name):
    write_nifti(
        image := tmp_path / "image.nii", restored(ball_head[1], codes).moved(to_matrices([4, 0, 9, 0.2, 0, -0.1]))
    )
    pose = to_matrices(ROWS[0])
    nitransforms.linear.Affine(pose, reference=image).to_filename(tmp_path / name, fmt=format, moving=image)
    np.testing.assert_allclose(read_realignment(tmp_path / name, image=image), [pose], atol=1e-3)


def test_an_itk_transform_about_a_centre(tmp_path):
    turned = sitk.Euler3DTransform((20, -30, 10), 0.1, -0.05, 0.2, (1, 2, 3))
    sitk.WriteTransform(sitk.AffineTransform(turned.GetMatrix(), (1, 2, 3), turned.GetCenter()), tmp_path / "a.mat")
    found_mm = move(read_realignment(tmp_path / "a.mat")[0], np.array([[-5.0, -6, 7]]))[0]
    np.testing.assert_allclose(found_mm * (-1, -1, 1), turned.TransformPoint((5, 6, 7)), atol=1e-6)
    sitk.WriteTransform(turned, tmp_path / "a.tfm")
    with pytest.raises(InputError, match="Euler3DTransform"):
        read_realignment(tmp_path / "a.tfm")


@pytest.mark.parametrize("ending", [b"\r", b"\r\n"])
def test_any_line_ending(tmp_path, ending):
    write_itk(path := tmp_path / "a.tfm", Poses(np.arange(2.0), np.ones(2), ROWS))
    path.write_bytes(ending.join(path.read_bytes().splitlines()))
    np.testing.assert_allclose(read_realignment(path), to_matrices(ROWS), atol=1e-7)


def test_spm_and_niftyreg(tmp_path):
    np.savetxt(tmp_path / "rp_a.txt", ROWS)
    x, y, z = ROWS[1, 3:]
    undo = shift(ROWS[1, :3]) @ turn(0, -x) @ turn(1, y) @ turn(2, -z)
    np.testing.assert_allclose(read_realignment(tmp_path / "rp_a.txt")[1] @ undo, np.eye(4), atol=1e-12)
    np.savetxt(tmp_path / "aladin.txt", undo)
    np.testing.assert_allclose(read_realignment(tmp_path / "aladin.txt", "niftyreg")[0], undo)
    with pytest.raises(InputError, match=r"PoseFile\.format"):
        read_realignment(tmp_path / "aladin.txt")


@pytest.mark.parametrize("grid", ["RAS", "LAS", "oblique"])
def test_fsl_parameters_turn_about_the_centre_of_intensity(nitransforms, shared, tmp_path, grid):
    image = shared / f"data/transforms/known/ref-{grid}.nii.gz"
    volume = read_nifti(image)
    centre = np.array(ndimage.center_of_mass(volume.data - volume.data.min()))
    scaled = np.where([np.linalg.det(volume.affine) > 0, 0, 0], np.array(volume.data.shape) - 1 - centre, centre) * 2.75
    x, y, z = ROWS[0, 3:]
    np.savetxt(
        tmp_path / "one.mat", shift(ROWS[0, :3] + scaled) @ turn(0, -x) @ turn(1, -y) @ turn(2, -z) @ shift(-scaled)
    )
    np.savetxt(tmp_path / "mc.par", [[x, y, z, *ROWS[0, :3]], [x, y, z, 0, 0, 0]])
    found = read_realignment(tmp_path / "mc.par", image=image)
    np.testing.assert_allclose(
        found[0], nitransforms.linear.load(tmp_path / "one.mat", "fsl", image, image).matrix, atol=1e-4
    )
    np.testing.assert_allclose(
        move(found[1], volume.grid.to_mm(centre[None])), volume.grid.to_mm(centre[None]), atol=1e-4
    )
    with pytest.raises(InputError, match=r"PoseFile\.image"):
        read_realignment(tmp_path / "mc.par")


def test_real_series_with_their_times(shared):
    folder, image = shared / "data/motion", shared / "data/transforms/known/ref-RAS.nii.gz"
    petprep = PoseFile(
        folder / "short/petprep_hmc_confounds.tsv", image=image, times=folder / "short/petprep_hmc_pet.json"
    ).read()
    assert (len(petprep), petprep.onset_s[-1] + petprep.duration_s[-1]) == (21, pytest.approx(7200, abs=0.1))
    assert len(PoseFile(folder / "short/fmriprep_confounds.tsv", image=image, tr_s=2, start_s=0).read()) == 30
    afni = PoseFile(folder / "original/afni_demo.1D", image=image, tr_s=2, start_s=5).read()
    corrections = PoseFile(folder / "afni_demo.pose.tsv").read()
    np.testing.assert_allclose(afni.parameters[:, 3:], -corrections.parameters[:, 3:], atol=2e-4)
    np.testing.assert_allclose(afni.parameters[:, :3], -corrections.parameters[:, :3], atol=0.35)
    assert afni.onset_s[1] == 7


def test_what_we_write_is_read_back_by_nitransforms(nitransforms, tmp_path, ball_head):
    poses = Poses(np.arange(2.0), np.ones(2), ROWS)
    write_itk(tmp_path / "pose.tfm", poses)
    write_fsl(tmp_path / "pose.mat", poses, ball_head[1])
    np.testing.assert_allclose(
        nitransforms.linear.load(tmp_path / "pose.tfm", fmt="itk").matrix, poses.matrices, atol=1e-5
    )
    image = tmp_path / "pose_reference.nii.gz"
    np.testing.assert_allclose(
        nitransforms.linear.load(tmp_path / "pose.mat/MAT_0001", "fsl", image, image).matrix,
        poses.matrices[1],
        atol=1e-5,
    )
    np.testing.assert_allclose(read_realignment(tmp_path / "pose.mat", image=image), poses.matrices, atol=1e-5)
