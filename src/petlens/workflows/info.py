"""What a scan holds."""

from dataclasses import InitVar, asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np

from petlens.core.scan import Scan
from petlens.io.outputs.folder import Stage, save_stages, write_json
from petlens.io.scans import read_scan
from petlens.io.text import PathLike


@dataclass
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
    files: InitVar[list[Path]]  # no field, so that a name which may be the patient's is never printed

    def __post_init__(self, files: list[Path]) -> None:
        self._sources = {"scan": files}

    def save(self, directory: PathLike) -> Path:
        """Write info.json."""
        files = {"info.json": partial(write_json, content=asdict(self))}
        return save_stages(directory, "info", [Stage("info", self._sources, {}, files)])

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
        round(scan.live_s(), 3),
        scan.scanner.tof_fwhm_ps is not None,
        None if scan.acquisition.isotope is None else scan.acquisition.isotope.name,
        scan.acquisition.orientation,
        scan.notes + ([f"{scan.unusable}."] if scan.unusable else []),
        scan.files,
    )
