"""A motion-corrected image."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from petlens.core import limits
from petlens.core.compute import Array, progress
from petlens.core.errors import InputError, check_range
from petlens.core.regions import Regions
from petlens.core.volume import Volume
from petlens.imaging.resampling import smooth
from petlens.reconstruction.frames import Converged, converge, ignoring_motion, refine
from petlens.reconstruction.preview import image_grid
from petlens.workflows.corrections import Corrections
from petlens.workflows.info import info
from petlens.workflows.inputs import (
    ImageLike,
    Inputs,
    LabelsLike,
    NamesLike,
    NormLike,
    PosesLike,
    ScanLike,
    command,
)
from petlens.workflows.labels import placed_labels
from petlens.workflows.recon_result import UNCALIBRATED, ReconResult
from petlens.workflows.sidecar import pet_sidecar
from petlens.workflows.windows import windows_of

COMPARED_PROMPTS = 6e7
RANGES = {
    "voxel_mm": ("--voxel", 0.5, 8),
    "iterations": ("--iterations", 1, 50),
    "psf_mm": ("--psf", 0, 20),
    "smooth_mm": ("--smooth", 0, 50),
    "calibration": ("--calibration", 1e-12, 1e12),
}


def check_options(mumap: Volume | None, regions: Regions | None, options: Mapping[str, Any]) -> None:
    for key, (option, low, high) in RANGES.items():
        if options.get(key) is not None:
            check_range(option, options[key], low, high)
    if options.get("calibration") is not None and mumap is None:
        raise InputError("--calibration needs --mumap: without attenuation correction, values are not Bq/mL")
    if wanted := options.get("reference_region"):
        if regions is None:
            raise InputError("--reference-region needs --labels")
        regions.choose(wanted)


def _reconstruct(corrections: Corrections, windows: Array, settings: dict[str, Any]) -> ReconResult:
    scan = corrections.scan
    grid = image_grid(corrections.model, corrections.head, settings["voxel_mm"])
    if np.prod(grid.shape, dtype=float) * max(len(windows), 10) > limits.OUTPUT_VOXELS:
        raise InputError(
            f"{len(windows)} frames of {grid.shape} voxels are more than the limit: use larger voxels or fewer frames"
        )

    def finished(coarse: Converged, blocks: Array) -> Array:
        image = refine(coarse, blocks, grid, settings["iterations"], settings["psf_mm"])
        return smooth(image, settings["smooth_mm"]).data * np.float32(1000 * (settings["calibration"] or 1))

    data = np.zeros((*grid.shape, len(windows)), np.float32)
    prompts, delayeds, live_s, scattered = np.zeros((4, len(windows)))
    for frame, window in enumerate(progress(windows, len(windows), "Frames" if len(windows) > 1 else None)):
        blocks = scan.blocks(*window)
        if scan.prompts[blocks].any():
            coarse = converge(corrections.during(*window), blocks, corrections.head)
            data[..., frame] = finished(coarse, blocks)
            prompts[frame], delayeds[frame] = scan.prompts[blocks].sum(), scan.delayeds[blocks].sum()
            live_s[frame], scattered[frame] = scan.live_s[blocks].sum(dtype=float), coarse.scattered
    before = None
    if settings["compare"]:
        blocks = scan.sample(np.concatenate([scan.blocks(*window) for window in windows]), COMPARED_PROMPTS)
        if len(windows) > 1:
            coarse = converge(corrections.during(windows[0, 0], windows[-1, 1]), blocks, corrections.head)
        before = Volume(finished(ignoring_motion(coarse, blocks), blocks), grid.affine)
    unit = UNCALIBRATED if settings["calibration"] is None else "Bq/mL"
    sidecar = pet_sidecar(scan, windows, unit, corrections.applied, settings) | {
        "Prompts": prompts.astype(int).tolist(),
        "Delayeds": delayeds.astype(int).tolist(),
        "LiveTime": live_s.round(3).tolist(),
        "ScatterFraction": np.clip(100 * scattered / np.maximum(prompts - delayeds, 1), 0, 100).round(2).tolist(),
        "AttenuationMapShift": corrections.mumap_shift_mm,
    }
    remarks = list(corrections.notes)
    if empty := np.count_nonzero(prompts == 0):
        remarks.append(f"{empty} frames hold no events and are left at zero.")
    image = Volume(data if settings["frames"] else data[..., 0], grid.affine)
    return ReconResult(
        image,
        windows,
        sidecar,
        corrections.model.mumap,
        before=before,
        remarks=remarks,
        facts={"Scan": info(scan).line(), **corrections.facts},
        settings=settings,
    )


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
    dicom: bool = False,
    compare: bool = False,
) -> ReconResult:
    """Reconstruct a scan, with every event moved back to the reference position.

    Args:
        scan: any file of the scan, or a loaded one.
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
        iterations: passes over the events on the final grid.
        psf_mm: the FWHM of the resolution to model, or 0.
        smooth_mm: the FWHM of a Gaussian applied afterwards, or 0.
        calibration: Bq/mL per cps/mL, from a phantom reconstructed with the same corrections.
        align_mumap: register the attenuation map to the head.
        align_labels: register the labels to the image.
        dicom: also write a DICOM series.
        compare: also reconstruct the window, from up to about 60 million prompts, without motion correction.
    """
    reference_region = [reference_region] if isinstance(reference_region, str) else list(reference_region)
    inputs = Inputs()
    scan = inputs.scan(scan)
    windows = windows_of(scan, start_s, stop_s, frames)
    undone = inputs.motion_to_undo(poses, reference_s)
    regions = inputs.optional_regions(labels, names)
    hardware, mumap = inputs.attenuation("hardware", hardware), inputs.attenuation("mumap", mumap)
    settings = {
        "voxel_mm": voxel_mm,
        "start_s": windows[0, 0].item(),
        "stop_s": windows[-1, 1].item(),
        "frames": frames,
        "iterations": iterations,
        "psf_mm": psf_mm,
        "smooth_mm": smooth_mm,
        "calibration": calibration,
        "reference_region": reference_region,
        "align_mumap": align_mumap,
        "align_labels": align_labels,
        "dicom": dicom,
        "compare": compare and poses is not None,
    } | ({} if reference_s is None else {"reference_s": reference_s})
    check_options(mumap, regions, settings)
    corrections = Corrections(scan, undone, inputs.norm(norm), hardware, mumap, align_mumap)
    result = _reconstruct(corrections, windows, settings)
    if regions is not None:
        result.regions, result.facts["Labels"] = placed_labels(result.mean_image, regions, align_labels)
    result.sources = inputs.sources
    return result
