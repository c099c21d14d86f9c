"""Any file of poses, placed on the scan's clock."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from petlens.core.compute import Array
from petlens.core.errors import InputError, check_range
from petlens.core.poses import Poses, to_parameters
from petlens.core.scan import Scan
from petlens.io.images.sidecars import read_json, times_in
from petlens.io.poses.pose_table import COLUMNS, poses_in
from petlens.io.poses.realignments import pose_files, read_realignment
from petlens.io.poses.yrt import is_yrt, read_yrt
from petlens.io.tables.delimited import find_table, read_table
from petlens.io.text import PathLike, existing_file


@dataclass(frozen=True)
class PoseFile:
    """A file of poses, with what its format leaves unsaid. A pose table needs only its path.

    Args:
        path: the file, or a folder with one matrix file per volume.
        format: spm, fsl, afni, itk, niftyreg, lta, fmriprep, fmriprep24, fmriprep25, petprep or yrt, where the file
            does not tell.
        image: the realignment's reference image, for FSL, AFNI, fMRIPrep and PETPrep.
        tr_s: the time from one volume to the next.
        start_s: the scan time at which the first volume began. With a pose table or `times`, it is added to them.
        times: in place of `tr_s`, a table with `onset` and `duration`, or a BIDS PET sidecar.
    """

    path: PathLike
    format: str | None = None
    image: PathLike | None = None
    tr_s: float | None = None
    start_s: float | None = None
    times: PathLike | None = None

    @property
    def files(self) -> list[Path]:
        return pose_files(Path(self.path)) + [Path(path) for path in (self.image, self.times) if path is not None]

    def read(self, scan: Scan | None = None) -> Poses:
        """YRT-PET's poses need their `scan`, since they have its file's axes and clock."""
        path = Path(self.path)
        if self.start_s is not None:
            check_range("PoseFile.start_s", self.start_s, -1e6, 1e6)
        maybe_table = self.format is None and not path.is_dir() and existing_file(path).suffix.lower() != ".mat"
        if maybe_table and (table := find_table(path, COLUMNS)):
            poses = poses_in(table)
        elif (self.format or "").lower() == "yrt" or (maybe_table and is_yrt(path)):
            if scan is None:
                raise InputError(f"{path} has the axes and clock of a list-mode file, and here there is none")
            poses = read_yrt(path, scan.file_to_ras, scan.zero_ms / 1000, scan.duration_s - (self.start_s or 0.0))
        else:
            matrices = read_realignment(path, self.format, self.image)
            poses = Poses(*self._times(len(matrices)), to_parameters(matrices))
        return replace(poses, onset_s=poses.onset_s + (self.start_s or 0.0))

    def _times(self, count: int) -> tuple[Array, Array]:
        if self.times is None:
            if self.tr_s is None or self.start_s is None:
                raise InputError(
                    f"{self.path} holds no times: give `PoseFile.tr_s` and `PoseFile.start_s`, or `PoseFile.times`"
                )
            check_range("PoseFile.tr_s", self.tr_s, 0.01, 3600)
            return np.arange(count) * self.tr_s, np.full(count, self.tr_s)
        path = Path(self.times)
        if path.suffix.lower() == ".json":
            sidecar = read_json(path)
            onset_s, duration_s = (times_in(sidecar, key, count, path) for key in ("FrameTimesStart", "FrameDuration"))
            onset_s = onset_s - times_in({"ScanStart": 0} | sidecar, "ScanStart", 1, path, each=True)
        else:
            onset_s, duration_s = read_table(path, ("onset", "duration")).numbers("onset", "duration").T
        if len(onset_s) != count:
            raise InputError(f"{path} gives {len(onset_s)} times for the {count} poses in {self.path}")
        if (np.diff(onset_s) <= 0).any() or (duration_s < 0).any():
            raise InputError(f"the times in {path} must rise, and no duration may be negative")
        return onset_s, duration_s
