"""What a scan holds, in words that name no patient, file or date."""

import platform
from collections.abc import Callable
from dataclasses import InitVar, asdict, dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from petlens.core.errors import InputError
from petlens.core.scan import Scan
from petlens.io.outputs.folder import Stage, save_stages, write_json
from petlens.io.scans import read_scan
from petlens.io.text import PathLike

LIBRARIES = "petlens", "numpy", "scipy", "numba"


@dataclass
class Info:
    """Counted from the data. `live_s` is the duration less any pauses, and `details` are for a bug report."""

    scanner: str
    duration_s: float
    prompts: int
    delayeds: int
    live_s: float
    time_of_flight: bool
    isotope: str | None
    orientation: str | None
    notes: list[str]
    files: InitVar[list[Path]]  # no field, so that a name which may be the patient's is never printed
    details: dict[str, str] = field(default_factory=dict)

    def __post_init__(self, files: list[Path]) -> None:
        self._sources = {"scan": files}

    def save(self, directory: PathLike) -> Path:
        """Write info.json."""
        files = {"info.json": partial(write_json, content=asdict(self))}
        return save_stages(directory, "info", [Stage("info", self._sources, {}, files)])


def scan_line(scan: Scan) -> str:
    prompts, delayeds = scan.prompts_in(scan.blocks()), scan.delayeds_in(scan.blocks())
    return f"{scan.scanner.name}, {scan.duration_s:g} s, {prompts:,} prompts and {delayeds:,} delayeds"


def _details(scan: Scan) -> dict[str, str]:
    """Of the study, only whether each fact is recorded: a dose, a weight and a time of day could single someone out."""
    scanner, study, (low_mm, high_mm) = scan.scanner, scan.acquisition, scan.scanner.axial_range_mm
    recorded: dict[str, Any] = {
        "start time": study.clock_s,
        "injection time": study.injection_s,
        "dose": study.injected_bq,
        "weight": study.weight_kg,
    }
    tables: dict[str, Callable[[], Any]] = {
        "efficiencies": scan.efficiency,
        "dead time": partial(scan.live_fractions, scan.blocks()),
    }
    for name, read in (tables | {"calibration": lambda: scan.calibration}).items():
        try:
            recorded[name] = read()
        except InputError:  # the report is most needed then
            recorded[f"unusable {name}"] = True
    timing = scanner.tof_fwhm_ps and f"{scanner.tof_fwhm_ps:.0f} ps FWHM, in bins of {scanner.tof_bin_ps:.4g} ps"
    per_s = np.bincount(scan.start_ms // 1000, scan.prompts)
    return {
        "format": scan.format,
        "axes": f"{scan.axes}: {scan.axes_from}"
        if scan.axes_from
        else "not known; calibrate finds them from a vendor's image",
        "detectors": (
            f"{scanner.live.sum():,} live of {len(scanner):,}, at {scanner.radius_mm:.0f} mm radius, "
            f"over {high_mm - low_mm:.0f} mm"
        ),
        "timing": f"{timing or 'no time of flight'}; a window of {scanner.window_ns:.3g} ns",
        "energies": "{:.0f} to {:.0f} keV".format(*scanner.energy_window_kev),
        "time_blocks": f"{len(scan.start_ms):,} of {scan.block_ms} ms; pauses: {len(scan.pauses_s)}",
        "prompts_per_s": f"a median of {np.median(per_s):,.0f}, and at most {per_s.max():,.0f}",
        "singles": "none" if scan.singles is None else f"{len(scan.singles.times_s):,} samples",
        "recorded": ", ".join(name for name, value in recorded.items() if value is not None) or "nothing more",
        "software": ", ".join(f"{name} {version(name)}" for name in LIBRARIES),
        "system": f"Python {platform.python_version()} on {platform.system()} {platform.machine()}",
    }


def info(scan: PathLike | Scan) -> Info:
    """Count the events and the duration of a list-mode scan, and describe it for a bug report.

    Args:
        scan: any file of the scan, or a loaded one.
    """
    scan = scan if isinstance(scan, Scan) else read_scan(scan)
    return Info(
        scan.scanner.name,
        scan.duration_s,
        int(scan.prompts.sum(dtype=np.int64)),
        int(scan.delayeds.sum(dtype=np.int64)),
        round(scan.live_s(), 3),
        scan.scanner.tof_fwhm_ps is not None,
        None if scan.acquisition.isotope is None else scan.acquisition.isotope.name,
        scan.acquisition.orientation,
        scan.notes,
        scan.files,
        _details(scan),
    )
