"""What a scan holds."""

from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from petlens.core.scan import Scan
from petlens.io.output import Stage, save_stages, write_json
from petlens.io.scans import read_scan
from petlens.io.text import PathLike


@dataclass(frozen=True)
class Info:
    """Counted from the data. `live_s` is the duration less any pauses."""

    scanner: str
    duration_s: float
    prompts: int
    delayeds: int
    live_s: float
    time_of_flight: bool
    isotope: str | None
    orientation: str | None
    notes: list[str]

    def save(self, directory: PathLike) -> Path:
        """Write info.json."""
        return save_stages(
            directory, "info", [Stage("info", {}, {}, {"info.json": lambda path: write_json(path, asdict(self))})]
        )

    def line(self) -> str:
        return f"{self.scanner}, {self.duration_s:g} s, {self.prompts:,} prompts and {self.delayeds:,} delayeds"


def info(scan: PathLike | Scan) -> Info:
    """Count the events and the duration of a list-mode scan.

    Args:
        scan: any file of the scan, or a loaded one.
    """
    scan = scan if isinstance(scan, Scan) else read_scan(scan)
    return Info(
        scan.scanner.name,
        scan.duration_s,
        int(scan.prompts.sum(dtype=np.int64)),
        int(scan.delayeds.sum(dtype=np.int64)),
        round(float(scan.live_s.sum(dtype=float)), 3),
        scan.scanner.tof_fwhm_ps is not None,
        scan.acquisition.isotope,
        scan.acquisition.orientation,
        list(scan.notes),
    )
