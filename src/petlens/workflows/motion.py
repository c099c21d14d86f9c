"""Where the head was at each moment."""

import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from petlens.core.compute import Array
from petlens.core.errors import InputError
from petlens.core.poses import PARAMETERS, Poses, brain_points_mm, translation
from petlens.core.scan import Scan
from petlens.io.images.mr import read_mr
from petlens.io.text import PathLike
from petlens.judging.poses import examine_clock, examine_rows
from petlens.judging.verdict import Judge
from petlens.tracking import clock
from petlens.tracking.joining import join
from petlens.tracking.regression import PUBLISHED, Samples, during, leave_one_out_mm
from petlens.tracking.safe import safe, steady_components
from petlens.tracking.sinograms import Frames, short_frames
from petlens.tracking.tracker import Track, track
from petlens.workflows.arguments.inputs import Inputs, LabelsLike, PosesLike, ScanLike, command
from petlens.workflows.arguments.windows import mean_position
from petlens.workflows.info import info
from petlens.workflows.results.motion import MotionResult
from petlens.workflows.steps.sparse_poses import Given, check_clock, in_scan, realign

ESTIMATORS = PUBLISHED | {"safe": safe}
METHODS = ("auto", "track", *ESTIMATORS)
SURROGATES = {"pca": Frames.principal_components, "rate": Frames.count_rate, "moments": Frames.moments}
REFERENCE_S = 10.0


def signals_for(frames: Frames, method: str, surrogate: str) -> Array:
    return steady_components(frames) if (method, surrogate) == ("safe", "pca") else SURROGATES[surrogate](frames)


def _tracked(
    scan: Scan, frames: Frames, measured: Track, given: Given | None, points_mm: Array, judge: Judge
) -> MotionResult:
    poses, unfixed = measured.smoothed(), [PARAMETERS[each] for each in measured.unfixed]
    assert poses.tracked is not None
    if given is None:
        start_s = float(poses.onset_s[poses.tracked][0])
        window_s = (start_s, start_s + REFERENCE_S) if start_s >= REFERENCE_S else (0.0, REFERENCE_S)
        facts = {"Reference position": mean_position(window_s[0], min(window_s[1], scan.duration_s))}
        return MotionResult(poses.relative_to(*window_s), "track", points_mm, facts=facts, unfixed=unfixed)
    centred = measured.about_centre(poses)
    agreement = clock.compare(
        frames.edges_s, centred.parameters, poses.tracked, measured.about_centre(given.poses), True
    )
    checked = check_clock(given, agreement, scan.duration_s, judge)
    inside = in_scan(given.poses, scan.duration_s)
    judge.accept(examine_rows(inside, centred, frames.edges_s, measured.centre_mm))
    joined = join(measured, poses, inside).smoothed()
    return MotionResult(joined, "track", points_mm, inside, remarks=[checked], unfixed=unfixed)


def _regressed(
    scan: Scan, frames: Frames, given: Given, method: str, surrogate: str, points_mm: Array, judge: Judge
) -> MotionResult:
    centred = given.poses.composed(translation(-frames.centre_mm), translation(frames.centre_mm))
    agreement = clock.compare(frames.edges_s, frames.principal_components(), frames.filled, centred, False)
    remarks = [check_clock(given, agreement, scan.duration_s, judge)]
    inside, signals = in_scan(given.poses, scan.duration_s), signals_for(frames, method, surrogate)
    known = Samples(inside.middle_s, during(frames.edges_s, signals, inside))
    parameters = ESTIMATORS[method](known, inside.parameters, Samples(frames.middle_s, signals))
    poses = Poses(
        frames.edges_s[:-1], np.diff(frames.edges_s), parameters, None, None if frames.filled.all() else frames.filled
    )
    if method == "linear" and len(inside) <= signals.shape[1] + 1:
        remarks.append(
            f"{len(inside)} poses cannot fix the {signals.shape[1] + 1} weights of a linear fit; the smallest "
            "exact fit is used."
        )
    error_mm = leave_one_out_mm(ESTIMATORS[method], known, inside.parameters, points_mm)
    return MotionResult(poses, method, points_mm, inside, error_mm, remarks=remarks)


def estimate(
    scan: Scan, given: Given | None, method: str, surrogate: str, frame_s: float, points_mm: Array | None, judge: Judge
) -> MotionResult:
    frames = short_frames(scan, frame_s)
    if points_mm is None or np.linalg.norm(points_mm.mean(0) - frames.centre_mm) > 60:
        points_mm = brain_points_mm(frames.centre_mm)
    if method not in ("auto", "track"):
        assert given is not None
        return _regressed(scan, frames, given, method, surrogate, points_mm, judge)
    try:
        measured = track(scan, frames)
    except InputError as error:
        if method == "track" or given is None:
            raise
        result = _regressed(scan, frames, given, "safe", surrogate, points_mm, judge)
        return replace(result, remarks=[f"The safe regression is used, because {error}.", *result.remarks])
    return _tracked(scan, frames, measured, given, points_mm, judge)


@command
def motion(
    scan: ScanLike,
    poses: PosesLike | None = None,
    *,
    mr: PathLike | Sequence[PathLike] = (),
    mr_start_s: float | None = None,
    tr_s: float | None = None,
    method: str = "auto",
    frame_s: float = 1.0,
    surrogate: str = "pca",
    labels: LabelsLike | None = None,
    reference_s: tuple[float, float] | None = None,
    trust: Sequence[str] = (),
) -> MotionResult:
    """Estimate the head's pose in every frame of a scan.

    Args:
        scan: any file of the scan, or a loaded one.
        poses: sparse poses to train on or join: a pose table, or a `PoseFile` for another program's.
        mr: in place of `poses`, 4-D MR series to register: NIfTI with a BIDS sidecar, or DICOM folders.
        mr_start_s: the scan time at which the first MR volume began, in place of the files' clocks.
        tr_s: the time per MR volume, in place of the files'.
        method: `track` needs no poses; `nearest`, `interpolate`, `linear`, `rbf` and `safe` do. `auto` tracks,
            joins any poses given, and turns to `safe` if the counts are too few.
        frame_s: the length of a frame.
        surrogate: what the regressions use: `pca`, `rate` or `moments`.
        labels: regions at whose centroids displacement is measured.
        reference_s: (start, stop) of the window whose mean position is the reference.
        trust: `poses`, to use the given or MR poses even if the events contradict them.
    """
    series_paths = [mr] if isinstance(mr, str | os.PathLike) else list(mr)
    for option, value, known in (("method", method, METHODS), ("surrogate", surrogate, SURROGATES)):
        if value not in known:
            raise InputError(f"unknown {option} {value!r}: choose from {', '.join(known)}")
    if poses is not None and series_paths:
        raise InputError("give `poses` or `mr`, not both")
    if poses is None and not series_paths and method in ESTIMATORS:
        raise InputError(f"the method {method} needs `poses` or `mr`; track needs neither")
    if not series_paths and (mr_start_s is not None or tr_s is not None):
        raise InputError("the MR start and TR go with `mr`, or with a PoseFile")
    inputs, judge = Inputs(), Judge.trusting(trust)
    scan = inputs.scan(scan)
    scan.frame_edges_s(frame_s)
    points_mm = None if labels is None else inputs.regions(labels).centroids_mm
    given = None if poses is None else Given(inputs.poses(poses))
    if series_paths:
        series = read_mr(series_paths, tr_s)
        given, inputs.sources["mr"] = realign(scan, series, mr_start_s), series.files
        inputs.notes += series.notes
    elif given is not None and (verdict := examine_clock(given.poses, scan.duration_s)) is not None:
        judge.accept(verdict)
    result = estimate(scan, given, method, surrogate, frame_s, points_mm, judge)
    if given is not None:
        result.reference = given.reference
        result.facts["Reference position"] = (
            "that of the first MR volume" if series_paths else "that of the given poses"
        )
    if reference_s is not None:
        undo = np.linalg.inv(result.poses.mean_over(*reference_s))
        result.poses = result.poses.composed(np.eye(4), undo)
        if result.given is not None:
            result.given = result.given.composed(np.eye(4), undo)
        result.facts["Reference position"] = mean_position(*reference_s)
    result.remarks = scan.notes + inputs.notes + result.remarks + judge.notes
    result.facts = {"Scan": info(scan).line(), **result.facts, **judge.facts}
    result.settings = {
        "method": method,
        "frame_s": frame_s,
        "surrogate": surrogate,
        "mr_start_s": given and given.start_s,
        "tr_s": tr_s,
        "reference_s": reference_s,
        "trust": judge.trusted,
    }
    result.sources = inputs.sources
    return result
