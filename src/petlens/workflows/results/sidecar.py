"""pet.json, after the BIDS specification for PET. What the scan does not record is "n/a" or left out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from petlens.core.compute import Array
from petlens.core.isotopes import BQ_PER_MBQ
from petlens.core.poses import Poses, to_matrices
from petlens.core.scan import Scan
from petlens.core.volume import FWHM_PER_SIGMA
from petlens.model.scatter_fit import START_FWHM_MM
from petlens.reconstruction.frames import COARSE_MM, ENDS_FWHM_MM, Steps
from petlens.workflows.arguments.options import ReconOptions

UNCALIBRATED = "cps/mL"
METHODS = {False: "list-mode OSEM", True: "binned OSEM"}


@dataclass(frozen=True)
class FrameRecord:
    """What went into one frame, and the steps that made its image."""

    prompts: int
    delayeds: int
    live_s: float
    randoms: float
    scatter_fraction: float = 0.0  # of the prompts that are not random
    steps: Steps = field(default_factory=Steps)


def _study(scan: Scan) -> dict[str, Any]:
    acquisition, mmr = scan.acquisition, scan.scanner.name == "mmr"
    clock_s, isotope = int(acquisition.clock_s or 0), acquisition.isotope
    recorded = {
        "InjectedRadioactivity": acquisition.injected_bq and acquisition.injected_bq / BQ_PER_MBQ,
        "InjectedRadioactivityUnits": acquisition.injected_bq and "MBq",
        "InjectionStart": acquisition.injection_s,
        "BodyWeight": acquisition.weight_kg,
        "RadionuclideHalfLife": acquisition.half_life_s,
        "RadionuclidePositronFraction": isotope and isotope.branching,
    }
    return {
        "Manufacturer": "Siemens" if mmr else "GE" if scan.format.startswith("GE") else "n/a",
        "ManufacturersModelName": "Biograph mMR" if mmr else scan.scanner.name,
        "TracerName": acquisition.tracer or "n/a",
        "TracerRadionuclide": ((isotope and isotope.name) or "n/a").replace("-", ""),
        **dict.fromkeys(("ModeOfAdministration", "InjectedMass", "InjectedMassUnits"), "n/a"),
        **dict.fromkeys(("SpecificRadioactivity", "SpecificRadioactivityUnits"), "n/a"),
        "TimeZero": f"{clock_s // 3600:02}:{clock_s // 60 % 60:02}:{clock_s % 60:02}",
        "ScanStart": 0,
        "AcquisitionMode": "list mode",
        **{key: value for key, value in recorded.items() if value is not None},
    }


def _method(scan: Scan, frames: Sequence[FrameRecord], options: ReconOptions) -> dict[str, Any]:
    """BIDS has room for one set of parameters, so they are the fullest frame's; lists give every frame's."""
    fullest = max(frames, key=lambda frame: frame.prompts)
    parameters = [
        ("subsets", "none", fullest.steps.final.subsets),
        ("iterations", "none", fullest.steps.final.passes),
        ("psf_fwhm", "mm", options.psf_mm),
        ("updates", "none", fullest.steps.final.updates),
        ("averaged_updates", "none", fullest.steps.final.averaged),
        ("coarse_updates", "none", fullest.steps.coarse.updates),
        ("coarse_voxel", "mm", COARSE_MM),
        ("start_smoothing_fwhm", "mm", START_FWHM_MM),
        ("line_dither_fwhm", "mm", round(FWHM_PER_SIGMA * float(scan.scanner.lattice_mm.mean()) / 12**0.5, 1)),
        ("axial_end_smoothing_fwhm", "mm", ENDS_FWHM_MM),
    ]
    labels, units, values = map(list, zip(*parameters))
    return {
        "ReconMethodName": METHODS[fullest.steps.binned] + " with TOF" * (scan.scanner.tof_fwhm_ps is not None),
        "ReconMethodParameterLabels": labels,
        "ReconMethodParameterUnits": units,
        "ReconMethodParameterValues": values,
        "ReconFilterType": "Gaussian" if options.smooth_mm else "none",
        **({"ReconFilterSize": options.smooth_mm} if options.smooth_mm else {}),
        "Binned": [frame.steps.binned for frame in frames],
        "Subsets": [frame.steps.final.subsets for frame in frames],
        "Iterations": [frame.steps.final.passes for frame in frames],
        "Updates": [frame.steps.final.updates for frame in frames],
        "CoarseUpdates": [frame.steps.coarse.updates for frame in frames],
    }


def pet_sidecar(
    scan: Scan,
    windows_s: Array,
    frames: Sequence[FrameRecord],
    applied: list[str],
    calibration: float | None,
    options: ReconOptions,
) -> dict[str, Any]:
    suv = scan.acquisition.suv_per_bq_ml
    return {
        **_study(scan),
        "Units": UNCALIBRATED if calibration is None else "Bq/mL",
        **({} if calibration is None else {"DoseCalibrationFactor": calibration}),
        **({} if calibration is None or suv is None else {"SUVFactor": suv}),
        "FrameTimesStart": windows_s[:, 0].tolist(),
        "FrameDuration": np.diff(windows_s)[:, 0].round(6).tolist(),
        "ImageDecayCorrected": "DECY" in applied,
        "ImageDecayCorrectionTime": 0,
        **_method(scan, frames, options),
        "AttenuationCorrection": "attenuation map, moving with the head" if "ATTN" in applied else "none",
        "CorrectedImage": applied,
        "SkullStripped": False,
        "Prompts": [frame.prompts for frame in frames],
        "Delayeds": [frame.delayeds for frame in frames],
        "Randoms": [round(frame.randoms) for frame in frames],
        "LiveTime": [round(frame.live_s, 3) for frame in frames],
        "ScatterFraction": [round(100 * frame.scatter_fraction, 2) for frame in frames],
    }


def mean_pose(scan: Scan, poses: Poses, windows_s: Array) -> Array:
    """The six parameters, averaged over the prompts of some windows."""
    return poses.at(scan.quantile_times_s(np.concatenate([scan.blocks(*window) for window in windows_s]))).mean(0)


def windows_in(sidecar: Mapping[str, Any]) -> Array | None:
    """(frames, 2) in s, if petlens wrote the sidecar. Another program's clock may not be the scan's."""
    if "Prompts" not in sidecar:
        return None
    try:
        windows_s = np.cumsum(np.array([sidecar["FrameTimesStart"], sidecar["FrameDuration"]], float).T, axis=1)
    except (KeyError, TypeError, ValueError):
        return None
    return windows_s if windows_s.ndim == 2 and np.isfinite(windows_s).all() else None


def in_reference_of(sidecar: Mapping[str, Any], scan: Scan, poses: Poses) -> Poses:
    """The same motion from the reference position of an image, which its sidecar fixes by the head's mean pose."""
    windows_s, recorded = windows_in(sidecar), sidecar.get("MeanPose")
    if windows_s is None or not isinstance(recorded, list) or [type(each) for each in recorded] != [float] * 6:
        return poses
    if not any(scan.prompts_in(scan.blocks(*window)) for window in windows_s):
        return poses
    return poses.composed(
        np.eye(4), np.linalg.inv(to_matrices(mean_pose(scan, poses, windows_s))) @ to_matrices(np.array(recorded))
    )
