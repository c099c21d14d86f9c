"""An image against the raw data that it claims to come from."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from petlens.core.compute import Array, without_blas_threads
from petlens.core.errors import InputError, check_range
from petlens.core.regions import Regions
from petlens.core.scan import Scan
from petlens.core.volume import Grid, Volume
from petlens.imaging.balls import ball
from petlens.io.images.sidecars import read_sidecar
from petlens.judging.labels import examine_labels, examine_size
from petlens.judging.verdict import Judge
from petlens.report.content import plural
from petlens.workflows.arguments.inputs import (
    ImageLike,
    Inputs,
    LabelsLike,
    NamesLike,
    NormLike,
    PosesLike,
    ScanLike,
    SiteLike,
)
from petlens.workflows.arguments.options import MotionOptions, ReconOptions
from petlens.workflows.arguments.windows import windows_of
from petlens.workflows.info import scan_line
from petlens.workflows.motion import find_poses
from petlens.workflows.results.audit import AuditResult
from petlens.workflows.results.sidecar import in_reference_of, windows_in
from petlens.workflows.steps.corrections import Supplied, corrections_for
from petlens.workflows.steps.series import Series

NEAREST_REGION_MM = 8.0


def _ball_at(point_mm: Array, volume_ml: float) -> Volume:
    shares = ball(volume_ml, 1.0)
    return Volume(shares, Grid.centred(shares.shape, 1.0, point_mm).affine)


def _region_at(regions: Regions, point_mm: Array) -> str | None:
    apart_mm = [np.linalg.norm(regions.labels.grid.to_mm(voxels) - point_mm, axis=1).min() for voxels in regions.voxels]
    return regions.distinct_names[int(np.argmin(apart_mm))] if min(apart_mm) < NEAREST_REGION_MM else None


def _windows_shown(
    scan: Scan,
    image: Volume,
    recorded_s: Array | None,
    start_s: float | None,
    stop_s: float | None,
    frames: str | None,
    frames_from: str,
) -> Array:
    """(frames, 2): the time that each of an image's volumes shows. `recorded_s` are those of its sidecar."""
    count = np.prod(image.data.shape[3:], dtype=int)
    if recorded_s is not None and (start_s, stop_s, frames) == (None, None, None):
        windows_of(scan, recorded_s[0, 0], recorded_s[-1, 1])  # which refuses times that are not this scan's
        windows = recorded_s
    else:
        windows = windows_of(scan, start_s, stop_s, frames, frames_from)
    if count == 1:
        return windows_of(scan, windows[0, 0], windows[-1, 1])
    if len(windows) != count:
        raise InputError(
            f"the image has {plural(int(count), 'frame')}, and times are known for {len(windows)}: give them as "
            "`frames`"
        )
    return windows


@without_blas_threads
def audit(
    scan: ScanLike,
    image: ImageLike,
    *,
    mumap: ImageLike | None = None,
    hardware: ImageLike | None = None,
    norm: NormLike | None = None,
    site: SiteLike | None = None,
    poses: PosesLike | None = None,
    labels: LabelsLike | None = None,
    names: NamesLike | None = None,
    spots_mm: Sequence[Sequence[float]] = (),
    spot_mask: ImageLike | None = None,
    spot_ml: float = 2.0,
    contrast: float = 0.15,
    start_s: float | None = None,
    stop_s: float | None = None,
    frames: str | None = None,
    frames_from: str = ReconOptions.frames_from,
    reference_s: tuple[float, float] | None = None,
    align_mumap: bool = True,
    align_labels: bool = True,
    trust: Sequence[str] = (),
) -> AuditResult:
    """Test an attenuation-corrected image, from any software, against the list-mode data.

    Args:
        scan: any file of the scan, a loaded one, or a folder that also holds the norm and the attenuation map.
        image: static or dynamic, in any unit and on any grid.
        mumap: the head's attenuation in 1/cm. It is needed.
        hardware: the attenuation of the bed and coils.
        norm: the vendor's norm file.
        site: site.toml or its folder, from `calibrate`, for the scanner's axes.
        poses: the motion that the image is corrected for. Without them the head is taken as still, unless the
            image's sidecar says that petlens corrected it; then it is tracked.
        labels: regions, to say where the findings lie.
        names: the regions' names.
        spots_mm: positions in the image, each (x, y, z), to give a verdict on.
        spot_mask: a further spot, as a mask.
        spot_ml: the volume of the ball that is searched for, and that a position stands for.
        contrast: a spot is supported only if the data would reveal an error this large, or as large as the spot's own
            contrast.
        start_s: the start of the window that the image shows. For an image from petlens, its sidecar's is the default.
        stop_s: its end.
        frames: the frames of a dynamic image, as in `recon`. The default is those of petlens's sidecar, or the scan's.
        frames_from: `injection` counts those frames from the injection.
        reference_s: (start, stop) of the window whose mean position is the reference. An image from petlens
            records its own.
        align_mumap: register the attenuation map to the head.
        align_labels: register the labels to the image.
        trust: inputs to use even if the events contradict them, as in `recon`.
    """
    check_range("spot_ml", spot_ml, 0.1, 30)
    check_range("contrast", contrast, -1, 100)
    if any(len(point) != 3 or not np.abs(point).max() < 1000 for point in spots_mm):
        raise InputError("`spots_mm` must be x, y and z in mm")
    inputs, judge = Inputs(), Judge.trusting(trust)
    scan = inputs.scan(scan, site, mumap)
    supplied = Supplied(inputs.motion_to_undo(scan, poses, reference_s), inputs.mumap(scan, mumap), align_mumap)
    if supplied.mumap is None:
        raise InputError("audit needs the head's attenuation map: give `mumap`")
    candidate = inputs.activity("image", image, dynamic=True)
    sidecar = read_sidecar(inputs.sources["image"][0]) if inputs.sources["image"] else {}
    windows = _windows_shown(scan, candidate, windows_in(sidecar), start_s, stop_s, frames, frames_from)
    if (regions := inputs.optional_regions(labels, names)) is not None:
        judge.accept(examine_size(regions, align_labels))
    spots = [_ball_at(np.array(point_mm, float), spot_ml) for point_mm in spots_mm]
    if spot_mask is not None:
        mask = inputs.activity("spot", spot_mask)
        spots.append(mask.holding(mask.data / mask.data.max()))
    model = inputs.model(scan, norm, hardware)
    if poses is None and "PMOT" in str(sidecar.get("CorrectedImage")):
        supplied = replace(
            supplied, poses=find_poses(model, None, (), MotionOptions(reference_s=reference_s)).poses, tracked=True
        )
        inputs.notes.append("The image is corrected for motion and no poses were given, so the head was tracked.")
    if supplied.poses is not None and reference_s is None:
        supplied = replace(supplied, poses=in_reference_of(sidecar, scan, supplied.poses))
    corrections = corrections_for(model, supplied, (windows[0, 0], windows[-1, 1]), judge)

    series = Series.of(corrections.model, windows, candidate)
    if regions is not None:
        verdict, regions = examine_labels(series.own, regions, align_labels)
        judge.accept(verdict)
    found = series.audited(spot_ml, spots, contrast)
    places_mm = found.findings[["x", "y", "z"]].to_numpy()
    found.findings.insert(5, "region", [regions and _region_at(regions, point_mm) for point_mm in places_mm])
    facts = {"Scan": scan_line(scan), **corrections.facts, **judge.facts}
    facts["Spread of z beyond counting noise"] = f"a factor of {found.inflation:.2f}, which is divided out"
    settings = {
        "spot_ml": spot_ml,
        "contrast": contrast,
        "start_s": windows[0, 0].item(),
        "stop_s": windows[-1, 1].item(),
        "frames": frames,
        "reference_s": reference_s,
        "align_mumap": align_mumap,
        "trust": judge.trusted,
    }
    return AuditResult(
        findings=found.findings,
        z=found.z,
        spots=found.spots,
        shift_mm=series.placement.shift_mm,
        threshold=found.threshold,
        frames=found.frames,
        spread=found.spread,
        image=found.image,
        regions=regions,
        to_scan=series.placement.matrix,
        remarks=corrections.notes + judge.notes + inputs.notes,
        facts=facts,
        settings=settings,
        sources=inputs.sources,
    )
