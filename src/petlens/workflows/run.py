"""Everything for one scan: poses, the image, and what contrast that scan can show."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from petlens.core.volume import WATER_PER_CM
from petlens.detectability.analysis import Plan
from petlens.imaging.levels import outline
from petlens.io.outputs.folder import Stage
from petlens.io.text import PathLike
from petlens.workflows.arguments.inputs import (
    ImageLike,
    Inputs,
    LabelsLike,
    NamesLike,
    NormLike,
    PosesLike,
    ScanLike,
    command,
)
from petlens.workflows.arguments.windows import windows_of
from petlens.workflows.motion import motion
from petlens.workflows.recon import recon_settings, reconstruct
from petlens.workflows.results.base import Result
from petlens.workflows.results.detect import DetectResult
from petlens.workflows.results.motion import MotionResult
from petlens.workflows.results.recon import ReconResult
from petlens.workflows.results.resume import staged
from petlens.workflows.steps.own_limits import own_limits

if TYPE_CHECKING:
    from petlens.report.content import Section

MOTION_OPTIONS = ("mr_start_s", "tr_s", "method", "frame_s", "surrogate", "reference_s")
WINDOW_OPTIONS = ("start_s", "stop_s", "frames")
PLAN_OPTIONS = ("risk", "power", "false_positives", "contrast", "subregion_ml", "beta", "directions")
WATER_NOTE = "For detectability, the head is modelled as water inside the outline of its activity."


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


def _take(options: dict[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    return {key: options.pop(key) for key in keys if key in options}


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
    tracking, asked = _take(options, MOTION_OPTIONS), _take(options, PLAN_OPTIONS)
    inputs = Inputs()
    scan = inputs.scan(scan)
    # Bad input must fail now, not after the tracking.
    Plan(1, **asked)
    windows = windows_of(scan, **{key: options[key] for key in WINDOW_OPTIONS if key in options})
    regions = inputs.optional_regions(labels, names)
    supplied = inputs.supplied(scan, None, norm, hardware, mumap, options.get("align_mumap", True))
    settings = recon_settings(windows, supplied, regions, options | {"compare": True})

    stage = partial(staged, None if resume is None else Path(resume))
    moved = stage("motion", motion, scan=scan, poses=poses, mr=mr, trust=settings["trust"], **tracking)
    supplied = replace(supplied, poses=moved.poses, tracked=moved.method == "track")
    imaging = partial(stage, work=reconstruct, scan=scan, windows=windows, reference=moved.facts["Reference position"])
    image = corrected = replace(
        imaging("recon", supplied=supplied, regions=regions, settings=settings), sources=inputs.sources
    )
    if image.mumap is None:
        body = outline(image.mean_image, 0.15)
        water = replace(supplied, mumap=body.holding(body.data * np.float32(WATER_PER_CM)), tracked=True, guessed=True)
        rough = recon_settings(windows, water, None, {"voxel_mm": 4.0, "iterations": 1, "trust": settings["trust"]})
        corrected = imaging("water", supplied=water, regions=None, settings=rough | {"frames": settings["frames"]})
    limits = replace(own_limits(scan, moved.poses, corrected, image.regions, asked), sources={"scan": scan.files})
    if image.mumap is None:
        limits.remarks.append(WATER_NOTE)
    if image.regions is not None:
        moved = replace(moved, points_mm=image.regions.centroids_mm)
    return RunResult(moved, image, limits)
