"""A motion-corrected image."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from petlens.core import limits
from petlens.core.compute import Array, progress
from petlens.core.errors import InputError, check_range
from petlens.core.isotopes import F18
from petlens.core.regions import Regions
from petlens.core.scan import Scan
from petlens.core.volume import Volume
from petlens.imaging.resampling import region_means, smooth
from petlens.judging.labels import examine_labels, examine_size
from petlens.judging.verdict import Judge
from petlens.reconstruction.frames import Converged, converge, ignoring_motion, refine
from petlens.reconstruction.osem import Schedule
from petlens.reconstruction.preview import image_grid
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
from petlens.workflows.arguments.windows import mean_position, windows_of
from petlens.workflows.info import info
from petlens.workflows.results.recon import ReconResult
from petlens.workflows.results.sidecar import FrameRecord, mean_pose, pet_sidecar
from petlens.workflows.steps.corrections import Corrections, Supplied, corrections_for

COMPARED_PROMPTS = 6e7
MM3_PER_ML = 1000
RANGES = {
    "voxel_mm": ("voxel_mm", 0.5, 8),
    "iterations": ("iterations", 1, 50),
    "psf_mm": ("psf_mm", 0, 20),
    "smooth_mm": ("smooth_mm", 0, 50),
    "calibration": ("calibration", 1e-12, 1e12),
}
SETTINGS = (
    *RANGES,
    *("start_s", "stop_s", "frames", "reference_region", "align_mumap", "align_labels", "trust", "dicom", "compare"),
)


def _scale(corrections: Corrections, settings: Mapping[str, Any]) -> tuple[float | None, float]:
    """The calibration, if there is one, and the factor from counts per second per mm³ to the image's unit.

    Counts are scaled to those that F-18 would give, whatever the isotope, so that one calibration serves for all.
    """
    scan, calibration = corrections.model.scan, settings["calibration"]
    branching = scan.acquisition.isotope and scan.acquisition.isotope.branching
    assert F18.branching is not None
    if calibration is None and branching and corrections.model.mumap is not None and (efficiency := scan.calibration()):
        calibration = 1 / (efficiency * F18.branching)
    if calibration is not None and not branching:
        raise InputError("the scan does not name its isotope, which Bq/mL depend on: give `isotope`")
    return calibration, MM3_PER_ML * (calibration or 1) * F18.branching / (branching or F18.branching)


def _images(corrections: Corrections, windows: Array, settings: dict[str, Any]) -> ReconResult:
    scan, (calibration, scale) = corrections.model.scan, _scale(corrections, settings)
    grid = image_grid(corrections.model, corrections.head, settings["voxel_mm"])
    if np.prod(grid.shape, dtype=float) * max(len(windows), 10) > limits.OUTPUT_VOXELS:
        raise InputError(
            f"{len(windows)} frames of {grid.shape} voxels are more than the limit: use larger voxels or fewer frames"
        )

    def finished(coarse: Converged, blocks: Array) -> tuple[Array, Schedule]:
        image, schedule = refine(coarse, blocks, grid, settings["iterations"], settings["psf_mm"])
        return smooth(image, settings["smooth_mm"]).data * np.float32(scale), schedule

    data, frames = np.zeros((*grid.shape, len(windows)), np.float32), []
    for frame, window in enumerate(progress(windows, len(windows), "Frames" if len(windows) > 1 else None)):
        blocks = scan.blocks(*window)
        prompts = scan.prompts_in(blocks)
        record = FrameRecord(prompts, scan.delayeds_in(blocks), scan.live_s(*window))
        if prompts:
            coarse = converge(corrections.during(*window), blocks, corrections.head)
            data[..., frame], schedule = finished(coarse, blocks)
            record = replace(record, scattered=coarse.scattered, coarse=coarse.schedule, final=schedule)
        frames.append(record)
    before = None
    if settings["compare"]:
        blocks = scan.sample(np.concatenate([scan.blocks(*window) for window in windows]), COMPARED_PROMPTS)
        if len(windows) > 1:
            coarse = converge(corrections.during(windows[0, 0], windows[-1, 1]), blocks, corrections.head)
        before = Volume(finished(ignoring_motion(coarse, blocks), blocks)[0], grid.affine)
    sidecar = pet_sidecar(scan, windows, frames, corrections.applied, calibration, settings)
    sidecar["AttenuationMapShift"] = corrections.mumap_shift_mm
    image = Volume(data if settings["frames"] else data[..., 0], grid.affine)
    return ReconResult(image, windows, sidecar, corrections.model.mumap, before=before, settings=settings)


def reconstruct(
    scan: Scan, windows: Array, supplied: Supplied, regions: Regions | None, settings: dict[str, Any], reference: str
) -> ReconResult:
    """`recon`, from loaded inputs and checked settings. `reference` says what the poses' reference position is."""
    judge = Judge.trusting(settings["trust"])
    corrections = corrections_for(scan, supplied, (windows[0, 0], windows[-1, 1]), judge)
    result = _images(corrections, windows, settings)
    result.sidecar["ReferencePosition"] = reference
    if supplied.poses is not None:
        result.sidecar["MeanPose"] = mean_pose(scan, supplied.poses, windows).tolist()
    if regions is not None:
        verdict, result.regions = examine_labels(result.mean_image, regions, settings["align_labels"])
        judge.accept(verdict)
        if settings["reference_region"]:
            chosen = regions.choose(settings["reference_region"])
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
        "Efficiencies": corrections.efficiencies,
        **judge.facts,
    }
    return result


def recon_settings(
    windows: Array, supplied: Supplied, regions: Regions | None, options: Mapping[str, Any]
) -> dict[str, Any]:
    """The options of `recon` that are not inputs, checked, with its defaults for those left out."""
    if unknown := options.keys() - SETTINGS:
        raise TypeError(f"unexpected option {min(unknown)!r}")
    settings = {key: options.get(key, inspect.signature(recon).parameters[key].default) for key in SETTINGS}
    judge, wanted = Judge.trusting(settings["trust"]), settings["reference_region"]
    settings |= {"start_s": windows[0, 0].item(), "stop_s": windows[-1, 1].item(), "trust": judge.trusted}
    settings["reference_region"] = [wanted] if isinstance(wanted, str) else list(wanted)
    for key, (option, low, high) in RANGES.items():
        if settings[key] is not None:
            check_range(option, settings[key], low, high)
    if settings["calibration"] is not None and supplied.mumap is None:
        raise InputError("`calibration` needs `mumap`: without attenuation correction, values are not Bq/mL")
    if regions is not None:
        regions.choose(wanted)
        judge.accept(examine_size(regions, settings["align_labels"]))
    elif wanted:
        raise InputError("`reference_region` needs `labels`")
    return settings


@command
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
    voxel_mm: float = 2.0,
    start_s: float | None = None,
    stop_s: float | None = None,
    frames: str | None = None,
    reference_s: tuple[float, float] | None = None,
    iterations: int = 2,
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
    options = {key: value for key, value in locals().items() if key in SETTINGS}
    inputs = Inputs()
    scan = inputs.scan(scan)
    windows = windows_of(scan, start_s, stop_s, frames)
    regions = inputs.optional_regions(labels, names)
    supplied = inputs.supplied(scan, inputs.motion_to_undo(poses, reference_s), norm, hardware, mumap, align_mumap)
    settings = recon_settings(windows, supplied, regions, options | {"compare": compare and poses is not None})
    reference = "wherever the head was: motion is not corrected" if poses is None else "that of the given poses"
    if poses is not None and reference_s is not None:
        settings["reference_s"], reference = reference_s, mean_position(*reference_s)
    result = reconstruct(scan, windows, supplied, regions, settings, reference)
    result.sources = inputs.sources
    return result
