"""pose.tsv: onset and duration in s, translations in mm, rotations in radians."""

from pathlib import Path

import numpy as np
import pandas as pd

from petlens.core.errors import InputError
from petlens.core.poses import PARAMETERS, Poses
from petlens.io.tables.delimited import Table, read_own_table, write_table

COLUMNS = ("onset", "duration", *PARAMETERS)
ERRORS = tuple(f"{name}_se" for name in PARAMETERS)
MAX_ROTATION_RAD = 0.8
MAX_LEVER_MM = 12.0


def check_units(poses: Poses, source: object) -> None:
    """Refuse rotations that only make sense as degrees.

    A head pivots near the neck or the back of the skull, so turning it also shifts it. Read as radians, degrees
    give turns that are impossible, or large and restless turns about a point within `MAX_LEVER_MM` of the isocentre.
    """
    largest = float(np.abs(poses.parameters[:, 3:]).max())
    shift_mm = float(np.abs(poses.parameters[:, :3] - poses.parameters[0, :3]).max())
    jitter = np.median(np.abs(np.diff(poses.parameters[:, 3:], axis=0)).max(1)) if len(poses) > 3 else 0
    if largest > MAX_ROTATION_RAD or (largest > 0.1 and 0 < shift_mm < MAX_LEVER_MM * largest and jitter > 0.01):
        raise InputError(
            f"{source} has rotations of up to {largest:.3g} radians ({np.degrees(largest):.0f}°) with shifts of "
            f"{shift_mm:.2g} mm: they look like degrees, and must be radians"
        )
    if np.abs(poses.parameters[:, :3]).max() > 300:
        raise InputError(f"{source} has translations of over 300 mm: they must be in mm")


def poses_in(table: Table) -> Poses:
    values = table.numbers(*COLUMNS)
    if (values[:, 1] < 0).any():
        raise InputError(f"{table.path}, line {table.lines[int(values[:, 1].argmin())]}: the duration is negative")
    covariance = tracked = None
    if set(ERRORS) <= set(table.cells):
        covariance = table.numbers(*ERRORS)[:, None] ** 2 * np.eye(6)
    if "tracked" in table.cells:
        tracked = table.numbers("tracked")[:, 0] != 0
    poses = Poses(values[:, 0], values[:, 1], values[:, 2:], covariance, tracked)
    poses = poses[np.argsort(poses.middle_s, kind="stable")]
    if len(same := np.flatnonzero(np.diff(poses.middle_s) == 0)):
        raise InputError(f"{table.path} has two poses at {poses.onset_s[same[0]]:g} s")
    check_units(poses, table.path)
    return poses


def pose_frame(poses: Poses) -> pd.DataFrame:
    table = pd.DataFrame(np.column_stack([poses.onset_s, poses.duration_s, poses.parameters + 0.0]), columns=COLUMNS)
    if poses.standard_errors is not None:
        table[list(ERRORS)] = poses.standard_errors
    if poses.tracked is not None:
        table["tracked"] = poses.tracked.astype(int)
    return table


def write_pose_table(path: Path, poses: Poses) -> None:
    write_table(path, pose_frame(poses))


def read_own_poses(path: Path) -> Poses:
    """The inverse of `write_pose_table`. It skips the checks on units, which a result need not pass."""
    table = read_own_table(path)
    covariance = table[list(ERRORS)].to_numpy(float)[:, None] ** 2 * np.eye(6) if ERRORS[0] in table else None
    values, tracked = (
        table[list(COLUMNS)].to_numpy(float),
        table["tracked"].to_numpy() != 0 if "tracked" in table else None,
    )
    return Poses(values[:, 0], values[:, 1], values[:, 2:], covariance, tracked)
