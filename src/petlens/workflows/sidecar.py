"""pet.json, after the BIDS specification for PET. What the scan does not record is "n/a" or left out."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from petlens.core.compute import Array
from petlens.core.scan import Scan
from petlens.reconstruction.osem import SUBSETS


def pet_sidecar(
    scan: Scan, windows_s: Array, unit: str, applied: list[str], settings: Mapping[str, Any]
) -> dict[str, Any]:
    acquisition, mmr = scan.acquisition, scan.scanner.name == "mmr"
    clock_s = int(acquisition.clock_s or 0)
    recorded = {
        "InjectedRadioactivity": acquisition.injected_bq and acquisition.injected_bq / 1e6,
        "InjectedRadioactivityUnits": acquisition.injected_bq and "MBq",
        "InjectionStart": acquisition.injection_s,
        "ReconFilterSize": settings["smooth_mm"] or None,
        "DoseCalibrationFactor": settings["calibration"],
    }
    return {
        "Manufacturer": "Siemens" if mmr else "n/a",
        "ManufacturersModelName": "Biograph mMR" if mmr else scan.scanner.name,
        "Units": unit,
        "TracerName": acquisition.tracer or "n/a",
        "TracerRadionuclide": (acquisition.isotope or "n/a").replace("-", ""),
        **dict.fromkeys(("ModeOfAdministration", "InjectedMass", "InjectedMassUnits"), "n/a"),
        **dict.fromkeys(("SpecificRadioactivity", "SpecificRadioactivityUnits"), "n/a"),
        "TimeZero": f"{clock_s // 3600:02}:{clock_s // 60 % 60:02}:{clock_s % 60:02}",
        "ScanStart": 0,
        "FrameTimesStart": windows_s[:, 0].tolist(),
        "FrameDuration": np.diff(windows_s)[:, 0].round(6).tolist(),
        "AcquisitionMode": "list mode",
        "ImageDecayCorrected": "DECY" in applied,
        "ImageDecayCorrectionTime": 0,
        "ReconMethodName": "list-mode OSEM" if scan.scanner.tof_fwhm_ps is None else "list-mode OSEM with TOF",
        "ReconMethodParameterLabels": ["subsets", "iterations", "psf_fwhm"],
        "ReconMethodParameterUnits": ["none", "none", "mm"],
        "ReconMethodParameterValues": [SUBSETS, settings["iterations"], settings["psf_mm"]],
        "ReconFilterType": "Gaussian" if settings["smooth_mm"] else "none",
        "AttenuationCorrection": "attenuation map, moving with the head" if "ATTN" in applied else "none",
        "CorrectedImage": applied,
        "SkullStripped": False,
        **{key: value for key, value in recorded.items() if value is not None},
    }
