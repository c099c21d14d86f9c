"""Where the head was at each moment."""

import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from petlens.core.compute import Array, without_blas_threads
from petlens.core.errors import InputError
from petlens.core.poses import PARAMETERS, Poses, brain_points_mm, translation
from petlens.core.scan import Scan
from petlens.io.images.mr import read_mr
from petlens.io.text import PathLike
from petlens.judging.poses import examine_clock, examine_rows
from petlens.judging.verdict import Judge
from petlens.model.system import SystemModel
from petlens.tracking import clock
from petlens.tracking.joining import join
from petlens.tracking.regression import PUBLISHED, Samples, during, leave_one_out_mm
from petlens.tracking.rows import in_rows, needed_edges_s
from petlens.tracking.safe import safe, steady_components
from petlens.tracking.sinograms import SURROGATES, ShortFrames, centre_of_counts, short_frames
from petlens.tracking.tracker import Track, track
from petlens.workflows.arguments.inputs import ImageLike, Inputs, LabelsLike, NormLike, PosesLike, ScanLike, SiteLike
from petlens.workflows.arguments.options import MotionOptions
from petlens.workflows.arguments.windows import mean_position
from petlens.workflows.info import scan_line
from petlens.workflows.results.motion import MotionResult
from petlens.workflows.steps.sparse_poses import SparsePoses, check_clock, in_scan, realign

ESTIMATORS = PUBLISHED | {"safe": safe}
REFERENCE_S = 10.0
CHECKED_S, FEWEST_CHECKED = 1.0, 6  # given poses are compared with the track's means over this long, or this many
ROUNDING = 12  # decimals, so that a head that did not move has poses of exactly 0
ELSEWHERE_MM = 60.0  # labels this far from the counts are in another space


def signals_for(frames: ShortFrames, method: str, surrogate: str) -> Array:
    return steady_components(frames) if (method, surrogate) == ("safe", "pca") else SURROGATES[surrogate](frames)


def _joined(scan: Scan, measured: Track, path: Poses, given: SparsePoses, judge: Judge) -> tuple[Poses, str]:
    """The path with the given poses joined to it, once they are found to agree; and what was found of their clock."""
    even = in_rows(
        path, scan.frame_edges_s(max(min(CHECKED_S, scan.duration_s / FEWEST_CHECKED), scan.block_ms / 1000))
    )
    assert even.tracked is not None
    agreement = clock.compare(even.edges_s, even.parameters, even.tracked, measured.about_centre(given.poses), True)
    checked, inside = check_clock(given, agreement, scan.duration_s, judge), in_scan(given.poses, scan.duration_s)
    judge.accept(examine_rows(inside, even, measured.centre_mm))
    return join(measured, path, inside).smoothed(), checked


def _tracked(
    scan: Scan, measured: Track, given: SparsePoses | None, frame_s: float | None, points_mm: Array, judge: Judge
) -> MotionResult:
    path, unfixed = measured.smoothed(), [PARAMETERS[each] for each in measured.unfixed]
    if given is not None:
        path, checked = _joined(scan, measured, path, given, judge)
    poses = measured.in_scanner(in_rows(path, needed_edges_s(path) if frame_s is None else scan.frame_edges_s(frame_s)))
    if given is not None:
        inside = in_scan(given.poses, scan.duration_s)
        return MotionResult(poses, "track", points_mm, inside, remarks=[checked])
    start_s = float(path.onset_s[path.tracked][0])
    window_s = start_s, min(start_s + REFERENCE_S, scan.duration_s)
    poses = poses.composed(np.eye(4), np.linalg.inv(measured.in_scanner(path).mean_over(*window_s)))
    poses = replace(poses, parameters=poses.parameters.round(ROUNDING))
    return MotionResult(
        poses, "track", points_mm, facts={"Reference position": mean_position(*window_s)}, unfixed=unfixed
    )


def _regressed(
    scan: Scan, frames: ShortFrames, given: SparsePoses, method: str, surrogate: str, points_mm: Array, judge: Judge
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


def _estimated(
    model: SystemModel, given: SparsePoses | None, options: MotionOptions, points_mm: Array | None, judge: Judge
) -> MotionResult:
    scan, method, remarks = model.scan, options.method, []
    centre_mm = centre_of_counts(scan, scan.blocks())
    if points_mm is None or np.linalg.norm(points_mm.mean(0) - centre_mm) > ELSEWHERE_MM:
        points_mm = brain_points_mm(centre_mm)
    if method not in ESTIMATORS:
        try:
            measured = track(model)
        except InputError as error:
            if method == "track" or given is None:
                raise
            method, remarks = "safe", [f"The safe regression is used, because {error}."]
        else:
            return _tracked(scan, measured, given, options.frame_s, points_mm, judge)
    assert given is not None
    frames = short_frames(scan, options.regression_frame_s)
    result = _regressed(scan, frames, given, method, options.surrogate, points_mm, judge)
    return replace(result, remarks=remarks + result.remarks)


def find_poses(
    model: SystemModel,
    poses: PosesLike | None,
    mr: PathLike | Sequence[PathLike],
    options: MotionOptions,
    points_mm: Array | None = None,
) -> MotionResult:
    """`motion`, for a model that is already made. Displacement is measured at `points_mm`."""
    series_paths = [mr] if isinstance(mr, str | os.PathLike) else list(mr)
    if poses is not None and series_paths:
        raise InputError("give `poses` or `mr`, not both")
    if poses is None and not series_paths and options.method in ESTIMATORS:
        raise InputError(f"the method {options.method} needs `poses` or `mr`; track needs neither")
    if not series_paths and (options.mr_start_s is not None or options.tr_s is not None):
        raise InputError("the MR start and TR go with `mr`, or with a PoseFile")
    scan, inputs, judge = model.scan, Inputs(), Judge.trusting(options.trust)
    if options.frame_s is not None:
        scan.frame_edges_s(options.frame_s)
    given = None if poses is None else SparsePoses(inputs.poses(scan, poses))
    if series_paths:
        series = read_mr(series_paths, options.tr_s)
        given, inputs.sources["mr"] = realign(scan, series, options.mr_start_s), series.files
        inputs.notes += series.notes
    elif given is not None and (verdict := examine_clock(given.poses, scan.duration_s)) is not None:
        judge.accept(verdict)
    result = _estimated(model, given, options, points_mm, judge)
    if given is not None:
        result.reference = given.reference
        result.facts["Reference position"] = f"that of the {'first MR volume' if series_paths else 'given poses'}"
    if options.reference_s is not None:
        undo = np.linalg.inv(result.poses.mean_over(*options.reference_s))
        result.poses = result.poses.composed(np.eye(4), undo)
        result.given = result.given and result.given.composed(np.eye(4), undo)
        result.facts["Reference position"] = mean_position(*options.reference_s)
    result.file_to_ras, result.zero_s = scan.file_to_ras, scan.zero_ms / 1000
    result.remarks = scan.notes + inputs.notes + result.remarks + judge.notes
    result.facts = {"Scan": scan_line(scan), **result.facts, **judge.facts}
    return replace(
        result, options=replace(options, mr_start_s=None if given is None else given.start_s), sources=inputs.sources
    )


@without_blas_threads
def motion(
    scan: ScanLike,
    poses: PosesLike | None = None,
    *,
    mr: PathLike | Sequence[PathLike] = (),
    mr_start_s: float | None = None,
    tr_s: float | None = None,
    method: str = MotionOptions.method,
    frame_s: float | None = MotionOptions.frame_s,
    surrogate: str = MotionOptions.surrogate,
    hardware: ImageLike | None = None,
    norm: NormLike | None = None,
    site: SiteLike | None = None,
    labels: LabelsLike | None = None,
    reference_s: tuple[float, float] | None = None,
    trust: Sequence[str] = (),
) -> MotionResult:
    """Estimate the head's pose throughout a scan.

    Args:
        scan: any file of the scan, or a loaded one.
        poses: sparse poses to train on or join: a pose table, or a `PoseFile` for another program's.
        mr: in place of `poses`, 4-D MR series to register: NIfTI with a BIDS sidecar, or DICOM folders.
        mr_start_s: the scan time at which the first MR volume began, in place of the files' clocks.
        tr_s: the time per MR volume, in place of the files'.
        method: `track` needs no poses; `nearest`, `interpolate`, `linear`, `rbf` and `safe` do. `auto` tracks,
            joins any poses given, and turns to `safe` if the counts are too few.
        frame_s: the length of even rows. Without it, the tracker's are as short as the motion needs, and the
            other methods' last 1 s.
        surrogate: what the regressions use: `pca`, `rate` or `moments`.
        hardware: the attenuation of the bed and coils. Without it, the tracker learns their shadow from the events.
        norm: the vendor's norm file.
        site: site.toml or its folder, from `calibrate`, for the scanner's axes.
        labels: regions at whose centroids displacement is measured.
        reference_s: (start, stop) of the window whose mean position is the reference.
        trust: `poses`, to use the given or MR poses even if the events contradict them.
    """
    options, inputs = MotionOptions(method, frame_s, surrogate, mr_start_s, tr_s, reference_s, trust), Inputs()
    scan = inputs.scan(scan, site)
    points_mm = None if labels is None else inputs.regions(labels).centroids_mm
    result = find_poses(inputs.model(scan, norm, hardware), poses, mr, options, points_mm)
    return replace(result, sources=inputs.sources | result.sources)
