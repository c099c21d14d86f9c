"""Everything for one scan: poses, the image, and what contrast that scan can show."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from petlens.core.compute import without_blas_threads
from petlens.core.volume import WATER_PER_CM
from petlens.detectability.plan import Plan
from petlens.imaging.levels import outline
from petlens.io.outputs.folder import Stage
from petlens.io.text import PathLike
from petlens.report.content import Section
from petlens.workflows.arguments.inputs import (
    ImageLike,
    Inputs,
    LabelsLike,
    MergeLike,
    NamesLike,
    NormLike,
    PosesLike,
    ScanLike,
    SiteLike,
    TransformLike,
)
from petlens.workflows.arguments.options import MotionOptions, ReconOptions
from petlens.workflows.arguments.windows import windows_of
from petlens.workflows.motion import find_poses
from petlens.workflows.recon import check_together, reconstruct
from petlens.workflows.results.base import Result
from petlens.workflows.results.detect import DetectResult
from petlens.workflows.results.motion import MotionResult
from petlens.workflows.results.recon import ReconResult
from petlens.workflows.results.resume import staged
from petlens.workflows.steps.anatomy import Anatomy
from petlens.workflows.steps.corrections import Supplied
from petlens.workflows.steps.own_limits import own_limits

BODY_LEVEL = 0.15  # of the typical activity: where the head is taken to end, if there is no map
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

    def _describe(self) -> list[Section]:
        return [*self.motion._sections, *self.recon._sections, *self.detect._sections]


@without_blas_threads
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
    t1: ImageLike | None = None,
    t1_transform: TransformLike | None = None,
    site: SiteLike | None = None,
    merge: MergeLike = (),
    resume: PathLike | None = None,
    mr_start_s: float | None = None,
    tr_s: float | None = None,
    method: str = MotionOptions.method,
    frame_s: float | None = MotionOptions.frame_s,
    surrogate: str = MotionOptions.surrogate,
    reference_s: tuple[float, float] | None = None,
    reference_region: Sequence[str] = (),
    voxel_mm: float = ReconOptions.voxel_mm,
    start_s: float | None = None,
    stop_s: float | None = None,
    frames: str | None = None,
    frames_from: str = ReconOptions.frames_from,
    iterations: int = ReconOptions.iterations,
    psf_mm: float = 0.0,
    smooth_mm: float = 0.0,
    calibration: float | None = None,
    align_mumap: bool = True,
    align_labels: bool = True,
    trust: Sequence[str] = (),
    dicom: bool = False,
    compare: bool = True,
    risk: float = Plan.risk,
    power: float = Plan.power,
    false_positives: float = Plan.false_positives,
    contrast: float = Plan.contrast,
    subregion_ml: float = Plan.subregion_ml,
    beta: float = Plan.beta,
    directions: int = Plan.directions,
    between_subject: float | None = None,
    test_retest: float | None = None,
) -> RunResult:
    """Track the head, reconstruct with and without correction, and compute this scan's own detectability.

    Options not listed here are those of `motion` and `recon`, and the fields of `Plan` that are not counts.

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
    """
    inputs = Inputs()
    scan = inputs.scan(scan, site, mumap)
    # Bad input must fail now, not after the tracking.
    windows = windows_of(scan, start_s, stop_s, frames, frames_from)
    anatomy = Anatomy(inputs.optional_regions(labels, names), inputs.t1(t1), inputs.transform(t1_transform))
    model, folder = inputs.model(scan, norm, hardware), None if resume is None else Path(resume)
    head_map = inputs.mumap(scan, mumap)
    tracking = MotionOptions(method, frame_s, surrogate, mr_start_s, tr_s, reference_s, trust)
    imaging = ReconOptions(
        start_s=windows[0, 0].item(),
        stop_s=windows[-1, 1].item(),
        frames=frames,
        frames_from=frames_from,
        voxel_mm=voxel_mm,
        iterations=iterations,
        psf_mm=psf_mm,
        smooth_mm=smooth_mm,
        calibration=inputs.calibration(model, head_map, calibration),
        reference_region=reference_region,
        merge=inputs.groups(merge),
        reference_s=reference_s,
        align_mumap=align_mumap,
        align_labels=align_labels,
        trust=trust,
        dicom=dicom,
        compare=compare,
    )
    plan = Plan(
        events=1,  # the scan's own counts come later
        scatter_fraction=0,
        randoms_fraction=0,
        risk=risk,
        power=power,
        false_positives=false_positives,
        contrast=contrast,
        subregion_ml=subregion_ml,
        beta=beta,
        directions=directions,
        between_subject=between_subject,
        test_retest=test_retest,
    )
    check_together(scan, head_map, anatomy, imaging)

    moved = staged(folder, "motion", find_poses, model, poses, mr, tracking)
    supplied = Supplied(moved.poses, head_map, align_mumap, tracked=moved.method == "track")
    reference = moved.facts["Reference position"]
    image = corrected = staged(folder, "recon", reconstruct, model, windows, supplied, anatomy, imaging, reference)
    if image.mumap is None:
        body = outline(image.mean_image, BODY_LEVEL)
        water = replace(supplied, mumap=body.holding(body.data * np.float32(WATER_PER_CM)), tracked=True, guessed=True)
        rough = replace(imaging, voxel_mm=4.0, iterations=1, psf_mm=0.0, smooth_mm=0.0, compare=False)
        rough = replace(rough, align_labels=False, trust=[*trust, "labels"])  # which have been placed and tested
        together = np.array([[windows[0, 0], windows[-1, 1]]]) if (windows[1:, 0] == windows[:-1, 1]).all() else windows
        corrected = staged(
            folder, "water", reconstruct, model, together, water, Anatomy(image.regions), rough, reference
        )
    limits = own_limits(model, moved.poses, corrected, image.mean_image, plan)
    limits.remarks += [WATER_NOTE] * (image.mumap is None)
    still = {role: files for role, files in inputs.sources.items() if role in ("scan", "norm", "hardware", "site")}
    points_mm = moved.points_mm if image.regions is None else image.regions.centroids_mm
    moved = replace(moved, points_mm=points_mm, sources=still | moved.sources)
    return RunResult(moved, replace(image, sources=inputs.sources), replace(limits, sources=still))
