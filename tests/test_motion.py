import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from makers import edit, words_of
from scipy import ndimage, signal

import petlens
from petlens.cli import main
from petlens.core.poses import LEVERS_MM, brain_points_mm, displacement_mm, move, to_matrices, translation
from petlens.core.scan import Scan
from petlens.imaging.realignment import Realigner
from petlens.imaging.resampling import coarsen, smooth
from petlens.io.images.mr import MrSeries, read_mr
from petlens.io.images.nifti import read_nifti, write_nifti
from petlens.io.poses.pose_table import write_pose_table
from petlens.tracking.anchor import Anchors
from petlens.tracking.learning import learn
from petlens.tracking.regression import mmd_mm
from petlens.tracking.sinograms import short_frames
from petlens.tracking.spans import blocks_between
from petlens.tracking.tracker import track
from petlens.workflows.motion import signals_for
from petlens.workflows.steps.sparse_poses import realign

POINTS_MM = brain_points_mm(np.zeros(3))


def true_poses(folder):
    truth = petlens.PoseFile(folder / "true_pose.tsv").read()
    return petlens.Poses(np.arange(30.0), np.ones(30), truth.parameters.reshape(30, 10, 6).mean(1))


def moved(volume, pose):
    return ndimage.affine_transform(volume.data, np.linalg.inv(pose @ volume.affine) @ volume.affine, order=1)


def test_tracking_with_a_pause(moving, tmp_path):
    words = words_of(moving / "scan.l.hdr")
    ms = np.cumsum(words >> 31) - 1
    words[(words >> 31 == 1) | (ms < 18_000) | (ms >= 20_000)].tofile(tmp_path / "scan.l")
    (tmp_path / "scan.l.hdr").write_bytes((moving / "scan.l.hdr").read_bytes())
    assert petlens.info(tmp_path / "scan.l").live_s == pytest.approx(28, abs=0.01)
    result, truth = petlens.motion(tmp_path / "scan.l", frame_s=1, reference_s=(0, 8)), true_poses(moving)
    poses, kept = result.poses, result.poses.tracked
    assert np.flatnonzero(~kept).tolist() == [18, 19]
    assert mmd_mm(poses.parameters[kept], truth.parameters[kept], POINTS_MM) < 0.55
    assert (np.abs(poses.parameters - truth.parameters) < 2.5 * poses.standard_errors).mean() > 0.85
    assert (poses.standard_errors[~kept] * LEVERS_MM).min() > 1
    assert "needs motion correction" in result.verdicts[0]
    np.testing.assert_allclose(
        petlens.PoseFile(result.save(tmp_path / "out") / "pose.tsv").read().standard_errors,
        poses.standard_errors,
        rtol=1e-6,
    )


@pytest.mark.long
def test_from_an_mr_series_and_the_reference_scanner_to_the_right_signs(reference, tmp_path):
    """Each of the six axes moves in turn. The MR series covers only the first two moves."""
    steps = np.vstack([np.zeros((2, 6)), np.cumsum(np.diag([4, -3, 5, -0.05, 0.04, 0.06]), axis=0)])
    truth = petlens.Poses(np.arange(0, 24, 0.1), np.full(240, 0.1), np.repeat(steps, 30, axis=0))
    write_pose_table(tmp_path / "truth.tsv", truth)
    options = [
        "--activity",
        "activity.nii.gz",
        "--mumap",
        "mumap.nii.gz",
        "--poses",
        tmp_path / "truth.tsv",
        "--hardware",
    ]
    reference("scanner.py", *options, "--duration", 24, "--rate", 200e3, "-o", tmp_path / "scan")
    anatomy = coarsen(read_nifti(reference.folder / "activity.nii.gz"), 3.5, 8)
    write_nifti(
        tmp_path / "bold.nii",
        anatomy.holding(np.stack([moved(anatomy, pose) for pose in truth.matrices[7:120:15]], -1)),
    )
    (tmp_path / "bold.json").write_text(json.dumps({"AcquisitionTime": "12:00:00", "RepetitionTime": 1.5}))
    assert (
        main(["motion", str(tmp_path / "scan.l.hdr"), "--mr", str(tmp_path / "bold.nii"), "-o", str(tmp_path / "out")])
        == 0
    )
    np.testing.assert_allclose(
        petlens.PoseFile(tmp_path / "out/pose.tsv").read().parameters[-2] * LEVERS_MM, steps[-1] * LEVERS_MM, atol=0.5
    )
    score = json.loads(
        reference("score.py", tmp_path / "out/pose.tsv", tmp_path / "truth.tsv", "labels.nii.gz", "--duration", 24)
    )
    assert score["raw_mmd"] < 0.5 < 3 < score["uncorrected"]


@pytest.mark.long
def test_a_still_head_with_changing_uptake_shows_no_motion(reference, tmp_path):
    start = read_nifti(reference.folder / "activity.nii.gz")
    write_nifti(tmp_path / "end.nii", start.holding(start.data * (1 + start.grid.coordinates_mm()[1] / 250)))
    options = ["--activity", "activity.nii.gz", "--activity-end", tmp_path / "end.nii", "--mumap", "mumap.nii.gz"]
    reference("scanner.py", *options, "--duration", 48, "--rate", 130e3, "-o", tmp_path / "scan")
    result = petlens.motion(tmp_path / "scan.l.hdr")
    assert result.movements.displacement_mm.max() < 0.3
    assert "does not need" in result.verdicts[0]


@pytest.mark.parametrize("method", ["linear", "safe"])
def test_regression_beats_the_nearest_pose(moving, method):
    truth = true_poses(moving)
    found, nearest = (petlens.motion(moving / "scan.l", truth[2::4], method=name) for name in (method, "nearest"))
    assert mmd_mm(found.poses.parameters, truth.parameters, POINTS_MM) < mmd_mm(
        nearest.poses.parameters, truth.parameters, POINTS_MM
    )
    assert found.leave_one_out_mm > 0


def test_the_earlier_surrogates_follow_the_head(moving):
    frames, truth = short_frames(petlens.read_scan(moving / "scan.l"), 1.0), true_poses(moving)
    centre_mm = move(truth.matrices, frames.centre_mm[None])[:, 0]
    for axis in (0, 2):
        assert np.corrcoef(frames.moments()[:, axis], centre_mm[:, axis])[0, 1] > 0.97
    rate = np.log(frames.totals)
    np.testing.assert_allclose(frames.count_rate()[:, 0], signal.detrend(rate), atol=1e-5)


def test_wrong_clocks_and_too_few_poses(moving):
    truth = true_poses(moving)
    for poses, cause in (
        (replace(truth, onset_s=truth.onset_s + 3600), "nothing overlaps.*-3600.0 s"),
        (replace(truth, onset_s=truth.onset_s + 4), "offset of -4.0 s"),
        (truth[:1], "too few"),
    ):
        with pytest.raises(petlens.InputError, match=cause):
            petlens.motion(moving / "scan.l", poses, method="rbf")


@pytest.mark.long
def test_time_of_flight_tightens_the_track(tmp_path):
    simulation = petlens.simulate(scanner="signa", duration_s=6, prompts_per_s=100e3)
    scan = petlens.read_scan(simulation.save(tmp_path) / "scan.petsird")
    timed, errors = petlens.motion(scan, frame_s=1.5, reference_s=(0, 1)).poses, []
    for timing_ps in (scan.scanner.tof_fwhm_ps, None):
        scan.scanner = replace(scan.scanner, tof_fwhm_ps=timing_ps)
        errors.append(np.median(track(petlens.SystemModel.of(scan)).measured.standard_errors, axis=0))
    assert np.mean(errors[0] / errors[1]) < 0.95
    assert displacement_mm(timed.matrices[2], simulation.poses.mean_over(3, 4.5), POINTS_MM) < 2


def test_a_file_in_long_blocks_is_tracked_throughout(moving):
    """As a PETSIRD file may be. All events of a block share one time."""
    fine = petlens.read_scan(moving / "scan.l")

    class Coarse(Scan):
        def read(self, blocks, delayed=False):
            events = fine.read(np.concatenate([fine.blocks(2 * each, 2 * each + 2) for each in blocks]), delayed)
            counts = (self.delayeds if delayed else self.prompts)[blocks]
            return replace(events, times_s=self.times_s(blocks), counts=counts)

    firsts = fine.first_blocks(np.arange(0, 30.0, 2))
    counts = (np.add.reduceat(each, firsts) for each in (fine.prompts, fine.delayeds))
    poses = petlens.motion(
        Coarse(fine.scanner, np.arange(0, 30_000, 2000), *counts, 2000, 30.0), frame_s=2, reference_s=(0, 8)
    ).poses
    assert poses.tracked.all()
    assert mmd_mm(poses.parameters, true_poses(moving).parameters.reshape(15, 2, 6).mean(1), POINTS_MM) < 1


def test_a_still_head_stays_exactly_where_it_is(still):
    assert not petlens.motion(still / "scan.l").poses.parameters.any()


@pytest.mark.parametrize("method", ["safe", "rbf"])
def test_frames_with_next_to_no_prompts_are_refused_by_every_regression(moving, method):
    frames = short_frames(petlens.read_scan(moving / "scan.l"), 10.0)
    with pytest.raises(petlens.InputError, match="no frame holds 50 prompts"):
        signals_for(replace(frames, counts=0 * frames.counts), method, "pca")


def test_inverted_poses_are_caught_by_the_tracker(moving):
    truth = true_poses(moving)
    with pytest.raises(petlens.InputError, match="inverted"):
        petlens.motion(moving / "scan.l", replace(truth, parameters=-truth.parameters), frame_s=3)


def test_the_real_sample_is_tracked_as_still(sample):
    result = petlens.motion(sample, frame_s=0.1)
    assert len(result.poses) == 6
    assert result.movements.displacement_mm.max() < 1.5


def test_registration_of_real_asl_volumes_even_of_another_contrast(shared):
    first, label = (
        each.holding(each.data.astype("f4")) for each in read_mr([shared / "data/mr/pcasl.nii.gz"]).volumes[:2]
    )
    centre_mm = first.centroid_mm()
    pose = translation(centre_mm) @ to_matrices([5, -6, 4, 0.08, -0.05, 0.09]) @ translation(-centre_mm)
    peak = np.percentile(label.data, 90)
    for data in (label.data, np.where(label.data < peak / 2, 4 * label.data, 3 * peak - 2 * label.data).clip(0)):
        found = Realigner(first).pose(first.holding(moved(label.holding(data), pose)))
        assert displacement_mm(found, pose, brain_points_mm(centre_mm)) < (0.4 if data is label.data else 0.8)


def test_mr_poses_allow_for_the_bed_and_the_gantry(sample, ball_head):
    edit(sample, "start horizontal bed position (mm):=0", "start horizontal bed position (mm):=-80")
    edit(sample, "x=0.000000mm", "x=6.0mm")
    pose, to_mr = to_matrices([1, 0, -2, 0.1, 0, 0.08]), translation(np.array([6.0, 0, -80]))
    head = smooth(coarsen(ball_head[1], 2.0, 12), 4)
    volumes = [each.moved(to_mr) for each in (head, head.holding(moved(head, pose)))]
    given = realign(petlens.read_scan(sample), MrSeries(volumes, np.arange(2.0), np.ones(2), 18 * 3600 + 30, []), None)
    np.testing.assert_allclose(given.poses.matrices[1], pose, atol=0.1)
    assert given.start_s == pytest.approx(-5.75, abs=0.01)


def test_the_study_scores_every_method(moving, tmp_path):
    result = petlens.study("motion", scans=[moving / "scan.l"], traces=[moving / "true_pose.tsv"], tr_s=0.4)
    summary = pd.read_csv(result.save(tmp_path) / "summary.tsv", sep="\t").set_index("group")
    assert result.trials["d"].tolist() == list(range(10, 31))
    assert summary.loc["high motion", "safe"] < summary.loc["high motion", "nearest"]


def test_the_scores_of_ticks_equal_sums_over_bins_and_follow_the_head(moving):
    scan, truth = petlens.read_scan(moving / "scan.l"), petlens.PoseFile(moving / "true_pose.tsv").read()
    model = petlens.SystemModel.of(scan)
    learned = learn(model, np.arange(31.0), blocks_between(model, np.arange(31.0)))
    bins, centre_mm = learned.bins, learned.bins.lines.centre_mm
    anchor = Anchors(bins, learned.templates[0][0]).own
    counted = bins.counted(blocks_between(model, np.arange(601) / 20))
    anchor.place(translation(centre_mm), 1e5, 3e4)
    steps, _, solutions = anchor.steps(counted)
    weighted = (anchor._rows[:-1, :7] * anchor._rows[:-1, 7:]).astype(float)
    trues = bins.binning.histogram(scan, scan.blocks(3, 3.05)) - counted.randoms[60] * bins.randoms
    np.testing.assert_allclose(
        solutions[60], trues @ weighted @ anchor.inverse, rtol=2e-3, atol=1e-5 * solutions[60, 0]
    )
    heights_mm = move(to_matrices(truth.at(np.arange(0.1, 30, 0.2))), centre_mm[None])[:, 0, 2]
    assert np.corrcoef(steps[:, 2].reshape(-1, 4).mean(1), heights_mm)[0, 1] > 0.9
