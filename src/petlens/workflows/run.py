"""Everything for one scan: poses, the image, and what contrast that scan can show."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import ndimage

from petlens.core.errors import InputError
from petlens.core.poses import Poses, clustered
from petlens.core.regions import Regions
from petlens.core.scan import Scan
from petlens.core.volume import WATER_PER_CM, Volume
from petlens.detectability.analysis import Analysis, Plan
from petlens.detectability.head import Head
from petlens.detectability.motion_cost import dose_kept
from petlens.imaging.alignment import bright
from petlens.imaging.resampling import coarsen, smooth
from petlens.io.output import Stage
from petlens.io.scans import ScanFolder
from petlens.io.text import PathLike
from petlens.workflows.detect import DetectResult
from petlens.workflows.inputs import ImageLike, Inputs, LabelsLike, NamesLike, NormLike, PosesLike, ScanLike, command
from petlens.workflows.motion import MotionResult, motion
from petlens.workflows.recon import check_options, recon
from petlens.workflows.recon_result import ReconResult
from petlens.workflows.result import Result
from petlens.workflows.resume import staged

if TYPE_CHECKING:
    from petlens.report.content import Section

MOTION_OPTIONS = ("mr_start_s", "tr_s", "method", "frame_s", "surrogate", "reference_s")
PLAN_OPTIONS = ("risk", "power", "false_positives", "contrast", "subregion_ml", "beta", "directions")
ACTIVITY_FWHM_MM = 5.0


@dataclass(eq=False)
class RunResult(Result):
    """The results of `motion`, `recon` and `detect` for one scan."""

    command = "run"
    title = "Motion, image and detectable contrast"
    motion: MotionResult
    recon: ReconResult
    detect: DetectResult

    def _stages(self) -> list[Stage]:
        return [*self.detect._stages(), *self.recon._stages(), *self.motion._stages()]

    def _describe(self) -> list["Section"]:
        return [*self.motion._sections, *self.recon._sections, *self.detect._sections]


def _outline(image: Volume, share: float) -> Volume:
    """The largest connected body of activity above a share of the typical level, with its holes filled."""
    parts = ndimage.label(bright(smooth(image, 8), share))[0]
    body = parts == 1 + np.bincount(parts.ravel())[1:].argmax()
    return image.holding(ndimage.binary_fill_holes(ndimage.binary_closing(body, iterations=3) | body))


def _own_limits(
    scan: Scan, poses: Poses, corrected: ReconResult, regions: Regions | None, plan: dict[str, Any]
) -> DetectResult:
    """Detectability with the scan's own image, counts, scatter and randoms."""
    assert corrected.mumap is not None
    activity, sidecar = smooth(corrected.mean_image, ACTIVITY_FWHM_MM), corrected.sidecar
    remarks = [
        (
            f"Detectability takes this scan's image, smoothed by {ACTIVITY_FWHM_MM:g} mm, as the true activity, "
            "which understates the uptake of thin regions."
        )
    ]
    if regions is None:
        brain = _outline(activity, 0.45)
        regions = Regions(brain.holding(brain.data.astype(np.int32)), {1: "the whole brain"})
        remarks.append(
            "No labels were given, so the one region is the body of clear activity; the map shows the detail."
        )
    prompts, delayeds = np.array(sidecar["Prompts"]), np.array(sidecar["Delayeds"])
    scatter = float(np.average(sidecar["ScatterFraction"], weights=np.maximum(prompts - delayeds, 1e-9))) / 100
    asked = Plan(float(prompts.sum()), min(scatter, 0.95), min(float(delayeds.sum() / prompts.sum()), 0.99), **plan)
    head = Head(regions, coarsen(activity, max(2.0, activity.grid.voxel_mm[0])), corrected.mumap)
    analysis = Analysis(head, scan.scanner, asked)
    blocks = np.concatenate([scan.blocks(*window) for window in corrected.windows_s])
    running = np.cumsum(scan.prompts[blocks], dtype=np.int64)
    times_s = scan.times_s(blocks[np.searchsorted(running, (np.arange(2000) + 0.5) / 2000 * running[-1])])
    kept = dose_kept(analysis, *clustered(poses.at(times_s), 0.3, 16))
    return DetectResult([analysis], np.ones(len(regions), bool), kept, remarks, {"scanner": [scan.scanner.name]})


@command
def run(
    scan: ScanLike,
    poses: PosesLike | None = None,
    *,
    mr: PathLike | Sequence[PathLike] = (),
    mumap: ImageLike | None = None,
    hardware: ImageLike | None = None,
    norm: NormLike | None = None,
    labels: LabelsLike | None = None,
    names: NamesLike | None = None,
    resume: PathLike | None = None,
    **options: Any,
) -> RunResult:
    """Track the head, reconstruct with and without correction, and compute this scan's own detectability.

    Args:
        scan: any file of the scan, a loaded one, or a folder that also holds the norm and the attenuation map.
        poses: sparse poses to join, as in `motion`.
        mr: MR series to take poses from, as in `motion`.
        mumap: the head's attenuation in 1/cm.
        hardware: the attenuation of the bed and coils.
        norm: the vendor's norm file.
        labels: the regions.
        names: the regions' names.
        resume: a folder in which finished stages are kept, and reused while their inputs are unchanged.
        **options: any further option of `motion` or `recon`, or field of `Plan` that the scan does not settle.
    """
    if not isinstance(scan, Scan) and Path(scan).is_dir():
        folder = ScanFolder.search(Path(scan))
        norm = folder.only("norm") if norm is None else norm
        mumap = folder.only("attenuation") if mumap is None else mumap
    tracking, plan = (
        {key: options.pop(key) for key in keys if key in options} for keys in (MOTION_OPTIONS, PLAN_OPTIONS)
    )
    inputs, kept = Inputs(), None if resume is None else Path(resume)
    scan = inputs.scan(scan)
    shared = {"scan": scan, "hardware": hardware, "norm": inputs.norm(norm)}
    # Bad input must fail now, not after the tracking.
    Plan(1, **plan)
    inputs.attenuation("hardware", hardware)
    check_options(
        scan, inputs.attenuation("mumap", mumap), None if labels is None else inputs.regions(labels, names), options
    )
    if labels is None and names is not None:
        raise InputError("--names needs --labels")

    moved = staged(kept, "motion", motion, scan=scan, poses=poses, mr=mr, **tracking)
    image = staged(
        kept,
        "recon",
        recon,
        poses=moved.poses,
        mumap=mumap,
        labels=labels,
        names=names,
        compare=True,
        **shared,
        **options,
    )
    del image.sources["poses"]
    same = {key: options[key] for key in ("start_s", "stop_s", "frames") if key in options} | {"align_mumap": False}
    corrected = image
    if image.mumap is None:
        outline = _outline(image.mean_image, 0.15)
        water = outline.holding(outline.data * np.float32(WATER_PER_CM))
        corrected = staged(
            kept, "water", recon, poses=moved.poses, mumap=water, voxel_mm=4.0, iterations=1, **shared, **same
        )
    limits = _own_limits(scan, moved.poses, corrected, image.regions, plan)
    limits.remarks += ["For detectability, the head is modelled as water inside the outline of its activity."] * (
        image.mumap is None
    )
    if image.regions is not None:
        moved = replace(moved, points_mm=image.regions.centroids_mm)
    return RunResult(moved, image, limits)
