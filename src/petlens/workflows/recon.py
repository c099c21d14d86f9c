"""A motion-corrected image."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from petlens.core import limits
from petlens.core.compute import Array, progress, without_blas_threads
from petlens.core.errors import InputError
from petlens.core.regions import Regions
from petlens.core.scan import Scan
from petlens.core.volume import Volume
from petlens.imaging.resampling import region_means, smooth
from petlens.judging.labels import examine_labels, examine_size
from petlens.judging.verdict import Judge
from petlens.model.field import image_grid
from petlens.model.scatter_fit import with_scatter
from petlens.model.system import SystemModel
from petlens.reconstruction.frames import has_moved, ignoring_motion, reconstruct_window
from petlens.workflows.arguments.inputs import (
    ImageLike,
    Inputs,
    LabelsLike,
    NamesLike,
    NormLike,
    PosesLike,
    ScanLike,
)
from petlens.workflows.arguments.options import ReconOptions
from petlens.workflows.arguments.windows import mean_position, windows_of
from petlens.workflows.info import info
from petlens.workflows.results.recon import ReconResult
from petlens.workflows.results.sidecar import FrameRecord, mean_pose, pet_sidecar
from petlens.workflows.steps.corrections import Corrections, Supplied, corrections_for

COMPARED_PROMPTS = 6e7  # an uncorrected image is only for looking at


def _images(corrections: Corrections, windows: Array, options: ReconOptions) -> ReconResult:
    model, scan = corrections.model, corrections.model.scan
    grid, calibration = image_grid(model, options.voxel_mm), options.calibration or model.calibration
    if np.prod(grid.shape, dtype=float) * max(len(windows), 10) > limits.OUTPUT_VOXELS:
        raise InputError(
            f"{len(windows)} frames of {grid.shape} voxels are more than the limit: use larger voxels or fewer frames"
        )

    blocks = np.concatenate([scan.blocks(*window) for window in windows])
    whole = with_scatter(model.during(windows[0, 0], windows[-1, 1]), blocks)
    data, frames = np.zeros((*grid.shape, len(windows)), np.float32), []
    for frame, window in enumerate(progress(windows, len(windows), "Frames" if len(windows) > 1 else None)):
        own = scan.blocks(*window)
        record = FrameRecord(scan.prompts_in(own), scan.delayeds_in(own), scan.live_s(*window), model.randoms_in(own))
        if record.prompts:
            fitted = whole if len(windows) == 1 else with_scatter(model.during(*window), own, whole)
            image, steps = reconstruct_window(fitted, own, grid, options.iterations, options.psf_mm)
            data[..., frame], record = (
                image.data,
                replace(record, scatter_fraction=fitted.scatter_fraction, steps=steps),
            )
        frames.append(record)
    before, live_s = None, np.array([record.live_s + 1e-9 for record in frames], np.float32)
    if options.compare:
        before = Volume(data @ (live_s / live_s.sum()), grid.affine)
        if has_moved(whole, blocks):
            sample = scan.sample(blocks, COMPARED_PROMPTS)
            before = ignoring_motion(whole, sample, before, options.iterations, options.psf_mm)
    for each in [*np.moveaxis(data, 3, 0), *([] if before is None else [before.data])]:
        each[...] = smooth(Volume(each, grid.affine), options.smooth_mm).data * (
            (calibration or 1) / (model.calibration or 1)
        )
    sidecar = pet_sidecar(scan, windows, frames, corrections.applied, calibration, options)
    sidecar["AttenuationMapShift"] = corrections.mumap_shift_mm
    image = Volume(data if options.frames else data[..., 0], grid.affine)
    return ReconResult(image, windows, sidecar, model.mumap, options, before=before, counts=frames)


def reconstruct(
    model: SystemModel,
    windows: Array,
    supplied: Supplied,
    regions: Regions | None,
    options: ReconOptions,
    reference: str,
) -> ReconResult:
    """`recon`, from loaded and checked inputs. `reference` says what the poses' reference position is."""
    scan, judge = model.scan, Judge.trusting(options.trust)
    corrections = corrections_for(model, supplied, (windows[0, 0], windows[-1, 1]), judge)
    result = _images(corrections, windows, options)
    result.sidecar["ReferencePosition"] = reference
    if supplied.poses is not None:
        result.sidecar["MeanPose"] = mean_pose(scan, supplied.poses, windows).tolist()
    if regions is not None:
        verdict, result.regions = examine_labels(result.mean_image, regions, options.align_labels)
        judge.accept(verdict)
        if options.reference_region:
            chosen = regions.choose(options.reference_region)
            result.sidecar["ReferenceRegions"] = list(compress(regions.distinct_names, chosen))
    result.strains, result.remarks = judge.strains, corrections.notes + judge.notes
    if paused := result.sidecar["LiveTime"].count(0):
        result.remarks.append(f"The scanner did not count during {paused} of the frames; they are left at zero.")
    if result.regions is not None:
        outside = list(compress(result.regions.names, np.isnan(region_means(result.mean_image, result.regions))))
        if outside:
            result.remarks.append(
                f"{len(outside)} of the regions, such as {outside[0]}, lie mostly outside the image. Their values are "
                "n/a, as is any ratio to them."
            )
    result.facts = {
        "Scan": info(scan).line(),
        "Reference position": reference,
        **corrections.facts,
        **judge.facts,
    }
    return result


def check_together(scan: Scan, mumap: Volume | None, regions: Regions | None, options: ReconOptions) -> None:
    """Refuse, before any work, options that the inputs cannot serve."""
    isotope = scan.acquisition.isotope
    if options.calibration is not None and mumap is None:
        raise InputError("`calibration` needs `mumap`: without attenuation correction, values are not Bq/mL")
    if options.calibration is not None and not (isotope and isotope.branching):
        raise InputError("the scan does not name its isotope, which Bq/mL depend on: give `isotope`")
    if regions is not None:
        regions.choose(options.reference_region)
        Judge.trusting(options.trust).accept(examine_size(regions, options.align_labels))
    elif options.reference_region:
        raise InputError("`reference_region` needs `labels`")


@without_blas_threads
def recon(
    scan: ScanLike,
    poses: PosesLike | None = None,
    *,
    mumap: ImageLike | None = None,
    hardware: ImageLike | None = None,
    norm: NormLike | None = None,
    labels: LabelsLike | None = None,
    names: NamesLike | None = None,
    reference_region: Sequence[str] = (),
    voxel_mm: float = ReconOptions.voxel_mm,
    start_s: float | None = None,
    stop_s: float | None = None,
    frames: str | None = None,
    reference_s: tuple[float, float] | None = None,
    iterations: int = ReconOptions.iterations,
    psf_mm: float = 0.0,
    smooth_mm: float = 0.0,
    calibration: float | None = None,
    align_mumap: bool = True,
    align_labels: bool = True,
    trust: Sequence[str] = (),
    dicom: bool = False,
    compare: bool = False,
) -> ReconResult:
    """Reconstruct a scan, with every event moved back to the reference position.

    Args:
        scan: any file of the scan, a loaded one, or a folder that also holds the norm and the attenuation maps.
        poses: the motion to undo.
        mumap: the head's attenuation in 1/cm. Without it, the image is not corrected for attenuation or scatter.
        hardware: the attenuation of the bed and coils, which stay still.
        norm: the vendor's norm file. Without it, efficiencies come from geometry and the delayed events.
        labels: regions for time-activity curves.
        names: the regions' names.
        reference_region: regions, by name or index, whose joint mean the ratios are taken to.
        voxel_mm: the side of a voxel.
        start_s: the start of the window.
        stop_s: its end.
        frames: dynamic frames from the start of the window, such as `6x10,4x60`, or `0:60,300:600`.
        reference_s: (start, stop) of the window whose mean position is the reference.
        iterations: passes of 21 subsets on the final grid. A sparse frame gets as many updates from fewer subsets.
        psf_mm: the FWHM of the resolution to model, or 0.
        smooth_mm: the FWHM of a Gaussian applied afterwards, or 0.
        calibration: Bq/mL per cps/mL, from a phantom of any isotope, reconstructed with the same corrections.
        align_mumap: register the attenuation map to the head.
        align_labels: register the labels to the image.
        trust: inputs to use even if the events contradict them: `poses`, `mumap`, `labels` or `orientation`.
        dicom: also write a DICOM series.
        compare: also reconstruct the window, from up to about 60 million prompts, without motion correction.
    """
    inputs = Inputs()
    scan = inputs.scan(scan)
    windows, moving = windows_of(scan, start_s, stop_s, frames), poses is not None
    options = ReconOptions(
        start_s=windows[0, 0].item(),
        stop_s=windows[-1, 1].item(),
        frames=frames,
        voxel_mm=voxel_mm,
        iterations=iterations,
        psf_mm=psf_mm,
        smooth_mm=smooth_mm,
        calibration=calibration,
        reference_region=reference_region,
        reference_s=reference_s if moving else None,
        align_mumap=align_mumap,
        align_labels=align_labels,
        trust=trust,
        dicom=dicom,
        compare=compare and moving,
    )
    regions = inputs.optional_regions(labels, names)
    supplied = Supplied(inputs.motion_to_undo(poses, reference_s), inputs.mumap(scan, mumap), align_mumap)
    check_together(scan, supplied.mumap, regions, options)
    reference = "that of the given poses" if moving else "wherever the head was: motion is not corrected"
    reference = reference if options.reference_s is None else mean_position(*options.reference_s)
    result = reconstruct(inputs.model(scan, norm, hardware), windows, supplied, regions, options, reference)
    return replace(result, sources=inputs.sources)
