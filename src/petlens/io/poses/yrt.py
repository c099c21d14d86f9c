"""YRT-PET's motion file: no header, and a row for each pose, which holds until the next.

A row is the time in ms on the list-mode file's own clock; the 3 × 4 matrix, by rows, that undoes the motion in that
file's own axes; and an error from 0 to 1.
"""

from pathlib import Path

import numpy as np

from petlens.core.compute import Array
from petlens.core.errors import InputError
from petlens.core.poses import Poses, to_parameters
from petlens.io.poses.realignments import check_rigid
from petlens.io.tables.delimited import read_numbers

COLUMNS = 14


def is_yrt(path: Path) -> bool:
    try:
        return path.suffix.lower() == ".csv" and read_numbers(path).shape[1] == COLUMNS
    except InputError:
        return False


def read_yrt(path: Path, file_to_ras: Array, zero_s: float, duration_s: float) -> Poses:
    """`zero_s` is time 0 on the file's clock. The last row holds until `duration_s`."""
    if (rows := read_numbers(path)).shape[1] != COLUMNS:
        raise InputError(f"{path} has {rows.shape[1]} columns where YRT-PET's format has {COLUMNS}")
    if (rows[:, 0] % 1).any() or (np.diff(rows[:, 0]) <= 0).any():
        raise InputError(f"the times in {path} must be whole milliseconds, and rise")
    undo = np.tile(np.eye(4), (len(rows), 1, 1))
    undo[:, :3] = rows[:, 1:13].reshape(-1, 3, 4)
    check_rigid(undo, path)
    onset_s = rows[:, 0] / 1000 - zero_s
    held_s = np.diff(onset_s, append=max(duration_s, onset_s[-1]))
    return Poses(onset_s, held_s, to_parameters(file_to_ras @ np.linalg.inv(file_to_ras @ undo)))


def write_yrt(path: Path, poses: Poses, file_to_ras: Array, zero_s: float) -> None:
    """The error is 1 for a pose that was not tracked, and otherwise 0."""
    times_ms, rows = np.unique(np.round(1000 * (poses.onset_s + zero_s)).clip(0), return_index=True)
    undo = np.linalg.inv(poses.matrices[rows] @ file_to_ras) @ file_to_ras
    errors = np.zeros(len(rows)) if poses.tracked is None else ~poses.tracked[rows]
    table = np.column_stack([times_ms, undo[:, :3].reshape(-1, 12).round(8) + 0.0, errors])
    np.savetxt(path, table, ["%d", *["%.8f"] * 12, "%d"], ",")
