"""Inputs that the events contradict are refused with the cause, and honest ones are used wherever they lie."""

from dataclasses import replace

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from atlases import atlas
from makers import copy_of

import petlens
from petlens import InputError, Regions, Volume
from petlens.core.poses import about, brain_points_mm, displacement_mm, to_matrices, to_parameters
from petlens.core.volume import Grid
from petlens.imaging.resampling import coarsen, region_means, resample
from petlens.io.images.nifti import read_nifti, write_nifti
from petlens.simulation.head import synthetic_head

QUICK = {"voxel_mm": 5.0, "iterations": 1}
HEAD = synthetic_head()


def stretched(volume, *factors):
    return volume.moved(about(np.diag([*factors, 1.0]), HEAD.activity.centroid_mm()))


def apart_mm(placed, true):
    points_mm = brain_points_mm(true.holding(true.data > 0).centroid_mm())
    return displacement_mm(placed.affine @ np.linalg.inv(true.affine), np.eye(4), points_mm)


def inverted(poses):
    return replace(poses, parameters=to_parameters(np.linalg.inv(poses.matrices)))


WRONG_POSES = {
    "inverted": inverted,
    "like ms": lambda poses: replace(poses, onset_s=poses.onset_s * 1000, duration_s=poses.duration_s * 1000),
    "cover only 2": lambda poses: poses[poses.onset_s < 2.5],
    "rows cover only": lambda poses: poses[abs(poses.onset_s - 5) > 4.5],
}


@pytest.mark.parametrize("cause", WRONG_POSES)
def test_wrong_poses_are_refused_with_their_cause(brief, cause):
    with pytest.raises(InputError, match=cause):
        petlens.recon(brief / "scan.l", WRONG_POSES[cause](petlens.PoseFile(brief / "true_pose.tsv").read()), **QUICK)


def test_turns_of_a_twentieth_of_a_degree_are_not_taken_as_radians(still, tmp_path, refused):
    table = pd.DataFrame({"onset": np.arange(30) / 10, "duration": 0.1})
    table[["trans_x", "trans_y", "trans_z", "rot_y", "rot_z"]] = 0.0
    table.assign(rot_x=0.05 * (table["onset"] > 1.5)).to_csv(poses := tmp_path / "pose.tsv", sep="\t", index=False)
    line = ["audit", still / "scan.l", still / "activity.nii.gz", "--mumap", still / "mumap.nii.gz", "--poses", poses]
    assert "in degrees" in refused(*line, "-o", tmp_path / "out")


def test_wild_poses_do_not_pass_for_uncertain_ones(brief):
    poses = petlens.PoseFile(brief / "true_pose.tsv").read()
    wild = poses.parameters + np.outer(np.sin(9 * poses.onset_s), [0, 0, 0, 0.5, 0.5, 0.5])
    with pytest.raises(InputError, match="differ from the motion"):
        petlens.recon(brief / "scan.l", replace(poses, parameters=wild), **QUICK)


def test_a_trusted_input_is_used_and_the_objection_is_kept(brief):
    poses = inverted(petlens.PoseFile(brief / "true_pose.tsv").read())
    result = petlens.recon(brief / "scan.l", poses, stop_s=6, trust=["poses"], voxel_mm=8, iterations=1)
    assert result.strains["poses"] > 2
    assert any("on trust" in note and "inverted" in note for note in result.notes)


@pytest.mark.parametrize(("shape", "unfixed"), [("cylinder", ["rot_z"]), ("sphere", ["rot_x", "rot_y", "rot_z"])])
def test_a_round_phantom_does_not_turn(tmp_path, shape, unfixed):
    grid = Grid.centred((60, 60, 56), 3.0, np.zeros(3))
    x, y, z = grid.coordinates_mm()
    inside = (np.hypot(x, y) < 85) & (abs(z) < 75) if shape == "cylinder" else x**2 + y**2 + z**2 < 80**2
    phantom = Volume(inside.astype("f4"), grid.affine)
    options = {"mumap": phantom.holding(0.096 * phantom.data), "still": True, "duration_s": 8, "prompts_per_s": 80e3}
    result = petlens.motion(petlens.simulate(activity=phantom, **options).save(tmp_path) / "scan.l")
    assert np.degrees(result.table[unfixed].abs().max(axis=None)) < 0.5
    assert np.degrees(result.table[[f"{name}_se" for name in unfixed]].min(axis=None)) > 10
    assert result.unfixed == unfixed
    assert not result.movements.needs_correction


@pytest.mark.parametrize(("factors", "cause"), [((1.1, 1.1, 1.1), r"about \d+% larger"), ((1, 1, -1), "upside down")])
@pytest.mark.long
def test_a_map_of_another_head_or_upside_down_is_refused(still, factors, cause):
    with pytest.raises(InputError, match=cause):
        petlens.recon(still / "scan.l", mumap=stretched(HEAD.mumap, *factors), **QUICK)


@pytest.mark.parametrize(("orientation", "cause"), [("FFS", "head first and feet first"), ("HFP", "prone and supine")])
@pytest.mark.long
def test_a_wrong_orientation_is_refused(raclopride, tmp_path, orientation, cause):
    (tmp_path / "mmr.l").symlink_to(raclopride / "mmr.l")
    (tmp_path / "mmr.l.hdr").write_text((raclopride / "mmr.l.hdr").read_text().replace("HFS", orientation))
    with pytest.raises(InputError, match=cause):
        petlens.recon(tmp_path / "mmr.l.hdr", mumap=raclopride / "mumap.nii.gz", **QUICK)


@pytest.fixture(scope="module")
def raclopride(reference):
    """From the reference scanner, late in the scan: the neck is as bright as the brain, and runs out of view."""
    options = ["--tracer", "raclopride", "--dose-mbq", 30, "--start", 2400, "--duration", 40, "--moves-per-min", 3]
    reference("subject.py", *atlas("neuromorphometrics"), *options, "-o", "raclopride")
    reference("acquire.py", "raclopride", "--scanner", "mmr", "-o", "raclopride/mmr")
    return reference.folder / "raclopride"


@pytest.mark.long
def test_raclopride_is_reconstructed_with_its_true_inputs_and_labels_from_elsewhere(raclopride):
    mumap, labels = (read_nifti(raclopride / f"{name}.nii.gz") for name in ("mumap", "labels"))
    result = petlens.recon(
        raclopride / "mmr.l.hdr",
        raclopride / "pose.tsv",
        mumap=mumap,
        hardware=raclopride / "hardware.nii.gz",
        labels=labels.moved(to_matrices([20, 45, -60, 0.2, 0, 0.05])),
        names=raclopride / "names.tsv",
        voxel_mm=4,
        iterations=1,
    )
    assert max(apart_mm(result.mumap, mumap), apart_mm(result.regions.labels, labels)) < 4
    means = result.tacs.iloc[0]
    assert means.filter(like="Putamen").mean() > 2 * means.filter(like="Cerebellum_Exterior").mean()


@pytest.mark.long
def test_a_ct_from_another_scanner_is_found_and_used(cases, still):
    options = {"labels": HEAD.regions, "align_labels": False, **QUICK}
    true, found = (
        petlens.recon(still / "scan.l", mumap=mumap, **options)
        for mumap in (HEAD.mumap, cases / "ct_from_another_scanner/dicom")
    )
    assert found.sidecar["AttenuationMapShift"] > 700
    large = HEAD.regions.volumes_ml > 20
    np.testing.assert_allclose(found.tacs.iloc[0, 2:][large], true.tacs.iloc[0, 2:][large], rtol=0.05)


@pytest.mark.parametrize(("factors", "cause"), [((1.15, 1.15, 1.15), "% larger"), ((1, 1, -1), "upside down")])
def test_labels_of_another_head_or_turned_are_refused(still, factors, cause):
    with pytest.raises(InputError, match=f"labels do not fit.*{cause}"):
        petlens.recon(still / "scan.l", labels=stretched(HEAD.regions.labels, *factors), **QUICK)


def test_labels_too_few_to_register_are_refused_unless_they_are_in_place(still):
    labels, chosen = HEAD.regions.labels, HEAD.regions.choose(["*caudate*", "*thalamus*"])
    nuclei = Regions(labels.holding(labels.data * np.isin(labels.data, HEAD.regions.indices[chosen])))
    with pytest.raises(InputError, match="align_labels=False`"):
        petlens.recon(still / "scan.l", labels=nuclei.moved(to_matrices([9, 12, 0, 0, 0, 0])), **QUICK)
    result = petlens.recon(still / "scan.l", labels=nuclei, align_labels=False, **QUICK)
    np.testing.assert_allclose(result.tacs.iloc[0, 2:], region_means(result.image, nuclei))


def test_an_sform_that_mirrors_the_qform_is_refused(still, tmp_path, refused):
    image = nib.load(still / "mumap.nii.gz")
    image.set_sform(np.diag([-1, 1, 1, 1]) @ image.affine)
    nib.save(image, tmp_path / "mumap.nii")
    assert "sform and qform" in refused("recon", still / "scan.l", "--mumap", tmp_path / "mumap.nii", "-o", tmp_path)


def test_labels_named_left_that_lie_to_the_right_are_refused(still):
    with pytest.raises(InputError, match="left and right are swapped"):
        petlens.recon(still / "scan.l", labels=HEAD.regions.moved(np.diag([-1.0, 1, 1, 1])), **QUICK)


def test_names_that_count_from_zero_are_refused(cases, still, tmp_path, refused):
    labels, names = cases / "zero_based_names/labels.nii.gz", cases / "zero_based_names/dseg.tsv"
    line = ["recon", still / "scan.l", "--labels", labels, "--names", names, "--no-align-labels", "-o", tmp_path]
    assert "shifted by one" in refused(*line)


def test_a_converted_map_whose_slice_order_is_unknown_is_refused(cases, still, tmp_path, refused):
    mumap = cases / "mrac2mu_interfile_upside_down/mumap.hv"
    assert "order of its slices" in refused("recon", still / "scan.l", "--mumap", mumap, "-o", tmp_path)


def test_recon_takes_the_norm_from_a_folder(shared, sample, tmp_path):
    for name in ("norm.n", "norm.n.hdr"):
        (tmp_path / name).symlink_to(shared / "data/mmr" / name)
    assert petlens.recon(tmp_path, voxel_mm=8, iterations=1).facts["Efficiencies"] == "the norm file"


def test_recon_takes_the_map_from_a_folder(still, tmp_path):
    copy_of(still, tmp_path)
    write_nifti(tmp_path / "mumap.nii.gz", mumap := coarsen(HEAD.mumap, 3.0))
    result = petlens.recon(tmp_path, align_mumap=False, voxel_mm=8, iterations=1)
    assert "ATTN" in result.sidecar["CorrectedImage"]
    np.testing.assert_allclose(resample(result.mumap, mumap.grid).data, mumap.data, atol=1e-3)


def test_poses_are_tested_beyond_a_window_in_which_the_head_is_still(brief):
    with pytest.raises(InputError, match="inverted"):
        petlens.recon(
            brief / "scan.l", inverted(petlens.PoseFile(brief / "true_pose.tsv").read()), start_s=8.5, **QUICK
        )


@pytest.mark.long
def test_a_sparse_window_keeps_the_map_where_the_head_was_then(brief):
    """The head lies at the map until 2.8 s, and up to 12 mm away from it in the rest of the scan."""
    result = petlens.recon(brief / "scan.l", mumap=HEAD.mumap, start_s=1, stop_s=2.5, voxel_mm=8, iterations=1)
    assert apart_mm(result.mumap, HEAD.mumap) < 2


@pytest.mark.parametrize("names", [{0: "pole", 1: "insula", 2: "cuneus"}, {1: "Background", 2: "pole", 3: "insula"}])
def test_other_tables_that_are_out_of_step(ball_head, names):
    with pytest.raises(InputError, match="shifted by one"):
        petlens.detect(ball_head[0], names=names, uptake={1: 1, 2: 2}, scanner="mmr", events=1e6)


@pytest.mark.parametrize("name", ["SFG_{}_7_1", "caudate [{}]", "ctx-{}h-insula", "{}_V1_ROI"])
def test_a_side_is_known_anywhere_in_a_name(ball_head, name):
    with pytest.raises(InputError, match="swapped"):
        names = {1: name.format("r"), 2: name.format("l")}
        petlens.detect(ball_head[0], names=names, uptake={1: 1, 2: 2}, scanner="mmr", events=1e6)
